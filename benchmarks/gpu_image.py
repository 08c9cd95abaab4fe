"""`--fast-unpack` against containerd alone: a cold pull by CRI, until a program has run in the container."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

from benchmarks import gpu_layers, real_image, results
from benchmarks.case import BUSY, Case, Figure
from benchmarks.meters import MachineLoad, Sampler
from benchmarks.results import Figures
from benchmarks.scenario import IMAGE, Scenario, site
from tests.lab import containerd
from tests.lab.box import Box
from tests.lab.containerd import Containerd
from tests.lab.daemon import Daemon, cluster
from tests.lab.images import MIB, Image, busybox_image
from tests.lab.needs import need_program

PATIENCE = 900
_SETTLE = 3  # a lone coordinator grants no permit in its first seconds, in case an earlier life gave some


@dataclass(frozen=True)
class Workload:
    name: str
    image: Callable[[], Image]
    command: tuple[str, ...]
    prints: str
    containerd: str = "2"
    """Only that release can use igzip."""


GPU = Workload(
    "gpu",
    gpu_layers.gpu_image,
    ("python3", "-B", "-c", "import torch; print(torch.ones(3).sum().item())"),
    "3.0\n",
)
SMALL_FILES = Workload("small-files", gpu_layers.small_files_image, ("echo", "ran"), "ran\n")
TINY = Workload("tiny", functools.partial(busybox_image, [3 * MIB]), ("echo", "ran"), "ran\n")
WHEELS = Workload(
    "wheels",
    real_image.image,
    ("python3", "-B", "-c", real_image.PROGRAM),
    real_image.EXPECTED,
    real_image.CONTAINERD,
)


def _stock(registry: Path, image: Image) -> None:
    """Links layers into the registry's storage, which is quicker than a push, and into the page cache."""
    storage = registry / "storage/docker/registry/v2"
    for layer in (layer for layer in image.layers if isinstance(layer.source, Path)):
        algorithm, digits = layer.digest.split(":")
        data = storage / "blobs" / algorithm / digits[:2] / digits / "data"
        link = storage / "repositories" / IMAGE.partition(":")[0] / "_layers" / algorithm / digits / "link"
        for folder in (data.parent, link.parent):
            folder.mkdir(parents=True)
        data.symlink_to(layer.source)
        link.write_text(layer.digest)
        with layer.open() as file:
            while file.read(MIB):
                pass


def _resident(daemon: Daemon) -> int:
    """Of the daemon, its unpacker and the extractors. Pages that they share are counted for each."""
    first, total = psutil.Process(daemon.process.pid), 0
    for process in (first, *first.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def start(workload: Workload, contender: str, nodes: int = 1, rate: float = 0) -> Figures:
    """The contender is "p2pimg", or containerd alone: "direct" with its own decoder, or "igzip"."""
    image = workload.image()
    decoders = {
        "CONTAINERD_DISABLE_PIGZ": "true",
        "CONTAINERD_DISABLE_IGZIP": str(contender != "igzip").lower(),
    }
    if contender == "igzip":
        need_program("igzip")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, decoders))
        folder = stack.enter_context(results.scratch(f"unpack-{workload.name}-{nodes}-{rate:g}-{contender}"))
        _stock(folder / "registry", image)
        where = stack.enter_context(site(Scenario(nodes, rate), folder, image))
        boxes = [stack.enter_context(Box(node, folder / node.name)) for node in where.nodes]
        runtimes = [stack.enter_context(Containerd(box, workload.containerd)) for box in boxes]
        daemons = []
        if contender == "p2pimg":
            options = ["--fast-unpack", "--containerd-root", containerd.ROOT]
            daemons = stack.enter_context(cluster(boxes, folder, where.registry.upstreams, options=options))
        for runtime in runtimes:
            runtime.use_mirror(where.registry.name, where.url, daemons[0].url if daemons else None)
        where.shape()
        os.sync()
        time.sleep(_SETTLE)
        reference = f"{where.registry.name}/{IMAGE}"

        def pull_and_run(runtime: Containerd) -> tuple[float, float]:
            runtime.cri_pull(reference, timeout=PATIENCE)
            pulled = time.monotonic() - began
            if (printed := runtime.run(reference, *workload.command)) != workload.prints:
                raise RuntimeError(f"the container printed {printed!r}")
            return pulled, time.monotonic() - began

        memory = Sampler(lambda: max(map(_resident, daemons), default=0), 0.5)
        with memory, MachineLoad() as machine, ThreadPoolExecutor(nodes) as pool:
            began = time.monotonic()
            pulled, ran = map(max, zip(*pool.map(pull_and_run, runtimes), strict=True))
        if any(daemon.metric("p2pimg_unpacked_layers_total") != len(image.layers) for daemon in daemons):
            raise RuntimeError("a layer was left to containerd; the daemon's log says why")
        figures = {
            "image_mib": image.size / MIB,
            "pulled": pulled,
            "ran": ran,
            "copies": where.registry.counts().blob_bytes / image.size,
            "machine_busy": machine.busy,
        }
        if daemons:
            figures["resident_mib"] = max(memory.values) / MIB
        if rate:
            figures["over_link"] = pulled / (image.size * 8 / (rate * 1e6))
        return figures


