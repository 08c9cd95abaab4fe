"""Nothing is evicted for a size that a manifest or a registry only claims."""

import json

import pytest

from p2pimg.demo.images import Image, make_image
from p2pimg.oci.digest import Digest
from p2pimg.oci.manifest import Manifest
from tests.lab.client import PullError
from tests.lab.daemon import Daemon
from tests.store.looks import MIB, fetch, holds


def claiming(image, sizes):
    document = json.loads(image.manifest.body)
    for layer, size in zip(document["layers"], sizes, strict=True):
        layer["size"] = size
    body = json.dumps(document).encode()
    return Image(Manifest(Digest.of(body), image.manifest.media_type, body), dict(image.blobs))


def test_missing_and_overstated_layers_evict_nothing(upstream, tmp_path):
    cached = upstream.add("app", "1", make_image([3 * MIB] * 3)).layers
    missing = claiming(make_image([1000], "missing"), [9 * MIB])
    del missing.blobs[missing.layers[0].digest]
    overstated = claiming(make_image([1000], "overstated"), [9 * MIB])
    prefetched = claiming(make_image([1000, 1000], "prefetched"), [1000, 4 * MIB])
    with Daemon(tmp_path / "n", upstream.names, options=["--cache-size", "10MiB"]) as node:
        for blob in cached:
            fetch(node, blob)
        for image in (missing, overstated, prefetched):
            upstream.add("claims", None, image)
            with pytest.raises(PullError):
                node.pull(f"claims@{image.manifest.digest}")
            assert [holds(node, blob) for blob in cached] == [True] * 3


def test_a_layer_that_breaks_off_evicts_for_what_arrived_also_after_a_restart(upstream, tmp_path):
    *cached, large = upstream.add("app", "1", make_image([3 * MIB] * 3 + [9 * MIB])).layers
    options = ["--cache-size", "10MiB", "--max-wait", "1"]
    with Daemon(tmp_path / "n", upstream.names, options=options) as node:
        for blob in cached:
            fetch(node, blob)
        upstream.faults.stall_after = MIB
        with pytest.raises(PullError):
            fetch(node, large)
        node.restart()
        assert node.metric("p2pimg_cache_bytes") < 8 * MIB
        assert [holds(node, blob) for blob in cached] == [False, True, True]
