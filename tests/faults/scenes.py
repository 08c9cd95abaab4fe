"""Rollouts that go wrong. The tests play them small, and benchmarks/faults.py at full size."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

from tests.faults.site import Site, by_rank, finish, start
from tests.lab.daemon import Daemon
from tests.lab.waiting import wait_for

FAULTS: dict[str, Callable[[Site, Daemon], None]] = {
    "killed": lambda site, daemon: daemon.kill(),
    "frozen": lambda site, daemon: daemon.freeze(),
    "cut off": lambda site, daemon: daemon.host.cut(),
    "slowed": lambda site, daemon: daemon.host.shape(site.rate / 10, site.rate / 10),
}


class Outcome(NamedTuple):
    seconds: float
    """From the first request until the last client that should finish has."""
    copies: float
    resumes: int
    """Responses that ended early."""
    victims: tuple[Daemon, ...] = ()
    unshared: float = 0
    """Copies sent that no survivor held when the fault struck. A busy machine adds to them."""


def _outcome(site: Site, began: float, size: int, pulls, victims=()) -> Outcome:
    resumes = sum(pull.resumes for pull in finish(pulls))
    return Outcome(time.monotonic() - began, site.sent() / size, resumes, tuple(victims))


def takeover(
    site: Site, nodes: int, size: int, roles: list[str], fault: str, *, coordinators: int | None = None
) -> Outcome:
    """The fault strikes the reader, the coordinator, its deputy or a neighbour, a third of the way in.

    The role "coordinating reader" makes one node both.
    """
    image = site.push("app", size)
    daemons = by_rank(site.add(nodes), image.layers[0].digest)
    for daemon in daemons:
        daemon.peers = [other.peer_address for other in daemons[:coordinators]]
    start(daemons, peers=coordinators or nodes)
    coordinator, deputy, *_, neighbour, reader = daemons
    reader = coordinator if "coordinating reader" in roles else reader
    cast = {"reader": reader, "coordinator": coordinator, "deputy": deputy, "neighbour": neighbour}
    cast["coordinating reader"] = reader
    victims = [cast[role] for role in roles]
    # Links of equal speed never make up a late start, so all are ready to ask for the layer at once.
    for daemon in reversed(daemons):
        with daemon.client() as client:
            client.manifest("app", client.resolve("app", "1"))
            client.request("GET", f"/v2/app/blobs/{image.manifest.blobs()[0].digest}")
    began = time.monotonic()
    pulls = site.begin([reader], "app")
    wait_for(lambda: site.registry.counts.requests["blob_get"] > 1, "the layer's GET", interval=0.005)
    pulls |= site.begin([daemon for daemon in daemons if daemon is not reader], "app")
    survivors = [daemon for daemon in daemons if daemon not in victims]

    def held() -> int:
        return max(sum(daemon.received().values()) for daemon in survivors)

    wait_for(lambda: held() > size / 50, "a survivor to have a chunk", interval=0.2)
    site.await_sent(size / 3)
    for victim in victims:
        FAULTS[fault](site, victim)
    unshared = max(0, site.sent() - held()) / size
    return _outcome(site, began, size, map(pulls.get, survivors), victims)._replace(unshared=unshared)


def staggered(site: Site, nodes: int, size: int) -> tuple[Outcome, int]:
    """Each node starts after the last, lists only those before it and itself, and pulls at once.

    Also gives how many began before the registry had sent the whole layer.
    """
    site.push("app", size)
    daemons, pulls, early = site.add(nodes), {}, 0
    began = time.monotonic()
    for index, daemon in enumerate(daemons):
        daemon.peers = daemon.peers[: index + 1]
        daemon.start()
        early += site.sent() < size
        pulls |= site.begin([daemon], "app")
        site.await_sent(size / 50)
    return _outcome(site, began, size, pulls.values()), early


def late_name(site: Site, nodes: int, size: int, delay: float) -> Outcome:
    """--peers resolves `delay` seconds into the pulls. Until then, every other node's DNS is silent."""
    site.push("app", size)
    daemons = site.add(nodes, boxed=True)
    for daemon in daemons:
        daemon.peers = ["peers.test:5051"]
    for daemon in daemons[::2]:
        daemon.host.host.drop("udp dport 53")
    start(daemons)
    began = time.monotonic()
    pulls = site.begin(daemons, "app")
    time.sleep(delay)
    for daemon in daemons:
        daemon.host.write("/etc/host.conf", "multi on\n")
        daemon.host.write("/etc/hosts", "".join(f"{other.host.address} peers.test\n" for other in daemons))
    return _outcome(site, began, size, pulls.values())
