"""Chunks straight from a peer, without the swarm: over HTTP or, for a tiny blob, in a call."""

import asyncio
import io
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from p2pimg.cluster.network import Network
from p2pimg.cluster.wire import Call, Unsupported
from p2pimg.oci.chunks import TINY_BLOB
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Error, Invalid, NotFound
from p2pimg.pull.passing import Passing
from p2pimg.store.blob import Blob
from p2pimg.store.files import Extent
from p2pimg.transfer.traffic import Traffic

SILENCE = 5.0
_BLOCK = 512 << 10
_SEND_DEADLINE = 30
_CALL_DEADLINE = 5


class GetTinyBlob(Call[bytes]):
    digest: Digest


@asynccontextmanager
async def chunk_from(
    network: Network, peer: str, blob: Blob, index: int, silence: float = SILENCE
) -> AsyncIterator[Callable[[], Awaitable[bytes]]]:
    """Gives a function that reads the next portion. Every pull waits for a tiny blob, the image's config."""
    whole = None
    if blob.size <= TINY_BLOB:
        with suppress(Unsupported):
            whole = io.BytesIO(await network.ask(peer, GetTinyBlob(blob.digest), _CALL_DEADLINE))
    if whole:

        async def read() -> bytes:
            return whole.read()

        yield read
    else:
        async with network.get(peer, f"/v1/blobs/{blob.digest}/{index}", silence) as body:
            yield body.readany


class ChunkServer:
    def __init__(
        self,
        network: Network,
        traffic: Traffic,
        open_chunk: Callable[[Digest, int], Awaitable[Extent]],
        passing: Callable[[Digest], Passing | None],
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
