"""One blob that this node is pulling, or giving to its neighbours. One loop owns all its state."""

import asyncio
import logging
import time
from dataclasses import dataclass, field

from blake3 import blake3

from p2pimg.cluster.leases import Leave
from p2pimg.compat.pull.chain import Pace
from p2pimg.compat.pull.exchange import Exchange
from p2pimg.compat.pull.neighbour import Mood, State
from p2pimg.compat.pull.neighbourhood import TICK, Neighbourhood
from p2pimg.compat.pull.passing import Passing
from p2pimg.compat.pull.seeker import Seeker
from p2pimg.compat.pull.stock import Stock, Void
from p2pimg.compat.pull.suspects import Suspects
from p2pimg.oci.chunks import Chunk, Layout
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Corrupt, Error, Unavailable
from p2pimg.oci.login import Login
from p2pimg.oci.reference import Repository
from p2pimg.pull.access import Access
from p2pimg.store.blob import Blob
from p2pimg.transfer.parts import Parts
from p2pimg.transfer.tasks import Bell, Metronome, Tasks
from p2pimg.transfer.throttle_probe import ThrottleProbe as Habits
from p2pimg.transfer.turns import Turns

log = logging.getLogger(__name__)

_LINGER = 4  # ticks without a neighbour
_MAX_SOURCES = 8
_TRAILING_FOR = 2.0
_FIRST_CHUNK_WITHIN = 5.0
_CAUGHT_UP_FOR = 2.0


@dataclass
class Community:
    """What all of a node's shares have in common."""

    suspects: Suspects = field(default_factory=Suspects)
    habits: Habits = field(default_factory=Habits)
    pace: Pace = field(default_factory=Pace)
    turns: Turns = field(default_factory=Turns)
    leaving: bool = False
    trailing: tuple[Repository | None, float] = None, 0  # its config came from a peer; and until when
    quick: Metronome = field(default_factory=lambda: Metronome(TICK))
    calm: Metronome = field(default_factory=lambda: Metronome(2 * TICK))

    def trails(self, repository: Repository) -> bool:
        return self.trailing[0] == repository and time.monotonic() < self.trailing[1]


