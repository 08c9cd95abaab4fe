"""One simulated rollout: the clock, the mail, and the nodes that come and go."""

from __future__ import annotations

import functools
import gc
import heapq
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.results import Figures
from benchmarks.simulator.links import Links
from benchmarks.simulator.model import Layer, Model, layers_of
from benchmarks.simulator.nodes import ENDLESS, Node, Reader, Transfer
from p2pimg.cluster.leases import Leases
from p2pimg.schedule.messages import State
from p2pimg.schedule.tunables import TICK

_EPOCH = 1000.0  # a time of 0 stands for "never"
_COORDINATORS = 3


class World:
    def __init__(self, model: Model) -> None:
        self.model, self.now = model, _EPOCH
        self.leases = Leases()
        self.mail: list[tuple[str, str, State]] = []  # to, from, what
        # Dictionaries stand in for sets, since their order is the same in every run.
        self.dirty: dict[Transfer, None] = {}  # those with events that their scheduler has yet to decide on
        self.readers: dict[Reader, None] = {}
        self.owners: dict[int, tuple[Transfer, int]] = {}  # by flow: whose it is, and the chunk
        self.nodes: dict[str, Node] = {}
        self.calls = self.messages = self.decisions = self.handovers = 0
        self.layers = layers_of(model)
        self.cells_per_node = sum(layer.layout.count + 1 for layer in self.layers)
        self._known_dead: set[str] = set()
        self._agenda: list[tuple[float, int, Callable[[], object]]] = []
        self._rng = rng = random.Random(model.seed)
        for _ in range(model.nodes):
            self._add(_EPOCH + rng.uniform(0, model.spread))
        for turn, node in enumerate(rng.sample(list(self.nodes.values()), round(model.churn * model.nodes))):
            when = _EPOCH + model.spread + rng.uniform(0, model.alone - model.spread)
            self.at(when, functools.partial(self._kill, node, silently=turn % 2 == 0))
            self._add(when)
        self.registry = self._unfinished = len(self.nodes)
        self.registry_cell = self.registry * self.cells_per_node
        down = [model.rate] * (self.registry + 1)
        self.slow = set(rng.sample(range(model.nodes), model.slow))
        up = [rate / 3 if number in self.slow else rate for number, rate in enumerate(down)]
        self.links = Links(up, down, self.registry_cell + 1, model.step)
        self.links.held[self.registry_cell] = ENDLESS

    def ask(self, rule: Callable[[float, str, Any], Any], node: Node, call: object) -> Any:
        """A call to the coordinator, which answers at once."""
        self.calls += 1
        return rule(self.now, node.address, call)

    def at(self, when: float, act: Callable[[], object]) -> None:
        heapq.heappush(self._agenda, (when, self._rng.getrandbits(62), act))

    def completed(self, node: Node) -> None:
        if sum(bool(transfer.completed) for transfer in node.transfers.values()) == len(self.layers):
            node.finished = self.now
            self._unfinished -= 1

    def run(self) -> None:
        model, nodes = self.model, list(self.nodes.values())
        steps_per_tick = max(1, round(TICK / model.step))
        for step in range(int((model.spread + model.patience * model.alone) / model.step)):
            now = self.now = _EPOCH + step * model.step
            self._deliver(now)
            while self._agenda and self._agenda[0][0] <= now:
                heapq.heappop(self._agenda)[2]()
            for node in nodes[step % steps_per_tick :: steps_per_tick]:
                if node.alive:
                    node.tick(now)
            dirty, self.dirty = self.dirty, {}
            self.decisions += len(dirty)
            for transfer in dirty:
                if transfer.node.alive:
                    transfer.work(now)
            self._carry(now)
            if not self._unfinished:
                break

    def _deliver(self, now: float) -> None:
        mail, self.mail = self.mail, []
        self.messages += len(mail)
        for address, sender, state in mail:
            if (node := self.nodes[address]).alive:
                node.hear(now, sender, state)
            elif address in self._known_dead:
                self.nodes[sender].lose(now, address)

    def _carry(self, now: float) -> None:
        later = now + self.model.step
        for flow in self.links.advance(now):
            if flow in self.owners:
                transfer, chunk = self.owners[flow]
                transfer.arrived(later, chunk)
        for reader in list(self.readers):
            reader.read(later)

    def _add(self, start: float) -> None:
        number = len(self.nodes)
        address = f"10.{self.model.seed % 256}.{number >> 8}.{number & 255}:5051"
        node = self.nodes[address] = Node(self, number, address, start)
        for layer in self.layers:  # the first few are asked for, and the rest are fetched ahead
            self.at(start + self._rng.uniform(0.01, 0.03), functools.partial(self._begin, node, layer))

    def _begin(self, node: Node, layer: Layer) -> None:
        transfer = node.transfers[layer.digest] = Transfer(node, layer, self.now)
        self.dirty[transfer] = None

    def _kill(self, node: Node, *, silently: bool) -> None:
        """A process that ends resets its connections. A machine that vanishes only falls silent."""
        node.alive = False
        self._unfinished -= node.finished is None
        self.links.cut(node.number)
        for transfer in node.transfers.values():
            transfer.stop()
        delay = self.model.silence if silently else 2 * self.model.step
        self.at(self.now + delay, functools.partial(self._miss, node.address))

    def _miss(self, address: str) -> None:
        self._known_dead.add(address)
        for node in self.nodes.values():
            if node.alive and address in node.contacted:
                node.lose(self.now, address)


def simulate(model: Model) -> Figures:
    began = time.process_time()
    world = World(model)
    gc.disable()  # nothing is freed but by counting, and the collector would walk every node again and again
    try:
        world.run()
    finally:
        gc.enable()
    nodes = [node for node in world.nodes.values() if node.alive]
    seconds = np.array([(node.finished or world.now) - node.start for node in nodes])
    others = seconds[[node.number not in world.slow for node in nodes]]
    peers = np.array([len(node.contacted) + _COORDINATORS for node in nodes])
    size = sum(model.layers)
    return {
        "simulated": True,
        "unfinished": sum(node.finished is None for node in nodes),
        "p50": np.percentile(seconds, 50) / model.alone,
        "p99": np.percentile(seconds, 99) / model.alone,
        "slowest": seconds.max() / model.alone,
        "slowest_of_others": others.max() / model.alone,
        "upstream_copies": sum(node.bytes_read for node in world.nodes.values()) / size,
        "handovers": world.handovers,
        "most_uploaded_copies": world.links.sent[:-1].max() / size,
        "median_peers": np.median(peers),
        "most_peers": int(peers.max()),
        "news_per_node": world.messages / len(world.nodes),
        "decisions_per_node": world.decisions / len(world.nodes),
        "coordinator_calls_per_node": world.calls / len(world.nodes),
        "cpu_seconds": time.process_time() - began,
    }
