"""containerd's hosts folder.

containerd reads exactly one folder per registry: its own if there is one, however little that holds, else
`_default`. So the mirror goes into every folder, and a registry that must differ from `_default` gets a
folder that repeats what the user has there.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from p2pimg.oci.errors import Invalid
from p2pimg.oci.reference import DOCKER_HUB, parse_registry
from p2pimg.runtime import edits
from p2pimg.runtime.containerd import hosts_file
from p2pimg.runtime.containerd.hosts_file import Original
from p2pimg.runtime.edits import Outcome
from p2pimg.runtime.routing import DEFAULT_MIRROR, Routing

DEFAULT = "_default"
FILE = "hosts.toml"


@dataclass(frozen=True, slots=True)
class _Edit:
    path: Path
    old: bytes | None
    new: bytes | None
    original: Original
    note: str = ""


def install(root: Path, routing: Routing) -> list[Outcome]:
    with edits.locked(root):
        folders = _folders(root)
        exceptions = routing.only | routing.excluded
        if routing.strict and routing.own_registry:
            exceptions |= {routing.own_registry}
        # An alias such as index.docker.io is a folder that containerd reads for that spelling only.
        needed = {DEFAULT} | (exceptions - {_with_port(folder.name).lower() for folder in folders})
        planned, outcomes, depth = [], [], max(map(_new_folders, folders), default=0)
        for folder in sorted({*folders, *(root / name for name in needed)}):
            try:
                planned.append(_plan(folder, routing, depth))
            except (Invalid, OSError) as error:
                outcomes.append(Outcome.failure(folder / FILE, error))
        return sorted(outcomes + _apply(planned), key=lambda outcome: outcome.path)


def remove(root: Path, unmarked: str | None = None) -> list[Outcome]:
    """Undoes `install`. In files without its marks, entries for the mirror `unmarked` are deleted."""
    with edits.locked(root):
        planned, outcomes = [], []
        for folder in _folders(root):
            try:
                if (old := edits.read(folder / FILE)) is not None:
                    planned.append(_plan_removal(folder / FILE, old, unmarked))
            except (Invalid, OSError) as error:
                outcomes.append(Outcome.failure(folder / FILE, error))
        return sorted(outcomes + _apply(planned), key=lambda outcome: outcome.path)


def _folders(root: Path) -> list[Path]:
    try:
        return sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith("."))
    except FileNotFoundError:
        return []


def _with_port(folder_name: str) -> str:
    return re.sub(r"_(\d+)_$", r":\1", folder_name)


def _registry(folder: Path) -> str | None:
    try:
        return parse_registry(_with_port(folder.name))
    except Invalid:
        return None


def _original(path: Path) -> tuple[bytes | None, Original]:
    old = edits.read(path)
    if old is None:
        return None, Original(existed=False, new_folders=edits.missing_folders(path))
    return old, hosts_file.without_mirror(old)


def _new_folders(folder: Path) -> int:
    try:
        return _original(folder / FILE)[1].new_folders
    except (Invalid, OSError):
        return 0


def _plan(folder: Path, routing: Routing, depth: int) -> _Edit:
    """`depth` is how many folders earlier runs made. The files that remember that may be about to go."""
    path, registry = folder / FILE, _registry(folder)
    old, original = _original(path)
    if original.new_folders:
        original = replace(original, new_folders=max(original.new_folders, depth))
    mirrored, strict = routing.mirrors(registry), routing.is_strict(registry)
    implied = {} if original.text else _certificates(folder)
    stands_in = folder.name != DEFAULT and original.new_folders > 0 and original.data is None and not implied
    if stands_in:
        if mirrored == routing.mirrors(None) and (not mirrored or strict == routing.strict):
            return _Edit(path, old, None, original)  # `_default` says the same
        implied = _inherited(folder.parent / DEFAULT)
    elif not mirrored:
        return _Edit(path, old, original.data, original)
    new = hosts_file.with_mirror(original, implied, routing.mirror if mirrored else None, strict)
    server = hosts_file.parse(original.text).get("server")
    return _Edit(path, old, new, original, _server_note(registry, server))


def _server_note(registry: str | None, server: object) -> str:
    if not registry or not isinstance(server, str) or "@" in server:
        return ""
    usual = {registry, "registry-1.docker.io"} if registry == DOCKER_HUB else {registry}
    if server.removeprefix("https://").rstrip("/") in usual:
        return ""
    return f"it sets a server: check that the daemon has --upstream {registry}={server}"


def _plan_removal(path: Path, old: bytes, unmarked: str | None) -> _Edit:
    if b"p2pimg" in old and (original := hosts_file.without_mirror(old)).data != old:
        return _Edit(path, old, original.data, original)
    try:
        original = hosts_file.without_mirror(old)
        named = hosts_file.names_host(hosts_file.parse(original.text), unmarked or DEFAULT_MIRROR)
    except Invalid:
        return _Edit(path, old, old, Original())  # broken, but none of it is p2pimg's
    if named and unmarked:
        original = hosts_file.without_host(original, unmarked)
    note = f"it names {DEFAULT_MIRROR} without p2pimg's marks; pass that as --mirror to delete the entry"
    return _Edit(path, old, original.data, original, note if named and not unmarked else "")


def _certificates(folder: Path) -> dict[str, Any]:
    """What containerd picks up by file name, but only while the folder has no hosts.toml."""
    names = sorted(path.name for path in folder.iterdir() if not path.is_dir()) if folder.is_dir() else []
    authorities = [name for name in names if name.endswith(".crt")]
    clients = [
        [name, key if (key := name.removesuffix(".cert") + ".key") in names else name]
        for name in names
        if name.endswith(".cert")
    ]
    return {key: value for key, value in (("ca", authorities), ("client", clients)) if value}


def _inherited(default: Path) -> dict[str, Any]:
    """The user's `_default`, as a sibling folder has to write it."""
    try:
        text = _original(default / FILE)[1].text
        settings = hosts_file.parse(text) if text else _certificates(default)
    except Invalid:
        settings = _certificates(default)  # as containerd does with a file that it can't parse

    def rebased(value: object) -> object:
        if isinstance(value, list):
            return [rebased(item) for item in value]
        return os.path.join("..", DEFAULT, value) if isinstance(value, str) else value

    for table in (settings, *settings.get("host", {}).values()):
        table.update({key: rebased(table[key]) for key in ("ca", "client") if key in table})
    return settings


def _apply(planned: list[_Edit]) -> list[Outcome]:
    by_file = defaultdict(list)
    for edit in planned:
        by_file[edit.path.resolve()].append(edit)
    outcomes = []
    # `_default` comes last, so that an excluded registry is not mirrored even for a moment.
    for edit, *links in sorted(by_file.values(), key=lambda group: group[0].path.parent.name == DEFAULT):
        try:
            if other := next((link for link in links if link.new != edit.new), None):
                raise Invalid(f"it is the same file as {other.path}, which needs other settings")
            if edit.old is not None or edit.new is not None:
                action = edits.settle(edit.path, edit.old, edit.new, undoing=edit.new == edit.original.data)
                outcomes.append(Outcome(edit.path, action, edit.note))
        except (Invalid, OSError) as error:
            outcomes.append(Outcome.failure(edit.path, error))
    deleted = [edit for edit in planned if edit.new is None]
    for edit in sorted(deleted, key=lambda edit: edit.original.new_folders):
        edits.drop_folders(edit.path, edit.original.new_folders)
    return outcomes