class Share:
    def __init__(self, parts: Parts, community: Community, digest: Digest, size: int) -> None:
        self.parts, self.community, self.digest = parts, community, digest
        self.stock = Stock(Layout.of(size))
        self.around = Neighbourhood(
            parts.network, community.suspects, digest, self.stock, parts.policy.zone, community.pace
        )
        self.tasks = Tasks()
        self.blob: Blob | None = None
        self.sources: list[tuple[Repository, Login]] = []  # in memory only, and only while pulling
        self.repository: Repository | None = None
        self.began = time.time()
        self.seeker = Seeker(self)
        # The first source that the registry served, and its login's age. None if this node is not reading.
        self.first_answer: asyncio.Future[tuple[tuple[Repository, Login], float] | None] = asyncio.Future()
        self._exchange: Exchange | None = None
        self._wake = Bell()
        self._dirty = False
        self.stock.on_change = self._poke

    @property
    def registry(self) -> str:
        return self.repository.registry if self.repository else ""

    @property
    def passing(self) -> Passing | None:
        return self._exchange.passing if self._exchange else None

    def offer(self, access: Access) -> None:
        """A client's logins, to read the registry with if this node gets the lease."""
        self.repository = self.repository or access.repository
        for source in ((access.repository, login) for login in access.logins):
            if source not in self.sources and not self.stock.complete:
                self.sources = [*self.sources[1 - _MAX_SOURCES :], source]

    def hear(self, state: State, sender: str) -> None:
        if self.around.hear(state, sender):
            self._poke()

    def elsewhere(self) -> int:
        """Chunks that the swarm will bring. Far down a chain, many have yet to reach the neighbours."""
        moving = self._exchange.moving(time.monotonic()) if self._exchange else 0
        return self.around.held | self.around.expected | moving

    def could_pass_on_more(self) -> bool:
        """False while the uplink is the limit: then reading faster would get no other node ready sooner."""
        if not self.around.pullers():
            return True
        if not self.stock.scarce:
            return time.time() - self.began > _FIRST_CHUNK_WITHIN
        return time.monotonic() - self.around.caught_up < _CAUGHT_UP_FOR

    def upstream_answered(self, source: tuple[Repository, Login], login_age: float) -> None:
        if not self.first_answer.done():
            self.first_answer.set_result((source, login_age))

    def not_reading(self) -> None:
        if not self.first_answer.done():
            self.first_answer.set_result(None)

    async def run(self) -> None:
        cache, stock = self.parts.cache, self.stock
        try:
            blob = cache.finished(self.digest)
            blob, chunks = (blob, None) if blob else await cache.begin(self.digest, stock.layout.size)
            with cache.using(blob):
                self.blob = blob
                self.tasks.spawn(self._guarded(blob, chunks))
                try:
                    await self._loop()
                finally:
                    if self._exchange:
                        self._exchange.close()
                    await self.tasks.close()
            if stock.void:
                await cache.remove(blob)
            elif stock.damaged:
                cache.spoil(blob)
        except Error as error:
            stock.fail(error)
        finally:
            if not stock.complete:
                stock.fail(Unavailable("the daemon is stopping"))
                self.parts.coordinators.tell(self.digest, Leave(self.digest))
            self.not_reading()
            everywhere = isinstance(stock.failure, Void) and stock.failure.everywhere
            self.around.leave(Mood.VOID if everywhere else Mood.GONE)

    async def _guarded(self, blob: Blob, partial: dict[int, Chunk] | None) -> None:
        try:
            await self._fill(blob, partial)
        except Error as error:
            self.parts.traffic.corrupt["disk"] += isinstance(error, Corrupt) and not self.stock.failure
            log.warning("a pull failed", extra={"digest": self.digest, "error": str(error)})
            self.stock.fail(error)
        except Exception:
            self.stock.fail(Unavailable("an internal error; see the daemon's log"))
            raise

    async def _fill(self, blob: Blob, partial: dict[int, Chunk] | None) -> None:
        stock, swarm = self.stock, self.parts.swarm
        if swarm and stock.layout.count > 1 and not blob.borrowed:
            self.around.swarm = blake3(b"tls" if swarm.tls else b"plain", key=swarm.secret).digest(4)
        stock.restore(await blob.chunks() if partial is None else partial, complete=partial is None)
        self._exchange = Exchange(self.parts, blob, stock, self.around, self.tasks, self.community.turns)
        if partial is not None:
            await self.seeker.run()
            await self.parts.cache.finish(blob, stock.chunks)
            self.sources.clear()
            if self.around.sources.tiny and not stock.scarce:
                self.community.trailing = self.repository, time.monotonic() + _TRAILING_FOR
            stock.finish()
            log.info(
                "pulled",
                extra={"digest": self.digest, "size": blob.size, "seconds": time.time() - self.began},
            )
        self.not_reading()

    async def _loop(self) -> None:
        stock, around, community = self.stock, self.around, self.community
        tick, lonely = int(time.monotonic() / TICK), 0
        while not stock.failure and (lonely < _LINGER or around.members):
            now, exchange = time.monotonic(), self._exchange
            self._dirty = False
            if (due := int(now / TICK + 0.02)) > tick:
                # Ticks that a stalled node has missed don't count, so that it blames no neighbour.
                for number in range(max(tick, due - 2) + 1, due + 1):
                    around.tick(number)
                tick = due
                lonely = lonely + 1 if stock.complete and not around.members else 0
                if exchange and not stock.complete:
                    exchange.watch(now)
                    self.seeker.check_deadline(now)
            around.choose()
            if exchange:
                exchange.fetch(now)
                exchange.seed(now)
            around.tell(now, exchange.coming if exchange else 0, exchange.open if exchange else 0)
            self.seeker.nudge()
            (community.calm if around.is_calm() else community.quick).ring_next(self._wake)
            if self._dirty:
                await asyncio.sleep(0)
            else:
                await self._wake.wait(4 * TICK)

    def _poke(self) -> None:
        self._dirty = True
        self._wake.ring()
