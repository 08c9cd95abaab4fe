"""Whatever real containerd or skopeo pulls directly, both pull through the mirror, with no way round it."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from p2pimg.demo.images import MIB, Image, make_image
from p2pimg.oci.digest import Digest
from p2pimg.oci.manifest import OCI_MANIFEST, Manifest
from tests.lab.box import Box
from tests.lab.containerd import HOSTS_DIR, Containerd
from tests.lab.daemon import Daemon
from tests.lab.images import busybox_image
from tests.lab.needs import need_program
from tests.lab.network import Network
from tests.lab.waiting import wait_for
from tests.real.misbehaviours import MISBEHAVIOURS, OddRegistry
from tests.upstream.faulty import in_thread

pytestmark = pytest.mark.real

PARALLEL_FETCH = """
[plugins."io.containerd.transfer.v1.local"]
concurrent_layer_fetch_buffer = 1048576
"""

_seeds = itertools.count()


def name_of(case):
    return f"{case.replace('_', '-')}.test"


@dataclass
class Bench:
    containerd: Containerd
    daemon: Daemon
    registries: dict[str, OddRegistry]

    def pull(self, client: str, case: str, folder: Path, *, mirrored: bool):
        """A new image each time, so that neither the client nor the mirror has any of it."""
        registry, name, tag = self.registries[case], name_of(case), f"t{next(_seeds)}"
        image = registry.add("app", tag, make_image([3 * MIB // 2, 1000], tag))
        registry._failures.clear()
        MISBEHAVIOURS[case][0](registry)
        registry.counts.reset()
        login = ":".join(registry.login or ())
        if client == "containerd":
            self.containerd.use_mirror(name, self.daemon.url if mirrored else registry.url, None)
            options = ["--hosts-dir", HOSTS_DIR, *(["--user", login] if login else [])]
            done = self.containerd.ctr("content", "fetch", *options, f"{name}/app:{tag}", check=False)
            assert done.returncode or self.containerd.content() >= set(image.blobs)
        else:
            place = f"127.0.0.1:{self.daemon.port}/{name}" if mirrored else f"127.0.0.1:{registry.port}"
            options = ["--src-tls-verify=false", *(["--src-creds", login] if login else [])]
            copy = ["copy", *options, f"docker://{place}/app:{tag}", f"dir:{folder / tag}"]
            done = self.containerd.box.run("skopeo", *copy, check=False)
        return done, registry.counts.blob_bytes / image.size


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    need_program("skopeo")
    folder = tmp_path_factory.mktemp("differential")
    with ExitStack() as stack:
        start = stack.enter_context
        box = start(Box(start(Network()).add(), folder / "box"))
        with box.entered():
            registries = {case: start(in_thread(OddRegistry()))[0] for case in (*MISBEHAVIOURS, "plain")}
        containerd = Containerd(box, "2")
        containerd.config += PARALLEL_FETCH
        upstreams = {name_of(case): registry.url for case, registry in registries.items()}
        yield Bench(start(containerd), start(Daemon(folder / "daemon", upstreams, host=box)), registries)


@pytest.mark.parametrize("case", MISBEHAVIOURS)
def test_it_pulls_through_the_mirror_for_one_copy(bench, case, tmp_path):
    _, tolerant = MISBEHAVIOURS[case]
    for client in ("containerd", "skopeo"):
        if client in tolerant:
            direct, _ = bench.pull(client, case, tmp_path, mirrored=False)
            assert direct.returncode == 0, f"{client} does not tolerate this after all: {direct.stderr}"
        mirrored, cost = bench.pull(client, case, tmp_path, mirrored=True)
        assert mirrored.returncode == 0, mirrored.stderr
        assert 1 <= cost <= 1.01


def test_a_fetch_in_parallel_ranges_survives_sigterm(bench):
    registry, image = bench.registries["plain"], busybox_image([8 * MIB])
    manifest = Manifest(Digest(image.digest), OCI_MANIFEST, image.manifest.data)
    registry.add("app", "1", Image(manifest, {Digest(blob.digest): blob.data for blob in image.blobs}))
    registry.faults.rate = 4 * MIB
    bench.containerd.use_mirror("plain.test", registry.url, bench.daemon.url)
    requests = bench.daemon.metrics()
    with ThreadPoolExecutor(1) as background:
        pull = background.submit(bench.containerd.pull, "plain.test/app:1")
        wait_for(lambda: registry.counts.blob_bytes > image.layers[0].size + 2 * MIB, "a part of the layer")
        now = bench.daemon.metrics()
        bench.daemon.process.signal(signal.SIGTERM)
        pull.result()
    assert bench.daemon.process.wait() == 0
    bench.daemon.start()
    ranges = {"name": "p2pimg_requests_total", "kind": "blobs", "status": "206"}
    assert now(**ranges) - requests(**ranges) > 3, "containerd did not fetch in ranges"
    assert registry.counts.blob_bytes == image.size
