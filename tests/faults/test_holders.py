"""Few holders, none, or a registry that takes its time."""

import shutil

import pytest

from tests.faults.site import finish
from tests.lab.images import MIB
from tests.lab.waiting import wait_for


@pytest.mark.real
def test_the_only_holder_uploads_about_one_copy(wired, transport):
    image = wired.push("app", 12 * MIB)
    holder, *others = wired.cluster(6)
    wired.origin.shape(None, None)
    holder.pull("app:1")
    before = holder.host.traffic()
    wired.pull(others, "app")
    assert holder.host.traffic().since(before).sent <= 1.5 * image.size
    assert wired.registry.counts.blob_bytes == image.size


def test_layers_come_from_the_registry_when_a_peer_has_only_the_tag(site):
    images = {name: site.push(name, 3 * MIB, 1000) for name in ("resolved", "lost")}
    knower, puller = site.cluster(2, "--no-prefetch")
    with knower.client() as client:
        client.manifest("resolved", client.resolve("resolved", "1"))
    knower.pull("lost:1")
    for layer in images["lost"].layers:  # behind its back, so it still announces them
        shutil.rmtree(next(knower.data_dir.glob(f"blobs/*{layer.digest.hex}*")))
    puller.pull("resolved:1")
    puller.pull("lost:1")
    layers = sum(layer.size for layer in images["lost"].layers)
    assert puller.received()["upstream"] == images["resolved"].size + layers


def test_a_layer_may_take_many_times_max_wait(site):
    image = site.push("app", 16 * MIB)
    daemons = site.cluster(2, "--max-wait", "4", "--origin-connections", "1")
    site.registry.faults.rate = 1.25 * MIB
    pulls = site.begin(daemons, "app")
    assert [pull.resumes for pull in finish(pulls.values())] == [0, 0]
    assert site.registry.counts.blob_bytes == image.size


def test_open_responses_outlast_an_outage_of_the_registry(site):
    site.push("app", 8 * MIB)
    site.registry.faults.rate = 4 * MIB
    daemons = site.cluster(3)
    pulls = site.begin(daemons, "app")
    site.await_sent(3 * MIB)
    site.in_registry(site.registry.stop())
    wait_for(lambda: any("can't read" in d.log.read_text() for d in daemons), "the reader to give up")
    site.in_registry(site.registry.start())
    assert [pull.resumes for pull in finish(pulls.values())] == [0] * 3
    assert site.sent() <= 1.3 * 8 * MIB
