"""A node's place in a blob's chain. No I/O.

The chain follows the first ring, from a source round to its *tail*, whose uplink is the only one to spare.

1. A node that receives much more slowly than its predecessor, though that has chunks waiting for it, shuns
   it and follows the one before. If the same happens there, the fault is its own.
2. A predecessor that is far behind its follower, such as a late joiner, is shunned too.
3. A node that is shunned or at fault steps aside: it moves behind the tail, and behind the late ones
   that are there already, where it holds nobody up.
4. A large swarm needs none of this, since its nodes take from all their neighbours.
"""

from collections.abc import Callable, Collection

from p2pimg.cluster.ranking import Rings
from p2pimg.compat.pull.duties import Duties
from p2pimg.compat.pull.neighbour import Aside, Neighbour

FAR_BEHIND = 12  # chunks
VERDICT_TTL = 60.0
_SECOND_VERDICT_WITHIN = 10.0
_EVIDENCE = 1.0  # seconds for which the signs must last
_SETTLE = 2.0  # after a verdict, while rates still show the old predecessor
_ROOM = 0.7
_SHARE = 0.55
_LONGEST_LINE = 32


class Pace:
    """Whether this node keeps up with its predecessors, and who needs its uplink, over all blobs."""

    def __init__(self, rate: Callable[[], float] = float, idle: Callable[[], bool] = bool) -> None:
        """`rate` gives the bytes per second lately received, and `idle` whether the uplink is."""
        self.rate, self.idle = rate, idle
        self._slow = "", float("-inf")  # who, and since when
        self._at_fault_since = float("-inf")
        self._peak = 0.0
        self.duties = Duties()

    def is_slow(self, now: float, address: str) -> bool:
        return address == self._slow[0] and now - self._slow[1] < VERDICT_TTL

    def at_fault(self, now: float) -> bool:
        return now - self._at_fault_since < VERDICT_TTL

    def has_room(self) -> bool:
        """Whether the downlink carries much less than it has been seen to."""
        rate = self.rate()
        self._peak = max(rate, self._peak)
        return rate < _ROOM * self._peak

    def has_verdict(self, now: float) -> bool:
        return now - self._slow[1] < VERDICT_TTL

    def trails(self, now: float, predecessor: Neighbour) -> bool:
        # With nothing arriving at all, the trouble is not slowness.
        return now - self._slow[1] > _SETTLE and 0 < self.rate() < _SHARE * predecessor.rate

    def judge(self, now: float, address: str) -> None:
        if address != self._slow[0] and now - self._slow[1] < _SECOND_VERDICT_WITHIN:
            self._slow, self._at_fault_since = ("", now), now
        else:
            self._slow = address, now


class Chain:
    def __init__(self, address: str, pace: Pace) -> None:
        self.aside: int = Aside.NO
        self.before = ""  # the nearest predecessor that has not stepped aside
        self.tail = ""
        self.follows = ""  # who to take from: `before`, or if aside, the end of the chain
        self.shunned: dict[str, int] = {}
        self._address, self._pace = address, pace
        self._line: list[str] = []  # the late nodes behind the tail, as far as this one has walked
        self._trailing: tuple[Neighbour | None, float] = None, 0

    def watch(self, now: float, have: int, scarce: int, predecessor: Neighbour | None) -> None:
        heard = predecessor if predecessor and predecessor.heard and not self.aside else None
        waiting = heard.have & ~have if heard else 0
        # A source can't be passed by. If it is the reader, it judges its own uplink.
        if (
            not heard
            or (heard.taking & waiting & ~heard.scarce).bit_count() < 2
            or not self._pace.trails(now, heard)
        ):
            self._trailing = None, 0
        elif self._trailing[0] is not heard:
            self._trailing = heard, now
        elif now - self._trailing[1] >= _EVIDENCE:
            self._pace.judge(now, heard.address)
        if heard and not waiting and (have & ~scarce & ~heard.have).bit_count() >= FAR_BEHIND:
            self.shunned.setdefault(heard.address, Aside.LATE)

    def arrange(
        self, now: float, members: Collection[Neighbour], *, is_source: bool, large: bool
    ) -> list[str]:
        """Works out the fields above. Gives the nodes that this one needs as neighbours for them."""
        local = {n.address: n for n in members if n.local}
        self.shunned = {address: why for address, why in self.shunned.items() if address in local}
        if self.before in local and self._pace.is_slow(now, self.before):
            self.shunned[self.before] = Aside.SLOW
        if large or self._pace.at_fault(now):
            self.shunned.clear()
        verdicts = [Aside.SLOW * self._pace.at_fault(now), *(n.shuns for n in local.values())]
        self.aside = Aside.NO if is_source or large else max(verdicts)
        rings, needed = Rings(local), []
        while (passed := local.get(rings.predecessor(self._address, 0))) and (
            passed.aside or passed.address in self.shunned
        ):
            needed += [passed.address, passed.before]
            rings.remove(passed.address)
        self.before = self.follows = rings.predecessor(self._address, 0)
        if is_source:
            self.tail = self.before
        elif (before := local.get(self.before)) and before.tail:
            self.tail = before.tail
        if self.aside and self.tail not in ("", self._address):
            end = local.get(self._line[-1] if self._line else self.tail)
            if self._line and not end:
                self._line.clear()
            elif (
                end
                and end.redirect not in ("", self._address, *self._line)
                and len(self._line) < _LONGEST_LINE
            ):
                self._line.append(end.redirect)
            self.follows = self._line[-1] if self._line else self.tail
        return [address for address in (*needed, self.before, self.follows) if address]


def redirect_for(neighbour: Neighbour, members: Collection[Neighbour]) -> str:
    """One uplink feeds one follower. Later ones are sent on to the first, unless that one is slow."""
    if not (neighbour.aside and neighbour.follows):
        return ""
    first = next((n for n in members if n.aside == Aside.LATE and n.follows and not n.complete), neighbour)
    return "" if first is neighbour else first.address
