"""Which neighbour each chunk comes from. No I/O: the daemon and the simulator run the same rules.

When every link is as fast as the next, each node must upload just what it downloads. A chain does that
exactly, with one connection per chunk and no piece sent twice. The other neighbours mend its weaknesses.

1. A node takes each chunk from its predecessor on the first ring, piece by piece as it arrives there.
2. It turns to the least loaded of the others when its predecessor is silent. When that is merely slow or
   behind, it takes only from those with an uplink to spare: the rest would pass the delay to their followers.
3. A large swarm's chain would be too long, and too often broken. There a node takes one chunk at a time from
   every neighbour: if it can, a whole one that the others lack. Slow ones are simply asked less often.
   A source's own chunks go where it grants them; see `grants`.
4. In a chain they are left to its follower, so it uploads one copy. It invites one more neighbour while
   that one gets ahead of the follower, and tries this now and then in case the follower is slow.
5. A node that has had nothing for a while takes from anyone. That delays all who follow the giver, so it
   waits longer in a long chain, and while other blobs keep its predecessor busy.
6. A small blob has no torrent, but goes down a chain as it arrives too. In a large swarm it can't, so there
   a node that its predecessor keeps waiting soon takes it from anyone.
"""

import random
from collections.abc import Callable, Collection, Iterator

from p2pimg.compat.pull.neighbour import Aside, Neighbour
from p2pimg.oci.chunks import indexes, lowest

BLOBS_PER_SOURCE = 2  # in a large swarm. More would only make each chunk slower
WINDOW = 24  # a node fetches only among the lowest chunks that it lacks
PER_SOURCE = 16
BACKLOG = 3  # of those, how many the source may already hold in full
BEHIND = 6  # chunks by which one node must trail another for it to matter
LARGE_SWARM = 64
ADRIFT_AFTER = 3.0
HOP_PATIENCE = 0.1  # more, for each node that a chunk may have to pass
BUSY_PATIENCE = 4  # times more
_BUSY = 50_000  # bytes per second
SMALL_BLOB_PATIENCE = 0.3
QUIET = 6  # ticks without a word, after which a neighbour gets no new requests
AHEAD = 3
FIRST_TRIAL = 2.0
_RARER = 10  # each trial sends about two chunks twice. A follower that slows down sharply brings one on early


