"""Ways to keep the processor from real daemons."""

from __future__ import annotations

import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from tests.lab.cgroups import UNIFIED, hierarchies
from tests.lab.daemon import Daemon
from tests.lab.waiting import wait_for

_PERIOD = 100_000  # microseconds, as kubelet sets it


@contextmanager
def held_to(daemon: Daemon, cores: float) -> Iterator[None]:
    """A quota, as a pod's CPU limit is."""
    parent = next(path for names, path in hierarchies().items() if UNIFIED or "cpu" in names.split(","))
    group, quota = parent / f"lab-{os.getpid()}-{secrets.token_hex(3)}", int(cores * _PERIOD)
    if UNIFIED:
        (parent / "cgroup.subtree_control").write_text("+cpu")
    group.mkdir()

    def released() -> bool:
        for pid in (group / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                (parent / "cgroup.procs").write_text(pid)
        group.rmdir()
        return True

    try:
        if UNIFIED:
            (group / "cpu.max").write_text(f"{quota} {_PERIOD}")
        else:
            (group / "cpu.cfs_period_us").write_text(str(_PERIOD))
            (group / "cpu.cfs_quota_us").write_text(str(quota))
        (group / "cgroup.procs").write_text(str(daemon.process.pid))
        yield
    finally:
        wait_for(released, "the daemon to leave its control group")


@contextmanager
def starved(daemons: Sequence[Daemon], cores: float) -> Iterator[None]:
    with ExitStack() as stack:
        for daemon in daemons:
            stack.enter_context(held_to(daemon, cores))
        yield


@contextmanager
def flapping(daemons: Sequence[Daemon], runs: float, period: float) -> Iterator[None]:
    """They stop at once, and then run together for `runs` seconds at the end of every `period`."""
    over = threading.Event()

    def flap() -> None:
        while True:
            over.wait(period - runs)
            for daemon in daemons:
                daemon.thaw()
            if over.wait(runs):
                return
            for daemon in daemons:
                daemon.freeze()

    for daemon in daemons:
        daemon.freeze()
    thread = threading.Thread(target=flap)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
