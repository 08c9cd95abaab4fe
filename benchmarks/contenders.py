"""Ways to get an image onto every node. Each sets itself up on a Site and yields an Entry, ready to go."""

from __future__ import annotations

import json
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks.scenario import IMAGE, Site
from tests.lab.client import Pull
from tests.lab.daemon import Daemon, as_mesh, cluster
from tests.lab.process import Process
from tests.lab.pulls import Direct, Pulls, Source, pull_together
from tests.lab.registry import Registry

TORRENT_NEIGHBOURS = 3
"""Each node dials this many, and so has about twice as many."""


@dataclass
class Entry:
    run: Callable[[], list[Pull]]
    processes: Sequence[Process] = ()
    """Those whose processor time and heap count against the contender."""
    daemons: Sequence[Daemon] = ()


@contextmanager
def _clients(site: Site, sources: Sequence[Source]) -> Iterator[Callable[[], list[Pull]]]:
    warm = site.scenario.warm_nodes
    if warm:
        pull_together(sources[:warm], IMAGE)
    with Pulls(sources[warm:], IMAGE, timeout=site.scenario.patience()) as pulls:

        def run() -> list[Pull]:
            pulls.start()
            return pulls.wait()

        yield run


@contextmanager
def daemons_on(site: Site) -> Iterator[list[Daemon]]:
    scenario = site.scenario
    zones = {index: ("--zone", zone) for index in range(scenario.nodes) if (zone := scenario.zone_of(index))}
    with cluster(
        site.nodes,
        site.folder,
        {site.registry.name: site.url},
        options=scenario.options,
        node_options=zones,
        coordinators=scenario.coordinators,
        env=as_mesh(site.folder) if scenario.mesh else None,
    ) as daemons:
        yield daemons


@contextmanager
def p2pimg(site: Site) -> Iterator[Entry]:
    with daemons_on(site) as daemons, _clients(site, daemons) as run:
        yield Entry(run, [daemon.process for daemon in daemons], daemons)


@contextmanager
def direct(site: Site) -> Iterator[Entry]:
    with _clients(site, [Direct(node, site.url) for node in site.nodes]) as run:
        yield Entry(run)


@contextmanager
def cache(site: Site) -> Iterator[Entry]:
    """docker-registry as a shared pull-through cache, on a link like any node's."""
    host = site.network.add("cache", rate=site.scenario.rate or None)
    with (
        Registry(site.folder / "cache", host, proxy_for=site.url) as shared,
        _clients(site, [Direct(node, shared.url) for node in site.nodes]) as run,
    ):
        yield Entry(run, [shared.process])


@contextmanager
def torrent(site: Site) -> Iterator[Entry]:
    if site.scenario.warm_nodes:
        sys.exit("The plain torrent baseline has no warm start.")
    index = site.folder / "torrents"
    index.mkdir()
    patience = site.scenario.patience()
    chooser = random.Random(0)
    addresses = [node.address for node in site.nodes]
    with ExitStack() as stack:
        peers = []
        for number, node in enumerate(site.nodes):
            # A ring keeps the swarm connected, and random links keep it shallow.
            others = [address for address in addresses if address != node.address]
            dialled = {
                addresses[number - 1],
                *chooser.sample(others, min(len(others), TORRENT_NEIGHBOURS - 1)),
            }
            order = {
                "address": node.address,
                "neighbours": sorted(dialled),
                "seed": number == 0,
                "registry": site.url,
                "image": IMAGE,
                "digests": [blob.digest for blob in site.image.blobs],
                "index": str(index),
                "folder": str(site.folder / node.name),
                "timeout": patience,
            }
            command = (sys.executable, "-m", "benchmarks.plain_torrent", json.dumps(order))
            peers.append(
                stack.enter_context(node.spawn(*command, log=site.folder / node.name / "torrent.log"))
            )
        for peer in peers:
            peer.wait_for(peer.output, "libtorrent to start")

        def result(peer: Process) -> Pull:
            peer.wait_for(lambda: peer.output().endswith("}\n"), "the torrents", patience)
            return Pull(**json.loads(peer.output().splitlines()[-1]))

        def run() -> list[Pull]:
            (index / "start").write_text(str(time.monotonic() + 0.2))
            return [result(peer) for peer in peers]

        yield Entry(run, peers)


CONTENDERS = {"p2pimg": p2pimg, "direct": direct, "cache": cache, "torrent": torrent}
