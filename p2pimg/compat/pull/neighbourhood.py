"""One blob's neighbours: who they are, what they say, and what they are told."""

import functools
import logging
import math
import time
from collections.abc import Iterable
from typing import NamedTuple

from p2pimg.cluster.network import Network
from p2pimg.cluster.ranking import Rings
from p2pimg.compat.pull.chain import Chain, Pace, redirect_for
from p2pimg.compat.pull.duties import Duty
from p2pimg.compat.pull.grants import BACKED_UP, Grants
from p2pimg.compat.pull.neighbour import Aside, Mood, Neighbour, State, to_bits, to_bytes
from p2pimg.compat.pull.sources import BEHIND, LARGE_SWARM, QUIET, Invitations, Sources
from p2pimg.compat.pull.stock import Stock, Void
from p2pimg.compat.pull.suspects import Suspects
from p2pimg.oci.chunks import TINY_BLOB, indexes, lowest
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Invalid

log = logging.getLogger(__name__)

TICK = 0.25
SILENCE = 16  # ticks
STALLED_AFTER = 1.5
MAX_NEIGHBOURS = 64  # the rings give 6; the rest is room for those that have yet to learn of nearer ones
_KEEP_ALIVE = 4  # ticks
_REST = 8  # ticks more, between neighbours that are only each other's reserve
_AVOID_FOR = 20.0
_MAX_AVOIDED = 256
_ENTRIES_AT_ONCE = 64


class _Stance(NamedTuple):
    """The fields of a State that depend on who gets it, and whose change can't wait."""

    follows: bool
    eager: bool
    invites: bool
    orphan: bool
    shuns: int
    redirect: str


