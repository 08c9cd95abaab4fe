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
from p2pimg.pull.traffic import Traffic
from p2pimg.store.blob import Blob
from p2pimg.store.files import Extent

_BLOCK = 512 << 10
_SEND_DEADLINE = 30
_CALL_DEADLINE = 5


class GetTinyBlob(Call[bytes]):
    digest: Digest


@asynccontextmanager
async def chunk_from(
    network: Network, peer: str, blob: Blob, index: int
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
        async with network.get(peer, f"/v1/blobs/{blob.digest}/{index}") as body:
            yield body.readany


class ChunkServer:
    def __init__(
        self, network: Network, traffic: Traffic, open_chunk: Callable[[Digest, int], Awaitable[Extent]]
    ) -> None:
        """`open_chunk` verifies it, or raises NotFound."""
        self._traffic, self._open = traffic, open_chunk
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
        traffic = self._traffic
        try:
            extent = await self._open(Digest(request.match_info["digest"]), int(request.match_info["index"]))
        except Invalid as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except NotFound:
            raise web.HTTPNotFound from None
        response = web.StreamResponse(headers={"Content-Length": str(extent.length)})
        block = min(_BLOCK, int(traffic.up.rate / 20) + 1024) if traffic.up.rate else _BLOCK
        with extent.file:
            try:
                await response.prepare(request)
                for start in range(0, extent.length, block):
                    data = await asyncio.to_thread(extent.read, start, min(block, extent.length - start))
                    await traffic.up.take(len(data))
                    async with asyncio.timeout(_SEND_DEADLINE):
                        await response.write(data)
                    traffic.sent["peer"] += len(data)
            except (OSError, Error):
                if request.transport:
                    request.transport.abort()
        return response
