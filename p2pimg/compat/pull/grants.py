"""How a source feeds a large swarm. No I/O: the daemon and the simulator run the same rules.

A single follower would have to pass on every chunk, and could never afford to send one twice.

1. Each chunk that no neighbour has is granted to one of them: the one with the least to fetch, in turn.
2. A grant that is not taken up soon, or whose neighbour falls silent, goes to another.
3. While such chunks queue up, the node offers nothing else.
4. While the uplink has no such work, it gives neighbours what the swarm has been slow to bring them.
"""

from collections.abc import Collection

from p2pimg.compat.pull.neighbour import Neighbour
from p2pimg.compat.pull.sources import QUIET
from p2pimg.oci.chunks import indexes, lowest

PER_NEIGHBOUR = 2
BACKED_UP = 2  # chunks being placed, above which the node serves nothing else
TAKE_UP_WITHIN = 0.75
OVERDUE_AFTER = 1.0
_TURNS_LOST = 24


class Grants:
    def __init__(self) -> None:
        self._since: dict[int, float] = {}  # by chunk
        self._turn = 0
        self._first = 0  # grants under rule 1
        self._settled = self._settling = 0  # chunks that neighbours have held for OVERDUE_AFTER, and since
        self._settled_at = 0.0

    @property
    def placing(self) -> int:
        return self._first.bit_count()

    def decide(self, now: float, scarce: int, neighbours: Collection[Neighbour], *, busy: bool) -> None:
        """Sets each neighbour's `granted`. `busy`: rule 1 has work for another blob."""
        takers, held, granted = [], 0, 0
        for n in neighbours:
            if n.local and n.heard and n.silent < QUIET and not n.complete:
                self._review(now, n)
                held, granted = held | n.have | n.coming & ~n.granted, granted | n.granted
                takers += [n] * n.allows_rest
            else:
                n.granted = 0
        if now - self._settled_at >= OVERDUE_AFTER:
            self._settled, self._settling, self._settled_at = self._settling, held, now
        unplaced = scarce & ~held & ~granted
        self._first &= granted
        for index in indexes(lowest(unplaced, PER_NEIGHBOUR * len(takers))):
            taker = min(takers, key=lambda n: (n.granted.bit_count(), n.granted_turn))
            if taker.granted.bit_count() < PER_NEIGHBOUR:
                self._grant(now, index, taker)
                self._first |= 1 << index
        for n in () if self.placing or busy else takers:
            overdue = scarce & self._settled & ~n.have & ~n.coming & ~n.granted
            for index in indexes(lowest(overdue, PER_NEIGHBOUR - n.granted.bit_count())):
                self._grant(now, index, n)

    def _review(self, now: float, n: Neighbour) -> None:
        n.granted &= ~n.have
        for index in indexes(n.granted & ~n.coming):
            if now - self._since[index] > TAKE_UP_WITHIN:
                n.granted &= ~(1 << index)
                n.granted_turn = self._turn + _TURNS_LOST

    def _grant(self, now: float, index: int, taker: Neighbour) -> None:
        self._turn += 1
        self._since[index] = now
        taker.granted |= 1 << index
        taker.granted_turn = max(taker.granted_turn, self._turn)
