"""Reads from the registry the chunks that no neighbour has, and checks the blob's digest.

It makes one GET, unless the registry turns out to limit each connection. Then it reads in parallel ranges.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from p2pimg.compat.pull.stock import Stock, Void
from p2pimg.oci.chunks import Chunk, indexes, seal_of
from p2pimg.oci.errors import Corrupt, Error, Unavailable, ungrouped
from p2pimg.oci.login import Login
from p2pimg.oci.reference import Repository
from p2pimg.store.blob import Blob
from p2pimg.transfer.parts import Parts
from p2pimg.transfer.throttle_probe import ThrottleProbe as Habits
from p2pimg.transfer.traffic import Inflow
from p2pimg.upstream.client import BlobStream
from p2pimg.upstream.permits import Urgency

log = logging.getLogger(__name__)

RANGES = 4
_SMALL = 16 << 20
_RANGE_SECONDS = 2.0
_SWARM_PATIENCE = 2.0
_SWARM_SILENCE = 6.0


class Reader:
    def __init__(
        self,
        parts: Parts,
        habits: Habits,
        blob: Blob,
        stock: Stock,
        source: tuple[Repository, Login],
        elsewhere: Callable[[], int],
        on_answer: Callable[[float], None],
        worth_widening: Callable[[], bool] = lambda: True,
    ) -> None:
        """`elsewhere` gives the chunks that the swarm will bring. `on_answer` gets the login's age."""
        self._parts, self._habits, self._blob, self._stock = parts, habits, blob, stock
        self._source, self._elsewhere, self._on_answer = source, elsewhere, on_answer
        self._layout, self._worth_widening = stock.layout, worth_widening
        self._inflows: list[Inflow] = []
        self._closed_total = self._closed_reads = 0
        self._claimed = 0  # by ranges with an end; the first GET claims only the chunk it is on
        self._held_back: Chunk | None = None
        self._swarm_too_slow = False
        self._range_length = 0  # in chunks, once reading in parallel

    @property
    def total(self) -> int:
        return self._closed_total + sum(inflow.total for inflow in self._inflows)

    @property
    def reads(self) -> int:
        return self._closed_reads + sum(inflow.reads for inflow in self._inflows)

    @property
    def streaming(self) -> bool:
        return bool(self._inflows)

    def unread(self) -> int:
        held_back = 1 << self._layout.last if self._held_back else 0
        elsewhere = 0 if self._swarm_too_slow else self._elsewhere()
        return self._layout.all & ~(self._stock.have | self._claimed | held_back | elsewhere)

    async def run(self) -> None:
        with ungrouped(Error):
            async with asyncio.TaskGroup() as tasks:
                helpers = [tasks.create_task(self._verify()), tasks.create_task(self._widen())]
                await self._read_all()
                for helper in helpers:
                    helper.cancel()

    async def _read_all(self) -> None:
        urgency = Urgency.SMALL if self._layout.size <= _SMALL else Urgency.BULK
        traffic, reached, lagging_since = self._parts.traffic, 0.0, None
        began = time.monotonic()
        while self._stock.have != self._layout.all:
            if run := self._next_run():
                async with self._habits.turns.at(str(self._source[0]), self._layout.size):
                    await self._read(run, urgency, claim=bool(self._range_length))
                reached, lagging_since = max(reached, traffic.rate), None
            else:
                await self._stock.bell.wait(0.25)
                # What is left may lie only with a slow predecessor. Then a second copy is the lesser cost.
                now = time.monotonic()
                lagging_since = (lagging_since or now) if traffic.rate < reached / 4 else None
                self._swarm_too_slow |= now - (lagging_since or now) > _SWARM_PATIENCE
                # Or with nobody: nodes that lost their source may be waiting for each other in a circle.
                self._swarm_too_slow |= now - max(began, self._stock.progressed) > _SWARM_SILENCE

    def _next_run(self) -> range:
        unread = self.unread()
        if not unread:
            return range(0)
        first = next(indexes(unread))
        length = next(indexes((unread >> first) + 1))  # the carry stops at the first gap
        return range(first, first + min(length, self._range_length or length))

    async def _read(self, run: range, urgency: Urgency, *, claim: bool) -> None:
        layout, repository = self._layout, self._source[0]
        mine = ((1 << len(run)) - 1) << run.start if claim else 0
        self._claimed |= mine
        try:
            async with self._open(layout.offset(run.start), layout.offset(run.stop), urgency) as stream:
                if stream.size != layout.size:
                    raise Unavailable(
                        f"{repository} gives {stream.size} bytes for {self._blob.digest}, not {layout.size}"
                    )
                self._on_answer(stream.login_age)
                inflow = Inflow(stream.read, self._parts.traffic, "upstream")
                with self._counting(inflow):
                    for index in run:
                        if (
                            not claim
                            and index > run.start
                            and (self._range_length or not self.unread() >> index & 1)
                        ):
                            return
                        mine |= 1 << index
                        self._claimed |= mine
                        await self._cut(index, inflow)
                    await stream.read()  # its end, so that the connection is kept
        finally:
            self._claimed &= ~mine

    @contextmanager
    def _counting(self, inflow: Inflow) -> Iterator[None]:
        self._inflows.append(inflow)
        try:
            yield
        finally:
            self._inflows.remove(inflow)
            self._closed_total += inflow.total
            self._closed_reads += inflow.reads

    async def _cut(self, index: int, inflow: Inflow) -> None:
        stock = self._stock

        async def read(limit: int) -> bytes:
            part = await inflow.read(limit)
            stock.progressed = time.monotonic()
            return part

        try:
            chunk = await self._blob.write(index, read, stock.chunks.get(index))
        except Corrupt:
            raise self._void(everywhere=not stock.seal) from None
        if index == self._layout.last and index not in stock.chunks:
            self._held_back = chunk
            stock.bell.ring()
        else:
            await self._blob.note(chunk)
            stock.add(chunk, scarce=True)

    async def _verify(self) -> None:
        """Follows the chunks in order, wherever they came from, and releases the last if all is well."""
        stock, hasher = self._stock, self._blob.digest.hasher()
        for index in range(self._layout.count):
            while not (stock.have >> index & 1 or (index == self._layout.last and self._held_back)):
                await stock.bell.wait(1)
            chunk = stock.chunks[index] if stock.have >> index & 1 else self._held_back
            assert chunk
            await self._blob.check(chunk, hasher.update)
        if hasher.hexdigest() != self._blob.digest.hex:
            raise self._void(everywhere=True)
        assert chunk
        stock.seal = seal_of(stock.chunks | {chunk.index: chunk})
        stock.add(chunk, scarce=True)

    def _void(self, *, everywhere: bool) -> Void:
        self._parts.traffic.corrupt["upstream"] += 1
        return Void(
            f"{self._source[0]} sent bytes that do not match {self._blob.digest}", everywhere=everywhere
        )

    async def _widen(self) -> None:
        registry = self._source[0].registry
        rate = None
        while not rate:
            await asyncio.sleep(0.25)
            remaining = self.unread().bit_count() * self._layout.chunk_size
            if self._inflows and remaining:
                first, sample = self._inflows[0], self._read_sample
                rate = await self._habits.limit_of(registry, first, remaining, sample, self._worth_widening)
        log.info("reading in parallel ranges", extra={"digest": self._blob.digest, "registry": registry})
        self._range_length = max(1, int(rate * _RANGE_SECONDS / self._layout.chunk_size))
        await asyncio.gather(*(self._read_spare() for _ in range(RANGES - 1)))

    @asynccontextmanager
    async def _read_sample(self, length: int) -> AsyncIterator[Inflow]:
        async with self._open(0, length, Urgency.SPARE) as stream:
            yield Inflow(stream.read, self._parts.traffic, "upstream")

    def _open(self, start: int, stop: int, urgency: Urgency) -> BlobStream:
        return self._parts.upstreams.open_blob(
            self._source[0],
            self._blob.digest,
            self._source[1],
            start=start,
            stop=stop if stop < self._layout.size else None,
            urgency=urgency,
            likely_size=self._layout.size,
            max_token_age=self._parts.policy.max_token_age,
        )

    async def _read_spare(self) -> None:
        while run := self._next_run():
            try:
                await self._read(run, Urgency.SPARE, claim=True)
            except Void:
                raise
            except Error:
                await asyncio.sleep(2)  # the first connection reports whatever is really wrong
