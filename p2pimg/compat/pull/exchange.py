"""Moves one blob's chunks between this node and its neighbours.

The swarm carries them wherever it can. HTTP carries small blobs, chunks from containerd's files or from
another zone, and the repair of a chunk that the swarm has stopped delivering.
"""

import asyncio
import logging
import time
from dataclasses import dataclass

from p2pimg.compat.pull.direct import SILENCE, chunk_from
from p2pimg.compat.pull.neighbour import Neighbour
from p2pimg.compat.pull.neighbourhood import Neighbourhood
from p2pimg.compat.pull.passing import Passing
from p2pimg.compat.pull.remedies import REPAIR_AFTER as REPAIR_AFTER
from p2pimg.compat.pull.remedies import REPAIR_PATIENTLY_AFTER as REPAIR_PATIENTLY_AFTER
from p2pimg.compat.pull.remedies import Download, Remedies, Remedy
from p2pimg.compat.pull.sources import BACKLOG, QUIET
from p2pimg.compat.pull.stock import Stock
from p2pimg.oci.address import Address
from p2pimg.oci.chunks import Chunk, indexes, lowest
from p2pimg.oci.errors import Corrupt, Error, NotFound
from p2pimg.store.blob import Blob
from p2pimg.store.files import NoRoom
from p2pimg.swarm.session import Torrent
from p2pimg.transfer.parts import Parts
from p2pimg.transfer.tasks import Tasks
from p2pimg.transfer.traffic import Inflow
from p2pimg.transfer.turns import Turns

log = logging.getLogger(__name__)

_SEED_LINGER = 2.0


@dataclass(slots=True)
class _Download(Download):
    work: asyncio.Task[None] | None = None  # being fetched over HTTP, or verified
    early: bool = False  # over HTTP, from a source where it is still arriving


