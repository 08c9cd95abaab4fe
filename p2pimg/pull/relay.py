"""Passes a blob through without storing it, for when the cache has no room.

It reads from the first byte whatever the range, so that it can hold the last byte back until the digest has
matched. Holders come first, and the registry, within its budget, after them.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from p2pimg.cluster.leases import Locate
from p2pimg.oci.chunks import Layout
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Denied, Error, NotFound, Unavailable
from p2pimg.oci.manifest import Descriptor
from p2pimg.pull.access import Access
from p2pimg.pull.parts import Parts
from p2pimg.pull.traffic import Inflow
from p2pimg.upstream.permits import Urgency

_PORTION = 1 << 20
_HOLDERS_TRIED = 3


async def relay(
    parts: Parts, access: Access, blob: Descriptor, start: int, stop: int
) -> AsyncGenerator[bytes]:
    parts.traffic.events["relay"] += 1
    hasher, position = blob.digest.hasher(), 0
    async with aclosing(_whole(parts, access, blob)) as portions:
        while position < stop:
            try:
                async with asyncio.timeout(parts.policy.max_wait):
                    data = await anext(portions)
            except TimeoutError:
                raise Unavailable(f"{blob.digest} has made no progress within --max-wait") from None
            await asyncio.to_thread(hasher.update, data)
            first, position = position, position + len(data)
            if position == blob.size:
                await anext(portions, None)  # its end, so that the connection is kept
                if hasher.hexdigest() != blob.digest.hex:
                    parts.traffic.corrupt["upstream"] += 1
                    raise Unavailable(f"the bytes of {blob.digest} do not match that digest")
            if position > start:
                yield data[max(0, start - first) : stop - first]


async def _whole(parts: Parts, access: Access, blob: Descriptor) -> AsyncGenerator[bytes]:
    layout, position = Layout.of(blob.size), 0
    for holder in await _holders(parts, blob.digest):
        try:
            while position < blob.size:
                index, skip = divmod(position, layout.chunk_size)
                async with parts.network.get(holder, f"/v1/blobs/{blob.digest}/{index}") as body:
                    inflow = Inflow(body.readany, parts.traffic, "peer")
                    while skip and (data := await inflow.read(skip)):
                        skip -= len(data)
                    while position < layout.offset(index + 1):
                        if not (data := await inflow.read(layout.offset(index + 1) - position)):
                            raise Unavailable(f"peer {holder} sent a short chunk")
                        position += len(data)
                        yield data
            return
        except Error:
            continue
    for login in access.logins:
        try:
            async with parts.upstreams.open_blob(
                access.repository,
                blob.digest,
                login,
                start=position,
                urgency=Urgency.BULK,
                max_token_age=parts.policy.max_token_age,
            ) as stream:
                inflow = Inflow(stream.read, parts.traffic, "upstream")
                while data := await inflow.read(min(_PORTION, blob.size - position)):
                    position += len(data)
                    yield data
            if position < blob.size:
                raise Unavailable(
                    f"{access.repository} sent {position} of the {blob.size} bytes of {blob.digest}"
                )
            return
        except (Denied, NotFound):
            if login == access.logins[-1]:
                raise


async def _holders(parts: Parts, digest: Digest) -> list[str]:
    """If another node is reading the registry, its copy is worth a short wait."""
    deadline = time.monotonic() + min(20, parts.policy.max_wait / 2)
    while True:
        sightings = [
            sighting for _, sighting in await parts.coordinators.survey(digest, Locate(digest), skip=0)
        ]
        holders = dict.fromkeys(h for s in sightings for h in s.holders if not parts.network.is_down(h))
        reading = any(s.reader and s.reader not in parts.network.own for s in sightings)
        if holders or not reading or time.monotonic() > deadline:
            return list(holders)[:_HOLDERS_TRIED]
        await asyncio.sleep(0.5)
