"""Real `cosign verify` through the mirror: one request for each thing, and none while the registry is down.

cosign has a key of its own and no transparency log, and runs on hosts that have no route out.
"""

import json
from collections import Counter

import pytest

from tests.lab.daemon import cluster
from tests.lab.images import random_image
from tests.lab.needs import TOOLS, missing
from tests.lab.network import Network
from tests.lab.registry import Registry

pytestmark = pytest.mark.real

COSIGN = TOOLS / "cosign/bin/cosign"
LOGIN = "ann", "secret"


class Scene:
    def __init__(self, folder, registry, nodes):
        self.folder, self.registry, self.nodes = folder, registry, nodes
        self.cosign(registry.host, "generate-key-pair", "--output-key-prefix", folder / "cosign")
        # With a trusted root of its own, cosign does not fetch Sigstore's.
        root = {"mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1"}
        (folder / "root.json").write_text(json.dumps(root))

    def cosign(self, host, *words, check=True):
        env = {"COSIGN_PASSWORD": "", "HOME": str(self.folder), "DOCKER_CONFIG": str(self.folder)}
        return host.run(COSIGN, *words, env=env, check=check, timeout=60)

    def options(self, bundle, login):
        words = ["--allow-http-registry", f"--new-bundle-format={str(bundle).lower()}"]
        return words + (["--registry-username", login[0], "--registry-password", login[1]] if login else [])

    def sign(self, name, image, bundle):
        offline = ["--use-signing-config=false", "--tlog-upload=false"]
        words = ["--key", self.folder / "cosign.key", *offline, *self.options(bundle, LOGIN)]
        self.cosign(self.registry.host, "sign", *words, f"{self.registry.address}/{name}@{image.digest}")

    def verify(self, node, image, bundle, login=LOGIN):
        """What cosign complains of; empty if the image verifies."""
        offline = ["--insecure-ignore-tlog", *["--trusted-root", self.folder / "root.json"] * bundle]
        words = ["--key", self.folder / "cosign.pub", *offline, *self.options(bundle, login)]
        reference = f"127.0.0.1:{node.port}/{self.registry.name}/{image}"
        done = self.cosign(node.host, "verify", *words, reference, check=False)
        return done.stderr if done.returncode else ""


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    if not COSIGN.exists():
        missing("needs cosign (.ci/tools provides it)")
    folder = tmp_path_factory.mktemp("cosign")
    with (
        Network() as network,
        Registry(folder / "registry", network.hub, logins=dict([LOGIN])) as registry,
        cluster([network.add(), network.add()], folder, registry.upstreams, start=False) as nodes,
    ):
        yield Scene(folder, registry, nodes)


def start(nodes, tag_ttl):
    for node in nodes:
        node.options = ["--tag-ttl", tag_ttl, "--auth-ttl", tag_ttl]
        node.start(wait=False)
    for node in nodes:
        node.wait_ready()
        node.wait_for_peers(len(nodes))


def test_it_verifies_for_one_request_each_and_through_an_outage(scene):
    registry, (first, second) = scene.registry, scene.nodes
    formats = {"bundle": True, "tagged": False}
    for name, bundle in formats.items():
        registry.push(f"{name}:unsigned", random_image([1000], seed=(name, "unsigned")))
        registry.push(f"{name}:signed", image := random_image([1000], seed=name))
        scene.sign(name, image, bundle)

    def check(node):
        for name, bundle in formats.items():
            assert scene.verify(node, f"{name}:signed", bundle) == ""
            assert "no signatures found" in scene.verify(node, f"{name}:unsigned", bundle)

    start(scene.nodes, 600)
    registry.reset_counts()
    check(first)
    asked = Counter((one.status, one.method, one.path) for one in registry.requests())
    assert {count for (status, *_), count in asked.items() if status == 200} == {1}, asked
    # What is missing is asked for once with the login, and once without.
    assert max(count for (status, *_), count in asked.items() if status == 404) <= 2, asked
    registry.reset_counts()
    check(second)
    assert registry.requests() == []
    assert "DENIED" in scene.verify(second, "bundle:signed", True, login=("ann", "wrong"))

    registry.stop()
    for node in scene.nodes:
        assert node.terminate() == 0
    start(scene.nodes, 0)  # so that all that they remember is out of date
    check(second)