_TIMES = Figure("until the pull returns, s", "pulled"), Figure("until the program has run, s", "ran")
_MEMORY = Figure("resident in all of p2pimg's processes, MiB", "resident_mib", at_most=500)


def _no_slower(about: str, workload: Workload) -> Case:
    def beside_direct() -> Figures:
        direct, ours = start(workload, "direct")["ran"], start(workload, "p2pimg")
        return {**ours, "direct": direct, "excess": ours["ran"] - 1.1 * direct}

    targets = (
        Figure("containerd alone, s", "direct"),
        Figure("seconds beyond 1.1 of that", "excess", at_most=0.3),
    )
    return Case(about, {}, {"p2pimg": beside_direct}, (*_TIMES, *targets, _MEMORY))


def unpack_cases() -> dict[str, Case]:
    def contenders(workload: Workload, *names: str, **shape: float) -> dict[str, Callable[[], Figures]]:
        return {name: functools.partial(start, workload, name, **shape) for name in names}

    return {
        "unpack-gpu": Case(
            "one node, unshaped, Debian with CUDA and PyTorch, until `import torch` has run",
            {"torch": gpu_layers.TORCH},
            contenders(GPU, "p2pimg", "direct", "igzip"),
            (
                Figure("image, MiB", "image_mib"),
                *_TIMES,
                Figure("over containerd alone", "ran", at_most=0.5, over="direct"),
                Figure("over containerd with igzip", "ran", at_most=0.6, over="igzip"),
                _MEMORY,
                BUSY,
            ),
        ),
        "unpack-gpu-gigabit": Case(
            "the same at 1 Gbit/s",
            {"torch": gpu_layers.TORCH},
            contenders(GPU, "p2pimg", rate=1000),
            (*_TIMES, Figure("the pull over what the link needs", "over_link", at_most=1.25), _MEMORY, BUSY),
        ),
        "unpack-real-image": Case(
            "`real-image` with --fast-unpack: 4 nodes at 100 Mbit/s, against one that pulls directly, alone",
            {},
            {**contenders(WHEELS, "p2pimg", nodes=4, rate=100), **contenders(WHEELS, "direct", rate=100)},
            (
                *_TIMES,
                Figure("slowest node over one direct pull", "ran", at_most=1, over="direct"),
                Figure("copies from the registry", "copies", at_most=1.05),
                BUSY,
            ),
        ),
        "unpack-small-files": _no_slower("one node, unshaped, an image of 100,000 small files", SMALL_FILES),
        "unpack-tiny": _no_slower("one node, unshaped, an image of 5 MiB", TINY),
    }
