"""Manifests and indexes. They are served byte for byte; parsing only finds what they point to."""

from __future__ import annotations

import platform as host
import re
from dataclasses import dataclass

import msgspec

from p2pimg.oci.digest import Digest
from p2pimg.oci.errors import Invalid, quote

MAX_MANIFEST_BYTES = 4 << 20

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_INDEX = "application/vnd.oci.image.index.v1+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
DOCKER_LIST = "application/vnd.docker.distribution.manifest.list.v2+json"
MANIFEST_TYPES = (OCI_INDEX, DOCKER_LIST, OCI_MANIFEST, DOCKER_MANIFEST)

_MEDIA_TYPE = re.compile(r"[\w!#$&^.+-]{1,127}/[\w!#$&^.+-]{1,127}", re.ASCII)
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm"}


def is_media_type(text: str) -> bool:
    return bool(_MEDIA_TYPE.fullmatch(text))


class Platform(msgspec.Struct, frozen=True):
    os: str = ""
    architecture: str = ""
    variant: str = ""

    @classmethod
    def parse(cls, text: str) -> Platform:
        parts = text.strip().lower().split("/")
        if len(parts) not in (2, 3) or not all(parts):
            raise Invalid(f"{quote(text)} is not a platform: expected OS/ARCHITECTURE, such as linux/arm64")
        return cls(*parts)

    @classmethod
    def local(cls) -> Platform:
        return cls("linux", _ARCHITECTURES.get(host.machine(), host.machine()))

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))


@dataclass(frozen=True, slots=True)
class Descriptor:
    digest: Digest
    size: int
    media_type: str = ""
    platform: Platform | None = None


class _Entry(msgspec.Struct, rename="camel"):
    digest: str
    size: int
    media_type: str = ""
    platform: Platform | None = None
    urls: list[str] | None = None


class _Document(msgspec.Struct):
    config: _Entry | None = None
    layers: list[_Entry] | None = None
    manifests: list[_Entry] | None = None


@dataclass(frozen=True, slots=True)
class Manifest:
    digest: Digest
    media_type: str
    body: bytes

    @property
    def descriptor(self) -> Descriptor:
        return Descriptor(self.digest, len(self.body), self.media_type)

    def blobs(self) -> list[Descriptor]:
        """The config, then the layers that the registry holds, in order. Empty for an index."""
        document = self._parse()
        entries = ([document.config] if document.config else []) + (document.layers or [])
        return _descriptors([entry for entry in entries if not entry.urls])

    def children(self) -> list[Descriptor]:
        """The manifests that an index lists. Empty for an image."""
        return _descriptors(self._parse().manifests or [])

    def child_for(self, platform: Platform) -> Descriptor | None:
        """An exact match, else the first of that architecture, else the first that names no platform."""
        children = self.children()
        same_machine = [
            child
            for child in children
            if child.platform
            and (child.platform.os, child.platform.architecture) == (platform.os, platform.architecture)
        ]
        exact = [child for child in same_machine if child.platform == platform]
        return next(iter(exact or same_machine or [child for child in children if not child.platform]), None)

    def _parse(self) -> _Document:
        try:
            return msgspec.json.decode(self.body, type=_Document)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise Invalid(f"manifest {self.digest} can't be read: {error}", "MANIFEST_INVALID") from None


def _descriptors(entries: list[_Entry]) -> list[Descriptor]:
    if any(entry.size < 0 for entry in entries):
        raise Invalid("a manifest lists a negative size", "MANIFEST_INVALID")
    return [Descriptor(Digest(e.digest), e.size, e.media_type, e.platform) for e in entries]
