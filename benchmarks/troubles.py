"""What a benchmark can do to its daemons while they pull: starve, pause, kill or freeze them."""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from benchmarks.scenario import Scenario, Site
from tests.lab.cgroups import Group
from tests.lab.daemon import Daemon
from tests.lab.waiting import wait_for


@contextmanager
def on_cores(count: int | None) -> Iterator[None]:
    """This thread, and whatever it starts in the block, runs on only `count` cores."""
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(usual)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, usual)


@contextmanager
def starved(scenario: Scenario, daemons: Sequence[Daemon]) -> Iterator[None]:
    """Holds each daemon to the scenario's `cpu_limit`, if it has one."""
    with ExitStack() as stack:
        for daemon in daemons if scenario.cpu_limit else ():
            group = Group()
            stack.callback(group.remove)
            stack.callback(group.release)
            group.starve(daemon.process.pid, scenario.cpu_limit)
        yield


@contextmanager
def pausing(pause: Sequence[float] | None, daemons: Sequence[Daemon]) -> Iterator[None]:
    """Each daemon runs for `pause[0]` seconds in every `pause[1]`, in a phase of its own."""
    stop, phases = threading.Event(), random.Random(0)

    def flap(daemon: Daemon, first: float, running: float, period: float) -> None:
        frozen_for = first
        while not stop.is_set():
            daemon.freeze()
            stop.wait(frozen_for)
            daemon.thaw()
            stop.wait(running)
            frozen_for = period - running

    threads = [
        threading.Thread(target=flap, args=(daemon, phases.uniform(0, pause[1]), *pause))
        for daemon in (daemons if pause else ())
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def strike(site: Site, daemons: Sequence[Daemon]) -> list[Daemon]:
    """Waits until the registry has sent a third of the image, strikes the casualties, and returns them.

    The reader is killed, a coordinator frozen, and the others are killed and frozen in turn.
    """
    scenario = site.scenario
    if not scenario.casualties:
        return []
    third = site.registry_node.traffic().sent + site.image.size / 3
    wait_for(lambda: site.registry_node.traffic().sent > third, "a third of the image", scenario.patience())
    address = site.registry.busiest_client()
    [reader] = (daemon for daemon in daemons if daemon.host.address == address)
    coordinator = next(daemon for daemon in daemons if daemon is not reader)
    others = [daemon for daemon in daemons if daemon not in (reader, coordinator)]
    # --peers lists the first few, and a second coordinator is lost only if there is nobody else.
    victims = [reader, coordinator, *reversed(others)][: scenario.casualties]
    for turn, victim in enumerate(victims):
        victim.freeze() if turn % 2 else victim.kill()
    return victims
