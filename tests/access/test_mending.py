"""Nothing wrong is remembered: once a registry is mended, every pull succeeds on every node after --tag-ttl.

Each seed mixes a few faults, and lets clients ask for the image's parts in any order while they last.
"""

import http.client
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from aiohttp import web

from p2pimg.demo.images import MIB, make_image
from p2pimg.demo.registry import refusal
from p2pimg.oci.digest import Digest
from p2pimg.oci.manifest import DOCKER_LIST
from tests.lab.client import PullError
from tests.lab.daemon import cluster
from tests.real.misbehaviours import OddRegistry
from tests.upstream.faulty import Faults, in_thread

SEEDS = range(14)
TTL = 1
PORTAL = {"text": "<html>Please log in</html>", "content_type": "text/html"}


def answering(kinds, make):
    def arrange(registry, image):
        earlier = registry.instead
        registry.instead = lambda ask: make(image) if ask.kind.startswith(kinds) else earlier(ask)

    return arrange


def head_saying(size=None, media_type=None, digest=None):
    def make(image):
        manifest = image.manifest
        headers = {"Content-Type": media_type or manifest.media_type}
        headers["Docker-Content-Digest"] = digest or manifest.digest
        return web.Response(body=bytes(size or len(manifest.body)), headers=headers)

    return answering("manifest_head", make)


def layer_of(length):
    def arrange(registry, image):
        digest = image.layers[0].digest
        registry.repositories["app"].blobs[digest] = image.blobs[digest][:length].ljust(length)

    return arrange


FAULTS = {
    "an empty layer": layer_of(0),
    "a short layer": layer_of(1000),
    "a long layer": layer_of(3 * MIB),
    "wrong bytes": lambda registry, image: registry.faults.wrong_bytes.update(image.blobs),
    "a wrong blob size": lambda registry, image: setattr(registry.faults, "blob_head_size", 9),
    "a wrong manifest size": head_saying(size=9),
    "a wrong manifest type": head_saying(media_type=DOCKER_LIST),
    "a wrong manifest digest": head_saying(digest=Digest.of(b"no manifest")),
    "a portal's page": answering(("manifest", "blob"), lambda image: web.Response(**PORTAL)),
    "nothing is found": answering(("manifest", "blob"), lambda image: refusal(404, "UNKNOWN")),
    "everyone is refused": answering(("manifest", "blob"), lambda image: refusal(403, "DENIED")),
    "no blob HEAD": answering("blob_head", lambda image: refusal(405, "UNSUPPORTED")),
    "a useless token": answering("token", lambda image: web.json_response({"token": "x", "expires_in": 1e9})),
    "a dead realm": lambda registry, image: setattr(registry.faults, "realm", f"{registry.url}/nowhere"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """All seeds run at once, each with a registry of its own, so that their waits overlap."""
    with ExitStack() as stack:
        registries = [stack.enter_context(in_thread(OddRegistry(auth="bearer")))[0] for _ in SEEDS]
        upstreams = {f"seed{seed}.test": registries[seed].url for seed in SEEDS}
        folder, options = tmp_path_factory.mktemp("mending"), ["--tag-ttl", str(TTL)]
        nodes = stack.enter_context(cluster(2, folder, upstreams, options=options))
        with ThreadPoolExecutor(len(SEEDS)) as pool:
            yield [pool.submit(break_and_mend, seed, registries[seed], nodes) for seed in SEEDS]


def break_and_mend(seed, registry, nodes):
    source, ns = random.Random(seed), f"seed{seed}.test"
    image = registry.add("app", "1", make_image([2 * MIB], f"mending {seed}"))
    digest, layer = image.manifest.digest, image.layers[0]
    names = [list(FAULTS)[seed % len(FAULTS)], *source.sample(list(FAULTS), source.randrange(2))]
    for name in names:
        FAULTS[name](registry, image)
    asks = [("HEAD", "manifests/1"), ("HEAD", f"manifests/{digest}"), ("HEAD", f"blobs/{layer.digest}")] * 2
    asks += [("GET", "manifests/1"), ("GET", f"blobs/{layer.digest}")]
    for method, path in source.sample(asks, 6):
        with source.choice(nodes).client(ns=ns) as client, suppress(http.client.HTTPException):
            client.request(method, f"/v2/app/{path}")
    registry.faults, registry.instead = Faults(), lambda ask: None
    registry.add("app", "1", image)
    time.sleep(TTL + 0.2)
    failures = []
    for node in nodes:
        with node.client(ns=ns) as client:
            for reference in source.sample(["app:1", f"app@{digest}"], 2):
                try:
                    headers = client.request("HEAD", f"/v2/app/manifests/{reference[4:]}").headers
                    stated = headers["Content-Type"], headers["Content-Length"]
                    assert stated == (image.manifest.media_type, str(len(image.manifest.body)))
                    assert client.pull(reference).size == image.size
                except (PullError, AssertionError) as error:
                    failures.append(f"after {names}, {reference} on {node.name}: {error}")
    return failures


@pytest.mark.parametrize("seed", SEEDS)
def test_every_pull_succeeds_once_the_tag_ttl_has_passed(outcomes, seed):
    assert outcomes[seed].result() == []
