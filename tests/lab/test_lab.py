"""The lab measures and breaks things for other tests, so its own instruments are checked here."""

from __future__ import annotations

from pathlib import Path

import pytest

from tests.lab.box import Box
from tests.lab.client import Client, PullError, WrongBytes
from tests.lab.images import KIB, MIB, random_image
from tests.lab.network import Network
from tests.lab.pulls import Direct, pull_together
from tests.lab.registry import Registry

pytestmark = pytest.mark.real


def test_the_registry_counts_what_clients_pulled(registry: Registry) -> None:
    image = random_image([MIB, 10 * KIB])
    registry.push("app:1", image)
    pulls = pull_together([Direct(registry.host, registry.url)] * 2, "app:1")
    assert [(pull.digest, pull.size) for pull in pulls] == [(image.digest, image.size)] * 2
    counts = registry.counts()
    assert (counts.blob_bytes, counts.manifest_gets, counts.manifest_heads) == (2 * image.size, 2, 2)
    assert counts.requests == 10
    assert 2 <= counts.connections <= 4


def test_the_client_notices_a_wrong_byte(registry: Registry) -> None:
    image = random_image([KIB])
    registry.push("app:1", image)
    [stored] = registry.folder.glob(f"storage/**/blobs/sha256/*/{image.layers[0].digest[7:]}/data")
    stored.write_bytes(bytes(KIB))
    with registry.client() as client, pytest.raises(WrongBytes):
        client.pull("app:1")


def test_a_registry_with_logins_refuses_others(tmp_path: Path) -> None:
    with Registry(tmp_path, logins={"ci": "secret"}) as registry:
        registry.push("app:1", random_image([KIB]))
        with Client(registry.url, login=("ci", "wrong")) as client, pytest.raises(PullError, match="401"):
            client.pull("app:1")


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_links_are_shaped_counted_and_cut(tmp_path: Path, ipv6: bool) -> None:
    image = random_image([MIB])
    with Network(ipv4=not ipv6, ipv6=ipv6) as network:
        server, node = network.add(), network.add(down=16, zone="far")
        with Registry(tmp_path, server) as registry:
            registry.push("app:1", image)
            [pull] = pull_together([Direct(node, registry.url)], "app:1")
            assert pull.seconds > 0.9 * image.size * 8 / 16e6
            assert node.traffic().received > image.size > node.traffic().sent
            assert network.zone_traffic("far").received > image.size

            for sever in (node.cut, lambda: network.partition([server], [node])):
                sever()
                with Client(registry.url, host=node, timeout=0.3) as client, pytest.raises(OSError):
                    client.pull("app:1")
                network.heal()
            node.shape(None, None)
            with Client(registry.url, host=node) as client:
                assert client.pull("app:1").digest == image.digest


def test_a_box_keeps_its_files_and_processes_to_itself(tmp_path: Path, network: Network) -> None:
    with Box(network.add("boxed"), tmp_path) as box:
        box.write("/etc/only-in-the-box", "yes")
        assert box.run("cat", "/etc/only-in-the-box").stdout == "yes"
        assert not Path("/etc/only-in-the-box").exists()
        assert box.run("hostname").stdout == "boxed\n"
        assert box.run("test", "-w", "/proc/sys/vm/swappiness", check=False).returncode == 1
        sleeper = box.spawn("sleep", 600, log=tmp_path / "sleep.log")
        assert sleeper.pid != box.pid
    assert sleeper.wait() != 0
    assert not any(folder.exists() for folder in box.group.folders.values())


def test_a_delayed_link_delays_both_directions_and_damages_nothing(network: Network, tmp_path: Path) -> None:
    node = network.add()
    with Registry(tmp_path, network.hub) as registry, Client(registry.url, host=node) as client:
        registry.push("app:1", random_image([MIB]))
        with node.delayed(30):
            pull = client.pull("app:1")
        assert pull.finished["manifest"] > 3 * 0.06  # the handshake, the tag and the manifest; a lower bound
        assert client.pull("app:1").size == pull.size
