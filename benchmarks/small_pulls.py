"""Many pulls of small, distinct images on loopback, where the control plane is all that counts."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from benchmarks import results, troubles
from benchmarks.loopback import SETTLE_SECONDS
from benchmarks.results import Figures
from benchmarks.synthetic import SyntheticRegistry
from tests.lab.client import PullError
from tests.lab.daemon import Daemon, cluster
from tests.lab.images import KIB, MIB

_LAYERS = (100 * KIB, 4 * KIB)
_FLAPPING = (0.3, 5)  # seconds running, in every so many


def past_sick_coordinators(pulls: int, released: bool = False) -> Figures:
    """Two healthy nodes pull each image together, past three coordinators that flap, then are frozen."""

    def run(frozen: bool) -> Figures:
        with (
            results.scratch("frozen" if frozen else "flapping") as folder,
            SyntheticRegistry() as registry,
            cluster(5, folder, registry.upstreams, coordinators=3, released=range(5 * released)) as daemons,
            troubles.pausing(None if frozen else _FLAPPING, daemons[:3]),
            ThreadPoolExecutor(2) as clients,
        ):
            for coordinator in daemons[:3] if frozen else ():
                coordinator.freeze()
            began, size, waits = time.monotonic(), 0, []
            for number in range(pulls // 2):
                size += registry.add(name := f"bench/small{number}:1", _LAYERS).size
                waits += clients.map(_seconds, daemons[3:], [name] * 2)
            return {
                "seconds": time.monotonic() - began,
                "slowest": max(filter(None, waits), default=None),
                "failed_pulls": waits.count(None),
                "copies": registry.blob_bytes / size,
            }

    flapping, frozen = run(frozen=False), run(frozen=True)
    return {**flapping, "frozen": frozen, "over_frozen": flapping["seconds"] / frozen["seconds"]}


def _seconds(daemon: Daemon, image: str) -> float | None:
    """None if the pull fails."""
    with suppress(PullError, OSError):
        return daemon.pull(image).seconds
    return None


def through_a_small_cache(pulls: int, released: bool = False) -> Figures:
    """The daemon's heap after a quarter of the pulls, and after them all."""
    options = ("--cache-size", "8MiB", "--origin-rate", "100000")
    with (
        results.scratch("many-images") as folder,
        SyntheticRegistry() as registry,
        cluster(1, folder, registry.upstreams, options=options, released=range(released)) as [daemon],
        ThreadPoolExecutor(4) as clients,
    ):
        began, heaps, failed = time.monotonic(), [], 0
        for quarter in range(4):
            names = [f"bench/small{quarter}-{number}:1" for number in range(pulls // 4)]
            registry.content.clear()
            for name in names:
                registry.add(name, [16 * KIB])
            failed += list(clients.map(_seconds, [daemon] * len(names), names)).count(None)
            time.sleep(SETTLE_SECONDS)
            heaps.append(daemon.process.heap_bytes() / MIB)
        return {
            "heap_mib_by_quarter": heaps,
            "growth": heaps[-1] / heaps[0],
            "failed_pulls": failed,
            "seconds": time.monotonic() - began,
        }
