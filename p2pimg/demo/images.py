"""Made-up images. Their layers are seeded random bytes: they can be pulled, but not unpacked.

image = make_image([40 * MIB, 300_000], seed=1)
image.manifest.digest, image.layers[0].size, image.blobs[image.layers[0].digest]
index = make_index([image, make_image([100], seed=2, platform="linux/arm64")])
"""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from p2pimg.oci.digest import Digest
from p2pimg.oci.manifest import OCI_INDEX, OCI_MANIFEST, Descriptor, Manifest, Platform

MIB = 1 << 20

_CONFIG = "application/vnd.oci.image.config.v1+json"
_LAYER = "application/vnd.oci.image.layer.v1.tar"


@dataclass(frozen=True)
class Image:
    manifest: Manifest = field(repr=False)
    blobs: dict[Digest, bytes] = field(repr=False)  # configs too, and an index's children's
    children: tuple[Manifest, ...] = field(default=(), repr=False)
    platform: Platform | None = None

    @property
    def layers(self) -> list[Descriptor]:
        return self.manifest.blobs()[1:]

    @property
    def size(self) -> int:
        """One copy of every blob."""
        return sum(map(len, self.blobs.values()))


def make_image(
    layer_sizes: Sequence[int], seed: int | str = 0, *, platform: str | None = None, algorithm: str = "sha256"
) -> Image:
    """A layer depends on the seed, its place and its size, so images of one seed share layers."""
    machine = Platform.parse(platform) if platform else Platform.local()
    layers = [_random_bytes(f"{seed}/{place}/{size}", size) for place, size in enumerate(layer_sizes)]
    digests = [Digest.of(layer, algorithm) for layer in layers]
    rootfs = {"type": "layers", "diff_ids": digests}
    config = json.dumps({**_describe(machine), "config": {}, "rootfs": rootfs}).encode()
    config_digest = Digest.of(config, algorithm)
    manifest = _manifest(
        OCI_MANIFEST,
        algorithm,
        config=_entry(_CONFIG, config_digest, config),
        layers=[_entry(_LAYER, digest, layer) for digest, layer in zip(digests, layers, strict=True)],
    )
    return Image(manifest, {config_digest: config, **dict(zip(digests, layers, strict=True))}, (), machine)


def make_index(images: Sequence[Image]) -> Image:
    entries = [
        _entry(image.manifest.media_type, image.manifest.digest, image.manifest.body)
        | ({"platform": _describe(image.platform)} if image.platform else {})
        for image in images
    ]
    blobs = {digest: data for image in images for digest, data in image.blobs.items()}
    return Image(_manifest(OCI_INDEX, "sha256", manifests=entries), blobs, tuple(i.manifest for i in images))


def _random_bytes(seed: str, size: int) -> bytes:
    source = random.Random(seed)
    return b"".join(source.randbytes(min(MIB, size - offset)) for offset in range(0, size, MIB))


def _describe(platform: Platform) -> dict[str, str]:
    variant = {"variant": platform.variant} if platform.variant else {}
    return {"os": platform.os, "architecture": platform.architecture, **variant}


def _entry(media_type: str, digest: Digest, data: bytes) -> dict[str, object]:
    return {"mediaType": media_type, "digest": digest, "size": len(data)}


def _manifest(media_type: str, algorithm: str, **fields: object) -> Manifest:
    body = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}, indent=1).encode()
    return Manifest(Digest.of(body, algorithm), media_type, body)
