"""--docker-config and --open-repository, where each node has a password of its own that rotates."""

import json
import os
import time

import pytest

from p2pimg.demo.images import MIB
from tests.access.site import open_site

TTL = 1
HELPER = """#!/bin/sh
echo >> "$0.runs"
cat "$0.answer"
"""


def rotate(site, generation):
    for node in site.nodes:
        password = site["ecr"].users[node.name] = f"password-{node.name}-{generation}"
        answer = json.dumps({"Username": node.name, "Secret": password})
        (node.folder / "docker-credential-cloud.answer").write_text(answer)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    options = f"--tag-ttl {TTL} --auth-ttl {TTL} --open-repository ecr.test/platform/*"
    with open_site(3, tmp_path_factory.mktemp("logins"), {"ecr": "basic"}, options, start=False) as site:
        for node in site.nodes:
            node.folder.mkdir(exist_ok=True)
            (node.folder / "docker-credential-cloud").write_text(HELPER)
            (node.folder / "docker-credential-cloud").chmod(0o755)
            (node.folder / "config.json").write_text(json.dumps({"credHelpers": {"ecr.test": "cloud"}}))
            node.options += ["--docker-config", node.folder / "config.json"]
            node.env["PATH"] = f"{node.folder}:{os.environ['PATH']}"
        rotate(site, "first")
        site.start()
        yield site


def test_clients_without_a_secret_share_one_copy_as_passwords_rotate(site):
    registry = site["ecr"]
    for generation in range(2):
        rotate(site, generation)
        image = registry.publish(f"tenant/app:{generation}", 3 * MIB)
        registry.counts.reset()
        pulls = registry.pull_all((node, f"tenant/app:{generation}") for node in site.nodes)
        assert [pull.size for pull in pulls] == [image.size] * 3
        assert registry.counts.blob_bytes == image.size
        assert registry.counts.served["manifest_get"] == 1
        time.sleep(TTL * 1.05)


def test_a_pods_stale_secret_falls_back_on_the_nodes_without_running_the_helper_again(site):
    registry, node = site["ecr"], site.nodes[0]
    image = registry.publish("tenant/stale:1", 1000)
    registry.pull(node, "tenant/stale:1")
    runs = (node.folder / "docker-credential-cloud.runs").read_text()
    assert registry.pull(node, "tenant/stale:1", ("pod", "expired")).size == image.size
    assert (node.folder / "docker-credential-cloud.runs").read_text() == runs


def test_with_the_registry_down_open_images_pull_everywhere_and_tenants_stay_checked(site):
    registry, tenant = site["ecr"], ("tenant", "tenants-password")
    registry.users.update([tenant])
    registry.private["tenant/own"] = {"tenant"}
    platform, own = registry.publish("platform/agent:1", 3 * MIB), registry.publish("tenant/own:1", 1000)
    registry.pull(site.nodes[0], "platform/agent:1")
    registry.pull(site.nodes[0], "tenant/own:1", tenant)
    assert registry.statuses(site.nodes[0], "tenant/own", own) <= {401, 403}
    rotate(site, "last")
    with registry.silenced("down"):
        time.sleep(TTL * 1.05)
        orders = [(node, "platform/agent:1") for node in site.nodes]
        assert [pull.size for pull in registry.pull_all(orders, ("AWS", "never seen"))] == [platform.size] * 3
        assert registry.resolve(site.nodes[1], "tenant/own:1") == 502
        assert registry.resolve(site.nodes[1], "tenant/own:1", tenant) == own.manifest.digest
        assert registry.ask(site.nodes[0], f"platform/agent/blobs/{own.layers[0].digest}").status == 502
