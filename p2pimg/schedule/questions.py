"""When a node asks its coordinator for neighbours and the lease.

It asks at first, soon after losing a neighbour, and again and again while nothing arrives, since the lease
may be free. The more nodes are waiting, the longer each keeps quiet: their calls would only slow down the
nodes that they are waiting for, and one of them is enough to read on.
"""

import math
import random

from p2pimg.schedule import tunables as t
from p2pimg.schedule.actions import AskCoordinator
from p2pimg.schedule.neighbours import Neighbours

_SOON = 0.2


class Questions:
    def __init__(self, seed: str, neighbours: Neighbours) -> None:
        """`seed` differs from node to node, so that their pauses do too."""
        self.is_open = False  # the coordinator's answer is awaited, or the reading that followed it goes on
        self._neighbours, self._share = neighbours, random.Random(seed).uniform(0.2, 1)
        self._answered_at, self._ask_again = -math.inf, t.REJOIN_EVERY
        self._not_before = -math.inf

    def pause(self) -> float:
        """Seconds for which a waiting node keeps quiet."""
        return min(self._neighbours.pullers / t.ASKS_PER_SECOND, t.LONGEST_PAUSE) * self._share

    def hurry(self, not_before: float = -math.inf) -> None:
        """A neighbour is lost, or the lease has been given up."""
        self._not_before = min(self._not_before, not_before) if self._ask_again == _SOON else not_before
        self._ask_again = _SOON

    def answered(self, now: float, *, gateway: bool) -> None:
        self.is_open, self._answered_at = False, now
        if self._ask_again != _SOON:
            self._ask_again = t.GATEWAY_RENEWAL if gateway else t.REJOIN_EVERY

    def is_due(self, now: float, idle: float) -> bool:
        """`idle` is the time since the transfer last made progress."""
        since = now - self._answered_at
        is_waiting = idle > t.IDLE_AFTER and since > 1 + self.pause()
        return not self.is_open and ((since > self._ask_again and now >= self._not_before) or is_waiting)

    def ask(self, now: float, idle: float, patience: float) -> AskCoordinator:
        """The node says that it is stalled after `patience`, or sooner if it has lost a neighbour."""
        avoid, is_first = self._neighbours.avoided(now), self._answered_at == -math.inf
        self.is_open, self._ask_again = True, t.REJOIN_EVERY
        return AskCoordinator(not is_first and idle > (t.IDLE_AFTER if avoid else patience), avoid)
