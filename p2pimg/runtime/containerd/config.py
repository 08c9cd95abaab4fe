"""The few settings of containerd's config.toml that decide whether it uses a mirror.

Which table counts depends on the file's `version` and on containerd's release:

- 1.x reads `plugins.cri` in a file of version 1, and OLD_TABLE in one of version 2. An imported file that
  has that table replaces it whole.
- 2.x reads NEW_TABLE, and OLD_TABLE in a file of version 2. Imported files are merged key by key.
"""

from __future__ import annotations

import glob
import os
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from p2pimg.oci.errors import Invalid
from p2pimg.runtime import edits

OLD_TABLE = "io.containerd.grpc.v1.cri"
NEW_TABLE = "io.containerd.cri.v1.images"
JOINED_DEFAULT = "/etc/containerd/certs.d:/etc/docker/certs.d"  # from 2.2; before that, empty

_MAX_FILES = 256

Release = tuple[int, int]


@dataclass(frozen=True, slots=True)
class ContainerdConfig:
    files: tuple[Path, ...]  # in the order read
    table: str  # where this containerd looks for `registry.config_path`
    config_path: str  # in force, so perhaps the release's default
    set_in: Path | None  # None: no file that counts sets it
    overlooked: str  # where a config_path stands that containerd does not read, and why
    discards: bool
    pulls_locally: bool  # rather than through the transfer service, which does not split config_path
    has_inline_mirrors: bool  # the deprecated `registry.mirrors`, which can't be combined with config_path
    cri_disabled: bool


def read(path: Path, release: Release | None = None) -> ContainerdConfig:
    """Without a `release`, the file's version stands for it. Raises Invalid."""
    documents = _documents(path)
    versions = [version for document in documents.values() if type(version := document.get("version")) is int]
    version = versions[-1] if versions else 1
    is_new = release >= (2, 0) if release else max(versions, default=1) >= 3
    table = NEW_TABLE if is_new and version != 2 else OLD_TABLE if version >= 2 else "cri"

    settings: dict[str, Any] = {}
    set_in, overlooked = None, ""
    for file, document in documents.items():
        plugins = _table(document, "plugins")
        names = [table] if not is_new else [NEW_TABLE, *[OLD_TABLE] * (document.get("version") == 2)]
        for name in ("cri", NEW_TABLE, OLD_TABLE):
            found = _settings(_table(plugins, name), name)
            if name in names and name in plugins:
                if not is_new:
                    if settings.get("config_path"):
                        overlooked = f"{file} replaces the whole table in which {set_in} sets it"
                    settings, set_in = {}, None
                settings |= found
                set_in = file if "config_path" in found else set_in
            elif found.get("config_path"):
                stated = document.get("version", 1)
                overlooked = f'{file} sets it under plugins."{name}", which is not read in version {stated}'

    config_path = settings.get("config_path", "")
    if not isinstance(config_path, str):
        raise Invalid(f"{set_in}: config_path is not a string")
    if not set_in and release and release >= (2, 2) and not settings.get("mirrors"):
        config_path = JOINED_DEFAULT
    discards = settings.get("discard_unpacked_layers") is True
    disabled = [name for document in documents.values() for name in _strings(document, "disabled_plugins")]
    return ContainerdConfig(
        tuple(documents),
        table,
        config_path,
        set_in,
        "" if config_path and set_in else overlooked,
        discards,
        discards or settings.get("use_local_image_pull") is True or bool(release and release < (2, 1)),
        bool(settings.get("mirrors")),
        any(name in ("cri", OLD_TABLE, NEW_TABLE) for name in disabled),
    )


def discards_layers(path: Path) -> bool:
    """False also if the configuration can't be read."""
    with suppress(Invalid):
        return read(path).discards
    return False


def running_release(socket: Path, timeout: float = 2) -> Release | None:
    """Asks the containerd that listens there, if one does."""
    if not os.path.exists(socket):
        return None
    import grpc  # slow to load

    options = [("grpc.default_authority", "localhost"), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"unix://{socket.absolute()}", options) as channel:
        try:
            ask = channel.unary_unary("/containerd.services.version.v1.Version/Version")
            answer = ask(b"", timeout=timeout)
        except grpc.RpcError:
            return None
    match = re.match(rb"\n.v?(\d{1,4})\.(\d{1,4})", answer, re.DOTALL)  # field 1, its length, the release
    return (int(match[1]), int(match[2])) if match else None


def _documents(root: Path) -> dict[Path, dict[str, Any]]:
    documents: dict[Path, dict[str, Any]] = {}
    pending = [Path(os.path.abspath(root))]
    for path in pending:
        if path in documents:
            continue
        if len(documents) >= _MAX_FILES:
            raise Invalid(f"{root} imports more than {_MAX_FILES} files")
        documents[path] = _parse(path)
        for pattern in _strings(documents[path], "imports"):
            absolute = os.path.normpath(os.path.join(path.parent, pattern))
            pending += map(
                Path, sorted(glob.glob(absolute, include_hidden=True)) if "*" in pattern else [absolute]
            )
    return documents


def _parse(path: Path) -> dict[str, Any]:
    try:
        if (data := edits.read(path)) is None:
            raise Invalid("there is no such file")
        return tomllib.loads(edits.decode(data).removeprefix("\ufeff"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Invalid(f"{path}: it is not valid TOML: {error}") from None
    except (ValueError, OSError) as error:
        raise Invalid(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _settings(plugin: dict[str, Any], name: str) -> dict[str, Any]:
    registry, images = (
        _table(plugin, "registry"),
        plugin if name == NEW_TABLE else _table(plugin, "containerd"),
    )
    places = {
        "config_path": registry,
        "mirrors": registry,
        "discard_unpacked_layers": images,
        "use_local_image_pull": images,
    }
    return {key: place[key] for key, place in places.items() if key in place}


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := parent.get(key), dict) else {}


def _strings(parent: dict[str, Any], key: str) -> list[str]:
    values = parent.get(key)
    return [v for v in values if isinstance(v, str) and "\0" not in v] if isinstance(values, list) else []
