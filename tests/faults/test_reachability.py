"""Networks with a hole in them, and both address families."""

import pytest

from tests.faults.site import Site, finish, start, total
from tests.lab.images import MIB
from tests.lab.network import Network
from tests.lab.waiting import wait_for

pytestmark = pytest.mark.real


def cut_from_registry(site, daemon, silently):
    if silently:
        daemon.host.drop(f"ip saddr {site.origin.address}")
    else:
        daemon.host.run("ip", "route", "add", "unreachable", site.origin.address)


def test_a_node_that_cannot_reach_the_registry_has_a_peer_fetch_for_it(wired):
    image = wired.push("app", 3 * MIB, 1000)
    daemons = wired.cluster(3)
    cut_from_registry(wired, daemons[0], silently=False)
    daemons[0].pull("app:1")
    assert wired.registry.counts.blob_bytes == image.size


def test_the_one_node_that_reaches_the_registry_gets_every_lease(wired):
    image = wired.push("app", 3 * MIB, 2 * MIB)
    *blind, seeing = wired.cluster(4, "--tag-ttl", "600", "--no-prefetch")
    with seeing.client() as client:  # so that only the blobs are left to read
        client.manifest("app", client.resolve("app", "1"))
        for digest in image.blobs:
            client.request("HEAD", f"/v2/app/blobs/{digest}")
    for daemon in blind:
        cut_from_registry(wired, daemon, silently=True)
    finish(wired.begin([*blind, seeing], "app").values())
    assert wired.registry.counts.blob_bytes == seeing.received()["upstream"] == image.size


def test_a_reader_that_loses_the_registry_gives_its_lease_away(wired):
    wired.push("app", 12 * MIB)
    daemons = wired.cluster(3)
    pulls = wired.begin(daemons, "app")
    wired.await_sent(3 * MIB)
    cut_from_registry(wired, max(daemons, key=lambda d: d.received()["upstream"]), silently=True)
    assert [pull.resumes for pull in finish(pulls.values())] == [0] * 3
    assert wired.sent() <= 1.3 * 12 * MIB


def test_a_frozen_tag_checker_is_replaced(site):
    image = site.push("app", 1000)
    checker, *others = site.cluster(3)
    site.registry.faults.hang = True
    site.begin([checker], "app")
    wait_for(lambda: site.registry.log, "the tag's HEAD")
    pulls = site.begin(others, "app")
    checker.freeze()
    site.registry.faults.hang = False
    finish(pulls.values())
    assert site.registry.counts.blob_bytes == image.size


def test_with_the_swarm_port_blocked_chunks_go_by_stream(wired):
    image = wired.push("app", 8 * MIB)
    daemons = wired.cluster(3)
    for daemon in daemons:
        daemon.host.drop("tcp dport 5052")
    wired.pull(daemons, "app")
    assert wired.registry.counts.blob_bytes == image.size
    assert total(daemons, "received_bytes_total", source="peer") >= 2 * image.size


@pytest.mark.parametrize("ipv4", [False, True], ids=["ipv6", "dual stack"])
def test_wildcard_listeners_swarm_under_a_name_with_every_address(tmp_path, ipv4):
    with Network(ipv4=ipv4, ipv6=True) as network, Site(tmp_path, network) as site:
        image = site.push("app", 8 * MIB)
        daemons = site.add(3, "--peer-listen", ":5051", boxed=True)
        addresses = {address for d in daemons for address in (d.host.address, d.host.address6)}
        for daemon in daemons:
            daemon.peers = ["peers.test:5051"]
            for address in addresses:
                daemon.host.add_names(address, "peers.test")
        if ipv4:  # so that the swarm has to mix families
            daemons[0].options += ["--advertise", daemons[0].host.address6]
        start(daemons, peers=len(addresses))
        site.pull(daemons, "app")
        assert site.registry.counts.blob_bytes == image.size
        assert total(daemons, "received_bytes_total", source="swarm") >= 1.5 * image.size


def test_a_node_whose_own_name_is_loopback_gives_peers_its_real_address(wired):
    """As on Debian, whose /etc/hosts maps the host's name to 127.0.1.1."""
    image = wired.push("app", 4 * MIB)
    daemons = wired.add(2, "--peer-listen", ":5051")
    for daemon, other in (daemons, daemons[::-1]):
        daemon.peers = ["127.0.1.1:5051", other.peer_address]
    for daemon in daemons:
        daemon.start()
    for daemon in daemons:
        daemon.wait_for_peers(2)
    for daemon in daemons:
        daemon.pull("app:1")
    assert wired.registry.counts.blob_bytes == image.size
