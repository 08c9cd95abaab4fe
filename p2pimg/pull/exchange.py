"""Moves one blob's chunks between this node and its neighbours.

The swarm carries them wherever it can. HTTP carries small blobs, chunks from containerd's files or from
another zone, and the repair of a chunk that the swarm has stopped delivering.
"""

import asyncio
import logging
import random
import time
from dataclasses import dataclass

from p2pimg.oci.address import Address
from p2pimg.oci.chunks import indexes, lowest
from p2pimg.oci.errors import Corrupt, Error, NotFound
from p2pimg.pull.neighbour import Neighbour
from p2pimg.pull.neighbourhood import Neighbourhood
from p2pimg.pull.offers import WINDOW
from p2pimg.pull.parts import Parts
from p2pimg.pull.stock import Stock
from p2pimg.pull.tasks import Tasks
from p2pimg.pull.traffic import Inflow
from p2pimg.store.blob import Blob
from p2pimg.store.files import NoRoom
from p2pimg.swarm.session import Torrent

log = logging.getLogger(__name__)

STARVING_AFTER = 1.0
REPAIR_IDLE_AFTER = 2.0  # when the swarm brings this node nothing at all
REPAIR_BUSY_AFTER = 8.0  # when it is only busy with other chunks
_SEED_LINGER = 2.0
_FETCHES_PER_NEIGHBOUR = 3


@dataclass(slots=True)
class _Download:
    progressed: float | None = None
    available: float | None = None  # since when a neighbour has had it for us
    work: asyncio.Task[None] | None = None  # being fetched over HTTP, or verified
    http_only: bool = False


