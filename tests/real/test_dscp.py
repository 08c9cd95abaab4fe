"""Chunks leave a node in the DSCP class of --swarm-dscp, by default 0, whichever carrier takes them."""

import re

import pytest

from tests.lab.daemon import CARRIED_AS, cluster
from tests.lab.images import MIB, random_image
from tests.lab.needs import need_program
from tests.lab.registry import Registry

pytestmark = pytest.mark.real

SIZE = 3 * MIB


def test_chunks_are_marked_as_asked(tmp_path, network, transport):
    need_program("nft")
    hosts, options = [network.add(), network.add()], {1: ["--swarm-dscp", "10"]}
    with (
        Registry(tmp_path / "registry", network.hub) as registry,
        cluster(hosts, tmp_path, registry.upstreams, node_options=options) as daemons,
    ):
        for sender, receiver, dscp in ((*daemons, 0), (*daemons[::-1], 10)):
            registry.push(f"app:{dscp}", random_image([SIZE], seed=dscp))
            sender.pull(f"app:{dscp}")
            rule = f"ip saddr {sender.host.address} ip dscp {dscp} counter"
            chain = f"chain incoming {{ type filter hook input priority 0; {rule}; }}"
            receiver.host.run("nft", "-f", "-", input=f"table inet marks {{\n{chain}\n}}\n")
            receiver.pull(f"app:{dscp}")
            assert receiver.received()[CARRIED_AS[transport]] >= SIZE
            assert int(re.search(r"bytes (\d+)", receiver.host.run("nft", "list ruleset").stdout)[1]) >= SIZE
