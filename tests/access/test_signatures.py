"""Referrers and signature tags are cached, misses too, under the usual access rules."""

import json
import time

import pytest

from p2pimg.demo.images import Image, make_image
from p2pimg.demo.registry import refusal
from p2pimg.oci.digest import Digest
from p2pimg.oci.manifest import OCI_MANIFEST, Manifest
from tests.access.site import open_site
from tests.lab.waiting import wait_for

TTL = 3
ANN, BOB = ("ann", "secret"), ("bob", "other")
BUNDLE = "application/vnd.dev.sigstore.bundle.v0.3+json"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    names = {"public": "", "outage": "", "private": "bearer"}
    with open_site(3, tmp_path_factory.mktemp("signatures"), names, f"--tag-ttl {TTL}") as site:
        site["private"].users.update([ANN, BOB])
        yield site


def tag_of(image, suffix=".sig"):
    return image.manifest.digest.replace(":", "-") + suffix


def sign(registry, name, image):
    """In both ways: under cosign's tag, and as a referrer."""
    signature = make_image([200], f"signs {image.manifest.digest}")
    subject = {"mediaType": OCI_MANIFEST, "digest": image.manifest.digest, "size": len(image.manifest.body)}
    body = json.dumps(
        json.loads(signature.manifest.body) | {"subject": subject, "artifactType": BUNDLE}
    ).encode()
    return registry.add(
        name, tag_of(image), Image(Manifest(Digest.of(body), OCI_MANIFEST, body), signature.blobs)
    )


def verify(registry, node, name, image, login=None):
    """What a verifier learns: the referrers, the signature's size, and the status of the attestation."""
    listed = json.loads(registry.ask(node, f"{name}/referrers/{image.manifest.digest}", login).body)
    signature = registry.pull(node, f"{name}:{tag_of(image)}", login)
    attestation = registry.ask(node, f"{name}/manifests/{tag_of(image, '.att')}", login)
    return [entry["digest"] for entry in listed["manifests"]], signature.size, attestation.status


def test_a_rollouts_checks_cost_one_request_each(site):
    registry = site["public"]
    image = registry.publish("app:1", 1000)
    signature = sign(registry, "app", image)
    for node in site.nodes:
        assert verify(registry, node, "app", image) == ([signature.manifest.digest], signature.size, 404)
    assert registry.counts.requests == {"list": 1, "manifest_get": 2, "blob_get": 2}


def test_one_kept_list_answers_every_filter(site):
    registry, node = site["public"], site.nodes[0]
    image = registry.publish("filtered:1", 1000)
    sign(registry, "filtered", image)
    registry.counts.reset()
    for kind, count in ((BUNDLE.replace("+", "%2B"), 1), ("text/sbom", 0)):
        path = f"filtered/referrers/{image.manifest.digest}?ns=public.test&artifactType={kind}"
        response = registry.ask(node, path)
        assert (len(json.loads(response.body)["manifests"]), response.headers["OCI-Filters-Applied"]) == (
            count,
            "artifactType",
        )
    assert registry.counts.requests == {"list": 1}


def test_answers_outlast_an_outage_and_then_follow_the_registry(site):
    registry = site["outage"]
    signed, unsigned = registry.publish("app:1", 1000), registry.publish("app:2", 1000)
    signature = sign(registry, "app", signed)
    expected = ([signature.manifest.digest], signature.size, 404)
    assert verify(registry, site.nodes[0], "app", signed) == expected
    registry.fail_next(1, 404, "list")  # as from a registry with no referrers API
    missing = [f"app/referrers/{unsigned.manifest.digest}", f"app/manifests/{tag_of(unsigned)}"]
    assert [registry.ask(site.nodes[0], path).status for path in missing] == [404, 404]
    with registry.silenced("down"):
        time.sleep(TTL * 1.05)
        for node in site.nodes[:2]:
            assert verify(registry, node, "app", signed) == expected
            assert [registry.ask(node, path).status for path in missing] == [404, 404]
    sign(registry, "app", unsigned)
    del registry.repositories["app"].manifests[tag_of(signed)]
    node = site.nodes[1]
    wait_for(lambda: {registry.ask(node, path).status for path in missing} == {200}, "the new signature", 15)
    wait_for(lambda: registry.resolve(node, f"app:{tag_of(signed)}") == 404, "the withdrawal", 15)
    with registry.silenced("down"):
        time.sleep(TTL * 1.05)
        assert registry.resolve(site.nodes[0], f"app:{tag_of(signed)}") == 404  # withdrawn, and it stays so


def test_a_stranger_neither_reads_a_private_list_nor_hides_it(site, monkeypatch):
    registry = site["private"]
    registry.private["app"] = {"ann"}
    image = registry.publish("app:1", 1000)
    signature = sign(registry, "app", image)
    paths = [f"app/referrers/{image.manifest.digest}", f"app/manifests/{tag_of(image)}"]
    with monkeypatch.context() as hiding:
        hiding.setattr(registry, "authorize", lambda ask: refusal(404, "NAME_UNKNOWN"))
        assert [registry.ask(site.nodes[0], path).status for path in paths] == [404, 404]
    assert verify(registry, site.nodes[0], "app", image, ANN)[0] == [signature.manifest.digest]
    for node in site.nodes[:2]:
        assert all(registry.ask(node, path, BOB).status in (403, 404) for path in paths)