class Exchange:
    def __init__(self, parts: Parts, blob: Blob, stock: Stock, around: Neighbourhood, tasks: Tasks) -> None:
        self._parts, self._blob, self._stock, self._around, self._tasks = parts, blob, stock, around, tasks
        self._downloads: dict[int, _Download] = {}
        self._torrents: dict[int, Torrent] = {}
        self._needed_at: dict[int, float] = {}
        self._checking = 0
        self._swarm_worked = False

    def moving(self, now: float) -> int:
        """Chunks that are arriving at this moment."""
        return sum(
            1 << index
            for index, download in self._downloads.items()
            if download.work or (download.progressed and now - download.progressed < REPAIR_IDLE_AFTER)
        )

    def fetch(self, now: float) -> tuple[int, int]:
        """Keeps the window of downloads going. Gives the chunks wanted, and those starving."""
        stock, neighbours = self._stock, list(self._around.members.values())
        for index in [index for index in self._downloads if stock.have >> index & 1]:
            del self._downloads[index]
            if (torrent := self._torrents.get(index)) and torrent.missing:
                self._retire(index)  # it came another way; it is added again as a seed if anyone wants it
        for index in indexes(lowest(stock.known & ~stock.have, WINDOW)):
            if index not in self._downloads and len(self._downloads) < 2 * WINDOW:
                self._downloads[index] = _Download()
        swarming = [n for n in neighbours if n.swarms]
        wants = starving = 0
        for index, download in self._downloads.items():
            bit = 1 << index
            wants |= bit
            if download.work:
                continue
            sources = [n for n in neighbours if n.open & bit]
            download.available = (download.available or now) if sources else None
            if not sources and now - (download.progressed or 0) > STARVING_AFTER:
                starving |= bit
            if sources and (download.http_only or not any(n.swarms for n in sources)):
                self._fetch_over_http(index, download, sources)
            elif sources and self._has_stalled(now, download):
                self._repair(index, download, sources)
            elif swarming and not download.http_only:
                self._join_swarm(index, [n.swarm_address for n in swarming if not n.closed & bit])
        return wants, starving

    def seed(self, now: float) -> None:
        """Keeps a torrent for each held chunk that a neighbour is about to take, and for no other."""
        stock, swarm = self._stock, self._parts.swarm
        takers: dict[Address, int] = {}
        needed = lacking = 0
        for n in self._around.members.values():
            if n.swarms:
                allowed = stock.have & ~n.have & ~self._around.closed_to(n)
                takers[n.swarm_address] = allowed & n.wants
                needed |= allowed & (n.wants | n.granted)
                lacking |= allowed
        for index in indexes(needed):
            self._needed_at[index] = now
            if index in self._torrents or not swarm:
                continue
            if stock.checked >> index & 1:
                dial = [address for address, wants in takers.items() if wants >> index & 1]
                if torrent := swarm.add(self._blob, stock.chunks[index], self, seed=True, dial=dial):
                    self._torrents[index] = torrent
            elif not self._checking >> index & 1:
                self._checking |= 1 << index
                self._tasks.spawn(self._check_before_seeding(index))
        for index in [index for index in self._torrents if (stock.have & ~needed) >> index & 1]:
            if not lacking >> index & 1 or now - self._needed_at.setdefault(index, now) > _SEED_LINGER:
                self._retire(index)

    def close(self) -> None:
        for index in list(self._torrents):
            self._retire(index)

    def piece_arrived(self, index: int) -> None:
        if download := self._downloads.get(index):
            self._stock.progressed = download.progressed = time.monotonic()
            self._swarm_worked = True

    def chunk_arrived(self, index: int) -> None:
        if (download := self._downloads.get(index)) and not download.work:
            download.work = self._tasks.spawn(self._accept(index, download))

    def piece_corrupt(self, index: int, sender: Address | None) -> None:
        if sender is None:
            self._parts.traffic.corrupt["swarm"] += 1
            if download := self._downloads.get(index):
                download.http_only = True  # which names the sender for certain
            return
        neighbours = list(self._around.members.values())
        exact = [n for n in neighbours if n.swarm_address == sender]
        # A peer that dialled us is known by its host alone.
        if len(senders := exact or [n for n in neighbours if n.swarm_address.host == sender.host]) == 1:
            self._around.blame(senders[0])

    def disk_failed(self, index: int, reason: str) -> None:
        if self._stock.have >> index & 1:
            self._found_damage(Corrupt(f"can't read chunk {index} of {self._blob.digest}: {reason}"))
        else:
            self._stock.fail(NoRoom(f"can't write to the cache: {reason}"))

    def _join_swarm(self, index: int, peers: list[Address]) -> None:
        """A neighbour without the torrent refuses, and dials back when it adds it."""
        swarm = self._parts.swarm
        assert swarm
        if torrent := self._torrents.get(index):
            for peer in peers:
                swarm.dial(torrent, peer)
        elif torrent := swarm.add(self._blob, self._stock.chunks[index], self, seed=False, dial=peers):
            self._torrents[index] = torrent

    def _has_stalled(self, now: float, download: _Download) -> bool:
        swarm = self._parts.swarm
        busy = swarm and now - swarm.last_piece < 1
        waited = now - max(download.available or now, download.progressed or 0)
        return waited > (REPAIR_BUSY_AFTER if busy else REPAIR_IDLE_AFTER)

    def _repair(self, index: int, download: _Download, sources: list[Neighbour]) -> None:
        if source := self._fetch_over_http(index, download, sources):
            self._parts.traffic.events["repair"] += 1
            log.debug(
                "repairing a chunk",
                extra={"digest": self._blob.digest, "chunk": index, "peer": source.address},
            )
            source.repairs += not self._swarm_worked  # its swarm port, or ours, may be blocked

    def _fetch_over_http(self, index: int, download: _Download, sources: list[Neighbour]) -> Neighbour | None:
        source = min(sources, key=lambda n: (not n.local, n.silent > 6, n.fetching, random.random()))
        if source.fetching >= _FETCHES_PER_NEIGHBOUR:
            return None
        source.fetching += 1
        self._retire(index)
        download.work = self._tasks.spawn(self._get(index, download, source))
        return source

    async def _get(self, index: int, download: _Download, source: Neighbour) -> None:
        chunk, traffic = self._stock.chunks[index], self._parts.traffic
        try:
            async with self._parts.network.get(
                source.address, f"/v1/blobs/{self._blob.digest}/{index}"
            ) as body:
                inflow = Inflow(body.readany, traffic, "peer")

                async def read(limit: int) -> bytes:
                    part = await inflow.read(limit)
                    self._stock.progressed = time.monotonic()
                    return part

                await self._blob.write(index, read, chunk)
            await self._blob.note(chunk)
            self._stock.add(chunk, scarce=not source.local)
        except NoRoom as error:
            self._stock.fail(error)
        except Corrupt:
            traffic.corrupt["peer"] += 1
            self._around.blame(source)
        except Error as error:
            source.failures += 1
            if isinstance(error, NotFound) or source.failures >= 2:
                self._around.drop(source, str(error))
        finally:
            source.fetching -= 1
            download.work = None
            self._stock.on_change()

    async def _accept(self, index: int, download: _Download) -> None:
        chunk = self._stock.chunks[index]
        try:
            await self._blob.check(chunk)
            await self._blob.note(chunk)
            self._parts.traffic.received["swarm"] += chunk.length
            self._stock.add(chunk, scarce=False)
        except NoRoom as error:
            self._stock.fail(error)
        except Corrupt:
            self._parts.traffic.corrupt["swarm"] += 1
            self._retire(index)
            download.http_only = True
        finally:
            download.work = None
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

    def _found_damage(self, error: Corrupt) -> None:
        self._parts.traffic.corrupt["disk"] += not self._stock.failure
        self._stock.fail(error)

    def _retire(self, index: int) -> None:
        self._needed_at.pop(index, None)
        if (torrent := self._torrents.pop(index, None)) and self._parts.swarm:
            self._parts.swarm.remove(torrent)
