"""Works out what a node must hold, and know, to serve an image."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from p2pimg.admin.messages import MAX_IMAGES
from p2pimg.cluster.facts import Fact
from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Invalid, NotFound
from p2pimg.oci.login import ANONYMOUS
from p2pimg.oci.manifest import Descriptor, Manifest, Platform
from p2pimg.oci.reference import Reference
from p2pimg.pull.access import Access, blob_key, grant_key, manifest_key, tag_key
from p2pimg.pull.puller import Puller

T = TypeVar("T")

_MAX_DEPTH = 4
_MAX_BLOBS = 1000
_MAX_MANIFEST_BYTES = 6 << 20  # together, so that a plan fits into one peer message
_ASKED_AT_ONCE = 8


class Plan(msgspec.Struct):
    """One image for one platform. Every blob in it was seen in its repository by the registry's own word."""

    image: str
    manifests: list[tuple[Digest, bytes]]  # from the index down
    blobs: list[tuple[Digest, int]]
    facts: list[Fact]

    @property
    def size(self) -> int:
        return sum(size for _, size in self.blobs)

    @property
    def digests(self) -> list[Digest]:
        return [digest for digest, _ in (*self.manifests, *self.blobs)]


def parse_images(texts: Sequence[str]) -> list[Reference]:
    if len(texts) > MAX_IMAGES:
        raise Invalid(f"{len(texts)} images were named: one command takes at most {MAX_IMAGES}")
    return list(dict.fromkeys(map(Reference.parse, texts)))


def key_of(image: Reference) -> str:
    if isinstance(image.target, Digest):
        return manifest_key(image.repository, image.target)
    return tag_key(image.repository, image.target)


async def each(items: Iterable[T], work: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """In order. The first failure ends the rest, and is raised as itself."""
    waiting = iter(items)

    async def worker() -> None:
        for item in waiting:
            await work(item)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(at_once):
                tasks.create_task(worker())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def make_plan(puller: Puller, access: Access, image: Reference, top: Manifest, platform: str) -> Plan:
    chain = [top]
    while children := await asyncio.to_thread(chain[-1].children):
        child = await asyncio.to_thread(chain[-1].child_for, Platform.parse(platform))
        if not child:
            offered = sorted({str(c.platform) for c in children} - {"unknown/unknown"})
            raise NotFound(f"{image} has no {platform} image, only {', '.join(offered[:12])[:300]}")
        if len(chain) == _MAX_DEPTH:
            raise Invalid(f"{image} nests its indexes more than {_MAX_DEPTH - 1} deep")
        chain.append(await puller.manifests.get(access, child.digest))
    sizes = {blob.digest: blob.size for blob in await asyncio.to_thread(chain[-1].blobs)}
    if not sizes:
        raise Invalid(f"{image} lists no blobs, or has a manifest of a kind that preheat can't read")
    if len(sizes) > _MAX_BLOBS or sum(len(manifest.body) for manifest in chain) > _MAX_MANIFEST_BYTES:
        raise Invalid(f"{image} has over {_MAX_BLOBS} layers, or over 6 MiB of manifests")

    async def admit(digest: Digest) -> None:
        found: Descriptor = (await puller.blobs.admit(access, digest))[0]
        sizes[digest] = found.size

    await each(list(sizes), admit, _ASKED_AT_ONCE)
    repository = image.repository
    keys = [
        key_of(image),
        grant_key(repository, puller.gate.fingerprint(ANONYMOUS)),
        grant_key(repository, puller.gate.fingerprint(access.logins[0])),
        *(manifest_key(repository, manifest.digest) for manifest in chain),
        *(blob_key(repository, digest) for digest in sizes),
    ]
    facts = [fact for key in dict.fromkeys(keys) if (fact := puller.knowledge.get(key))]
    return Plan(str(image), [(m.digest, m.body) for m in chain], list(sizes.items()), facts)
