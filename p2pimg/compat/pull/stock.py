"""What this node knows and has of one blob, while it is pulling or sharing it."""

import time
from collections.abc import Callable, Iterable

from p2pimg.oci.chunks import Chunk, Layout, seal_of
from p2pimg.oci.errors import Corrupt, Error
from p2pimg.transfer.context import Void as Void
from p2pimg.transfer.tasks import Bell


class Stock:
    """The last chunk is listed only together with a seal, so no node can finish on unchecked bytes."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.chunks: dict[int, Chunk] = {}
        self.seal = b""
        self.known = 0
        self.have = 0
        self.scarce = 0  # held chunks that did not come from this zone's swarm, which may so lack them
        self.checked = 0  # held chunks whose files were verified a moment ago
        self.complete = False
        self.failure: Error | None = None
        self.progressed = time.monotonic()
        self.bell = Bell()
        self._kept: dict[int, Chunk] = {}  # on disk from an earlier attempt, which no digest has vouched for
        self.on_change: Callable[[], None] = lambda: None

    def restore(self, chunks: dict[int, Chunk], *, complete: bool) -> None:
        """From disk. A partial blob's chunks count once a neighbour lists the same, or after `trust_kept`."""
        if complete:
            self.chunks.update(chunks)
            self.known = self.scarce = self.have = self.layout.all
            self.seal, self.complete = seal_of(chunks), True
        else:
            self._kept = {index: chunk for index, chunk in chunks.items() if index != self.layout.last}
            for chunk in list(self.chunks.values()):
                self._confirm(chunk)
        self._changed()

    def trust_kept(self) -> None:
        """Nobody has a verified list to compare them with."""
        while self._kept:
            self.add(self._kept.popitem()[1], scarce=True)

    def learn(self, chunks: Iterable[Chunk], seal: bytes) -> None:
        """From a neighbour."""
        self.seal = self.seal or seal
        for chunk in chunks:
            if (
                chunk.index not in self.chunks
                and self.layout.fits(chunk)
                and (seal or chunk.index != self.layout.last)
            ):
                self.chunks[chunk.index] = chunk
                self.known |= 1 << chunk.index
                self.progressed = time.monotonic()
                self._confirm(chunk)

    def _confirm(self, chunk: Chunk) -> None:
        if self._kept.pop(chunk.index, None) == chunk:
            self.add(chunk, scarce=False)

    def add(self, chunk: Chunk, *, scarce: bool) -> None:
        """A chunk is on disk and verified."""
        bit = 1 << chunk.index
        self.chunks[chunk.index] = chunk
        self.known |= bit
        self.scarce |= bit if scarce and not self.have & bit else 0
        self.have |= bit
        self.checked |= bit
        self.progressed = time.monotonic()
        self._changed()

    def check_seal(self) -> None:
        if seal_of(self.chunks) != self.seal:
            raise Void("this node's chunks are not those that another node has verified", everywhere=False)

    def finish(self) -> None:
        self.complete = True
        self._changed()

    def fail(self, error: Error) -> None:
        if not self.failure:
            self.failure = error
            self._changed()

    async def wait_for(self, index: int) -> Chunk:
        """A chunk that may go to a client. The pull's own deadline bounds the wait."""
        while not (self.complete or (self.have >> index & 1 and index != self.layout.last)) or self.void:
            if self.failure:
                raise self.failure
            await self.bell.wait(5)
        return self.chunks[index]

    @property
    def void(self) -> bool:
        return isinstance(self.failure, Void)

    @property
    def damaged(self) -> bool:
        return isinstance(self.failure, Corrupt)

    def _changed(self) -> None:
        self.bell.ring()
        self.on_change()
