"""Fetches an image's later layers while the client is still on its first few.

It waits for the client to ask for a layer. That shows which platform it chose, and which layers it has:
a runtime skips a leading run of layers that it has unpacked, and needs all that follow.
"""

import logging
from collections import OrderedDict

from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Error, Invalid
from p2pimg.oci.manifest import Descriptor, Manifest
from p2pimg.oci.reference import Repository
from p2pimg.pull.access import Access
from p2pimg.pull.blobs import Blobs
from p2pimg.pull.parts import Parts

log = logging.getLogger(__name__)

AHEAD = 32
_MAX_RUNNING = 128
_MAX_REMEMBERED = 4096
_MAX_PARSED = 256 << 10  # a larger manifest would hold up the loop


class Prefetcher:
    def __init__(self, parts: Parts, blobs: Blobs) -> None:
        self._parts, self._blobs = parts, blobs
        self._places: OrderedDict[tuple[Repository, Digest], tuple[list[Descriptor], int]] = OrderedDict()
        self._running: set[Digest] = set()

    def saw(self, repository: Repository, manifest: Manifest) -> None:
        try:
            blobs = manifest.blobs() if len(manifest.body) <= _MAX_PARSED else []
        except Invalid:
            return  # it is the client's to judge
        for position, blob in enumerate(blobs):
            self._places[repository, blob.digest] = blobs, position
            self._places.move_to_end((repository, blob.digest))
        while len(self._places) > _MAX_REMEMBERED:
            self._places.popitem(last=False)

    def likely_size(self, repository: Repository, digest: Digest) -> int | None:
        blobs, position = self._places.get((repository, digest), ([], 0))
        return blobs[position].size if blobs else None

    def asked_for(self, access: Access, digest: Digest) -> None:
        blobs, position = self._places.get((access.repository, digest), ([], 0))
        if not position or not self._parts.policy.prefetch:  # the config is fetched even if no layer is
            return
        cache = self._parts.cache
        room = cache.limit // 2 - blobs[position].size  # or it would evict what the client has yet to read
        for layer in blobs[position + 1 :][:AHEAD]:
            room -= layer.size
            if room < 0 or len(self._running) >= _MAX_RUNNING:
                break
            if layer.digest not in self._running and not cache.finished(layer.digest):
                self._running.add(layer.digest)
                self._parts.tasks.spawn(self._fetch(access, layer))

    async def _fetch(self, access: Access, layer: Descriptor) -> None:
        try:
            blob, access = await self._blobs.admit(access, layer.digest, layer.size)
            await self._blobs.hold(access, blob)
            self._parts.traffic.events["prefetch"] += 1
        except Error as error:
            log.debug("a prefetch failed", extra={"digest": layer.digest, "error": str(error)})
        finally:
            self._running.discard(layer.digest)
