"""Which neighbour a source gives each scarce chunk to. No I/O.

1. A chunk that the swarm lacks goes to one neighbour, so that its source uploads about one copy.
2. That is the neighbour with the fewest chunks still to pass on, so slow uplinks get few; then the one whose
   turn lies longest back.
3. It goes out again only to a neighbour that is starving for it, once the swarm has had its chance.
4. A neighbour with nobody else to ask gets whatever it wants.
"""

from collections.abc import Sequence

from p2pimg.oci.chunks import indexes, lowest
from p2pimg.pull.neighbour import Neighbour

WINDOW = 8  # chunks of one blob that a node fetches at once, lowest first
IN_FLIGHT = 6
_MAX_TURNS = 1024


class Offers:
    def __init__(self, turns: dict[str, float]) -> None:
        self._turns = turns  # shared by all blobs, so that one-chunk blobs rotate too
        self._out = 0  # chunks that have reached the swarm, or are on their way
        self._pending: dict[tuple[str, int], float] = {}
        self._again_at: dict[int, float] = {}
        self._typical = 0.5  # seconds from offer to delivery

    def decide(self, now: float, scarce: int, known: int, local: Sequence[Neighbour]) -> None:
        """Adds to each neighbour's `granted`."""
        self._settle(now, local)
        pullers = [n for n in local if n.heard and not n.complete]
        if not scarce or not pullers:
            return
        once = twice = starving = 0
        for n in pullers:
            twice |= once & n.have
            once |= n.have
            starving |= n.starving & ~n.granted
        for index in indexes(scarce & once & ~self._out):
            self._again_at[index] = now + self._grace
        self._out |= scarce & once
        windows = {n: lowest(known & ~n.have, WINDOW) | n.wants for n in pullers}
        reachable = 0
        for n, window in windows.items():
            reachable |= window
            for index in indexes(window & scarce & ~n.granted if n.alone else 0):
                self._grant(now, n, index)
        for index in indexes(scarce & (reachable & ~self._out | starving)):
            if sum(now - since < self._overdue for since in self._pending.values()) >= IN_FLIGHT:
                break
            bit = 1 << index
            if not self._out & bit:
                takers = [n for n in pullers if windows[n] & bit]
            elif now >= self._again_at.get(index, 0):
                takers = [n for n in pullers if n.starving & ~n.granted & bit]
            else:
                continue
            if takers:
                taker = min(
                    takers, key=lambda n: ((n.granted & ~twice).bit_count(), self._turns.get(n.address, 0))
                )
                self._grant(now, taker, index)

    @property
    def _grace(self) -> float:
        return max(0.5, 2 * self._typical)

    @property
    def _overdue(self) -> float:
        return max(2, 4 * self._typical)

    def _grant(self, now: float, to: Neighbour, index: int) -> None:
        to.granted |= 1 << index
        self._out |= 1 << index
        self._pending[to.address, index] = now
        self._again_at[index] = now + self._overdue
        self._turns.pop(to.address, None)
        self._turns[to.address] = now
        if len(self._turns) > _MAX_TURNS:
            del self._turns[next(iter(self._turns))]

    def _settle(self, now: float, local: Sequence[Neighbour]) -> None:
        by_address = {n.address: n for n in local} if self._pending else {}
        for (address, index), since in list(self._pending.items()):
            taker = by_address.get(address)
            if taker and not taker.have >> index & 1:
                continue
            del self._pending[address, index]
            if taker:
                self._typical += (now - since - self._typical) / 4
            self._again_at[index] = now + self._grace
