"""The blobs that this node holds, within its size limit and above the free-space floor."""

import asyncio
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from p2pimg.oci.chunks import MAX_BLOB, Chunk
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Corrupt
from p2pimg.oci.quantity import Space
from p2pimg.store.blob import Blob, writing
from p2pimg.store.files import NoRoom
from p2pimg.store.records import Records

log = logging.getLogger(__name__)

MAX_BLOBS = 100_000
_FOLDER = re.compile(r"(sha256-[0-9a-f]{64}|sha512-[0-9a-f]{128})-([0-9]{1,13})")
_TINY = 64 << 10  # manifests and configs: they free nothing, and an image is lost without them
_ASKED_AT_ONCE = 512


async def _none_plentiful(digests: Sequence[Digest]) -> Collection[Digest]:
    return ()


class Cache:
    def __init__(self, root: Path, limit: Space, floor: Space) -> None:
        self.root = root
        self.records = Records(root)
        self.blobs: dict[Digest, Blob] = {}
        self.limit = self.floor = 0
        self.evictions = 0
        # Supplied by the cluster: which of these have enough other copies, and who hears of changes.
        self.plentiful: Callable[[Sequence[Digest]], Awaitable[Collection[Digest]]] = _none_plentiful
        self.on_change: Callable[[Digest, bool], None] = lambda digest, held: None
        self._limits = limit, floor
        self._pins = self.records.table("pins")
        self._changing = asyncio.Lock()

    def load(self) -> None:
        """Blocks. Reads folder names and times only, so that a large cache opens quickly."""
        self.records.load()
        capacity = shutil.disk_usage(self.root).total
        self.limit, self.floor = (space.of(capacity) for space in self._limits)
        blobs = self.root / "blobs"
        for entry in os.scandir(blobs):
            if entry.name.endswith(".trash"):
                shutil.rmtree(entry.path, ignore_errors=True)
            elif (match := _FOLDER.fullmatch(entry.name)) and int(match[2]) <= MAX_BLOB and entry.is_dir():
                blob = Blob(blobs, Digest(match[1].replace("-", ":")), int(match[2]))
                blob.used = entry.stat().st_mtime
                blob.was_borrowed = os.path.exists(f"{entry.path}/borrowed")
                blob.finished = not blob.was_borrowed and os.path.exists(f"{entry.path}/list")
                if blob.finished or blob.digest not in self.blobs:
                    self.blobs[blob.digest] = blob

    def finished(self, digest: Digest) -> Blob | None:
        blob = self.blobs.get(digest)
        return blob if blob and blob.finished else None

    @property
    def used(self) -> int:
        """Partial blobs count in full: their room is promised."""
        return sum(blob.size for blob in self.blobs.values() if not (blob.borrowed or blob.was_borrowed))

    @contextmanager
    def using(self, blob: Blob, *, touch: bool = True) -> Iterator[Blob]:
        """Keeps the blob from eviction."""
        blob.users += 1
        if touch and time.time() - blob.used > 1:
            asyncio.get_running_loop().run_in_executor(None, _touch, blob.folder)
        if touch:
            blob.used = time.time()
        try:
            yield blob
        finally:
            blob.users -= 1
            if not blob.users:
                blob.forget_list()

    async def begin(self, digest: Digest, size: int) -> tuple[Blob, dict[int, Chunk]]:
        """Make room, and give the partial blob with the chunks it has. Use it before the next await."""
        async with self._changing:
            blob = self.blobs.get(digest)
            if blob and blob.size != size:
                if blob.finished or blob.users:
                    raise Corrupt(f"{digest} has {blob.size} bytes, not {size}")
                await self.remove(blob)
                blob = None
            promised = blob is not None and not (blob.borrowed or blob.was_borrowed)
            blob = blob or Blob(self.root / "blobs", digest, size)
            with self.using(blob):
                if not await self._make_room(0 if promised else size) and not promised:
                    raise NoRoom(f"no room for {size} bytes within --cache-size and --min-free")
                self.spoil(blob)
                self.blobs[digest], blob.was_borrowed = blob, False
        with self.using(blob):
            return blob, await writing(blob.files.resume)

    async def finish(self, blob: Blob, chunks: dict[int, Chunk]) -> None:
        await writing(blob.files.write_list, chunks)
        blob.finished = True
        self.on_change(blob.digest, True)

    def spoil(self, blob: Blob) -> None:
        """Some of it is damaged or gone. `begin` finds what is left."""
        was_finished, blob.finished = blob.finished, False
        if self.blobs.get(blob.digest) is not blob:
            return  # it has been replaced already
        if blob.borrowed:
            del self.blobs[blob.digest]
        blob.borrowed = None
        blob.forget_list()
        if was_finished:
            self.on_change(blob.digest, False)

    async def remove(self, blob: Blob) -> None:
        if self.blobs.get(blob.digest) is blob:
            self.spoil(blob)
            self.blobs.pop(blob.digest, None)
            await asyncio.to_thread(_delete, blob.folder)

    async def put(self, digest: Digest, size: int, read: Callable[[int], Awaitable[bytes]]) -> Blob:
        """Store a whole blob from `read(at most)`. Nothing is left behind unless its digest matches."""
        if blob := self.finished(digest):
            return blob
        if (blob := self.blobs.get(digest)) and blob.users:
            raise NoRoom(f"{digest} is being fetched at this moment: try again")
        blob, _ = await self.begin(digest, size)
        with self.using(blob):
            try:
                await self.finish(blob, await blob.write_all(read))
            except BaseException:
                await self.remove(blob)
                raise
        return blob

    async def adopt(self, blob: Blob, read: Callable[[int], Awaitable[bytes]]) -> None:
        """Replace a borrowed blob by a copy of our own. The cluster never sees it missing."""
        with self.using(blob, touch=False):
            async with self._changing:
                if not await self._make_room(blob.size):
                    raise NoRoom(f"no room for {blob.size} bytes")
            own = Blob(blob.blobs, blob.digest, blob.size)
            await writing(own.files.resume)
            await self.finish(own, await own.write_all(read))
            self.blobs[blob.digest] = own

    def pin(self, name: str, digests: Iterable[Digest]) -> None:
        """Keep these blobs from eviction until `name` is unpinned or pinned to others."""
        self._pins.put(name, " ".join(digests).encode())

    def unpin(self, name: str) -> None:
        self._pins.delete(name)

    def pins(self) -> dict[str, list[str]]:
        return {name: value.decode(errors="replace").split() for name, value in self._pins.items()}

    def pinned(self) -> set[str]:
        return {digest for digests in self.pins().values() for digest in digests}

    async def run(self) -> None:
        """Others fill the disk too, so the floor is watched even when nothing is pulled."""
        while True:
            async with self._changing:
                with suppress(NoRoom):
                    await self._make_room(0)
            await asyncio.sleep(5)

    async def _make_room(self, size: int) -> bool:
        free = (await writing(shutil.disk_usage, self.root)).free
        arriving = [blob for blob in self.blobs.values() if blob.users and not blob.finished]
        if arriving:
            free -= await asyncio.to_thread(_unwritten, arriving)
        short = max(self.used + size - self.limit, self.floor + size - free)
        if short <= 0 and len(self.blobs) < MAX_BLOBS:
            return True
        pinned = self.pinned()
        idle = [
            b
            for b in self.blobs.values()
            if not (b.users or b.borrowed or b.was_borrowed or b.digest in pinned)
        ]
        if size and sum(blob.size for blob in idle) < short:
            return False  # emptying the cache would not help, so keep it
        idle.sort(key=lambda blob: (blob.size <= _TINY and len(self.blobs) < MAX_BLOBS, blob.used))
        while idle:
            batch, idle = idle[:_ASKED_AT_ONCE], idle[_ASKED_AT_ONCE:]
            plenty = await self.plentiful([b.digest for b in batch if b.finished and b.size > _TINY])
            for blob in sorted(batch, key=lambda b: b.finished and b.digest not in plenty):
                if not blob.users:
                    log.info("evicting", extra={"digest": blob.digest, "size": blob.size})
                    await self.remove(blob)
                    self.evictions += 1
                    short -= blob.size
                    if short <= 0:
                        return True
        return False


def _unwritten(blobs: list[Blob]) -> int:
    total = 0
    for blob in blobs:
        written = 0
        with suppress(OSError):
            written = sum(entry.stat().st_blocks * 512 for entry in list(os.scandir(blob.folder)))
        total += max(0, blob.size - written)
    return total


def _touch(folder: Path) -> None:
    with suppress(OSError):
        os.utime(folder)


def _delete(folder: Path) -> None:
    """Renamed first, so that a crash can't leave a list without its chunks."""
    with suppress(OSError):
        folder = folder.rename(folder.with_name(f"{secrets.token_hex(8)}.trash"))
    shutil.rmtree(folder, ignore_errors=True)
