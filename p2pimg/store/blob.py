"""A blob in the cache, finished or partial."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from p2pimg.oci.chunks import Chunk, Layout
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Corrupt, Unavailable
from p2pimg.store.files import BlobFiles, ChunkWriter, Extent, NoRoom, list_whole_file, open_verified

P = ParamSpec("P")
T = TypeVar("T")

_BATCH = 2 << 20  # bytes handed to a thread at once


async def writing(action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    try:
        return await asyncio.to_thread(action, *args, **kwargs)
    except OSError as error:
        raise NoRoom(f"can't write to the cache: {error.strerror}") from None


class Blob:
    """Its chunks lie in our folder or, if `borrowed` is set, in one file of containerd's."""

    def __init__(self, blobs: Path, digest: Digest, size: int) -> None:
        self.blobs, self.digest, self.size = blobs, digest, size
        self.borrowed: Path | None = None
        self.was_borrowed = False  # before a restart; only its list is here
        self.finished = False
        self.used = time.time()
        self.users = 0
        self._chunks: dict[int, Chunk] | None = None
        self._listing: asyncio.Future[dict[int, Chunk]] | None = None

    @property
    def layout(self) -> Layout:
        return Layout.of(self.size)

    @property
    def folder(self) -> Path:
        return self.blobs / f"{self.digest.algorithm}-{self.digest.hex}-{self.size}"

    @property
    def files(self) -> BlobFiles:
        return BlobFiles(self.folder, self.layout)

    async def chunks(self) -> dict[int, Chunk]:
        """A finished blob's list. For a borrowed one, the first call reads the whole file."""
        if self._chunks is not None:
            return self._chunks
        if not self._listing or self._listing.done():
            self._listing = asyncio.get_running_loop().run_in_executor(None, self._list)
            self._listing.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._chunks = await asyncio.shield(self._listing)
        return self._chunks

    def forget_list(self) -> None:
        """Lists are kept in memory only while the blob is in use."""
        self._chunks = self._listing = None

    async def open(self, chunk: Chunk, *sinks: Callable[[memoryview], object]) -> Extent:
        """The chunk, once its hash has matched. `sinks` see its bytes on the way. Raises Corrupt."""
        path, offset = (self.borrowed, chunk.offset) if self.borrowed else (self.folder / str(chunk.index), 0)
        opening = asyncio.get_running_loop().run_in_executor(None, open_verified, path, offset, chunk, *sinks)
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(lambda done: done.exception() or done.result().file.close())
            raise

    async def check(self, chunk: Chunk, *sinks: Callable[[memoryview], object]) -> None:
        (await self.open(chunk, *sinks)).file.close()

    async def write(
        self, index: int, read: Callable[[int], Awaitable[bytes]], expected: Chunk | None
    ) -> Chunk:
        """Store one chunk from `read(at most)`. Raises Corrupt if it is not the one expected."""
        writer = ChunkWriter(self.folder, self.layout, index)
        left = self.layout.length(index)
        try:
            while True:
                parts, batch_end = [], max(0, left - _BATCH)
                while left > batch_end:
                    if not (part := await read(left)):
                        raise Unavailable(f"chunk {index} of {self.digest} ended {left} bytes early")
                    parts.append(part)
                    left -= len(part)
                if not left:
                    return await writing(_finish, writer, parts, expected)
                await writing(writer.write, parts)
        except BaseException:
            asyncio.get_running_loop().run_in_executor(None, writer.abandon)
            raise

    async def write_all(self, read: Callable[[int], Awaitable[bytes]]) -> dict[int, Chunk]:
        hasher, chunks = self.digest.hasher(), {}
        for index in range(self.layout.count):
            chunks[index] = await self.write(index, read, None)
            await self.check(chunks[index], hasher.update)
        if hasher.hexdigest() != self.digest.hex:
            raise Corrupt(f"the bytes given for {self.digest} have another digest")
        return chunks

    async def note(self, chunk: Chunk) -> None:
        """Record a verified chunk, so that a restart resumes after it."""
        await writing(self.files.note, chunk)

    def _list(self) -> dict[int, Chunk]:
        if chunks := self.files.read_list():
            return chunks
        if not self.borrowed:
            raise Corrupt(f"the chunk list of {self.digest} is damaged")
        chunks = list_whole_file(self.borrowed, self.digest, self.layout)
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            (self.folder / "borrowed").touch()
            self.files.write_list(chunks)
        except OSError:
            pass  # it is only made again next time
        return chunks


def _finish(writer: ChunkWriter, parts: list[bytes], expected: Chunk | None) -> Chunk:
    writer.write(parts)
    return writer.finish(expected)
