"""A layer's coordinator and a neighbour fail in the middle of it."""

import pytest

from tests.faults.scenes import FAULTS, takeover
from tests.faults.site import Site, finish, total
from tests.lab.images import MIB

pytestmark = pytest.mark.real

SIZE = 16 * MIB


@pytest.mark.parametrize("fault", FAULTS)
def test_the_rest_carry_on(wired, fault, transport):
    outcome = takeover(wired, 5, SIZE, ["coordinator", "neighbour"], fault)
    assert outcome.resumes == 0
    assert outcome.copies <= 1.3
    if fault == "slowed":  # nobody waited for them
        assert total(outcome.victims, "received_bytes_total") < 2 * 0.9 * SIZE


def test_a_pull_outlives_the_only_coordinator(tmp_path, network):
    """The links are slow, so the nodes give up waiting for it while the layer is still coming."""
    with Site(tmp_path, network, rate=10) as site:
        site.small_buffers = True
        outcome = takeover(site, 4, SIZE, ["coordinator"], "killed", coordinators=1)
        assert outcome.resumes == 0
        assert outcome.copies <= 1.3


def test_a_partition_costs_one_copy_for_each_side_and_heals(wired, network):
    wired.push("app", SIZE / 2)
    daemons = wired.cluster(4)
    network.partition([d.host for d in daemons[:2]], [d.host for d in daemons[2:]])
    finish(wired.begin(daemons, "app").values())
    assert 2 <= wired.sent() / (SIZE / 2) <= 2.3

    network.heal()
    for daemon in daemons:
        daemon.wait_for_peers(4)
    before = wired.registry.counts.blob_bytes
    image = wired.push("next", 2 * MIB)
    wired.pull(daemons, "next")
    assert wired.registry.counts.blob_bytes - before == image.size
