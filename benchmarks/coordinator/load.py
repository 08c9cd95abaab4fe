"""Three real daemons, a crowd with its links up, and two waves of pulls, the second with a restart."""

from __future__ import annotations

import math
import multiprocessing
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.coordinator import crowd
from benchmarks.coordinator.pull import REGISTRY, Journal
from benchmarks.meters import MachineLoad
from benchmarks.results import Figures
from p2pimg.cluster.budgets import route_of
from p2pimg.cluster.ranking import rank, slot_of
from tests.lab.daemon import Daemon, cluster
from tests.lab.images import MIB

_PER_PROCESS = 4000  # clients; each has three descriptors
_PATIENCE = 900


@dataclass(frozen=True)
class Load:
    clients: int = 7500
    window: float = 10
    connections: int = 8
    """The registry's budget. It is less than the readers want, so that a breach can show."""
    read_seconds: float = 3
    """How long a reader keeps its permit."""


def most_at_once(spans: Iterable[tuple[float, float]]) -> int:
    edges = sorted(edge for start, stop in spans for edge in ((start, 1), (stop, -1)))
    return int(np.cumsum([0, *(change for _, change in edges)]).max())


def measure(load: Load, folder: Path) -> Figures:
    limit = str(load.connections)
    options = ["--origin-connections", limit, "--origin-node-connections", limit]
    with cluster(3, folder, {}, options=options) as daemons:
        idle = [daemon.process.heap_bytes() / MIB for daemon in daemons]
        began, cpu = time.monotonic(), [daemon.process.cpu_seconds() for daemon in daemons]
        with _crowds(load, daemons) as crowds:
            setup = {
                "seconds": time.monotonic() - began,
                "coordinator_cpu_seconds": _cpu_since(daemons, cpu),
                "heap_mib_before": idle,
                "heap_mib": [daemon.process.heap_bytes() / MIB for daemon in daemons],
            }
            by_address = {daemon.peer_address: daemon for daemon in daemons}
            budget_owner = by_address[rank(slot_of(route_of(REGISTRY)), by_address)[0]]
            return {
                "links": setup,
                "steady": _wave("steady", load, daemons, crowds, None),
                "restart": _wave("restart", load, daemons, crowds, budget_owner),
            }


@contextmanager
def _crowds(load: Load, daemons: list[Daemon]) -> Iterator[dict[Connection, psutil.Process]]:
    members, key = [daemon.peer_address for daemon in daemons], daemons[0].key_file.read_text().strip()
    context, count = multiprocessing.get_context("spawn"), math.ceil(load.clients / _PER_PROCESS)
    crowds = {}
    with ExitStack() as stack:
        for first in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=crowd.serve, args=(theirs, range(first, load.clients, count), members, key)
            )
            process.start()
            theirs.close()
            for undo in (ours.close, process.join, process.kill):
                stack.callback(undo)
            crowds[ours] = psutil.Process(process.pid)
        for pipe in crowds:
            _reply(pipe)
        yield crowds


def _reply(pipe: Connection) -> Any:
    if not pipe.poll(_PATIENCE):
        raise TimeoutError(f"the clients have not finished within {_PATIENCE} s")
    return pipe.recv()


def _cpu_since(daemons: list[Daemon], before: list[float]) -> list[float]:
    return [daemon.process.cpu_seconds() - then for daemon, then in zip(daemons, before, strict=True)]


def _wave(
    name: str,
    load: Load,
    daemons: list[Daemon],
    crowds: dict[Connection, psutil.Process],
    victim: Daemon | None,
) -> Figures:
    def crowd_cpu() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in crowds.values())

    wave = crowd.Wave(name, time.monotonic() + 0.5, load.window, load.read_seconds)
    cpu, clients_cpu = [daemon.process.cpu_seconds() for daemon in daemons], crowd_cpu()
    for pipe in crowds:
        pipe.send(wave)
    time.sleep(max(0, wave.start - time.monotonic()))
    with MachineLoad() as machine:
        time.sleep(load.window / 2)
        if victim:
            cpu[daemons.index(victim)] -= victim.process.cpu_seconds()
            restart = threading.Thread(target=victim.restart)
            restart.start()
        time.sleep(load.window / 2)
    if victim:
        restart.join()
    journals: list[Journal] = [_reply(pipe) for pipe in crowds]
    seconds = [time for journal in journals for time in journal.seconds]
    readers = [reader for journal in journals for reader in journal.readers]
    return {
        "placed": len(seconds),
        "errors": [error for journal in journals for error in journal.errors][:10],
        "seconds": dict(zip(("p50", "p99", "most"), np.percentile(seconds, (50, 99, 100)), strict=True)),
        "calls": sum(journal.calls for journal in journals),
        "blobs_read": len({blob for blob, _, _ in readers}),
        "second_readers": len(readers) - len({blob for blob, _, _ in readers}),
        "leases_withdrawn": sum(journal.withdrawn for journal in journals),
        "most_permits": most_at_once(span for journal in journals for span in journal.permits),
        "until_all_read": time.monotonic() - wave.start,
        "coordinator_cpu_seconds": _cpu_since(daemons, cpu),
        "clients_cpu_seconds": crowd_cpu() - clients_cpu,
        "heap_mib": [daemon.process.heap_bytes() / MIB for daemon in daemons],
        "machine_busy": machine.busy,
        "load_average": os.getloadavg()[0],
    }
