"""containerd's content store, read-only: its layers are seeded, and our own copies give way to them.

containerd may delete a file at any time, and always does with `discard_unpacked_layers`. So when our copy
gives way we keep containerd's file open. If it is then deleted, we can still read it, and take it back.
"""

import asyncio
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from p2pimg.oci.chunks import MAX_BLOB, SMALL_BLOB
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Error, Invalid
from p2pimg.store.blob import Blob
from p2pimg.store.cache import MAX_BLOBS, Cache

log = logging.getLogger(__name__)

SCAN_EVERY = 2.0
SETTLE = 6.0  # how long containerd must have had a layer before our copy gives way
SETTLE_IF_DISCARDING = 3600.0
_DISCARDED_WITHIN = 900.0  # a layer deleted this soon was discarded after unpacking, not collected
_MAX_OPEN = 256


class ContentStore:
    def __init__(self, cache: Cache, root: Path, *, discards: bool = False) -> None:
        self._cache = cache
        self._folder = root / "io.containerd.content.v1.content" / "blobs"
        self._discards = discards
        self._seen: dict[Digest, float] = {}
        self._bad: set[Digest] = set()
        self._open: dict[Digest, tuple[BinaryIO, float]] = {}
        self._changing = asyncio.Lock()

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(SCAN_EVERY)
                await self.scan()
        finally:
            for file, _ in self._open.values():
                file.close()

    async def scan(self) -> None:
        found = await asyncio.to_thread(self._list, set(self._seen))
        now, cache = time.monotonic(), self._cache
        for digest in [digest for digest in self._seen if digest not in found]:
            del self._seen[digest]
            self._bad.discard(digest)
            if (blob := cache.blobs.get(digest)) and blob.borrowed:
                await self._lose(blob)
        pinned, settle = cache.pinned(), SETTLE_IF_DISCARDING if self._discards else SETTLE
        for count, (digest, size) in enumerate(found.items()):
            since = self._seen.setdefault(digest, now)
            blob = cache.blobs.get(digest)
            if not blob or not blob.finished:
                await self.look_for(digest) if size is None else self._borrow(digest, size)
            elif blob.borrowed and digest in pinned:
                await self._take_back(blob)
            elif (
                not blob.borrowed
                and digest not in pinned
                and blob.size > SMALL_BLOB
                and now - since >= settle
            ):
                await self._give_way(blob)
            if count % 200 == 199:
                await asyncio.sleep(0)

    async def look_for(self, digest: Digest) -> None:
        with suppress(OSError):
            self._borrow(digest, (await asyncio.to_thread(self._path(digest).stat)).st_size)
            self._seen.setdefault(digest, time.monotonic())

    async def failed(self, blob: Blob) -> None:
        """A read of containerd's file failed: it is gone, or damaged."""
        self._bad.add(blob.digest)
        await self._lose(blob)

    def _path(self, digest: Digest) -> Path:
        return self._folder / digest.algorithm / digest.hex

    def _list(self, known: set[Digest]) -> dict[Digest, int | None]:
        """With the sizes of those that are new."""
        found: dict[Digest, int | None] = {}
        for algorithm in ("sha256", "sha512"):
            with suppress(OSError), os.scandir(self._folder / algorithm) as entries:
                for entry in entries:
                    with suppress(Invalid, OSError):
                        digest = Digest(f"{algorithm}:{entry.name}")
                        found[digest] = None if digest in known else entry.stat().st_size
        return found

    def _borrow(self, digest: Digest, size: int) -> None:
        cache, blob = self._cache, self._cache.blobs.get(digest)
        if digest in self._bad or size > MAX_BLOB or len(cache.blobs) >= MAX_BLOBS:
            return
        if blob and (blob.finished or blob.users or blob.size != size or not blob.was_borrowed):
            return
        blob = cache.blobs[digest] = blob or Blob(cache.root / "blobs", digest, size)
        blob.borrowed, blob.finished, blob.was_borrowed = self._path(digest), True, False
        cache.on_change(digest, True)

    async def _give_way(self, blob: Blob) -> None:
        path, cache = self._path(blob.digest), self._cache
        if blob.users or blob.digest in self._bad:
            return
        with cache.using(blob, touch=False):
            try:
                theirs = Blob(blob.blobs, blob.digest, blob.size)
                theirs.borrowed = path
                for chunk in (await blob.chunks()).values():  # ours goes only for a sound one
                    await theirs.check(chunk)
                file = await _open(path)
            except (Error, OSError):
                self._bad.add(blob.digest)
                return
            if blob.users > 1 or cache.finished(blob.digest) is not blob:
                file.close()
                return
            blob.borrowed = path
            self._open[blob.digest] = file, time.monotonic()
            if len(self._open) > _MAX_OPEN:
                await asyncio.to_thread(self._open.pop(next(iter(self._open)))[0].close)
            with suppress(OSError):
                await asyncio.to_thread(_keep_list_only, blob.folder)
        log.info("containerd's copy replaces ours", extra={"digest": blob.digest, "size": blob.size})

    async def _lose(self, blob: Blob) -> None:
        async with self._changing:
            if not blob.borrowed or self._cache.blobs.get(blob.digest) is not blob:
                return
            file, since = self._open.pop(blob.digest, (None, 0))
            if not file:
                await self._cache.remove(blob)
                return
            self._discards |= time.monotonic() - since < _DISCARDED_WITHIN
            await self._copy(blob, file)

    async def _take_back(self, blob: Blob) -> None:
        """A pinned blob must not depend on containerd."""
        if not blob.users and self._cache.used + blob.size <= self._cache.limit:
            with suppress(OSError):
                file, _ = self._open.pop(blob.digest, (None, 0))
                await self._copy(blob, file or await _open(self._path(blob.digest)))

    async def _copy(self, blob: Blob, file: BinaryIO) -> None:
        try:
            await self._cache.adopt(blob, lambda limit: asyncio.to_thread(file.read, min(limit, 1 << 20)))
            log.info("took a layer back from containerd", extra={"digest": blob.digest})
        except (Error, OSError) as error:
            log.info("can't keep containerd's layer", extra={"digest": blob.digest, "error": str(error)})
            self._bad.add(blob.digest)
            await self._cache.remove(blob)
        finally:
            await asyncio.to_thread(file.close)


async def _open(path: Path) -> BinaryIO:
    return await asyncio.to_thread(lambda: path.open("rb", buffering=0))


def _keep_list_only(folder: Path) -> None:
    (folder / "borrowed").touch()
    for entry in list(os.scandir(folder)):
        if entry.name not in ("list", "borrowed"):
            os.unlink(entry.path)
