"""One blob's neighbours: who they are, what they say, and what they are told."""

import logging
import time
from collections.abc import Iterable

from p2pimg.cluster.network import Network
from p2pimg.cluster.ranking import Rings
from p2pimg.oci.chunks import indexes, lowest
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Invalid
from p2pimg.pull.neighbour import Mood, Neighbour, State, to_bits, to_bytes
from p2pimg.pull.stock import Stock, Void
from p2pimg.pull.suspects import Suspects

log = logging.getLogger(__name__)

TICK = 0.25
SILENCE = 16  # ticks
MAX_NEIGHBOURS = 64  # the rings give 6; the rest is room for those that have yet to learn of nearer ones
_KEEP_ALIVE = 4  # ticks
_AVOID_FOR = 20.0
_MAX_AVOIDED = 256
_ENTRIES_AT_ONCE = 64
_TINY = 64 << 10  # not worth an extra hop to spare its holder


class Neighbourhood:
    def __init__(self, network: Network, suspects: Suspects, digest: Digest, stock: Stock, zone: str) -> None:
        self.members: dict[str, Neighbour] = {}
        self.swarm = b""
        self.needs_coordinator = False  # a neighbour was lost, or the lease is free
        self.orphan_until = 0.0
        self._network, self._suspects = network, suspects
        self._digest, self._stock, self._zone = digest, stock, zone
        self._avoided: dict[str, float] = {}
        self._rechoose = False
        self._ticks = 0

    @property
    def held(self) -> int:
        held = 0
        for neighbour in self.members.values():
            held |= neighbour.have
        return held

    def pullers(self) -> list[Neighbour]:
        return [n for n in self.members.values() if n.local and not n.complete]

    def avoided(self) -> list[str]:
        now = time.monotonic()
        self._avoided = {address: until for address, until in self._avoided.items() if now < until}
        return [*self._avoided, *self._suspects.avoided(now)][-_MAX_AVOIDED:]

    def meet(self, neighbours: Iterable[str], sources: Iterable[str]) -> None:
        avoided, sources = self.avoided(), list(sources)
        for neighbour in self.members.values() if sources else ():
            neighbour.pinned = False
        for address in (*neighbours, *sources):
            if address not in avoided and (added := self._add(address)):
                added.pinned |= address in sources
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

    def hear(self, state: State, sender: str) -> None:
        stock, neighbour = self._stock, self.members.get(sender)
        if state.mood == Mood.VOID and state.size == stock.layout.size and not stock.seal:
            stock.fail(
                Void(f"the registry's bytes for {self._digest} do not match that digest", everywhere=True)
            )
        elif state.mood == Mood.BYE:
            if neighbour and neighbour.wanted:
                neighbour.told, neighbour.listed, neighbour.linked = (), 0, False
            elif neighbour:
                del self.members[sender]
        elif state.mood > Mood.BYE:
            if neighbour:
                self.drop(neighbour, "it does not have the blob")
        elif state.size != stock.layout.size or self._shuns(sender) or not (neighbour := self._add(sender)):
            self._network.tell(sender, State(self._digest, state.size, Mood.GONE))
        else:
            self._update(neighbour, state)

    def tick(self) -> None:
        self._ticks += 1
        for neighbour in list(self.members.values()):
            neighbour.silent += 1
            if neighbour.silent > SILENCE or self._network.is_down(neighbour.address):
                self.drop(neighbour, "it does not answer")
            elif self._ticks % _KEEP_ALIVE == 0:
                neighbour.told = ()
                if self._ticks % (2 * _KEEP_ALIVE) == 0:  # entries that it has not confirmed were lost
                    neighbour.listed_before = neighbour.listed = neighbour.listed & ~neighbour.listed_before

    def choose(self) -> None:
        """Keep the nearest on each ring. A node that has everything wants nobody, and only answers."""
        if self._rechoose or self._stock.complete:
            self._rechoose = False
            local = [] if self._stock.complete else [n.address for n in self.members.values() if n.local]
            nearest = Rings(local).neighbours(self._network.address)
            for neighbour in self.members.values():
                neighbour.wanted = not self._stock.complete and (
                    neighbour.pinned or neighbour.address in nearest
                )
        for neighbour in [n for n in self.members.values() if not n.wanted and not n.linked]:
            del self.members[neighbour.address]
            if neighbour.heard or neighbour.told:
                self._network.tell(neighbour.address, State(self._digest, self._stock.layout.size, Mood.BYE))

    def closed_to(self, neighbour: Neighbour) -> int:
        if not neighbour.local or self._stock.layout.size <= _TINY:
            return 0
        return self._stock.scarce & ~neighbour.granted & ~neighbour.have

    def tell(self, wants: int, starving: int) -> None:
        stock, pullers = self._stock, len(self.pullers())
        orphan = time.monotonic() < self.orphan_until
        for n in self.members.values():
            unlisted = lowest(stock.known & ~n.known & ~n.listed, _ENTRIES_AT_ONCE) if n.heard else 0
            closed, alone = self.closed_to(n), not stock.complete and not pullers
            news = (n.wanted, stock.have, closed, wants, starving & n.closed, alone, orphan, stock.seal)
            if unlisted or news != n.told:
                n.told, n.listed = news, n.listed | unlisted
                state = State(
                    self._digest,
                    stock.layout.size,
                    Mood.LINKED if n.wanted else Mood.WILLING,
                    self._zone,
                    self.swarm,
                    to_bytes(stock.known),
                    to_bytes(stock.have),
                    to_bytes(closed),
                    to_bytes(wants),
                    to_bytes(starving & n.closed),
                    alone,
                    orphan,
                    stock.seal,
                    [stock.chunks[index] for index in indexes(unlisted)],
                )
                self._network.tell(n.address, state)

    def leave(self, mood: Mood) -> None:
        for address in self.members:
            self._network.tell(address, State(self._digest, self._stock.layout.size, mood))
        self.members.clear()

    def _shuns(self, address: str) -> bool:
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

    def _update(self, n: Neighbour, state: State) -> None:
        everything = self._stock.layout.all
        self._rechoose |= not n.heard
        self._avoided.pop(n.address, None)
        n.heard, n.silent, n.linked, n.alone = True, 0, state.mood == Mood.LINKED, state.alone
        n.local = state.zone == self._zone
        n.swarms = n.local and bool(self.swarm) and state.swarm == self.swarm and n.repairs < 3
        n.known, n.have = to_bits(state.known) & everything, to_bits(state.have) & everything
        n.closed, n.wants = to_bits(state.closed) & everything, to_bits(state.wants) & everything
        n.starving, n.complete = to_bits(state.starving) & everything, n.have == everything
        self.needs_coordinator |= state.orphan
        self._stock.learn(state.chunks, state.seal)