class Sources:
    def __init__(self, address: str, count: int) -> None:
        self.predecessor: Neighbour | None = None
        self.large = False
        self.wary = 0  # chunks begun in vain. Taken as they arrive, they might go round in a circle
        self.elsewhere: Callable[[str], int] = lambda address: 0  # other blobs being taken from a node
        self.pullers = 0  # as the coordinator last said
        self.passed_by: list[Neighbour] = []  # would be the predecessor, had one of us not stepped aside
        self.needy = False
        self.tiny = False  # it costs no uplink anything to speak of, so any neighbour will do
        self._small = count == 1
        self._dice = random.Random(address)
        self._waiting_since: float | None = None
        self._passed_over_since: float | None = None
        self._followed_have, self._followed_moved = 0, 0.0

    @property
    def is_passed_on(self) -> bool:
        """Whether this is a small blob that goes down a chain as it arrives."""
        return self._small and not (self.tiny or self.large)

    def passes_on(self, n: Neighbour) -> bool:
        return self.is_passed_on and n is self.predecessor and n.local and bool(n.live & ~self.wary)

    def choose(
        self, now: float, known: int, have: int, coming: int, neighbours: Collection[Neighbour]
    ) -> Iterator[tuple[int, Neighbour]]:
        """The downloads to start. The caller adds each to its source's `taking` before the next."""
        awake = [n for n in neighbours if n.heard and n.silent < QUIET]
        before = self.predecessor if self.predecessor in awake else None
        offered = common = 0
        for n in awake:
            offered |= n.offer
            common |= n.offer & ~n.scarce
        unstarted = lowest(known & ~have, WINDOW) & ~coming
        adrift = self._is_adrift(now, before, waiting=bool(unstarted & offered) and not coming)
        if self.large and not self._small:
            self.needy = True
            # A chunk that is nowhere near must not keep the window from moving on.
            unstarted = lowest(known & ~have & (common | coming), WINDOW) & ~coming | unstarted
            yield from self._from_all(unstarted, known & ~have & ~coming, awake, adrift=adrift)
            return
        if unstarted and before and self.passes_on(before):
            yield 0, before
            return
        lost = self.predecessor is None or (self.predecessor.heard and not before)
        slow = bool(before and (before.have & ~have).bit_count() >= BEHIND)
        passed_over = self._small and unstarted & common and not (before and before.coming)
        self._passed_over_since = (self._passed_over_since or now) if passed_over else None
        lost = lost or now - (self._passed_over_since or now) > self._small_patience(before) or self.tiny
        ahead = [n for n in awake if before and _is_spare(n) and _leads(n, before, have)]
        self.needy = self._small or lost or adrift or slow or bool(ahead)
        others_may_give = self.needy or self.passed_by or any(n.pinned or n.invites for n in awake)
        for index in indexes(unstarted & (offered if others_may_give or not before else before.offer)):
            bit = 1 << index
            ready = [n for n in awake if n.offer & bit and _has_room(n)]
            leaders = [n for n in ahead if n in ready and not n.scarce & bit]
            if before and before in ready and (before.have & bit or not leaders):
                source: Neighbour | None = before
            else:
                others = [
                    n for n in ready if adrift or self._may_take(n, bit, lost or (slow and _is_spare(n)))
                ]
                source = min(leaders or others, key=_burden, default=None)
            if source:
                coming |= bit
                yield index, source

    def _from_all(
        self, unstarted: int, wanted: int, awake: list[Neighbour], *, adrift: bool
    ) -> Iterator[tuple[int, Neighbour]]:
        for n in awake:
            for index in indexes(n.grants & wanted):
                unstarted, wanted = unstarted & ~(1 << index), wanted & ~(1 << index)
                yield index, n
        begun = any(n.taking for n in awake)  # so that no blob is shut out by the others
        for n in awake:
            # Nobody else has what a source holds, so there must be no pause between its chunks.
            is_source = n.pinned or (n is self.predecessor and n.scarce and not n.allows_rest)
            if not is_source and (n.taking or (begun and self.elsewhere(n.address) >= BLOBS_PER_SOURCE)):
                continue
            allowed = unstarted & (n.have | n.offer & ~self.wary)
            if not (is_source or adrift or n.invites or n in self.passed_by):
                allowed &= ~n.scarce if n.local else 0
            while allowed and (_has_room(n) if is_source else not n.taking):
                index = self._dice.choice(list(indexes(_rarest(allowed & n.have or allowed, n, awake))))
                allowed, unstarted = allowed & ~(1 << index), unstarted & ~(1 << index)
                begun = True
                yield index, n

    def is_overtaken(self, index: int, have: int) -> bool:
        """A sign of trouble in a chain, where chunks arrive in order."""
        return not self.large and (have >> index).bit_count() >= BEHIND

    def second_source(
        self, index: int, neighbours: Collection[Neighbour], *, desperate: bool
    ) -> Neighbour | None:
        """For a chunk whose source is not delivering. Only in despair is that one chosen again."""
        bit = 1 << index
        holders = [n for n in neighbours if n.have & bit and n.silent < QUIET]
        if not desperate:
            holders = [n for n in holders if not n.taking & bit and (n is self.predecessor or _is_spare(n))]
        return min(
            holders,
            key=lambda n: (n.taking & bit, n is not self.predecessor, n.scarce & bit, _burden(n)),
            default=None,
        )

    def _may_take(self, n: Neighbour, bit: int, predecessor_failing: bool) -> bool:
        if n.pinned and not (self.predecessor and self.predecessor.coming & bit):
            return n.local or not n.load  # another zone feeds this one from the end of its chain
        if n.scarce & bit:
            return (n.invites and n.taking.bit_count() < 2) or n in self.passed_by
        return predecessor_failing

    def patience(self) -> float | None:
        """How long a sound chain may bring nothing. None if this node is not in one."""
        before = self.predecessor
        if self.large or not before or not before.heard or before.silent >= QUIET:
            return None
        return (ADRIFT_AFTER + HOP_PATIENCE * self.pullers) * (BUSY_PATIENCE if before.rate > _BUSY else 1)

    def _small_patience(self, before: Neighbour | None) -> float:
        busy = self.is_passed_on and not self.wary and before and before.rate > _BUSY
        return SMALL_BLOB_PATIENCE + (HOP_PATIENCE * self.pullers if busy else 0)

    def _is_adrift(self, now: float, before: Neighbour | None, *, waiting: bool) -> bool:
        patience = self.patience() or ADRIFT_AFTER
        if before and before.have != self._followed_have:
            self._followed_have, self._followed_moved = before.have, now
        # Once adrift, a node stays so until its predecessor shows signs of life.
        stuck = self._waiting_since and now - max(self._waiting_since, self._followed_moved) > patience
        if not stuck:
            self._waiting_since = (self._waiting_since or now) if waiting else None
        return now - (self._waiting_since or now) > patience


