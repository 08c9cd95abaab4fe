"""One blob's files. Everything here blocks, and so runs in a thread.

    blobs/<algorithm>-<hex>-<size>/0, 1, ...   a file per chunk, because a torrent can't start mid-file
                                   journal     entries of verified chunks, while the blob is partial
                                   list        the whole chunk list; its presence marks the blob finished

Chunk files are never trusted: each is checked against its entry before use. So nothing needs an fsync,
and a crash costs at most a chunk fetched again.
"""

import os
import secrets
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
from blake3 import blake3

from p2pimg.oci.chunks import Chunk, Cutter, Layout
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Corrupt, Error
from p2pimg.store.folder import write_atomically

_BLOCK = 256 << 10  # stays in the processor's cache between the read and the hash
_HEAD = struct.Struct(">I8s")
_decode_chunk = msgspec.msgpack.Decoder(Chunk).decode


class NoRoom(Error):
    """The cache can't take these bytes: it is too small, or its disk is full or read-only."""


@dataclass(slots=True)
class Extent:
    """Verified bytes in an open file, which stay readable if the file is deleted."""

    file: BinaryIO
    offset: int
    length: int

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        length = self.length - start if length is None else length
        try:
            data = os.pread(self.file.fileno(), length, self.offset + start)
        except OSError as error:
            raise Corrupt(f"can't read {self.file.name}: {error.strerror}") from None
        if len(data) != length:
            raise Corrupt(f"{self.file.name} shrank while it was read")
        return data


def encode_entries(chunks: Iterable[Chunk]) -> bytes:
    bodies = map(msgspec.msgpack.encode, chunks)
    return b"".join(_HEAD.pack(len(body), blake3(body).digest(8)) + body for body in bodies)


def decode_entries(data: bytes, layout: Layout) -> dict[int, Chunk]:
    """The entries up to the first that is torn or damaged."""
    chunks, position = {}, 0
    while position + _HEAD.size <= len(data):
        length, check = _HEAD.unpack_from(data, position)
        position += _HEAD.size + length
        body = data[position - length : position]
        try:
            if blake3(body).digest(8) != check or not layout.fits(chunk := _decode_chunk(body)):
                break
        except msgspec.DecodeError:
            break
        chunks[chunk.index] = chunk
    return chunks


def feed(file: BinaryIO, offset: int, length: int, *sinks: Callable[[memoryview], object]) -> None:
    buffer = memoryview(bytearray(min(length, _BLOCK)))
    while length:
        count = os.preadv(file.fileno(), [buffer[:length]], offset)
        if not count:
            raise Corrupt(f"{file.name} is shorter than it should be")
        for sink in sinks:
            sink(buffer[:count])
        offset, length = offset + count, length - count


def open_verified(path: Path, offset: int, chunk: Chunk, *sinks: Callable[[memoryview], object]) -> Extent:
    try:
        file = path.open("rb", buffering=0)
        try:
            whole = blake3()
            feed(file, offset, chunk.length, whole.update, *sinks)
            if whole.digest() != chunk.blake3:
                raise Corrupt(f"chunk {chunk.index} in {path} does not match its hash")
        except BaseException:
            file.close()
            raise
    except OSError as error:
        raise Corrupt(f"can't read {path}: {error.strerror}") from None
    return Extent(file, offset, chunk.length)


def list_whole_file(path: Path, digest: Digest, layout: Layout) -> dict[int, Chunk]:
    """The chunk list of a blob that lies in one file, if its digest matches."""
    chunks, hasher = {}, digest.hasher()
    try:
        with path.open("rb", buffering=0) as file:
            for index in range(layout.count):
                cutter = Cutter(layout, index)
                feed(file, layout.offset(index), layout.length(index), hasher.update, cutter.update)
                chunks[index] = cutter.finish()
    except OSError as error:
        raise Corrupt(f"can't read {path}: {error.strerror}") from None
    if hasher.hexdigest() != digest.hex:
        raise Corrupt(f"{path} does not match its digest")
    return chunks


class ChunkWriter:
    """Writes one chunk under a temporary name, hashing as it goes."""

    def __init__(self, folder: Path, layout: Layout, index: int) -> None:
        self._target = folder / str(index)
        self._path = folder / f"{index}.{secrets.token_hex(4)}.tmp"
        self._cutter = Cutter(layout, index)

    def write(self, parts: Iterable[bytes | memoryview]) -> None:
        with self._path.open("ab") as file:
            for part in parts:
                file.write(part)
                self._cutter.update(part)

    def finish(self, expected: Chunk | None) -> Chunk:
        chunk = self._cutter.finish()
        if expected and chunk != expected:
            raise Corrupt(f"chunk {chunk.index} does not match its hash")
        self._path.replace(self._target)
        return chunk

    def abandon(self) -> None:
        with suppress(OSError):
            self._path.unlink()


class BlobFiles:
    def __init__(self, folder: Path, layout: Layout) -> None:
        self.folder, self._layout = folder, layout

    def read_list(self) -> dict[int, Chunk] | None:
        chunks = self._entries("list")
        return chunks if len(chunks) == self._layout.count else None

    def write_list(self, chunks: dict[int, Chunk]) -> None:
        write_atomically(self.folder / "list", encode_entries(chunks.values()))
        (self.folder / "journal").unlink(missing_ok=True)

    def note(self, chunk: Chunk) -> None:
        with (self.folder / "journal").open("ab") as file:
            file.write(encode_entries([chunk]))

    def resume(self) -> dict[int, Chunk]:
        """Make the blob partial, and give the chunks that are really there."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        kept = {}
        for index, chunk in (self._entries("journal") | self._entries("list")).items():
            with suppress(Corrupt):
                open_verified(self.folder / str(index), 0, chunk).file.close()
                kept[index] = chunk
        write_atomically(self.folder / "journal", encode_entries(kept.values()))
        for path in self.folder.iterdir():
            if path.name != "journal" and not (path.name.isdecimal() and int(path.name) in kept):
                path.unlink(missing_ok=True)
        return kept

    def _entries(self, name: str) -> dict[int, Chunk]:
        try:
            return decode_entries((self.folder / name).read_bytes(), self._layout)
        except OSError:
            return {}
