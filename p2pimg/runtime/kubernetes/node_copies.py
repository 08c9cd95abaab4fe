"""Hands the daemon the few files of the node's that its runtime's settings name. See `runtime.node_files`."""

from __future__ import annotations

import logging
import os
import ssl
from pathlib import Path

from p2pimg.runtime import edits
from p2pimg.runtime.node_files import NodeFiles
from p2pimg.runtime.survey import RuntimePaths, survey, system_authorities

log = logging.getLogger(__name__)

_MAX_BYTES = 2 << 20  # half of the volume's limit, beyond which kubelet evicts the pod
_PAGE = 4096  # the least that a file takes in a memory volume


def copy_named_files(paths: RuntimePaths, node_root: Path, target: Path) -> None:
    """Leaves out the runtime's own folders: the daemon has them mounted, and so sees them change."""
    files = NodeFiles(node_root)
    survey(paths, files)
    if (bundle := system_authorities(files)) and not _is_usable(bundle):
        files.found = {path: place for path, place in files.found.items() if place != bundle}
    mounted = [
        paths.hosts_dir,
        paths.containers_dir,
        paths.containerd_config and paths.containerd_config.parent,
    ]
    room = _MAX_BYTES
    for path, place in files.found.items():
        real = Path("/", place.relative_to(node_root))
        if any(folder and path.is_relative_to(folder) and real.is_relative_to(folder) for folder in mounted):
            continue
        copy = target.joinpath(*path.parts[1:])
        try:
            if place.is_dir():
                copy.mkdir(parents=True, exist_ok=True)
            elif place.is_file():
                if (size := os.path.getsize(place) + _PAGE) > room:
                    raise OSError(0, "there is no room for it")
                room -= size
                copy.parent.mkdir(parents=True, exist_ok=True)
                edits.write(copy, place.read_bytes(), mode=0o400)
        except OSError as error:
            log.warning("the daemon won't have the node's %s: %s", path, error.strerror)


def _is_usable(bundle: Path) -> bool:
    """The bundle goes into every TLS connection, so a broken one would stop them all."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(bundle)
    except OSError as error:
        log.warning("the daemon won't trust the node's CAs: %s", error)
        return False
    return True
