"""No pull path makes a blocking call in the event loop."""

import sys

from p2pimg.demo.images import make_image
from tests.lab.daemon import cluster
from tests.store.looks import MIB, fetch, folder_of, holds, rot, settle
from tests.store.test_containerd import store


def test_pulls_never_block_the_loop(upstream, tmp_path):
    image, root = upstream.add("app", "1", make_image([3 * MIB, 3 * MIB, 2 * MIB, 1000])), tmp_path / "root"
    other, huge = upstream.add("app", "2", make_image([5 * MIB, 9 * MIB], seed=2)).layers
    store(root, image, image.layers[2])
    options = ["--cache-size", "8MiB", "--containerd-root", root]
    with cluster(2, tmp_path, upstream.names, node_options={0: options}, start=False) as nodes:
        for node in nodes:
            words = [sys.executable, "-m", "tests.store.watched", *node.command()[3:]]
            node.command = lambda words=words: words
            node.start(wait=False)
        for node in nodes:
            node.wait_for_peers(2)
        for node in nodes:
            node.pull("app:1")
        settle(nodes[0])
        rot(folder_of(nodes[0], image.layers[0]) / "1")
        for blob in (image.layers[0], other, huge):
            fetch(nodes[0], blob)
        assert holds(nodes[0], other) and nodes[0].metric("p2pimg_cache_evictions_total")
        for node in nodes:
            log = node.log.read_text()
            assert "WATCHING" in log and "BLOCKED" not in log, log[log.find("BLOCKED") :][:3000]
