"""Spares a chunk that has just been verified a second hash on its way to the client that waits for it."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from p2pimg.oci.chunks import Chunk
from p2pimg.store.files import Extent

VALID_FOR = 1.0


@dataclass(frozen=True, slots=True)
class Receipt:
    """Its methods block."""

    path: Path
    chunk: Chunk
    issued: float
    stamp: tuple[int, ...]

    @classmethod
    def issue(cls, path: Path, chunk: Chunk, open_verified: Callable[[Chunk], Extent]) -> Self:
        with open_verified(chunk).file as file:
            return cls(path, chunk, time.monotonic(), _stamp(file.fileno()))

    def redeem(self) -> Extent | None:
        """None if it is too late, or the file has been touched since."""
        if time.monotonic() - self.issued < VALID_FOR:
            with suppress(OSError):
                file = self.path.open("rb", buffering=0)
                if _stamp(file.fileno()) == self.stamp:
                    return Extent(file, 0, self.chunk.length)
                file.close()
        return None


def _stamp(descriptor: int) -> tuple[int, ...]:
    status = os.fstat(descriptor)
    return status.st_ino, status.st_size, status.st_ctime_ns