class Exchange:
    def __init__(
        self, parts: Parts, blob: Blob, stock: Stock, around: Neighbourhood, tasks: Tasks, turns: Turns
    ) -> None:
        self._turns = turns
        self.coming = 0
        self.live = 0
        self.passing: Passing | None = None
        self._parts, self._blob, self._stock, self._around, self._tasks = parts, blob, stock, around, tasks
        self._downloads: dict[int, _Download] = {}
        self._torrents: dict[int, Torrent] = {}
        self._needed_at: dict[int, float] = {}
        self._unready = 0  # TLS torrents refuse everyone until they have their certificate
        self._checking = 0
        self._http_only = 0
        self._swarm_worked = False
        self._remedies = Remedies(around)

    @property
    def open(self) -> int:
        """Chunks that a neighbour can take now, held or not."""
        return 1 if self.passing else self.live & ~self._unready

    def moving(self, now: float) -> int:
        """Chunks that are arriving at this moment."""
        return sum(1 << i for i, d in self._downloads.items() if d.work or now - d.progressed < REPAIR_AFTER)

    def fetch(self, now: float) -> None:
        stock, neighbours = self._stock, self._around.members.values()
        for index in indexes(self.coming & stock.have):  # it came another way
            self._end(index, keep_torrent=False)
        for index, source in self._around.sources.choose(
            now, stock.known, stock.have, self.coming, neighbours
        ):
            self._begin(now, index, source)
        for n in neighbours:
            for index in indexes(n.asking & n.live & ~self.live):
                self._add(index, n.swarm_address)
                n.asking &= ~(1 << index)

    def watch(self, now: float) -> None:
        """Finds another source for each chunk that is stuck, or far slower than the rest."""
        if not (swarm := self._parts.swarm):
            return
        for index, download in list(self._downloads.items()):
            if download.work:
                if download.early and not self._is_awake(download.source):
                    download.work.cancel()
                continue
            remedy, other = self._remedies.judge(
                now, index, download, self._stock.have, now - swarm.last_progress
            )
            if remedy in (Remedy.BEGIN_ANEW, Remedy.REPAIR):
                self._end(index, keep_torrent=False)
            if other and remedy is Remedy.REPAIR:
                log.debug("repairing a chunk", extra={"digest": self._blob.digest, "peer": other.address})
                self._parts.traffic.events["repair"] += 1
                download.source.repairs += not self._swarm_worked  # its swarm port, or ours, may be blocked
                self._http_only |= 1 << index
                self._begin(now, index, other)
            elif other and self.live >> index & 1:
                log.debug("adding a helper", extra={"digest": self._blob.digest, "peer": other.address})
                download.helpers.append(other)
                download.ready = now
                other.taking |= 1 << index
                other.due = True
                swarm.dial(self._torrents[index], other.swarm_address)

    def seed(self, now: float) -> None:
        """Keeps a torrent for each held chunk that a neighbour is taking or is about to, and for no other."""
        stock, swarm = self._stock, self._parts.swarm
        takers = [n for n in self._around.members.values() if n.swarms and not n.complete]
        needed = 0
        for n in takers:
            held = stock.have & ~n.have
            needed |= held & n.takes | (lowest(held, 2 * BACKLOG) if n.follows else 0)
        for index in indexes(needed & ~self.live if swarm else 0):
            if stock.checked >> index & 1:
                self._add(index, None)
            elif not self._checking >> index & 1:
                self._checking |= 1 << index
                self._tasks.spawn(self._check_before_seeding(index))
        for index in indexes(self.live & stock.have):
            if needed >> index & 1:
                self._needed_at[index] = now
            # It lingers, since a neighbour's word that it is taking the chunk may still be on its way.
            elif now - self._needed_at.setdefault(index, now) > _SEED_LINGER or not takers:
                self._retire(index)

    def close(self) -> None:
        for index in list(self._torrents):
            self._retire(index)

    def torrent_ready(self, index: int) -> None:
        self._unready &= ~(1 << index)
        self._stock.on_change()

    def bytes_arrived(self, index: int) -> None:
        if download := self._downloads.get(index):
            self._stock.progressed = download.progressed = time.monotonic()
            self._swarm_worked = True

    def chunk_arrived(self, index: int) -> None:
        self.bytes_arrived(index)
        if (download := self._downloads.get(index)) and not download.work:
            download.work = self._tasks.spawn(self._accept(index, download))

    def piece_corrupt(self, index: int) -> None:
        if (download := self._downloads.get(index)) and not download.work:
            self._parts.traffic.corrupt["swarm"] += 1
            self._http_only |= 1 << index
            self._end(index, keep_torrent=False)
            if not download.helpers:  # else either may have sent it
                self._around.blame(download.source)
            self._stock.on_change()

    def disk_failed(self, index: int, reason: str) -> None:
        if self._stock.have >> index & 1:
            self._found_damage(Corrupt(f"can't read chunk {index} of {self._blob.digest}: {reason}"))
        else:
            self._stock.fail(NoRoom(f"can't write to the cache: {reason}"))

    def _begin(self, now: float, index: int, source: Neighbour) -> None:
        bit, download = 1 << index, _Download(source, now, now)
        if source.swarms and not self._http_only & bit:
            source.asking |= bit
            behind = (source.have & ~self._stock.have).bit_count() > BACKLOG + 1
            # A reader's downlink is full of the registry's bytes, so acknowledgements reach it late.
            if self._parts.swarm and (behind or source.scarce & bit):
                self._parts.swarm.hurry()
        elif source.have & bit or self._around.sources.passes_on(source):
            download.early = not source.have & bit
            download.work = self._tasks.spawn(self._get(index, download))
        else:
            return
        self._downloads[index] = download
        self.coming |= bit
        source.taking |= bit

    def _is_awake(self, source: Neighbour) -> bool:
        return self._around.members.get(source.address) is source and source.silent <= QUIET

    def _end(self, index: int, *, keep_torrent: bool) -> None:
        if download := self._downloads.pop(index, None):
            self.coming &= ~(1 << index)
            for source in (download.source, *download.helpers):
                source.taking &= ~(1 << index)
                source.asking &= ~(1 << index)
            if not keep_torrent:
                self._retire(index)

    def _add(self, index: int, source: Address | None) -> None:
        """Only the taker dials: when two nodes dial each other at once, both connections can be lost."""
        swarm = self._parts.swarm
        if swarm and (torrent := swarm.add(self._blob, self._stock.chunks[index], self, source)):
            self._torrents[index] = torrent
            self.live |= 1 << index
            self._unready |= swarm.tls << index

    def _retire(self, index: int) -> None:
        self._needed_at.pop(index, None)
        self.live &= ~(1 << index)
        if (torrent := self._torrents.pop(index, None)) and self._parts.swarm:
            self._parts.swarm.remove(torrent)

    async def _get(self, index: int, download: _Download) -> None:
        chunk, source, sources = self._stock.chunks[index], download.source, self._around.sources
        try:
            async with self._turns.at(source.address, self._blob.size):
                if sources.is_passed_on:
                    self.passing = Passing(chunk.length)
                    self._stock.on_change()
                silence = SILENCE + ((download.early and sources.patience()) or 0)
                await self._copy(chunk, source, silence)
            await self._blob.note(chunk)
            self._stock.add(chunk, scarce=not source.local)
            self._log_arrival(index)
        except NoRoom as error:
            self._stock.fail(error)
        except Corrupt:
            self._parts.traffic.corrupt["peer"] += 1
            self._around.blame(source)
        except Error as error:
            if not download.early:  # else the fault may lie anywhere up the chain
                source.failures += 1
                if isinstance(error, NotFound) or source.failures >= 2:
                    self._around.drop(source, str(error))
        finally:
            if self.passing:
                self.passing.end()
                self.passing, sources.wary = None, 1
            self._end(index, keep_torrent=True)
            self._stock.on_change()

    async def _copy(self, chunk: Chunk, source: Neighbour, silence: float) -> None:
        network, passing = self._parts.network, self.passing
        async with chunk_from(network, source.address, self._blob, chunk.index, silence) as portions:
            inflow = Inflow(portions, self._parts.traffic, "peer")

            async def read(limit: int) -> bytes:
                part = await inflow.read(limit)
                self._stock.progressed = time.monotonic()
                if passing:
                    passing.add(part)
                return part

            await self._blob.write(chunk.index, read, chunk)
        if passing:
            passing.verified()

    async def _accept(self, index: int, download: _Download) -> None:
        chunk = self._stock.chunks[index]
        try:
            await self._blob.accept(chunk)
            self._parts.traffic.received["swarm"] += chunk.length
            self._remedies.arrived(time.monotonic(), download)
            self._log_arrival(index)
            self._stock.add(chunk, scarce=False)
        except NoRoom as error:
            self._stock.fail(error)
        except Corrupt:
            self._parts.traffic.corrupt["swarm"] += 1
            self._retire(index)
            self._http_only |= 1 << index
        finally:
            self._end(index, keep_torrent=True)
            self._stock.on_change()

    async def _check_before_seeding(self, index: int) -> None:
        try:
            await self._blob.check(self._stock.chunks[index])
            self._stock.checked |= 1 << index
            self._stock.on_change()
        except Corrupt as error:
            self._found_damage(error)
        finally:
            self._checking &= ~(1 << index)

    def _log_arrival(self, index: int) -> None:
        if log.isEnabledFor(logging.DEBUG) and (download := self._downloads.get(index)):
            details = {"digest": self._blob.digest, "chunk": index, "peer": download.source.address}
            log.debug(
                "a chunk arrived", extra=details | {"seconds": round(time.monotonic() - download.began, 3)}
            )

    def _found_damage(self, error: Corrupt) -> None:
        self._parts.traffic.corrupt["disk"] += not self._stock.failure
        self._stock.fail(error)
