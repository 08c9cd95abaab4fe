"""Tags move within --tag-ttl, and keep working while the registry does not."""

import http.client
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from p2pimg.cluster.budget import LET_GO_RATE
from p2pimg.demo.images import MIB, make_image, make_index
from tests.access.site import open_site
from tests.lab.waiting import wait_for

TTL = 1
MAX_WAIT = 6
SILENCES = ("down", "hanging", "throttling")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    names = dict.fromkeys((*SILENCES, "plain", "patience", "quota", "restart"), "bearer")
    options = f"--tag-ttl {TTL} --auth-ttl {TTL} --max-wait {MAX_WAIT}"
    with open_site(3, tmp_path_factory.mktemp("tags"), names, options) as site:
        yield site


def test_a_moved_tag_shows_everywhere_one_ttl_later(site):
    registry = site["plain"]
    registry.publish("moving:1", 1000)
    registry.pull(site.nodes[0], "moving:1")
    new, moved = registry.publish("moving:1", 1000), time.monotonic()
    time.sleep(TTL * 0.7)
    registry.resolve(site.nodes[1], "moving:1")  # hearing of it late must not restart its clock
    time.sleep(max(0, moved + TTL * 1.1 - time.monotonic()))
    assert [registry.resolve(node, "moving:1") for node in site.nodes[::-1]] == [new.manifest.digest] * 3


def test_a_second_tag_of_a_known_digest_costs_no_get(site):
    registry = site["plain"]
    image = registry.add("twice", "2", registry.publish("twice:1", 1000))
    registry.add("elsewhere", "1", image)
    registry.counts.reset()
    for node, name in zip(site.nodes, ("twice:1", "twice:2", "elsewhere:1"), strict=True):
        assert registry.pull(node, name).size == image.size
    assert registry.counts.served["manifest_get"] == 1
    assert registry.counts.blob_bytes == image.size


def test_a_miss_is_remembered_briefly(site):
    registry = site["plain"]
    registry.publish("late:0", 1000)
    began = time.monotonic()
    assert {registry.resolve(node, "late:1") for node in site.nodes * 10} == {404}
    asked = sum("/late/" in seen.path and seen.status == 404 for seen in registry.log)
    assert asked <= 1 + (time.monotonic() - began) / TTL
    image = registry.publish("late:1", 1000)
    time.sleep(TTL * 1.1)
    assert {registry.resolve(node, "late:1") for node in site.nodes} == {image.manifest.digest}


def test_layers_come_from_the_registry_when_peers_know_only_the_tag(site):
    registry = site["plain"]
    image = registry.publish("known:1", 2 * MIB)
    assert registry.ask(site.nodes[0], "known/manifests/1").body == image.manifest.body
    assert registry.pull(site.nodes[1], "known:1").size == image.size


@pytest.mark.parametrize("how", SILENCES)
def test_a_known_tag_pulls_on_any_node_while_the_registry_is_silent(site, how):
    registry = site[how]
    registry.users["ann"] = "secret"
    image = registry.add("app", "1", make_index([make_image([2 * MIB, 1000], how)]))
    registry.pull(site.nodes[0], "app:1")
    with registry.silenced(how), ThreadPoolExecutor(3) as pool:
        time.sleep(TTL * 1.1)
        logins = None, None, ("ann", "secret")  # that login was never checked, and the image needs none
        pulls = list(pool.map(registry.pull, site.nodes, ["app:1"] * 3, logins))
    assert [(pull.digest, pull.size) for pull in pulls] == [(image.manifest.digest, image.size)] * 3
    new = registry.publish("app:1", 1000)
    wait_for(lambda: registry.resolve(site.nodes[1], "app:1") == new.manifest.digest, "the new tag")


def test_a_node_that_missed_a_move_does_not_go_back_during_an_outage(site):
    registry = site["down"]
    registry.publish("missed:1", 1000)
    registry.publish("missed:other", 1000)
    for tag in ("1", "other"):
        registry.pull(site.nodes[0], f"missed:{tag}")
    new = registry.publish("missed:1", 1000)
    time.sleep(TTL * 1.1)
    registry.pull(site.nodes[1], "missed:1")
    with registry.silenced("down"):
        registry.pull(site.nodes[0], "missed:other")
        assert registry.resolve(site.nodes[0], "missed:1") == new.manifest.digest
        assert registry.resolve(site.nodes[0], "missed:unknown") == 502


def test_clients_are_let_go_after_max_wait_a_few_at_a_time(site):
    registry = site["patience"]
    layer = f"begun/blobs/{registry.publish('begun:1', 1000).layers[0].digest}"
    assert registry.ask(site.nodes[0], layer, method="HEAD").status == 200
    registry.throttle(600, retry_after="600")
    began = time.monotonic()

    def wait(index):
        assert registry.resolve(site.nodes[index % 3], f"app{index}:1", ("ann", "secret")) == 502
        return time.monotonic() - began

    with ThreadPoolExecutor(7) as pool:
        reading = pool.submit(registry.ask, site.nodes[0], layer)
        waits = sorted(pool.map(wait, range(6)))
        assert isinstance(reading.exception(), http.client.IncompleteRead)  # a clean close, not a reset
    with site.nodes[0].client(ns=registry.name) as client:
        assert client.request("GET", f"/v2/{layer}", {"Range": "bytes=0-"}).status == 502
    assert all(waited >= MAX_WAIT + place / LET_GO_RATE for place, waited in enumerate(waits))
    assert site.total("p2pimg_events_total", event="let_go") == 7  # not once more for each login


def test_a_spent_manifest_quota_does_not_stop_other_layers(site):
    registry = site["quota"]
    begun = registry.publish("begun:1", 1000)
    registry.publish("late:1", 1000)
    registry.faults.manifest_quota = 1
    registry.ask(site.nodes[0], "begun/manifests/1")
    registry.ask(site.nodes[0], f"begun/blobs/{begun.layers[0].digest}", method="HEAD")
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(registry.pull, site.nodes[1], "late:1")
        wait_for(lambda: any(seen.status == 429 for seen in registry.log), "the quota to end")
        layer = registry.ask(site.nodes[0], f"begun/blobs/{begun.layers[0].digest}")
        registry.faults.manifest_quota = None
        assert layer.body == begun.blobs[begun.layers[0].digest]
        late.exception()  # it may have been let go by now
    assert registry.pull(site.nodes[1], "late:1").size


def test_a_known_tag_pulls_after_every_node_restarted_with_the_registry_down(site):
    registry = site["restart"]
    registry.users["ann"], registry.private["private"] = "secret", {"ann"}
    public, private = registry.publish("app:1", 2 * MIB, 1000), registry.publish("private:1", 1000)
    registry.pull(site.nodes[0], "app:1")
    registry.pull(site.nodes[0], "private:1", ("ann", "secret"))
    with registry.silenced("down"):
        time.sleep(TTL)
        for node in site.nodes:
            node.kill()
        site.start()
        pulls = registry.pull_all((node, "app:1") for node in site.nodes)
        assert [pull.size for pull in pulls] == [public.size] * 3
        assert registry.pull(site.nodes[1], "private:1", ("ann", "secret")).size == private.size
        assert registry.resolve(site.nodes[1], "private:1") == 502
