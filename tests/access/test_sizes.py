"""A wrong size is forgotten once it is contradicted, on every node."""

import time

import pytest

from p2pimg.cluster import wire
from p2pimg.demo.images import MIB
from p2pimg.store.records import Records
from tests.access.site import open_site
from tests.access.test_tenants import received


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with open_site(2, tmp_path_factory.mktemp("sizes"), {"home": ""}) as site:
        yield site


def test_a_layer_that_was_served_empty_pulls_once_the_registry_is_mended(site):
    registry = site["home"]
    image = registry.publish("empty:1", 2 * MIB)
    layer = image.layers[0].digest
    registry.repositories["empty"].blobs[layer] = b""
    for node in site.nodes:
        for method in ("HEAD", "GET"):
            assert registry.ask(node, f"empty/blobs/{layer}", method=method).status == 502
    assert b"wrong size" in registry.ask(site.nodes[0], f"empty/blobs/{layer}").body
    registry.add("empty", "1", image)
    assert [registry.pull(node, "empty:1").size for node in site.nodes] == [image.size] * 2


@pytest.mark.parametrize("size", [1000, 5 * MIB])
@pytest.mark.parametrize("with_manifest", [True, False])
def test_a_wrong_size_from_a_head_is_forgotten(site, size, with_manifest):
    registry, name = site["home"], f"head{size}{int(with_manifest)}"
    image = registry.publish(f"{name}:1", 2 * MIB)
    layer = image.layers[0].digest
    registry.faults.blob_head_size = size
    for node in site.nodes:
        assert registry.ask(node, f"{name}/blobs/{layer}", method="HEAD").headers["Content-Length"] == str(
            size
        )
    registry.faults.blob_head_size = None
    for node in site.nodes:
        if with_manifest:
            assert registry.pull(node, f"{name}:1").size == image.size
        assert received(registry, node, name, layer) == image.blobs[layer]


async def test_sizes_that_an_earlier_release_stored_heal(site):
    registry = site["home"]
    image = registry.publish("stored:1", 2 * MIB, 1000)
    for node in site.nodes:
        node.kill()
        records = Records(node.data_dir)
        records.load()
        for layer, size in zip(image.layers, (0, 77), strict=True):
            record = wire.encode([wire.encode([layer.digest, size, ""]), time.time(), False, 1])
            records.table("facts").put(f"blob/home.test/stored@{layer.digest}", record)
        assert await records.save()
    site.start()
    head = registry.ask(site.nodes[0], f"stored/blobs/{image.layers[0].digest}", method="HEAD")
    assert head.headers["Content-Length"] == str(2 * MIB)
    assert [registry.pull(node, "stored:1").size for node in site.nodes] == [image.size] * 2
