"""Whether containerd will send its pulls to the mirror. It logs nothing when it doesn't."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from p2pimg.oci.errors import Invalid, quote
from p2pimg.runtime import edits
from p2pimg.runtime.containerd import config as containerd_config
from p2pimg.runtime.containerd import hosts_file
from p2pimg.runtime.containerd.config import NEW_TABLE, OLD_TABLE, ContainerdConfig, Release
from p2pimg.runtime.containerd.hosts_dir import DEFAULT, FILE
from p2pimg.runtime.findings import Finding, Verdict
from p2pimg.runtime.routing import parse_mirror

_RESTART = "then restart containerd"
_LEFT_OUT = "was installed without the mirror"
_UNUSABLE = f"has a {FILE} that containerd drops"
_CAPABILITIES = {"pull", "resolve", "push", "referrers"}
_ADDED_MIRROR = re.compile(rf'^  capabilities = \["pull", "resolve"\]{hosts_file.ADDED}', re.MULTILINE)


def check_config(
    path: Path, hosts: Path, socket: Path, release: Release | None, *, seeds_content: bool
) -> list[Finding]:
    """`seeds_content`: the daemon has --containerd-root."""
    try:
        config = containerd_config.read(path, release)
    except Invalid as error:
        elsewhere = "if containerd reads another file, pass --containerd-config FILE"
        if release and not os.path.lexists(path):
            table, version = (NEW_TABLE, 3) if release >= (2, 0) else (OLD_TABLE, 2)
            message = f"there is no {path}, and containerd's default config_path does not lead to the mirror"
            remedy = f"create it with version = {version} and {_setting(table, hosts)}, {_RESTART}"
            return [Finding("config_path", "problem", message, f"{remedy}; {elsewhere}")]
        remedy = f"{elsewhere}; if it has none, it needs one that sets config_path"
        return [
            Finding(check, "unknown", f"can't read containerd's configuration: {error}", remedy)
            for check in ("config_path", "discard_unpacked_layers")
        ]
    return [_config_path(config, hosts), *_doubts(config, socket), _discarding(config, seeds_content)]


def _setting(table: str, hosts: Path) -> str:
    return f'config_path = "{hosts}" under [plugins."{table}".registry]'


def _config_path(config: ContainerdConfig, hosts: Path) -> Finding:
    value, file = config.config_path, config.set_in or config.files[0]
    remedy = f"set {_setting(config.table, hosts)} in {file}, {_RESTART}"
    if config.has_inline_mirrors:
        remedy = f"move registry.mirrors into {hosts}, as containerd refuses to have both, and {remedy}"
    if not value.strip():
        cause = f" ({config.overlooked})" if config.overlooked else ""
        state = "empty" if config.set_in else "empty, as it is not set"
        if config.overlooked and len(config.files) > 1:
            remedy = f"set {_setting(config.table, hosts)} in the last file with that table, {_RESTART}"
        message = f"containerd's config_path is {state}{cause}, so pulls pass the mirror by"
        return Finding("config_path", "problem", message, remedy)
    leads_here = _same_folder(value.split(":")[0], hosts)
    if ":" in value:
        joined = f"containerd's config_path, {quote(value)}, is folders joined by a colon"
        if config.pulls_locally and leads_here:
            message = (
                f"{joined}: that works now, and stops once containerd pulls through its transfer service"
            )
            return Finding("config_path", "warning", message, remedy)
        message = f"{joined}, which its transfer service does not split: pulls pass the mirror by"
        return Finding("config_path", "problem", message, remedy)
    if not leads_here:
        message = f"containerd's config_path is {quote(value)}, and the hosts folder is {hosts}"
        return Finding("config_path", "problem", message, f"make that path the --hosts-dir, or {remedy}")
    return Finding("config_path", "ok", f"containerd's config_path is {hosts}")


def _same_folder(path: str, other: Path) -> bool:
    return "\0" not in path and os.path.realpath(path) == os.path.realpath(other)


def _doubts(config: ContainerdConfig, socket: Path) -> Iterator[Finding]:
    if config.cri_disabled:
        message = "containerd's CRI plugin is disabled, and only that reads config_path"
        remedy = f"for Kubernetes, take it out of disabled_plugins, {_RESTART}; give ctr --hosts-dir"
        yield Finding("config_path", "warning", message, remedy)
    with suppress(OSError):
        started = socket.stat().st_mtime  # containerd makes its socket anew at each start
        if changed := next((file for file in config.files if file.stat().st_mtime > started), None):
            message = f"{changed} has changed since containerd started, so it may not be in force"
            yield Finding("config_path", "warning", message, "restart containerd")


def _discarding(config: ContainerdConfig, seeds_content: bool) -> Finding:
    check = "discard_unpacked_layers"
    if not config.discards:
        return Finding(check, "ok", "containerd keeps the layers that it has unpacked")
    message = f"{check} is true: containerd deletes its layers, so this node seeds only what its cache holds"
    remedy = f"set {check} = false in containerd's configuration, {_RESTART}"
    if seeds_content:
        return Finding(check, "problem", message, f"{remedy}; or drop --containerd-root, and size the cache")
    return Finding(check, "warning", message, f"give --cache-size room for the images in use, or {remedy}")


def check_hosts(root: Path, mirror: str, *, has_containerd: bool = True) -> list[Finding]:
    """containerd reads one folder for each registry: its own if there is one, else `_default`."""
    install = f"run `p2pimg runtime install --hosts-dir {root} --mirror {mirror}`, or restart p2pimg's pod"
    try:
        folders = sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith("."))
    except OSError as error:
        verdict: Verdict = "problem" if has_containerd and isinstance(error, FileNotFoundError) else "unknown"
        remedy = f"{install}; if containerd's folder is another, pass --hosts-dir DIR"
        return [Finding("hosts", verdict, f"can't read the hosts folder {root}: {error.strerror}", remedy)]
    findings, flaws = [], {}
    for folder in folders:
        try:
            flaws[folder.name] = _flaw(folder / FILE, mirror)
        except OSError as error:
            findings.append(Finding("hosts", "unknown", f"can't read {folder / FILE}: {error.strerror}"))
    mirrored = [name for name, flaw in flaws.items() if not flaw]
    if not mirrored and not findings and DEFAULT not in flaws:
        return [Finding("hosts", "problem", f"no folder in {root} names the mirror, {mirror}", install)]
    for name, flaw in flaws.items():
        if not flaw:
            continue
        # A file of p2pimg's own that leaves the mirror out is what --exclude makes.
        verdict = "warning" if flaw == _LEFT_OUT and mirrored else "problem"
        if name == DEFAULT:
            message = f"{root / name} {flaw}, so registries with no folder of their own pass the mirror by"
        else:
            shadows = f"shadows {DEFAULT} and " if DEFAULT in flaws else ""
            message = f"{root / name} {shadows}{flaw}, so pulls from {name} pass the mirror by"
        remedy = f"mend the file and {install}" if flaw.startswith(_UNUSABLE) else install
        findings.append(Finding("hosts", verdict, message, f"unless that is meant, {remedy}"))
    if mirrored and root / DEFAULT not in folders:
        message = f"{root} has no {DEFAULT}, so registries with no folder of their own pass the mirror by"
        findings.append(Finding("hosts", "warning", message, f"unless that is meant, {install}"))
    return findings or [Finding("hosts", "ok", f"every folder in {root} puts {mirror} first")]


def _flaw(path: Path, mirror: str) -> str:
    try:
        if (data := edits.read(path)) is None:
            return f"has no {FILE}"
        if (text := edits.decode(data)).startswith("\ufeff"):
            return f"has a {FILE} with a byte order mark, which containerd 2.x can't read"
        settings = hosts_file.parse(text)
    except Invalid as error:
        return f"{_UNUSABLE} ({error})"
    hosts: dict[str, dict[str, Any]] = settings.get("host", {})
    for host in (settings, *hosts.values()):
        if not isinstance(listed := host.get("capabilities", []), list):
            return f"{_UNUSABLE} (its capabilities are not a list)"
        if unknown := sorted({str(each).lower() for each in listed} - _CAPABILITIES):
            return f"{_UNUSABLE} (it knows no capability {quote(unknown[0])})"
    if not hosts and _is_mirror(str(settings.get("server")), mirror):
        return "" if "host" in settings else f"has a {FILE} with no [host] table, which containerd 1.x drops"
    ours = next((name for name in hosts if _is_mirror(name, mirror)), None)
    if not ours:
        is_ours = "p2pimg runtime remove" in text and not _ADDED_MIRROR.search(text)
        return _LEFT_OUT if is_ours else f"does not name {mirror}"
    if ours != (first := next(iter(hosts))):
        return f"puts {quote(first.rpartition('@')[2])} before the mirror"
    granted = {each.lower() for each in hosts[ours].get("capabilities") or _CAPABILITIES}
    lacking = sorted({"pull", "resolve"} - granted)
    return f"denies the mirror the capability {quote(lacking[0])}" if lacking else ""


def _is_mirror(host: str, mirror: str) -> bool:
    try:
        ours, theirs = (parse_mirror(url).replace("://localhost", "://127.0.0.1") for url in (mirror, host))
    except Invalid:
        return False
    return ours == theirs
