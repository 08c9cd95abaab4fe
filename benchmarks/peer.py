"""One node holds an image, and the client of another pulls it, on loopback with no link in the way.

It shows what a byte costs in processor time. Fresh memory can cost a virtual machine as much as the work
itself, so the floor's bare loop is measured just before and just after the daemons. Needs no root.
Options after -- go to the daemons.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Sequence

from benchmarks import floor, results
from benchmarks.loopback import PATIENCE, daemons_for
from benchmarks.meters import MachineLoad, Usage
from benchmarks.results import Figures
from benchmarks.rollout import layer_sizes
from benchmarks.scenario import IMAGE, noise
from tests.lab.client import PullError
from tests.lab.host import LOOPBACK
from tests.lab.images import GIB, MIB
from tests.lab.process import Process
from tests.lab.pulls import Direct, Pulls, Source

_CLOCK_TICK = 0.01  # the kernel counts processor time in these, so a tiny run may show none


def _pull(source: Source, holder: Process, receiver: Process, hashing: bool) -> Figures:
    with (
        Pulls([source], IMAGE, timeout=PATIENCE, hashing=int(hashing)) as pulls,
        MachineLoad() as machine,
        Usage([holder, receiver], interval=0.05) as usage,
    ):
        [pull] = pulls.run()
    if pull.error:
        raise PullError(pull.error)
    seconds = max(usage.seconds(receiver), _CLOCK_TICK)
    loop_seconds = max(usage.loop_seconds(receiver), usage.loop_seconds(holder), _CLOCK_TICK)
    return {
        "mib_per_second": pull.size / MIB / pull.seconds,
        "holder_cpu_per_gib": usage.seconds(holder) * GIB / pull.size,
        "receiver_cpu_per_gib": seconds * GIB / pull.size,
        "receiver_cores": seconds / pull.seconds,
        "busiest_thread_share": max(usage.thread_seconds(receiver).values()) / seconds,
        "loop_fills_core_at_gbit": pull.size * 8 / 1e9 / loop_seconds,
        "heap_mib": usage.peak_heap_bytes / MIB,
        "machine_busy": machine.busy,
    }


def bare_loop(layers: Sequence[float], hashing: bool = True) -> Figures:
    """`layers` are in MiB. `hashing` is whether the client checks digests."""
    with (
        results.scratch("peer-floor") as folder,
        floor.holder(LOOPBACK, folder / "holder", IMAGE, noise(tuple(layers))) as (source, holder),
        floor.relay(LOOPBACK, folder / "receiver", source, takers=1) as (address, receiver),
    ):
        figures = _pull(Direct(LOOPBACK, f"http://{address}"), holder, receiver, hashing)
    return figures | {"loop_fills_core_at_gbit": None}


def daemons(layers: Sequence[float], hashing: bool = True, *options: str, released: bool = False) -> Figures:
    sizes = [int(size * MIB) for size in layers]
    with daemons_for("peer", 2, sum(sizes), *options, released=released) as (registry, [holder, receiver]):
        registry.add(IMAGE, sizes)
        holder.pull(IMAGE)
        registry.blob_bytes = 0
        before = bare_loop(layers, hashing)
        figures = _pull(receiver, holder.process, receiver.process, hashing)
        figures |= {"received": receiver.received(), "registry_bytes": registry.blob_bytes}
        floors = [run["receiver_cpu_per_gib"] for run in (before, bare_loop(layers, hashing))]
    over_floor = figures["receiver_cpu_per_gib"] / statistics.mean(floors)
    return figures | {"floor_cpu_per_gib": floors, "receiver_over_floor": over_floor}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peer", description=__doc__)
    add = parser.add_argument
    add("--layers", type=layer_sizes, default=(1536,), help="sizes in MiB, such as 1536 or 2x768")
    add("--no-hashing", action="store_true", help="the client checks only lengths")
    add("--released", action="store_true", help="run the last release's daemons")
    add("options", nargs="*", help=argparse.SUPPRESS)
    given = parser.parse_args()
    figures = daemons(given.layers, not given.no_hashing, *given.options, released=given.released)
    print(json.dumps(results.rounded(figures), indent=1))


if __name__ == "__main__":
    main()
