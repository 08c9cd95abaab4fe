"""Passes a blob through without storing it, for when the cache has no room.

A response that includes the last byte holds it back until the digest has matched, so for that the whole blob
is read, whatever the range. Other nodes come first, and the registry, within its budget, after them.
"""

import asyncio
import random
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from p2pimg.cluster.leases import Locate
from p2pimg.oci.chunks import SMALL_BLOB, Layout
from p2pimg.oci.digest import Digest, Hasher
from p2pimg.oci.errors import Denied, Error, NotFound, Unavailable
from p2pimg.oci.manifest import Descriptor
from p2pimg.pull.access import Access
from p2pimg.transfer.parts import Parts
from p2pimg.transfer.traffic import Inflow
from p2pimg.upstream.permits import Urgency

_PORTION = 1 << 20
_NODES_TRIED = 3
_POLL = 0.25
_READER_PATIENCE = 20.0


@dataclass(slots=True)
class Head:
    """The blob's first `length` bytes, already hashed."""

    hasher: Hasher
    length: int = 0


async def relay(
    parts: Parts, access: Access, blob: Descriptor, start: int, stop: int, head: Head
) -> AsyncGenerator[bytes]:
    parts.traffic.events["relay"] += 1
    to_the_end = stop == blob.size
    position = head.length if to_the_end else start
    async with aclosing(_Sources(parts, access, blob, position, stop).portions()) as portions:
        while position < stop:
            try:
                async with asyncio.timeout(parts.policy.max_wait):
                    data = await anext(portions)
                    first, position = position, position + len(data)
                    if position == stop:
                        await anext(portions, None)  # its end, so that the connection is kept
            except TimeoutError:
                raise Unavailable(f"{blob.digest} has made no progress within --max-wait") from None
            if to_the_end:
                await asyncio.to_thread(head.hasher.update, data)
            if position == blob.size and head.hasher.hexdigest() != blob.digest.hex:
                parts.traffic.corrupt["upstream"] += 1
                raise Unavailable(f"the bytes of {blob.digest} do not match that digest")
            if position > start:
                yield data[max(0, start - first) :]


class _Sources:
    def __init__(self, parts: Parts, access: Access, blob: Descriptor, start: int, stop: int) -> None:
        self._parts, self._access, self._blob = parts, access, blob
        self._position, self._stop = start, stop
        self._layout = Layout.of(blob.size)

    async def portions(self) -> AsyncGenerator[bytes]:
        """While another node is reading the registry, this follows it chunk by chunk."""
        patience = min(_READER_PATIENCE, self._parts.policy.max_wait / 2)
        failed: set[str] = set()
        progressed, misses = time.monotonic(), 0
        # In a rollout, or when this node has just given up the lease, a reader is about to appear.
        second_looks = 2 if self._blob.size > SMALL_BLOB and self._parts.coordinators.configured else 0
        while self._position < self._stop and time.monotonic() - progressed < patience:
            nodes, reading = await _locate(self._parts, self._blob.digest, failed)
            before = self._position
            for node in nodes:
                try:
                    async with aclosing(self._from_node(node)) as portions:
                        async for data in portions:
                            yield data
                except Error as error:
                    if self._position == before and not (reading and isinstance(error, NotFound)):
                        failed.add(node)
            if self._position > before:
                progressed, misses = time.monotonic(), 0
            elif reading or not nodes:
                misses += not reading
                if misses > second_looks:
                    break
                await asyncio.sleep(_POLL)
        if self._position < self._stop:
            async with aclosing(self._from_upstream()) as portions:
                async for data in portions:
                    yield data

    async def _from_node(self, node: str) -> AsyncGenerator[bytes]:
        """It has checked each chunk's hash before it sends a byte."""
        while self._position < self._stop:
            index, skip = divmod(self._position, self._layout.chunk_size)
            end = min(self._stop, self._layout.offset(index + 1))
            async with self._parts.network.get(node, f"/v1/blobs/{self._blob.digest}/{index}") as body:
                inflow = Inflow(body.readany, self._parts.traffic, "peer")
                while skip and (data := await inflow.read(skip)):
                    skip -= len(data)
                while self._position < end:
                    if not (data := await inflow.read(end - self._position)):
                        raise Unavailable(f"peer {node} sent a short chunk")
                    self._position += len(data)
                    yield data

    async def _from_upstream(self) -> AsyncGenerator[bytes]:
        parts, access, blob = self._parts, self._access, self._blob
        for login in access.logins:
            try:
                async with parts.upstreams.open_blob(
                    access.repository,
                    blob.digest,
                    login,
                    start=self._position,
                    stop=self._stop if self._stop < blob.size else None,
                    urgency=Urgency.SMALL if blob.size <= SMALL_BLOB else Urgency.BULK,
                    likely_size=blob.size,
                    max_token_age=parts.policy.max_token_age,
                ) as stream:
                    inflow = Inflow(stream.read, parts.traffic, "upstream")
                    while data := await inflow.read(min(_PORTION, self._stop - self._position)):
                        self._position += len(data)
                        yield data
                break
            except (Denied, NotFound):
                if login == access.logins[-1]:
                    raise
        if self._position < self._stop:
            raise Unavailable(f"{access.repository} ended {blob.digest} at byte {self._position}")


async def _locate(parts: Parts, digest: Digest, failed: set[str]) -> tuple[list[str], bool]:
    """A few nodes to try, and whether they are still pulling."""
    sightings = [sighting for _, sighting in await parts.coordinators.survey(digest, Locate(digest), skip=0)]

    def usable(nodes: set[str]) -> list[str]:
        fit = [node for node in nodes - failed - {"", *parts.network.own} if not parts.network.is_down(node)]
        return random.sample(fit, min(len(fit), _NODES_TRIED))

    if holders := usable({holder for sighting in sightings for holder in sighting.holders}):
        return holders, False
    readers = usable({sighting.reader for sighting in sightings})
    pullers = usable({puller for sighting in sightings for puller in sighting.pullers} - {*readers})
    # The reader's uplink feeds the whole swarm, so it is asked last.
    return ([*pullers[:2], *readers], True) if readers else ([], False)
