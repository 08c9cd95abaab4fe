"""What a rollout consists of, and the network and registry that it runs on."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.lab.host import endpoint
from tests.lab.images import MIB, Image, random_image
from tests.lab.network import Network, Node
from tests.lab.registry import Registry

IMAGE = "bench/app:1"
SIX_LAYERS = (40, 12, 6, 1.5, 0.3, 0.01)


@dataclass(frozen=True)
class Scenario:
    """Rates are in Mbit/s, with 0 for no limit, and sizes in MiB."""

    nodes: int = 16
    rate: float = 25
    layers: tuple[float, ...] = SIX_LAYERS
    registry_rate: float | None = None
    """By default the registry's link is like any node's."""
    connection_rate: float = 0
    slow_nodes: int = 0
    """How many, counted from the last, have a third of the uplink."""
    warm_nodes: int = 0
    """How many, counted from the first, hold the image beforehand. They take no part in the times."""
    zones: int = 0
    coordinators: int | None = None
    options: tuple[str, ...] = ()
    mesh: bool = False
    """The daemons follow the rules for a large swarm, however few they are."""

    def zone_of(self, index: int) -> str | None:
        return f"zone-{index % self.zones}" if self.zones else None

    def is_slow(self, index: int) -> bool:
        return index >= self.nodes - self.slow_nodes

    def alone(self) -> Scenario:
        """One node on the same links: the time to beat."""
        return Scenario(1, self.rate, self.layers, self.registry_rate, self.connection_rate)

    def patience(self) -> float:
        """Seconds after which a pull has failed: twice what the slowest link needs for every node's copy."""
        slowest = min(filter(None, (self.rate, self.registry_rate, self.connection_rate, 200)))
        return 60 + 2 * self.nodes * sum(self.layers) * MIB * 8 / (slowest * 1e6)


@dataclass
class Site:
    scenario: Scenario
    folder: Path
    network: Network
    nodes: list[Node]
    registry: Registry
    registry_node: Node
    url: str
    """Where nodes reach the registry."""
    image: Image

    def shape(self) -> None:
        """Links start without limits, so that setting up is quick."""
        rate = self.scenario.rate or None
        for index, node in enumerate(self.nodes):
            node.shape(rate / 3 if rate and self.scenario.is_slow(index) else rate, rate)
        own = self.scenario.registry_rate
        registry_rate = rate if own is None else own or None
        self.registry_node.shape(registry_rate, registry_rate)


@functools.lru_cache(maxsize=2)
def noise(layers: tuple[float, ...]) -> Image:
    return random_image(size * MIB for size in layers)


@contextmanager
def site(scenario: Scenario, folder: Path, image: Image | None = None) -> Iterator[Site]:
    image = image or noise(scenario.layers)
    with ExitStack() as stack:
        network = stack.enter_context(Network())
        nodes = [network.add(zone=scenario.zone_of(index)) for index in range(scenario.nodes)]
        server = network.add("registry")
        registry = stack.enter_context(Registry(folder / "registry", server))
        registry.push(IMAGE, image)
        url = registry.url
        if scenario.connection_rate:
            port = registry.port + 1
            arguments = (server.address, port, registry.port, scenario.connection_rate)
            pacer = server.spawn(
                sys.executable, "-m", "benchmarks.pacer", *arguments, log=folder / "pacer.log"
            )
            stack.enter_context(pacer).wait_for(pacer.output, "the pacer")
            url = f"http://{endpoint(server.address, port)}"
        yield Site(scenario, folder, network, nodes, registry, server, url, image)
