"""The images in this node's cache. The cache knows only blobs; names come from the facts beside them."""

import asyncio
import time
from dataclasses import dataclass, field

import msgspec

from p2pimg.admin.messages import CachedImage, Change
from p2pimg.admin.preheat.plans import key_of, parse_images
from p2pimg.cluster.wire import Call
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Invalid
from p2pimg.oci.manifest import Manifest
from p2pimg.oci.reference import Reference
from p2pimg.pull.access import descriptor_of
from p2pimg.pull.puller import Puller

_MAX_DEPTH = 4
_MAX_LISTED = 10_000
_IN_USE_FOR = 8.0  # a blob stays in use for a few seconds after its pull, for the neighbours


class Shelf(msgspec.Struct):
    images: list[CachedImage]
    used: int
    limit: int


class ListHere(Call[Shelf]):
    images: list[str] = []


class RemoveHere(Call[list[Change]]):
    images: list[str]


class UnpinHere(Call[list[Change]]):
    images: list[str]


class PurgeHere(Call[list[Change]]):
    images: list[str]


@dataclass
class _Contents:
    manifests: set[Digest] = field(default_factory=set)
    blobs: dict[Digest, int] = field(default_factory=dict)

    @property
    def digests(self) -> set[Digest]:
        return self.manifests | self.blobs.keys()


def _repository_of(name: str) -> str:
    return name.rpartition("@" if "@" in name else ":")[0]


class Inventory:
    def __init__(self, puller: Puller) -> None:
        self._puller, self._cache, self._knowledge = puller, puller.parts.cache, puller.knowledge
        handlers = puller.parts.network.handlers
        handlers.add(ListHere, self._list)
        handlers.add(RemoveHere, self._remove)
        handlers.add(UnpinHere, self._unpin)
        handlers.add(PurgeHere, self._purge)

    async def _images(self) -> dict[str, tuple[Digest, _Contents]]:
        """By name. An image that a tag or an index leads to is not listed by its digest as well."""
        named: dict[str, Digest] = {}
        for count, key in enumerate(list(self._knowledge.keys())):
            kind, _, name = key.partition("/")
            if kind in ("tag", "manifest") and (fact := self._knowledge.get(key)) and fact.value:
                named[name] = descriptor_of(fact).digest
            if count % 500 == 0:
                await asyncio.sleep(0)
        contents = {digest: await self._contents(digest) for digest in set(named.values())}
        pinned = {pin.partition(":")[2] for pin in self._cache.pins()}
        covered = {
            f"{_repository_of(name)}@{digest}"
            for name, top in named.items()
            for digest in contents[top].manifests
            if digest != top or "@" not in name
        }
        return {
            name: (digest, contents[digest])
            for name, digest in named.items()
            if contents[digest].blobs and (name not in covered or name in pinned)
        }

    async def _contents(self, top: Digest) -> _Contents:
        contents, level = _Contents(), [top]
        for _ in range(_MAX_DEPTH):
            below: list[Digest] = []
            for digest in filter(self._cache.finished, set(level) - contents.manifests):
                if (body := await self._puller.manifests.held(digest)) is None:
                    continue
                manifest = Manifest(digest, "", body)
                contents.manifests.add(digest)
                try:
                    blobs, children = await asyncio.to_thread(lambda m: (m.blobs(), m.children()), manifest)
                except Invalid:
                    continue  # the registry's own oddity, which lists nothing that could be held
                contents.blobs |= {blob.digest: blob.size for blob in blobs}
                below += [child.digest for child in children]
            level = below
        return contents

    async def _list(self, call: ListHere, caller: str) -> Shelf:
        wanted, pins = {str(image) for image in parse_images(call.images)}, self._cache.pins()
        rows: dict[str, CachedImage] = {}
        for name, (digest, contents) in (await self._images()).items():
            held = sum(size for blob, size in contents.blobs.items() if self._cache.finished(blob))
            rows[name] = CachedImage(name, digest, sum(contents.blobs.values()), held)
        for pin, digests in pins.items():
            reason, _, name = pin.partition(":")
            if name in rows and rows[name].digest in digests:
                rows[name].pins.append(reason)
            elif digests:  # its tag has moved on or was purged, and it must still be seen, to be unpinned
                size = sum(blob.size for digest in digests if (blob := self._cache.blobs.get(Digest(digest))))
                rows[pin] = CachedImage(name, digests[0], size, size, [reason])
                rows.pop(f"{_repository_of(name)}@{digests[0]}", None)
        listed = [row for row in rows.values() if not wanted or row.image in wanted]
        return Shelf(listed[:_MAX_LISTED], self._cache.used, self._cache.limit)

    def _drop_pins(self, image: Reference, *, sparing: str = "") -> set[Digest] | None:
        """Gives what they held, or None if there were none."""
        pins = {n: d for n, d in self._cache.pins().items() if n.partition(":")[2] == str(image)}
        pins.pop(f"{sparing}:{image}", None)
        for name in pins:
            self._cache.unpin(name)
        return {Digest(digest) for digests in pins.values() for digest in digests} if pins else None

    async def _unpin(self, call: UnpinHere, caller: str) -> list[Change]:
        """An import stays pinned, since no registry could give it back."""
        changes = [
            Change(str(image), nodes=int(self._drop_pins(image, sparing="import") is not None))
            for image in parse_images(call.images)
        ]
        await self._cache.records.save()
        return changes

    async def _remove(self, call: RemoveHere, caller: str) -> list[Change]:
        cache, doomed = self._cache, dict[Reference, set[Digest]]()
        images = await self._images()
        for image in parse_images(call.images):
            fact = self._knowledge.get(key_of(image))
            contents = (
                await self._contents(descriptor_of(fact).digest) if fact and fact.value else _Contents()
            )
            doomed[image] = contents.digests | (self._drop_pins(image) or set())
        tops = set().union(*doomed.values())  # other names for the same manifest go with it
        needed = cache.pinned().union(*(c.digests for digest, c in images.values() if digest not in tops))
        deadline, changes = time.monotonic() + _IN_USE_FOR, []
        for image, digests in doomed.items():
            changes.append(change := Change(str(image), nodes=int(bool(digests))))
            # The largest first, so that the manifest still names what is left if this is cut short.
            for blob in sorted(filter(None, map(cache.blobs.get, digests)), key=lambda blob: -blob.size):
                spared = blob.digest in needed or blob.borrowed
                while blob.users and not spared and time.monotonic() < deadline:  # noqa: ASYNC110 - polled
                    await asyncio.sleep(0.1)
                if spared or blob.users:
                    change.kept += blob.size
                else:
                    await cache.remove(blob)
                    change.freed += blob.size
        await cache.records.save()
        return changes

    async def _purge(self, call: PurgeHere, caller: str) -> list[Change]:
        changes = []
        for image in parse_images(call.images):
            fact = self._knowledge.get(key_of(image))
            changes.append(Change(str(image), nodes=int(bool(fact and fact.value))))
            self._knowledge.purge(key_of(image))
        await self._cache.records.save()
        return changes
