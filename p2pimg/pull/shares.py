"""The blobs that are moving through this node, and its answers to neighbours who ask about them."""

import asyncio
import time

from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Corrupt, NotFound, Unavailable
from p2pimg.oci.login import ANONYMOUS
from p2pimg.oci.reference import Repository
from p2pimg.pull.access import Access
from p2pimg.pull.chain import Pace
from p2pimg.pull.direct import ChunkServer
from p2pimg.pull.neighbour import Mood, State
from p2pimg.pull.passing import Passing
from p2pimg.pull.seeker import ReadFor
from p2pimg.pull.share import Community, Share
from p2pimg.store.blob import Blob
from p2pimg.store.files import Extent
from p2pimg.store.loan import Gone
from p2pimg.transfer.parts import Parts

MAX_SHARES = 1024
_VOID_COOLDOWN = 1.0  # lets the news reach every node before anyone starts again


class Shares:
    def __init__(self, parts: Parts) -> None:
        self.community = Community(pace=Pace(lambda: parts.traffic.rate, lambda: parts.traffic.uplink_idle))
        self.active: dict[Digest, Share] = {}
        self._parts = parts
        self._tasks: dict[Digest, asyncio.Task[None]] = {}
        parts.network.handlers.add(State, self._on_state)
        parts.network.handlers.add(ReadFor, self._on_read_for)
        ChunkServer(parts.network, parts.traffic, self._open_chunk, self._passing)

    async def pull(self, access: Access, digest: Digest, size: int) -> Share:
        """Starts the blob coming, unless it is already. It goes on whether or not anyone waits."""
        while (share := self.active.get(digest)) and (share.stock.failure or share.stock.layout.size != size):
            if not share.stock.failure:  # a manifest gave a wrong size
                share.stock.fail(Unavailable(f"{digest} has {size} bytes, not {share.stock.layout.size}"))
            await asyncio.wait([self._tasks[digest]], timeout=1)
        share = share or self._start(digest, size)
        share.offer(access)
        return share

    def damaged(self, blob: Blob, error: Corrupt) -> None:
        """A file failed its check, or containerd deleted it. The next pull fetches what is lost."""
        if not self._parts.cache.is_current(blob):
            return  # it is being mended already
        share = self.active.get(blob.digest)
        if share and not blob.finished and share.blob is not blob:
            return  # its mending is about to begin
        known = not blob.finished and (not share or share.stock.failure)
        self._parts.traffic.corrupt["disk"] += not known and not blob.borrowed
        self._parts.cache.spoil(blob)
        if share:
            share.stock.fail(error)

    def _start(self, digest: Digest, size: int) -> Share:
        if len(self.active) >= MAX_SHARES:
            raise Unavailable(f"more than {MAX_SHARES} blobs are moving through this node")
        share = self.active[digest] = Share(self._parts, self.community, digest, size)
        self._tasks[digest] = self._parts.tasks.spawn(self._run(share))
        return share

    async def _run(self, share: Share) -> None:
        try:
            await share.run()
            if share.stock.void:
                await asyncio.sleep(_VOID_COOLDOWN)
        finally:
            del self.active[share.digest], self._tasks[share.digest]

    def _on_state(self, state: State, sender: str) -> None:
        share = self.active.get(state.digest)
        asking = state.mood in (Mood.LINKED, Mood.WILLING)
        if not share and state.mood == Mood.LINKED and len(self.active) < MAX_SHARES:
            blob = self._parts.cache.finished(state.digest)
            share = self._start(blob.digest, blob.size) if blob else None
        if share and not share.stock.failure:
            share.hear(state, sender)
        elif asking:
            held = self._parts.cache.finished(state.digest) and state.mood == Mood.WILLING
            self._parts.network.tell(sender, State(state.digest, state.size, Mood.BYE if held else Mood.GONE))

    def _on_read_for(self, call: ReadFor, caller: str) -> None:
        access = Access(Repository.parse(call.repository, call.registry), (ANONYMOUS,))
        if not self.community.leaving and call.digest not in self.active:
            self._start(call.digest, call.size).offer(access)

    def _passing(self, digest: Digest) -> Passing | None:
        return self.active[digest].passing if digest in self.active else None

    async def _open_chunk(self, digest: Digest, index: int) -> Extent:
        cache, share = self._parts.cache, self.active.get(digest)
        partial = share if share and share.stock.have >> index & 1 and not share.stock.failure else None
        blob = partial.blob if partial else cache.finished(digest)
        if blob and index < blob.layout.count:
            with cache.using(blob):
                try:
                    return await blob.open((partial.stock.chunks if partial else await blob.chunks())[index])
                except Corrupt as error:
                    self._parts.traffic.corrupt["disk"] += bool(blob.borrowed) and not isinstance(error, Gone)
                    self.damaged(blob, error)
        raise NotFound(f"no chunk {index} of {digest} here")

    async def drain(self, deadline: float) -> None:
        """Hands leases over, and waits until the neighbours have whatever only this node had."""
        self.community.leaving = True
        while time.monotonic() < deadline and any(map(_is_needed, self.active.values())):  # noqa: ASYNC110 - polled
            await asyncio.sleep(0.1)


def _is_needed(share: Share) -> bool:
    sole = share.stock.scarce & ~share.around.held
    return bool(share.around.pullers() and (sole or share.seeker.reading))
