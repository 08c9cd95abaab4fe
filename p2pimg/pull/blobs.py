"""Gives a client a blob's bytes in order, each chunk verified, from wherever they can be had."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress

from p2pimg.oci.chunks import Chunk, Layout
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Corrupt, Unavailable
from p2pimg.oci.manifest import Descriptor
from p2pimg.pull.access import Access, Gate
from p2pimg.pull.admission import Admission
from p2pimg.pull.origin import Origin
from p2pimg.pull.relay import Head, relay
from p2pimg.pull.shares import Shares
from p2pimg.store.blob import Blob
from p2pimg.store.content import ContentStore
from p2pimg.store.files import Extent, NoRoom
from p2pimg.store.loan import Gone
from p2pimg.transfer.parts import Parts

log = logging.getLogger(__name__)

_RESTARTS = 4


class Blobs:
    def __init__(
        self, parts: Parts, gate: Gate, origin: Origin, shares: Shares, content: ContentStore | None
    ) -> None:
        self._parts, self._shares = parts, shares
        self.admission = Admission(parts, gate, origin, shares, content, self.read, self.hold)
        cache = parts.cache
        cache.standing_by, cache.on_remove = self._is_standing_by, self._on_remove
        cache.on_damage = self._on_damage
        parts.traffic.corrupt["disk"] += cache.damaged_at_start

    async def admit(
        self, access: Access, digest: Digest, likely_size: int | None = None, following: Sequence[Digest] = ()
    ) -> tuple[Descriptor, Access]:
        return await self.admission.admit(access, digest, likely_size, following)

    async def hold(self, access: Access, blob: Descriptor) -> None:
        """Returns when this node has the whole of an admitted blob. Raises NoRoom rather than relay it."""
        for _ in range(_RESTARTS):
            if held := self._held(blob):
                with self._parts.cache.using(held):
                    return
            stock = (await self._shares.pull(access, blob.digest, blob.size)).stock
            try:
                await stock.wait_for(stock.layout.last)
                return
            except Corrupt:
                continue
        raise Unavailable(f"this node's disk keeps damaging {blob.digest}")

    async def read(
        self, access: Access, blob: Descriptor, start: int, stop: int
    ) -> AsyncGenerator[Extent | bytes]:
        """Of an admitted blob. An extent's file is open only until the next step.

        Whoever finds that file touched shortens the extent to what it has used, and the rest is checked anew.
        """
        head = Head(blob.digest.hasher())
        for _ in range(_RESTARTS):
            try:
                async with aclosing(self._from_cache(access, blob, start, stop, head)) as extents:
                    async for extent in extents:
                        end = start + extent.length
                        yield extent
                        start += extent.length
                        if start < end:
                            raise Corrupt("a chunk's file was written to while it was sent")
                return
            except Corrupt as error:
                log.warning(
                    "fetching a damaged blob again", extra={"digest": blob.digest, "error": str(error)}
                )
            except NoRoom as error:
                log.warning(
                    "passing a blob through uncached", extra={"digest": blob.digest, "error": str(error)}
                )
                break
        async with aclosing(relay(self._parts, access, blob, start, stop, head)) as portions:
            async for data in portions:
                yield data

    async def _from_cache(
        self, access: Access, wanted: Descriptor, start: int, stop: int, head: Head
    ) -> AsyncGenerator[Extent]:
        layout, cache = Layout.of(wanted.size), self._parts.cache
        index, share = start // layout.chunk_size, None
        find: Callable[[int], Awaitable[Chunk]]
        if blob := self._held(wanted):
            find = _finder(blob)
        else:
            share = await self._shares.pull(access, wanted.digest, wanted.size)
            find = share.stock.wait_for
            await find(index)
            blob = share.blob
        assert blob
        blob.awaited_until = 0
        with cache.using(blob):
            ahead = self._parts.tasks.spawn(self._open(blob, find, index))
            try:
                while start < stop:
                    extent = await asyncio.shield(ahead)
                    skip, end = start - layout.offset(index), min(stop, layout.offset(index + 1))
                    index += 1
                    if end < stop:  # the next chunk is verified while this one is sent
                        ahead = self._parts.tasks.spawn(self._open(blob, find, index))
                    with extent.file:
                        yield Extent(extent.file, extent.offset + skip, end - start, extent.stamp)
                    start = end
            except NoRoom:
                if share and stop == wanted.size:
                    await _hash_head(blob, share.stock.chunks, index, head)
                raise
            finally:
                ahead.cancel()
                ahead.add_done_callback(lambda t: t.cancelled() or t.exception() or t.result().file.close())

    def _held(self, wanted: Descriptor) -> Blob | None:
        blob = self._parts.cache.finished(wanted.digest)
        if not blob or blob.size == wanted.size:
            return blob
        problem = f"{wanted.digest} has {blob.size} bytes here, and the registry says {wanted.size}"
        if not blob.borrowed:
            raise Unavailable(problem)
        self._damaged(blob, Corrupt(problem))
        return None

    async def _open(self, blob: Blob, find: Callable[[int], Awaitable[Chunk]], index: int) -> Extent:
        try:
            return await blob.open(await find(index))
        except Corrupt as error:
            self._damaged(blob, error)
            raise

    def _damaged(self, blob: Blob, error: Corrupt) -> None:
        if self._parts.cache.is_current(blob):  # else another client found it first, and it is being mended
            if blob.borrowed and not isinstance(error, Gone):
                self._on_damage()
            self._shares.damaged(blob, error)

    def _is_standing_by(self, blob: Blob) -> bool:
        """A share outlasts its transfers by a second or so, in case more neighbours come."""
        share = self._shares.active.get(blob.digest)
        if not share or share.blob is not blob or not share.stock.complete:
            return False
        return all(neighbour.complete for neighbour in share.around.members.values())

    def _on_remove(self, blob: Blob) -> None:
        if (share := self._shares.active.get(blob.digest)) and share.blob is blob:
            share.stock.fail(NoRoom(f"{blob.digest} was removed from the cache"))

    def _on_damage(self) -> None:
        self._parts.traffic.corrupt["disk"] += 1


def _finder(blob: Blob) -> Callable[[int], Awaitable[Chunk]]:
    async def find(index: int) -> Chunk:
        return (await blob.chunks())[index]

    return find


async def _hash_head(blob: Blob, chunks: dict[int, Chunk], count: int, head: Head) -> None:
    """The digest must vouch for the very bytes that the client has had, and they needn't be fetched twice."""
    hasher = blob.digest.hasher()
    if all(index in chunks for index in range(count)):
        with suppress(Corrupt):
            for index in range(count):
                await blob.check(chunks[index], hasher.update)
            head.hasher, head.length = hasher, blob.layout.offset(count)
