"""A small blob that is passed on while it arrives.

It has no torrent. Were it passed on only when whole, each hop of a chain would add its whole transfer time.
"""

from collections.abc import AsyncIterator

from p2pimg.oci.errors import Unavailable
from p2pimg.transfer.tasks import Bell

PORTION = 32 << 10  # as much as a piece; less would wake every node of the chain for each packet


class Passing:
    """The last byte waits for the hash, so nobody gets a whole wrong blob from here, and blames this node."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._data = bytearray()
        self._released = 0
        self._ended = False
        self._bell = Bell()

    def add(self, part: bytes) -> None:
        self._data += part
        if len(self._data) - self._released >= PORTION:
            self._release(min(len(self._data), self.size - 1))

    def verified(self) -> None:
        self._release(self.size)

    def end(self) -> None:
        self._ended = True
        self._bell.ring()

    async def portions(self, limit: int) -> AsyncIterator[bytes]:
        """The deadlines of the download that feeds this bound the wait."""
        sent = 0
        while sent < self.size:
            if sent < self._released:
                start, sent = sent, min(self._released, sent + limit)
                yield bytes(self._data[start:sent])
            elif self._ended:
                raise Unavailable("the blob stopped arriving")
            else:
                await self._bell.wait(5)

    def _release(self, count: int) -> None:
        self._released = count
        self._bell.ring()
