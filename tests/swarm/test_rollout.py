"""Several daemons share one pull."""

from tests.lab.daemon import cluster
from tests.lab.images import MIB, random_image
from tests.lab.pulls import pull_together


def total(daemons, source):
    return sum(daemon.received()[source] for daemon in daemons)


def test_a_cold_rollout_costs_one_pull(registry, tmp_path):
    image = random_image([12 * MIB, 3 * MIB, 300_000, 10], seed=1)
    registry.push("app:1", image)
    with cluster(4, tmp_path, registry.upstreams) as daemons:
        pulls = pull_together(daemons, "app:1")
        counts = registry.counts()
        assert {pull.digest for pull in pulls} == {image.digest}
        assert counts.manifest_gets == 1
        assert counts.blob_bytes == total(daemons, "upstream") == image.size
        assert total(daemons, "swarm") >= 0.8 * 3 * image.size
        assert [daemon.terminate() for daemon in daemons] == [0] * 4
        assert not [line for d in daemons for line in d.log.read_text().splitlines() if '"error",' in line]