def _rarest(chunks: int, source: Neighbour, neighbours: list[Neighbour]) -> int:
    once = twice = thrice = 0
    for n in neighbours if chunks.bit_count() > 1 else ():
        theirs = 0 if n is source else n.have | n.coming
        once, twice, thrice = once | theirs, twice | once & theirs, thrice | twice & theirs
    return chunks & ~once or chunks & ~twice or chunks & ~thrice or chunks


def _is_spare(n: Neighbour) -> bool:
    return not n.load and n.aside != Aside.SLOW


def _leads(n: Neighbour, predecessor: Neighbour, have: int) -> bool:
    return n.local and (n.have & ~n.scarce & ~predecessor.have & ~have).bit_count() >= BEHIND


def _has_room(n: Neighbour) -> bool:
    return n.taking.bit_count() < PER_SOURCE and (n.taking & n.have).bit_count() < BACKLOG


def _burden(n: Neighbour) -> tuple[bool, int, int]:
    return not n.local, n.aside, 2 * n.taking.bit_count() + n.load


class Invitations:
    """A source's side of rule 4."""

    def __init__(self) -> None:
        self.guest: Neighbour | None = None
        self._backlog_since: float | None = None
        self._count_then = 0
        self._interval = FIRST_TRIAL
        self._trial_until = self._followed_until = 0.0
        self._best_rate = 0.0

    def decide(self, now: float, scarce: int, neighbours: Collection[Neighbour], busy: bool = False) -> None:
        """`busy`: other blobs need the uplink."""
        pullers = [n for n in neighbours if n.local and n.heard and not n.complete and n.silent < QUIET]
        others = [n for n in pullers if not n.follows]
        if len(others) < len(pullers):
            self._followed_until = now + ADRIFT_AFTER
        if not scarce or not others:
            self.guest = None
            return
        best = max(others, key=lambda n: (n.have.bit_count(), n is self.guest))
        follower = max((n for n in pullers if n.follows), key=lambda n: n.have.bit_count(), default=None)
        if not follower:
            # One that has not spoken yet may be the follower, and one that has finished is passing it on.
            served = (busy and bool(self._followed_until)) or now < self._followed_until
            served = served or any(not n.heard for n in neighbours)
            self.guest = None if served else self.guest if self.guest in others else best
        elif (best.have & ~follower.have).bit_count() >= AHEAD or self._trial_is_due(now, scarce, follower):
            self.guest = best
        elif now >= self._trial_until:
            self.guest = None

    def _trial_is_due(self, now: float, scarce: int, follower: Neighbour) -> bool:
        count = follower.have.bit_count()
        if (scarce & ~follower.have).bit_count() <= 2 * BACKLOG:
            self._backlog_since = None
            return False
        if self._backlog_since is None:
            self._backlog_since, self._count_then = now, count
        waited = now - self._backlog_since
        rate = (count - self._count_then + 1) / max(waited, FIRST_TRIAL)
        if waited < (FIRST_TRIAL if rate < self._best_rate / 3 else self._interval):
            return False
        self._trial_until = now + min(1 / rate, FIRST_TRIAL)
        self._best_rate = rate
        self._interval *= _RARER
        self._backlog_since = None
        return True
