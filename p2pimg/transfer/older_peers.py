"""Chunks over HTTP, to and from peers whose release has no streams, so that a rolling update keeps one swarm.

Such a peer takes a chunk whole with a GET on the peer port, or a tiny blob in a call.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

from aiohttp import web

from p2pimg.cluster.network import Network
from p2pimg.cluster.wire import Call
from p2pimg.oci.chunks import TINY_BLOB, Chunk
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Corrupt, Error, Invalid, NotFound
from p2pimg.store.files import Extent, NoRoom
from p2pimg.swarm.carrier import Receiver
from p2pimg.transfer.traffic import Inflow, Traffic

_BLOCK = 512 << 10
_SEND_DEADLINE = 30


class GetTinyBlob(Call[bytes]):
    digest: Digest


class _Passing(Protocol):
    """A small blob that is still arriving."""

    size: int

    def portions(self, limit: int) -> AsyncIterator[bytes]: ...


class HttpCarrier:
    """It can't resume, so each `fetch` begins its chunk anew."""

    def __init__(self, network: Network, traffic: Traffic) -> None:
        self._network, self._traffic = network, traffic
        self._running: dict[tuple[Receiver, int], asyncio.Task[None]] = {}

    def fetch(self, receiver: Receiver, chunk: Chunk, peer: str) -> None:
        self.release(receiver, chunk.index)
        self._running[receiver, chunk.index] = receiver.spawn(self._get(receiver, chunk, peer))

    def seed(self, receiver: Receiver, chunk: Chunk) -> None:
        receiver.offered(chunk.index)

    def release(self, receiver: Receiver, index: int) -> None:
        if task := self._running.pop((receiver, index), None):
            task.cancel()

    async def _get(self, receiver: Receiver, chunk: Chunk, peer: str) -> None:
        store, index = receiver.store, chunk.index
        partial = store.new(index, chunk)
        try:
            async with self._network.get(peer, f"/v1/blobs/{store.digest}/{index}") as body:
                inflow = Inflow(body.readany, self._traffic, "peer")

                async def read(limit: int) -> bytes:
                    part = await inflow.read(limit)
                    receiver.progressed(index)
                    return part

                await store.fill(partial, read)
            await store.keep(partial)
        except NoRoom as error:
            receiver.disk_failed(index, str(error))
        except Corrupt:
            receiver.corrupt(index, blame=True)
        except Error:
            receiver.broken(index)
        else:
            receiver.arrived(index)


class ChunkServer:
    def __init__(
        self,
        network: Network,
        traffic: Traffic,
        open_chunk: Callable[[Digest, int], Awaitable[Extent]],
        passing: Callable[[Digest], _Passing | None] = lambda digest: None,
    ) -> None:
        """`open_chunk` verifies it, or raises NotFound."""
        self._traffic, self._open, self._passing = traffic, open_chunk, passing
        network.handlers.add(GetTinyBlob, self._on_call)
        network.app.router.add_get("/v1/blobs/{digest}/{index:[0-9]{1,6}}", self._on_request)

    async def _on_call(self, call: GetTinyBlob, caller: str) -> bytes:
        extent = await self._open(call.digest, 0)
        with extent.file:
            if extent.length > TINY_BLOB:
                raise Invalid(f"{call.digest} has more than {TINY_BLOB} bytes")
            data = await asyncio.to_thread(extent.read)
        await self._traffic.up.take(len(data))
        self._traffic.sent["peer"] += len(data)
        return data

    async def _on_request(self, request: web.Request) -> web.StreamResponse:
        rate, index = self._traffic.up.rate, int(request.match_info["index"])
        block = min(_BLOCK, int(rate / 20) + 1024) if rate else _BLOCK
        try:
            digest = Digest(request.match_info["digest"])
            if not index and (passing := self._passing(digest)):
                return await self._send(request, passing.size, passing.portions(block))
            extent = await self._open(digest, index)
        except Invalid as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except NotFound:
            raise web.HTTPNotFound from None
        with extent.file:
            return await self._send(request, extent.length, _portions(extent, block))

    async def _send(
        self, request: web.Request, length: int, portions: AsyncIterator[bytes]
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Length": str(length)})
        try:
            await response.prepare(request)
            async for data in portions:
                await self._traffic.up.take(len(data))
                async with asyncio.timeout(_SEND_DEADLINE):
                    await response.write(data)
                self._traffic.sent["peer"] += len(data)
        except (OSError, Error):
            if request.transport:
                request.transport.abort()
        return response


async def _portions(extent: Extent, block: int) -> AsyncIterator[bytes]:
    for start in range(0, extent.length, block):
        yield await asyncio.to_thread(extent.read, start, min(block, extent.length - start))
