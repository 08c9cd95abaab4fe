"""Builds the Dockerfile with no image registry in reach.

A Debian root file system stands in for the Python base image. It and the wheels are fetched once, into the
lab's tools folder; `python -m tests.kubernetes.image` does only that.
"""

from __future__ import annotations

import fcntl
import hashlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tests.lab.host import LOOPBACK, Host
from tests.lab.needs import CHECKOUT, TOOLS, need_program, need_root

SUITE, PYTHON = "bookworm", "3.11"
_UNNEEDED = ("var/cache/apt", "var/lib/apt/lists", "usr/share/doc", "usr/share/man", "usr/share/locale")


def _cached(name: str, make: Callable[[Path], None]) -> Path:
    """The folder appears only once it is complete."""
    TOOLS.mkdir(parents=True, exist_ok=True)
    with (TOOLS / ".image-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (TOOLS / name).exists():
            with tempfile.TemporaryDirectory(dir=TOOLS, prefix=".scratch.") as scratch:
                make(Path(scratch, name))
                Path(scratch, name).rename(TOOLS / name)
    return TOOLS / name


def _buildah(host: Host, folder: Path, *argv: object) -> str:
    storage = ["--root", folder / "storage", "--runroot", folder / "run", "--storage-driver", "overlay"]
    # In a mount namespace of its own, so that a killed build leaves no mounts behind.
    return host.run("unshare", "--mount", "buildah", *storage, *argv, timeout=600).stdout.strip()


def _make_base(layout: Path) -> None:
    root = layout.with_name("root")
    query = ["indextargets", "--format", "$(REPO_URI)", "Label: Debian", "Identifier: Packages"]
    archive = LOOPBACK.run("apt-get", *query).stdout.split()[:1]
    packages = "--include=python3,python3-venv,python-is-python3,ca-certificates"
    debootstrap = [need_program("debootstrap"), "--variant=minbase", packages, SUITE, root, *archive]
    subprocess.run(["unshare", "--mount", *debootstrap], check=True, stdout=subprocess.DEVNULL, timeout=900)
    for folder in _UNNEEDED:
        shutil.rmtree(root / folder, ignore_errors=True)
    container = _buildah(LOOPBACK, layout.parent, "from", "scratch")
    _buildah(LOOPBACK, layout.parent, "add", container, root, "/")
    _buildah(
        LOOPBACK, layout.parent, "commit", "--disable-compression=false", container, f"oci:{layout}:base"
    )


def _download_wheels(folder: Path) -> None:
    wanted = ["--requirement", CHECKOUT / "requirements.txt", "setuptools"]
    options = ["--quiet", "--only-binary=:all:", "--no-deps", f"--python-version={PYTHON}", "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *wanted], check=True, timeout=900)


def ingredients() -> tuple[Path, Path]:
    """The base as an OCI layout, and the folder of wheels."""
    need_root()
    need_program("buildah", "skopeo", "unshare")
    pins = hashlib.sha256((CHECKOUT / "requirements.txt").read_bytes()).hexdigest()[:12]
    return _cached(f"base-{SUITE}", _make_base), _cached(f"wheels-{pins}", _download_wheels)


def build_and_push(host: Host, folder: Path, destination: str) -> None:
    """`host` has no way out, which shows that the build needs nothing but its arguments."""
    base, wheels = ingredients()
    arguments = {"BASE": "localhost/base", "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": "/wheels"}
    options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    options += ["--isolation=chroot", "--pull-never", f"--volume={wheels}:/wheels:ro", "--tag=p2pimg"]
    storage = f"containers-storage:[overlay@{folder}/storage+{folder}/run]"
    try:
        host.run("unshare", "--mount", "skopeo", "copy", f"oci:{base}:base", f"{storage}localhost/base")
        _buildah(host, folder, "build", *options, CHECKOUT)
        _buildah(host, folder, "push", "--tls-verify=false", "p2pimg", f"docker://{destination}")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    print(*ingredients(), sep="\n")
