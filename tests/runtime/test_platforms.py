"""Each example platform's node keeps what it had: real containerd, a real daemon, and no --upstream."""

import itertools
import json
import re
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from tests.lab.box import Box
from tests.lab.containerd import CONFIG, Containerd
from tests.lab.daemon import Daemon
from tests.lab.images import Image, tar_layer
from tests.lab.network import Network
from tests.lab.registry import Registry
from tests.runtime import platforms
from tests.runtime.platforms import K3S, K3S_FIRST_LINE, LOGIN, NEW
from tests.runtime.tls_front import NAME, serve_with_client_certificates

pytestmark = pytest.mark.real

_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with ExitStack() as stack:
        network = stack.enter_context(Network())
        cache = stack.enter_context(Registry(folder / "cache", network.hub))
        private = stack.enter_context(
            Registry(folder / "private", network.hub, port=5001, logins=dict([LOGIN]))
        )
        yield SimpleNamespace(network=network, cache=cache, private=private)


class Node:
    def __init__(self, platform, site, box):
        self.platform, self.box, self.values = platform, box, platform.values
        self.registry = site.private if platform.is_private else site.cache
        for path, text in platform.files.items():
            box.write(
                path, text.replace("CACHE", site.cache.address).replace("PRIVATE", site.private.address)
            )
        self.containerd = Containerd(box, platform.containerd)
        self.containerd.config = box.path(self.values["config"]).read_text()  # the lab reads only CONFIG
        self.paths = ["--containerd-config", self.values["config"]]
        self.paths += ["--hosts-dir", self.values["hostsDir"]] if self.values["hostsDir"] else []

    def install(self):
        return self.box.run(sys.executable, "-m", "p2pimg", "runtime", "install", *self.paths).stdout

    def pull(self):
        """Pulls a new image as kubelet does, with no pull secret. Returns who asked the site's registry."""
        name = f"app{next(_NUMBERS)}"
        self.registry.push(self.platform.project + name, Image.of([tar_layer({"file": name.encode()})]))
        self.containerd.cri_pull(f"{self.platform.registry}/{name}")
        return {request.agent.partition("/")[0] for request in self.registry.requests()}

    def doctor(self):
        report = json.loads(self.daemon.cli("doctor", "--json", check=False).stdout)
        # The lab's daemon has an --upstream for docker.io that leads nowhere.
        return [finding for finding in report["findings"] if "docker.io is out" not in finding["message"]]

    def problems(self):
        return [finding for finding in self.doctor() if finding["verdict"] == "problem"]


@contextmanager
def running(platform, site, folder):
    with Box(site.network.add(), folder / "box") as box, ExitStack() as stack:
        node = Node(platform, site, box)
        if platform.registry == NAME:
            stack.enter_context(
                serve_with_client_certificates(box, site.cache.url, f"/etc/docker/certs.d/{NAME}")
            )
        stack.enter_context(node.containerd)
        options = node.paths + ["--containerd-root", "/var/lib/containerd"] * bool(node.values["root"])
        node.daemon = Daemon(folder / "daemon", host=box, options=options)
        stack.callback(node.daemon.kill)
        yield node


def said(findings, check):
    return [(finding["verdict"], finding["message"]) for finding in findings if finding["check"] == check]


@pytest.mark.parametrize(
    "platform",
    [platforms.AKS, platforms.GKE, platforms.K3S_NODE, platforms.TALOS, platforms.BOTTLEROCKET],
    ids=lambda platform: platform.example,
)
def test_the_daemon_reads_through_what_the_node_had(site, tmp_path, platform):
    with running(platform, site, tmp_path) as node:
        assert node.pull() == {"containerd"}
        if node.values["hostsDir"]:
            node.install()
        node.daemon.start()
        assert node.pull() == {"p2pimg"}

        findings = node.doctor()
        assert [finding for finding in findings if finding["verdict"] == "problem"] == []
        assert [verdict for verdict, _ in said(findings, "config_path") + said(findings, "trial-pull")] == [
            "ok"
        ] * 2
        assert f"through {node.registry.address}" in str(said(findings, "inherited"))
        assert LOGIN[1] not in str(findings) + node.daemon.log.read_text()
        if platform is platforms.K3S_NODE:
            assert (
                node.box.path(f"{K3S}/certs.d/registry.test/hosts.toml")
                .read_text()
                .startswith(K3S_FIRST_LINE)
            )

        node.daemon.kill()
        assert node.pull() == {"containerd"}


def test_eks_keeps_its_second_root_and_doctors_advice_is_safe(site, tmp_path):
    with running(platforms.EKS, site, tmp_path) as node:
        assert f"it repeats /etc/docker/certs.d/{NAME}" in node.install()
        assert node.pull() == {"containerd"}  # with the daemon down
        node.daemon.start()
        assert node.pull() == {"p2pimg"}
        findings = node.doctor()
        assert [verdict for verdict, _ in said(findings, "config_path") + said(findings, "trial-pull")] == [
            "ok"
        ] * 2

        [advice] = (
            finding["remedy"] for finding in findings if finding["check"] == "discard_unpacked_layers"
        )
        assert f"[{NEW}]" in advice
        settings = "\n".join(re.findall(r"\w+ = (?:true|false)", advice))
        node.containerd.process.kill()
        node.containerd.config = node.containerd.config.replace("discard_unpacked_layers = true", settings)
        with node.containerd:
            assert "discard_unpacked_layers = false" in node.box.path(CONFIG).read_text()
            assert node.pull() == {"p2pimg"}

            node.box.write("/etc/docker/certs.d/later.test/ca.crt", "")
            [problem] = node.problems()
            assert "hides /etc/docker/certs.d/later.test" in problem["message"]


def test_a_config_path_that_containerd_drops_is_named(site, tmp_path):
    with running(platforms.GKE_WITH_BOTH_STYLES, site, tmp_path) as node:
        assert "containerd replaces that registry table" in node.install()
        node.daemon.start()
        from_files, from_trial = node.problems()
        assert "containerd replaces that registry table" in from_files["message"]
        assert "move registry.mirrors" in from_files["remedy"]
        assert "did not ask the mirror" in from_trial["message"]

        # The trial still tells the truth once the file has been mended, until containerd is restarted.
        node.box.write(CONFIG, platforms.GKE.files[CONFIG])
        assert [finding["check"] for finding in node.problems()] == ["trial-pull"]
