"""A registry with switchable faults, daemons around it, and clients that pull in the background."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from p2pimg.cluster.ranking import rank, slot_of
from p2pimg.demo.images import Image, make_image
from tests.lab.box import Box
from tests.lab.client import Pull
from tests.lab.daemon import Daemon, new_key_file
from tests.lab.host import LOOPBACK, Host, Word
from tests.lab.network import Network
from tests.lab.waiting import wait_for
from tests.upstream.faulty import FaultyRegistry, in_thread

NAME = "registry.test"
DEADLINE = 100


class Site:
    """On loopback or, given a network, with a namespace for each daemon and `rate` Mbit/s on every link."""

    small_buffers = False
    """A reader that waits for a processor can have megabytes in its socket, which a takeover then wastes."""

    def __init__(self, folder: Path, network: Network | None = None, rate: float | None = None) -> None:
        self.folder, self.network, self.rate = folder, network, rate
        self.daemons: list[Daemon] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.origin = self.network.add("registry", rate=self.rate) if self.network else LOOPBACK
            with self.origin.entered():
                self.registry, self.in_registry = stack.enter_context(
                    in_thread(FaultyRegistry(self.origin.address))
                )
            self._clients = stack.enter_context(ThreadPoolExecutor(64))
            self._key_file = new_key_file(self.folder)
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def push(self, name: str, *sizes: float) -> Image:
        """As `name:1`."""
        return self.registry.add(name, "1", make_image([int(size) for size in sizes], name))

    def add(self, count: int, *options: Word, boxed: bool = False) -> list[Daemon]:
        """Daemons that list each other, not yet started. A boxed one has an /etc/hosts of its own."""
        first = len(self.daemons)
        for index in range(first, first + count):
            host: Host = self.network.add(rate=self.rate) if self.network else LOOPBACK
            if self.network and self.small_buffers:
                with host.entered():
                    Path("/proc/sys/net/ipv4/tcp_rmem").write_text("4096 131072 524288")
            if boxed:
                host = self.stack.enter_context(Box(host, self.folder / f"box{index}"))
            daemon = Daemon(
                self.folder / f"daemon{index}",
                {NAME: self.registry.url},
                host=host,
                key_file=self._key_file,
                options=options,
            )
            self.stack.callback(daemon.kill)
            self.daemons.append(daemon)
        added = self.daemons[first:]
        for daemon in added:
            daemon.peers = [other.peer_address for other in added]
        return added

    def cluster(self, count: int, *options: Word) -> list[Daemon]:
        return start(self.add(count, *options), peers=count)

    def begin(self, daemons: Iterable[Daemon], name: str) -> dict[Daemon, Future[Pull]]:
        return {daemon: self._clients.submit(daemon.pull, f"{name}:1") for daemon in daemons}

    def pull(self, daemons: Iterable[Daemon], name: str) -> list[Pull]:
        return finish(self.begin(daemons, name).values())

    def sent(self) -> int:
        """By the registry. On a network, as its link counts: a frozen reader's socket takes more."""
        return self.origin.traffic().sent if self.network else self.registry.counts.blob_bytes

    def await_sent(self, count: float) -> None:
        wait_for(lambda: self.sent() >= count, f"the registry to send {count:.0f} bytes", DEADLINE, 0.01)


def start(daemons: Sequence[Daemon], peers: int | None = None) -> list[Daemon]:
    for daemon in daemons:
        daemon.start(wait=False)
    for daemon in daemons:
        daemon.wait_ready()
    for daemon in daemons if peers is not None else ():
        daemon.wait_for_peers(peers)
    return list(daemons)


def launch_with(daemon: Daemon, *program: str) -> None:
    """Have Python run this in place of `-m p2pimg`."""
    usual = daemon.command
    daemon.command = lambda: [usual()[0], *program, *usual()[3:]]


def finish(pulls: Iterable[Future[Pull]]) -> list[Pull]:
    """Raises unless each ends with the right bytes."""
    return [pull.result(DEADLINE) for pull in pulls]


def by_rank(daemons: Iterable[Daemon], route: str) -> list[Daemon]:
    """The route's coordinator first."""
    by_address = {daemon.peer_address: daemon for daemon in daemons}
    return [by_address[address] for address in rank(slot_of(route), by_address)]


def total(daemons: Iterable[Daemon], metric: str, **labels: str) -> float:
    return sum(daemon.metric(f"p2pimg_{metric}", **labels) for daemon in daemons)


def errors_logged(daemons: Iterable[Daemon]) -> list[str]:
    """Lines that are not JSON, such as a bare traceback, count too."""

    def is_error(line: str) -> bool:
        try:
            return json.loads(line)["level"] in ("error", "critical")
        except (ValueError, KeyError, TypeError):
            return True

    return [line for daemon in daemons for line in daemon.log.read_text().splitlines() if is_error(line)]
