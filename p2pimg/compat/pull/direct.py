"""Chunks straight from a peer, without the swarm: over HTTP or, for a tiny blob, in a call."""

import io
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from p2pimg.cluster.network import Network
from p2pimg.cluster.wire import Unsupported
from p2pimg.oci.chunks import TINY_BLOB
from p2pimg.store.blob import Blob
from p2pimg.transfer.older_peers import ChunkServer as ChunkServer
from p2pimg.transfer.older_peers import GetTinyBlob as GetTinyBlob

SILENCE = 5.0
_CALL_DEADLINE = 5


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