class Neighbourhood:
    def __init__(
        self,
        network: Network,
        suspects: Suspects,
        digest: Digest,
        stock: Stock,
        zone: str,
        pace: Pace | None = None,
    ) -> None:
        self.members: dict[str, Neighbour] = {}
        self.sources = Sources(network.address, stock.layout.count)
        self.sources.tiny = stock.layout.size <= TINY_BLOB
        self.swarm = b""
        self.needs_coordinator = False  # a neighbour was lost, or the lease is free
        self.orphan_until = 0.0
        self.caught_up = -math.inf  # when the neighbours last held all that this node has read
        self._network, self._suspects = network, suspects
        self._digest, self._stock, self._zone = digest, stock, zone
        self._avoided: dict[str, float] = {}
        self._invitations, self._grants = Invitations(), Grants()
        self.pace = pace or Pace()
        self._chain = Chain(network.address, self.pace)
        self.sources.elsewhere = functools.partial(self.pace.duties.takes_from, digest)
        self._nearest: list[str] = []
        self._role: tuple[object, ...] = ()
        self._standing: tuple[object, ...] = ()
        self._moved = False  # since the neighbours were last told
        self._rechoose = self._rearrange = self._is_source = False

    @property
    def held(self) -> int:
        held = 0
        for neighbour in self.members.values():
            held |= neighbour.have
        return held

    @property
    def expected(self) -> int:
        """While chunks still reach the predecessor, all that have been cut may be on their way."""
        before = self.sources.predecessor
        return self._stock.known if before and before.coming and before.silent < QUIET else 0

    @property
    def aside(self) -> bool:
        return bool(self._chain.aside)

    def is_calm(self) -> bool:
        """Chunks flow down the chain, and nothing waits for the clock."""
        waiting = self.sources.needy or self.needs_coordinator or self._stock.scarce or self._stock.complete
        return not waiting

    def pullers(self) -> list[Neighbour]:
        return [n for n in self.members.values() if n.local and not n.complete]

    def avoided(self) -> list[str]:
        now = time.monotonic()
        self._avoided = {address: until for address, until in self._avoided.items() if now < until}
        return [*self._avoided, *self._suspects.avoided(now)][-_MAX_AVOIDED:]

    def is_overdue(self, idle: float, since_asking: float) -> bool:
        """Whether to ask the coordinator again. In a large swarm someone else will soon ask anyway."""
        if idle <= STALLED_AFTER or since_asking <= min(1 + self.sources.pullers / 250, 10):
            return False
        return min(idle, since_asking) > self._patience() / 4

    def wants_holders(self, idle: float) -> bool:
        """Whether a node that has had nothing for `idle` seconds should go past its neighbours."""
        return idle > self._patience()

    def _patience(self) -> float:
        return (not self.avoided() and self.sources.patience()) or STALLED_AFTER

    def meet(self, neighbours: Iterable[str], sources: Iterable[str], pullers: int = 0) -> None:
        self.sources.large |= pullers > LARGE_SWARM
        self.sources.pullers = pullers or self.sources.pullers
        avoided, neighbours, sources = self.avoided(), list(neighbours), list(sources)
        for neighbour in self.members.values() if sources else ():
            neighbour.pinned &= not (neighbour.local or neighbour.load)
        for address in (*neighbours, *sources):
            if address not in avoided and (added := self._add(address)):
                added.pinned |= address in sources
                added.local &= added.heard or address in neighbours  # a source may be in another zone
        self._rechoose = True

    def drop(self, neighbour: Neighbour, why: str) -> None:
        if self.members.pop(neighbour.address, None):
            log.debug(
                "lost a neighbour", extra={"digest": self._digest, "peer": neighbour.address, "why": why}
            )
            self._avoided[neighbour.address] = time.monotonic() + _AVOID_FOR
            self._rechoose = self.needs_coordinator = True

    def blame(self, neighbour: Neighbour) -> None:
        log.warning("a peer sent a corrupt chunk", extra={"digest": self._digest, "peer": neighbour.address})
        self._suspects.strike(time.monotonic(), neighbour.address)
        if neighbour.address in self._suspects.avoided(time.monotonic()):
            self.drop(neighbour, "it keeps sending corrupt chunks")

    def hear(self, state: State, sender: str) -> bool:
        """False if the news can wait for the next tick."""
        stock, neighbour = self._stock, self.members.get(sender)
        if state.mood == Mood.VOID and state.size == stock.layout.size and not stock.seal:
            stock.fail(
                Void(f"the registry's bytes for {self._digest} do not match that digest", everywhere=True)
            )
        elif state.mood == Mood.BYE:
            if neighbour and (neighbour.wanted or neighbour.taking):
                neighbour.told, neighbour.listed, neighbour.linked = (), 0, False
                self._moved = True
            elif neighbour:
                del self.members[sender]
        elif state.mood > Mood.BYE:
            if neighbour:
                self.drop(neighbour, "it does not have the blob")
        elif (
            state.size != stock.layout.size or self._distrusts(sender) or not (neighbour := self._add(sender))
        ):
            self._network.tell(sender, State(self._digest, state.size, Mood.GONE))
        else:
            return self._update(neighbour, state)
        return True

    def tick(self, number: int) -> None:
        """`number` is the same for all of a node's blobs, so that their news leaves in one message."""
        self._rearrange |= number % _KEEP_ALIVE == 0 or self.pace.has_verdict(time.monotonic())
        for n in list(self.members.values()):
            n.silent += 1
            if n.silent > SILENCE or self._network.is_down(n.address):
                self.drop(n, "it does not answer")
            n.untold += 1
            n.due |= number % 2 == 0 and self._is_due(n, number)
            if number % (2 * _KEEP_ALIVE + _REST) == 0:  # entries that it has not confirmed were lost
                n.listed_before = n.listed = n.listed & ~n.listed_before

    def _is_due(self, n: Neighbour, number: int) -> bool:
        progress = (self._stock.have & ~n.told_have).bit_count()
        if n.follows or n.takes or n.taking or n is self.sources.predecessor:
            return progress > 0 or n.untold >= _KEEP_ALIVE - 1
        period = _KEEP_ALIVE + (n.told_rests if progress < BEHIND else 0)
        return number % period == 0

    def choose(self) -> None:
        """Keep the nearest on each ring. A node that has everything wants nobody, and only answers."""
        stock, now = self._stock, time.monotonic()
        if stock.layout.count > 1 and not self.sources.large:
            self._chain.watch(now, stock.have, stock.scarce, self.sources.predecessor)
        if self._rechoose:
            rings = Rings(n.address for n in self.members.values() if n.local)
            self._nearest = rings.neighbours(self._network.address)
        # The newest chunk that a node holds shows whether it is a source now.
        is_source = bool(stock.scarce and stock.scarce.bit_length() == stock.have.bit_length())
        role = is_source, stock.complete, self.sources.large, len(self._chain.shunned)
        if self._rechoose or self._rearrange or role != self._role:
            self._rechoose = self._rearrange = False
            self._role, self._is_source = role, is_source
            self._take_place(now)
        for n in list(self.members.values()):
            if (stock.complete or not (n.wanted or n.taking)) and not n.linked:
                del self.members[n.address]
                if n.heard or n.told:
                    self._network.tell(n.address, State(self._digest, stock.layout.size, Mood.BYE))

    def _take_place(self, now: float) -> None:
        stock, chain, sources, members = self._stock, self._chain, self.sources, self.members
        self._moved = True
        needed = chain.arrange(now, members.values(), is_source=self._is_source, large=sources.large)
        if stock.complete:
            sources.predecessor = None
            for n in members.values():
                n.wanted = False
            return
        foreign_tails = [n.tail for n in members.values() if n.pinned and not n.local and n.tail]
        for address in (*needed, *foreign_tails):
            new = address not in members and address not in self.avoided()
            if new and (added := self._add(address)) and address in foreign_tails:
                added.pinned, added.local = True, False
        for n in members.values():
            n.wanted = n.pinned or n.address in self._nearest or n.address in needed
        follows = members.get(chain.follows) or members.get(chain.before)
        if follows is not sources.predecessor and not sources.large:
            details = {"digest": self._digest, "after": chain.follows, "aside": bool(chain.aside)}
            log.debug("a new place in the chain", extra=details)
        sources.predecessor = follows
        passed_by = [n for n in members.values() if n.address in needed and n is not follows]
        sources.passed_by = [] if chain.aside else passed_by

    def tell(self, now: float, coming: int, live: int) -> None:
        """News goes at once to those who wait for it, and to the others with their keep-alive."""
        stock, chain, members, duties = self._stock, self._chain, self.members.values(), self.pace.duties
        scarce = 0 if self.sources.tiny else stock.scarce
        loads = {n.address: load for n in members if (load := _load_of(n, stock.have))}
        if scarce:
            self._place_scarce(now, scarce)
        duties.note(self._digest, Duty(loads, [n.address for n in members if n.taking], self._grants.placing))
        if self.sources.large and stock.layout.count > 1 and duties.placing() > BACKED_UP:
            scarce = stock.have | live  # so that no neighbour takes what it can get elsewhere
        standing = self._invitations.guest, self.sources.needy, self.orphan_until > now
        all_concerned = self._moved or standing != self._standing or self.orphan_until > now
        self._moved, self._standing = False, standing
        for n in members:
            if not (all_concerned or n.due or n.involved or n is self._invitations.guest):
                continue
            stance = self._stance(now, n)
            for_follower = n.follows and (chain.before, chain.tail, stock.layout.count == 1 and coming)
            idle = n.allows_rest and not (n.involved or stance.eager or stance.invites or scarce)
            rests = _REST if idle else 0
            n.due |= rests < n.told_rests
            urgent = (stance, n.wanted, stock.complete, chain.aside, for_follower, n.granted)
            offer = stock.have | live if n.swarms else stock.have
            unknown = stock.known & ~n.known & ~n.listed if n.heard else 0
            unlisted = lowest(unknown, _ENTRIES_AT_ONCE) | unknown & n.granted
            awaited = (n.eager or stance.invites) and (unlisted or offer & ~n.told_offer & ~n.have)
            opened = live & ~n.told_live & ~n.have & (-1 if n.follows else n.asks)
            if not (n.due or urgent != n.told or awaited or opened or n.asking & ~n.told_taking):
                continue
            n.due, n.told, n.listed = False, urgent, n.listed | unlisted
            n.untold, n.told_have, n.told_rests = 0, stock.have, rests
            if stance.eager:  # it will rest no longer
                n.silent = max(n.silent, 0)
            n.told_offer, n.told_live, n.told_taking = offer, live, n.taking
            load = sum(loads.values()) - loads.get(n.address, 0)
            load = load or int(n.local and duties.serves(self._digest, n.address))
            state = State(
                self._digest,
                stock.layout.size,
                Mood.LINKED if n.wanted or n.taking else Mood.WILLING,
                self._zone,
                self.swarm,
                known=to_bytes(stock.known),
                have=to_bytes(stock.have),
                scarce=to_bytes(scarce),
                coming=to_bytes(coming),
                live=to_bytes(live),
                takes=to_bytes(n.taking),
                asks=to_bytes(n.asking),
                load=0 if self.pace.idle() else load,
                rate=int(self.pace.rate()),
                seal=stock.seal,
                chunks=[stock.chunks[index] for index in indexes(unlisted)],
                aside=chain.aside,
                before=chain.before,
                tail=chain.tail,
                large=self.sources.large,
                allows_rest=True,
                grants=to_bytes(n.granted),
                rests=to_bytes(rests),
                **stance._asdict(),
            )
            self._network.tell(n.address, state)

    def _place_scarce(self, now: float, scarce: int) -> None:
        members, duties = self.members.values(), self.pace.duties
        if self.sources.large and self._stock.layout.count > 1:
            self._grants.decide(now, scarce, members, busy=bool(duties.placing(self._digest)))
            self._moved = True
            if any(n.allows_rest for n in self.pullers()):
                self._invitations.guest = None
                return
        self._invitations.decide(now, scarce, members, busy=duties.serves(self._digest))

    def _stance(self, now: float, n: Neighbour) -> _Stance:
        before, shuns = n is self.sources.predecessor, self._chain.shunned.get(n.address, Aside.NO)
        return _Stance(
            follows=before and bool(n.taking or not self._is_source),
            eager=n.wanted and bool(before or shuns or self.sources.needy or n.pinned),
            invites=n is self._invitations.guest,
            # The follower hears first, since it has the most of what this node has read.
            orphan=0 < self.orphan_until - now < (math.inf if n.follows else TICK),
            shuns=shuns,
            redirect=redirect_for(n, self.members.values()),
        )

    def leave(self, mood: Mood) -> None:
        for address in self.members:
            self._network.tell(address, State(self._digest, self._stock.layout.size, mood))
        self.members.clear()
        self.pace.duties.note(self._digest, Duty())

    def _distrusts(self, address: str) -> bool:
        """Only a node that is still pulling has anything to fear from a neighbour."""
        new = address not in self.members and not self._stock.complete
        return new and address in self._suspects.avoided(time.monotonic())

    def _add(self, address: str) -> Neighbour | None:
        if (
            address not in self.members
            and address not in self._network.own
            and len(self.members) < MAX_NEIGHBOURS
        ):
            try:
                self.members[address] = Neighbour(address)
            except Invalid:
                return None
            self._rechoose = True
        return self.members.get(address)

    def _update(self, n: Neighbour, state: State) -> bool:
        everything, sources = self._stock.layout.all, self.sources
        wishes, takes = (n.heard, n.linked, n.follows, n.eager, n.invites, n.complete), n.takes
        self._rechoose |= not n.heard
        n.due |= not n.heard
        self._avoided.pop(n.address, None)
        n.heard, n.linked = True, state.mood == Mood.LINKED
        n.silent, n.allows_rest = -min(to_bits(state.rests), _REST), state.allows_rest
        n.local = state.zone == self._zone
        n.swarms = n.local and bool(self.swarm) and state.swarm == self.swarm and n.repairs < 3
        sets = (state.known, state.have, state.scarce, state.coming, state.live, state.takes)
        n.known, n.have, n.scarce, n.coming, n.live, n.takes = (to_bits(bits) & everything for bits in sets)
        n.follows, n.eager, n.invites = state.follows, state.eager, state.invites
        n.load, n.rate, n.complete = state.load, state.rate, n.have == everything
        place = state.shuns, state.aside, state.before, state.tail, state.redirect
        self._rearrange |= place != (n.shuns, n.aside, n.before, n.tail, n.redirect)
        n.shuns, n.aside, n.before, n.tail, n.redirect = place
        n.grants = to_bits(state.grants) & n.have
        n.asks = to_bits(state.asks) & n.takes
        self.needs_coordinator |= state.orphan
        self.sources.large |= state.large and n.local
        self._stock.learn(state.chunks, state.seal)
        if self._stock.scarce and not self._stock.scarce & ~self.held:
            self.caught_up = time.monotonic()
        supplies = sources.needy or n is sources.predecessor or n.pinned or n in sources.passed_by
        changed = wishes != (True, n.linked, n.follows, n.eager, n.invites, n.complete)
        self._moved |= changed
        waiting = n.takes & ~takes or n.asks or n.asking
        return bool(supplies or changed or waiting or state.orphan or self._rearrange)


def _load_of(n: Neighbour, have: int) -> int:
    """A follower counts even when it is up to date, since it needs the whole uplink to stay so."""
    return 1 + (have & ~n.have).bit_count() if n.follows and not n.complete else (n.takes & have).bit_count()
