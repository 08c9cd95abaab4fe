"""Images made on the spot. The same arguments always give the same bytes."""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import platform
import random
import subprocess
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from tests.lab.needs import missing, need_program

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CONFIG = "application/vnd.oci.image.config.v1+json"
_TAR = "application/vnd.oci.image.layer.v1.tar"
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())


def _digest(file: BinaryIO) -> str:
    return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


@dataclass(frozen=True)
class Blob:
    digest: str
    size: int
    media_type: str
    diff_id: str
    """The digest after decompression."""
    source: bytes | Path = field(repr=False)

    @classmethod
    def of(cls, data: bytes, media_type: str = _TAR) -> Blob:
        digest = _digest(io.BytesIO(data))
        return cls(digest, len(data), media_type, digest, data)

    @property
    def data(self) -> bytes:
        return self.source if isinstance(self.source, bytes) else self.source.read_bytes()

    def open(self) -> BinaryIO:
        return io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source.open("rb")

    def descriptor(self) -> dict[str, object]:
        return {"mediaType": self.media_type, "digest": self.digest, "size": self.size}


@dataclass(frozen=True)
class Image:
    manifest: Blob
    config: Blob
    layers: tuple[Blob, ...]

    @classmethod
    def of(cls, layers: Iterable[Blob], command: Sequence[str] = ("/bin/sh",)) -> Image:
        layers = tuple(layers)
        settings = {
            "architecture": _ARCHITECTURE,
            "os": "linux",
            "config": {"Cmd": list(command), "Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]},
        }
        config = Blob.of(json.dumps(settings).encode(), _CONFIG)
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": config.descriptor(),
            "layers": [layer.descriptor() for layer in layers],
        }
        return cls(Blob.of(json.dumps(manifest).encode(), MANIFEST), config, layers)

    @property
    def digest(self) -> str:
        return self.manifest.digest

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return (self.config, *self.layers)

    @property
    def size(self) -> int:
        """The blob bytes of one copy."""
        return sum(blob.size for blob in self.blobs)


def random_bytes(size: int, seed: object) -> bytes:
    generator = random.Random(str(seed))
    return b"".join(generator.randbytes(min(MIB, size - start)) for start in range(0, size, MIB))


def random_image(sizes: Iterable[float], seed: object = 0) -> Image:
    """Layers of exactly these sizes in bytes. They are noise: they can be pulled, but not unpacked."""
    return Image.of(Blob.of(random_bytes(int(size), (seed, index))) for index, size in enumerate(sizes))


def tar_layer(files: Mapping[str, bytes], links: Mapping[str, str] | None = None) -> Blob:
    """A gzipped layer of executable files and symbolic links."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
        for name, target in (links or {}).items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
    packed = gzip.compress(archive.getvalue(), compresslevel=0, mtime=0)  # noise would not shrink anyway
    archive.seek(0)
    return Blob(_digest(io.BytesIO(packed)), len(packed), f"{_TAR}+gzip", _digest(archive), packed)


def file_layer(path: Path) -> Blob:
    """The layer in a .tar.gz file, which stays on disk."""
    with path.open("rb") as packed, gzip.open(path) as unpacked:
        return Blob(_digest(packed), path.stat().st_size, f"{_TAR}+gzip", _digest(unpacked), path)


def busybox_layer(more_files: Mapping[str, bytes] | None = None) -> Blob:
    program = need_program("busybox")
    if subprocess.run(["ldd", program], capture_output=True).returncode == 0:
        missing("needs a statically linked busybox (Debian's busybox-static)")
    applets = subprocess.run([program, "--list"], capture_output=True, text=True, check=True).stdout.split()
    links = {f"bin/{applet}": "busybox" for applet in applets if applet != "busybox"}
    return tar_layer({"bin/busybox": Path(program).read_bytes(), **(more_files or {})}, links)


def payload(index: int, size: float, seed: object = 0) -> bytes:
    """What `busybox_image` puts in /data/<index>."""
    return random_bytes(int(size), (seed, index))


def busybox_image(
    sizes: Iterable[float] = (), seed: object = 0, command: Sequence[str] = ("/bin/sh",)
) -> Image:
    """An image that runs: busybox, then for each size a layer with one file of noise, /data/0 and so on."""
    data = (tar_layer({f"data/{index}": payload(index, size, seed)}) for index, size in enumerate(sizes))
    return Image.of([busybox_layer(), *data], command)


def pause_image() -> Image:
    """A sandbox image for pods."""
    return busybox_image(command=("/bin/sh", "-c", "trap exit TERM INT; sleep 2147483647 & wait"))
