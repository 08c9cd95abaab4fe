"""A real image, Debian with Python and large wheels, through real containerd until its container has run."""

from __future__ import annotations

import functools
import gzip
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks import results
from benchmarks.meters import MachineLoad
from benchmarks.results import Figures
from benchmarks.scenario import IMAGE, Scenario, site
from tests.lab import containerd
from tests.lab.box import Box
from tests.lab.containerd import Containerd
from tests.lab.daemon import cluster
from tests.lab.images import MIB, Image, file_layer
from tests.lab.needs import TOOLS, need_program, need_root
from tests.lab.process import Process
from tests.lab.registry import Registry

SUITE, PYTHON = "bookworm", "3.11"
WHEELS = ("numpy==2.2.6", "scipy==1.15.3", "pyarrow==20.0.0")
PROGRAM = "import numpy, scipy.linalg, pyarrow; print(scipy.linalg.det(2 * numpy.eye(3)))"
EXPECTED = "8.0\n"
CONTAINERD = "1.7"
PATIENCE = 900


def _run(*argv: str | Path) -> str:
    """Unlike the lab's programs, these download packages, and so keep the machine's proxy settings."""
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout


def _debian(root: Path) -> None:
    archives = _run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    # debootstrap mounts /proc in the new system; a mount namespace keeps that from outliving it.
    debootstrap = [
        "unshare",
        "--mount",
        need_program("debootstrap"),
        "--variant=minbase",
        "--include=python3",
    ]
    _run(*debootstrap, SUITE, root, *archives[:1])
    for download in ("var/cache/apt", "var/lib/apt/lists"):
        shutil.rmtree(root / download)


def _wheel(requirement: str, root: Path) -> None:
    target = root / f"usr/local/lib/python{PYTHON}/dist-packages"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    _run(*install, "--only-binary=:all:", f"--python-version={PYTHON}", "--target", target, requirement)


@functools.cache
def image() -> Image:
    """Made from the package archives on first use, and kept with the lab's tools."""
    need_root()
    kept = TOOLS / "real-image"
    kept.mkdir(parents=True, exist_ok=True)
    recipes = {SUITE: _debian, **{wheel: functools.partial(_wheel, wheel) for wheel in WHEELS}}
    for name, fill in recipes.items():
        if not (kept / f"{name}.tar.gz").exists():
            print(f"Making the layer {name}, once", flush=True)
            with tempfile.TemporaryDirectory(dir=kept) as folder:
                root, packed = Path(folder, "root"), Path(folder, "packed")
                fill(root)
                _run("tar", "--create", "--gzip", "--file", packed, "--directory", root, ".")
                packed.rename(kept / f"{name}.tar.gz")
    return Image.of(file_layer(kept / f"{name}.tar.gz") for name in recipes)


def _written(process: Process) -> int:
    """Bytes that it has sent towards the disk, including any that it deleted before they got there."""
    return psutil.Process(process.pid).io_counters().write_bytes


def rollout(nodes: int, rate: float, mirrored: bool, cached: bool = False) -> Figures:
    """Through p2pimg if `mirrored`, through one shared pull-through cache if `cached`, else directly."""
    with ExitStack() as stack:
        folder = stack.enter_context(
            results.scratch(f"real-image-{nodes}-{'p2pimg' if mirrored else 'cache' if cached else 'direct'}")
        )
        where = stack.enter_context(site(Scenario(nodes, rate), folder, image()))
        boxes = [stack.enter_context(Box(node, folder / node.name)) for node in where.nodes]
        runtimes = [stack.enter_context(Containerd(box, CONTAINERD)) for box in boxes]
        daemons = []
        if mirrored:
            options = ["--containerd-root", containerd.ROOT]
            daemons = stack.enter_context(cluster(boxes, folder, where.registry.upstreams, options=options))
        url = where.url
        if cached:
            host = where.network.add("cache", rate=rate)
            url = stack.enter_context(Registry(folder / "cache", host, proxy_for=url)).url
        for runtime in runtimes:
            runtime.use_mirror(where.registry.name, url, daemons[0].url if mirrored else None)
        where.shape()
        os.sync()
        reference = f"{where.registry.name}/{IMAGE}"
        start = time.monotonic()

        def pull_and_run(runtime: Containerd) -> tuple[float, float]:
            runtime.cri_pull(reference, timeout=PATIENCE)
            pulled = time.monotonic() - start
            if (printed := runtime.run(reference, "python3", "-B", "-c", PROGRAM)) != EXPECTED:
                raise RuntimeError(f"the container printed {printed!r}")
            return pulled, time.monotonic() - start

        with MachineLoad() as machine, ThreadPoolExecutor(nodes) as pool:
            pulled, ran = zip(*pool.map(pull_and_run, runtimes), strict=True)
        counts = where.registry.counts()
        return {
            "image_mib": where.image.size / MIB,
            "unpacked_seconds": list(pulled),
            "seconds": list(ran),
            "slowest": max(ran),
            "copies": counts.blob_bytes / where.image.size,
            "manifest_gets": counts.manifest_gets,
            "containerd_written_mib": [_written(runtime.process) / MIB for runtime in runtimes],
            "daemon_written_mib": [_written(daemon.process) / MIB for daemon in daemons],
            "machine_busy": machine.busy,
        }


def unpacking() -> Figures:
    """How fast containerd unpacks the image's gzip layers once it has them."""
    with (
        results.scratch("unpack") as folder,
        site(Scenario(1, 0), folder, image()) as where,
        Box(where.nodes[0], folder / "node") as box,
        Containerd(box, CONTAINERD) as runtime,
    ):
        reference = f"{where.registry.address}/{IMAGE}"
        runtime.ctr("content", "fetch", "--plain-http", reference)
        start = time.monotonic()
        runtime.ctr("images", "pull", "--plain-http", reference)
        seconds = time.monotonic() - start
    unpacked = 0
    for layer in image().layers:
        with gzip.open(layer.source) as file:
            unpacked += file.seek(0, os.SEEK_END)
    return {
        "mib_per_second": image().size / MIB / seconds,
        "unpacked_mib_per_second": unpacked / MIB / seconds,
    }
