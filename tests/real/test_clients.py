"""The clients that people really use, pulling from docker-registry through real daemons."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.faults.site import start as start_daemons
from tests.lab.box import Box
from tests.lab.containerd import VERSIONS, Containerd, CriError
from tests.lab.daemon import CARRIED_AS, Daemon, cluster
from tests.lab.images import KIB, MIB, Image, busybox_image, busybox_layer, payload
from tests.lab.needs import need_program
from tests.lab.network import Network
from tests.lab.registry import Registry

pytestmark = pytest.mark.real

LOGIN = ("builder", "correct horse")
LAYERS = (16 * MIB, 2 * MIB, 20 * KIB)


@dataclass
class Nodes:
    public: Registry
    private: Registry
    runtimes: list[Containerd]
    daemons: list[Daemon]

    def from_other_nodes(self) -> int:
        return sum(daemon.received()["swarm"] + daemon.received()["peer"] for daemon in self.daemons)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Nodes]:
    """Three machines, each with another containerd and a daemon."""
    folder = tmp_path_factory.mktemp("clients")
    with ExitStack() as stack:
        start = stack.enter_context
        network = start(Network())
        public = start(Registry(folder / "public", network.add("public")))
        private = start(
            Registry(folder / "private", network.add("private"), name="private.test", logins=dict([LOGIN]))
        )
        boxes = [start(Box(network.add(), folder / f"containerd-{version}")) for version in VERSIONS]
        runtimes = [start(Containerd(box, version)) for box, version in zip(boxes, VERSIONS, strict=True)]
        daemons = start(cluster(boxes, folder, public.upstreams | private.upstreams))
        for runtime, daemon in zip(runtimes, daemons, strict=True):
            for registry in (public, private):
                runtime.use_mirror(registry.name, registry.url, daemon.url)
        yield Nodes(public, private, runtimes, daemons)


def own_image(seed: str) -> Image:
    """It runs, and shares no layer with another test's, which the nodes might already hold."""
    image = busybox_image(LAYERS, seed)
    return Image.of([busybox_layer({"seed": seed.encode()}), *image.layers[1:]])


def assert_runs(runtime: Containerd, reference: str, seed: str) -> None:
    files = [f"/data/{index}" for index in range(len(LAYERS))]
    printed = runtime.run(reference, "sha256sum", *files).split()[::2]
    assert printed == [
        hashlib.sha256(payload(index, size, seed)).hexdigest() for index, size in enumerate(LAYERS)
    ]


def assert_one_pull_by_daemons(registry: Registry, image: Image) -> None:
    counts = registry.counts()
    assert image.size <= counts.blob_bytes <= 1.05 * image.size
    assert counts.manifest_gets == 1
    assert [request for request in registry.requests() if not request.agent.startswith("p2pimg")] == []


def test_three_containerds_pull_at_once_for_one_copy_and_run_the_image(nodes: Nodes, transport: str) -> None:
    for daemon in nodes.daemons:  # with this carrier
        daemon.kill()
    start_daemons(nodes.daemons, peers=3)
    image = own_image(transport)
    reference = nodes.public.push(f"team/app:{transport}", image)
    nodes.public.reset_counts()

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda runtime: runtime.pull(reference), nodes.runtimes))

    assert_one_pull_by_daemons(nodes.public, image)
    assert sum(daemon.received()[CARRIED_AS[transport]] for daemon in nodes.daemons) >= 1.5 * LAYERS[0]
    for runtime in nodes.runtimes:
        assert_runs(runtime, reference, transport)


def test_cri_pulls_with_a_pull_secret_go_through_the_swarm(nodes: Nodes) -> None:
    image = own_image("private")
    reference = nodes.private.push("team/secret:1", image)
    before = nodes.from_other_nodes()

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda runtime: runtime.cri_pull(reference, LOGIN), nodes.runtimes))

    assert_one_pull_by_daemons(nodes.private, image)
    assert nodes.from_other_nodes() - before >= LAYERS[0]
    for runtime, daemon in zip(nodes.runtimes, nodes.daemons, strict=True):
        assert_runs(runtime, reference, "private")
        assert LOGIN[1] not in daemon.process.output()


@pytest.mark.parametrize("login", [None, (LOGIN[0], "wrong")], ids=["no secret", "wrong secret"])
def test_cri_pulls_of_a_cached_private_image_need_the_secret(
    nodes: Nodes, login: tuple[str, str] | None
) -> None:
    nodes.private.push("team/held:1", busybox_image())
    for runtime, daemon in zip(nodes.runtimes, nodes.daemons, strict=True):
        with daemon.client(LOGIN, ns=nodes.private.name) as client:
            client.pull("team/held:1")
        with pytest.raises(CriError, match=r"(?i)401|403|authoriz|denied"):
            runtime.cri_pull(f"{nodes.private.name}/team/held:1", login)


def mirrored_box(nodes: Nodes) -> Box:
    """These clients send no `ns`, so the mirror's location names the registry. They get no way round it."""
    box, name = nodes.runtimes[0].box, nodes.public.name
    box.write(
        "/etc/containers/registries.conf",
        f"""
        [[registry]]
        location = "{name}"
        [[registry.mirror]]
        location = "127.0.0.1:{nodes.daemons[0].port}/{name}"
        insecure = true
        """,
    )
    return box


def test_skopeo_copies_through_the_mirror(nodes: Nodes, tmp_path: Path) -> None:
    need_program("skopeo")
    image = own_image("skopeo")
    reference = nodes.public.push("team/copied:1", image)

    mirrored_box(nodes).run("skopeo", "copy", f"docker://{reference}", f"dir:{tmp_path}")

    assert (tmp_path / "manifest.json").read_bytes() == image.manifest.data
    for blob in image.blobs:
        assert (tmp_path / blob.digest.removeprefix("sha256:")).read_bytes() == blob.data
    assert_one_pull_by_daemons(nodes.public, image)


def test_podman_pulls_through_the_mirror(nodes: Nodes) -> None:
    need_program("podman")
    image = own_image("podman")
    reference = nodes.public.push("team/podded:1", image)
    box = mirrored_box(nodes)
    podman = ("podman", "--storage-driver=vfs", "--cgroup-manager=cgroupfs", "--events-backend=none")

    box.run(*podman, "pull", reference)

    [pulled] = json.loads(box.run(*podman, "image", "inspect", reference).stdout)
    assert pulled["Digest"] == image.digest
    assert pulled["RootFS"]["Layers"] == [layer.diff_id for layer in image.layers]
    assert_one_pull_by_daemons(nodes.public, image)
