"""The one rule for a source that is slow, stuck, frozen or behind a blocked port.

A download *keeps up* while its bytes are arriving, and about as fast as they came to any neighbour that could
send them now. One that has not kept up for its *patience* is late, and resumes from another source. Patience
follows what has been measured: the peer's round trips, this node's own lag, and the time that one piece
takes. It is longer while no such neighbour has the chunk, since whoever is stuck further up will mend that.
"""

from collections.abc import Iterable

from p2pimg.oci.chunks import Layout
from p2pimg.schedule import tunables as t
from p2pimg.schedule.actions import Via
from p2pimg.schedule.neighbours import Neighbour
from p2pimg.schedule.node import NodeState
from p2pimg.schedule.policy import Policy


class StallPolicy:
    def __init__(self, node: NodeState, layout: Layout) -> None:
        self._node, self._layout = node, layout

    def quiet_for(self, now: float, source: Neighbour, via: Via) -> float:
        """Bytes of any blob count, since the blobs from one source take turns."""
        return now - self._node.delivered[via].get(source.address, -t.MEMORY)

    def is_flowing(self, now: float, source: Neighbour, via: Via) -> bool:
        return self.quiet_for(now, source, via) < 2 * self._node.tick + self._piece_time()

    def keeps_up(self, now: float, source: Neighbour, via: Via, holders: Iterable[Neighbour]) -> bool:
        """`holders` could send now what this node is waiting for from `source`."""
        expected = max((n.best_rate for n in holders), default=0)
        return self.is_flowing(now, source, via) and self._node.rate >= t.KEEPING_UP * expected

    def patience(self, policy: Policy, address: str, *, ready: bool) -> float:
        """`ready`: the chunk is whole on a neighbour that could send it now."""
        wait = policy.patience + t.ROUND_TRIPS * self._node.delay(address) + 2 * self._piece_time()
        wait += self._node.tick - t.TICK
        return wait if ready else 2 * wait + t.HOP_PATIENCE * policy.hops()

    def queue_time(self, policy: Policy, neighbours: Iterable[Neighbour]) -> float:
        """How much longer than its patience a node waits before it takes a chunk without credit."""
        rate = max(self._node.best_rate, *(n.best_rate for n in neighbours), 1)
        return policy.queue * min(self._layout.chunk_size / rate, t.SLOWEST_CHUNK)

    def _piece_time(self) -> float:
        """How long one piece takes, at one download's share of the link."""
        node, piece = self._node, min(self._layout.piece_size, 64 << 10)
        share = node.best_rate / max(node.givers.total(), 1)
        return min(piece / share, t.SLOWEST_PIECE) if share else 0
