"""One simulated rollout: the clock, the mail, and the nodes that come and go."""

from __future__ import annotations

import functools
import gc
import hashlib
import heapq
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.results import Figures
from benchmarks.simulator.links import Links
from benchmarks.simulator.nodes import ENDLESS, Layer, Node, Share
from p2pimg.cluster.leases import Leases
from p2pimg.oci import chunks
from p2pimg.oci.address import Address
from p2pimg.oci.chunks import Layout
from p2pimg.oci.digest import Digest
from p2pimg.pull import neighbourhood, sources
from p2pimg.pull.neighbour import State

MB = 1_000_000
IMAGE = tuple(int(size * MB) for size in (6400, 4700, 3100, 2050, 720, 29.5, 0.4, 0.1))
"""17 GB: model weights, two layers of GPU libraries, wheels, tools, a base system, two tiny ones."""

_EPOCH = 1000.0  # the rules take a time of 0 for "never"
_COORDINATORS = 3


@dataclass(frozen=True)
class Model:
    nodes: int
    layers: tuple[int, ...] = IMAGE
    rate: float = 10e9 / 8
    """Bytes per second, each way, on every link and the registry's."""
    slow: int = 0
    """How many nodes have a third of the uplink."""
    churn: float = 0
    """The share of nodes that vanish during the pull. As many new ones start at the same moments."""
    spread: float = 1
    """Seconds within which the nodes start."""
    step: float = 0.01
    """Seconds. Also the time from deciding to tell a neighbour until it has acted."""
    connect: float = 0.01
    """Seconds from choosing a chunk's source until its first byte can leave."""
    coarseness: int = 1
    """How many chunks count as one. Pieces keep their size."""
    patience: float = 6
    """Direct pulls after which the run is given up."""
    seed: int = 1
    mesh: bool = False
    """The nodes follow the rules for a large swarm, however few they are."""

    @property
    def alone(self) -> float:
        return sum(self.layers) / self.rate


class World:
    def __init__(self, model: Model) -> None:
        self.model, self.now = model, _EPOCH
        self.leases = Leases()
        self.known_dead: set[str] = set()
        self.mail: list[tuple[str, State, str]] = []
        self.dirty: dict[Share, None] = {}
        self.readers: dict[Share, None] = {}
        self.owners: dict[int, tuple[Share, int]] = {}  # by flow
        self.nodes: dict[str, Node] = {}
        self.calls = self.messages = 0
        self._ticking: dict[Share, None] = {}
        self._agenda: list[tuple[float, int, Callable[[], object]]] = []
        self._rng = rng = random.Random(model.seed)
        self.layers: list[Layer] = []
        self.cells_per_node = 0
        for position, size in enumerate(model.layers):
            digest = Digest(f"sha256:{hashlib.sha256(str(position).encode()).hexdigest()}")
            self.layers.append(Layer(digest, _layout(size, model.coarseness), self.cells_per_node))
            self.cells_per_node += self.layers[-1].layout.count + 1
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
        self.rates: list[float] = []  # bytes that each node has received in the last second
        self.idle: list[bool] = []  # whether it has sent less than a third of the most that it has moved
        self._peaks = np.zeros(len(down))
        self._totals = deque([np.zeros((2, len(down)))], maxlen=round(1 / neighbourhood.TICK) + 1)

    def ask(self, rule: Callable[[float, str, Any], Any], node: Node, call: object) -> Any:
        self.calls += 1
        return rule(self.now, node.address, call)

    def close(self, flow: int) -> None:
        del self.owners[flow]
        self.links.close(flow)

    def completed(self, node: Node) -> None:
        if sum(share.stock.complete for share in node.shares.values()) == len(self.layers):
            node.finished = self.now
            self._unfinished -= 1

    def run(self) -> None:
        model = self.model
        steps_per_tick = round(neighbourhood.TICK / model.step)
        with _running_in(self):
            for step in range(int((model.spread + model.patience * model.alone) / model.step)):
                now = self.now = _EPOCH + step * model.step
                self._deliver()
                while self._agenda and self._agenda[0][0] <= now:
                    heapq.heappop(self._agenda)[2]()
                if step % steps_per_tick == 0:
                    self._tick(step // steps_per_tick)
                dirty, self.dirty = self.dirty, {}
                for share in dirty:
                    if share.node.alive:
                        share.work(now)
                self._carry()
                if not self._unfinished:
                    break

    def _deliver(self) -> None:
        mail, self.mail = self.mail, []
        self.messages += len(mail)
        for address, state, sender in mail:
            node = self.nodes[address]
            if not node.alive:
                continue
            if share := node.shares.get(state.digest):
                self._ticking[share] = None
                if share.around.hear(state, sender):
                    self.dirty[share] = None
            else:
                node.refuse(state, sender)

    def _tick(self, number: int) -> None:
        self._totals.append(np.array([self.links.received, self.links.sent]))
        received, sent = self._totals[-1] - self._totals[0]
        self._peaks = np.max([self._peaks, received, sent], axis=0)
        self.rates, self.idle = received.tolist(), (sent < self._peaks / 3).tolist()
        for share in list(self._ticking):
            if not share.node.alive or (share.stock.complete and not share.around.members):
                del self._ticking[share]
                share.stock.scarce = share.stock.have  # as when the product reads the blob back from disk
            else:
                share.tick(self.now, number + share.node.number)
                self.dirty[share] = None

    def _carry(self) -> None:
        now = self.now + self.model.step
        for flow in self.links.advance(self.now):
            if flow in self.owners:
                share, index = self.owners[flow]
                share.transfers.arrived(index)
                share.gain(now, index)
        for share in list(self.readers):
            share.read(now)

    def at(self, when: float, act: Callable[[], object]) -> None:
        heapq.heappush(self._agenda, (when, self._rng.getrandbits(62), act))

    def _add(self, start: float) -> None:
        number = len(self.nodes)
        address = f"10.{self.model.seed % 256}.{number >> 8}.{number & 255}:5051"
        node = self.nodes[address] = Node(self, number, address, start)
        for layer in self.layers:  # the first few are asked for, and the rest are fetched ahead
            self.at(start + self._rng.uniform(0.01, 0.03), functools.partial(self._begin, node, layer))

    def _begin(self, node: Node, layer: Layer) -> None:
        share = node.shares[layer.digest] = Share(node, layer)
        share.join(self.now)
        self.dirty[share] = self._ticking[share] = None

    def _kill(self, node: Node, *, silently: bool) -> None:
        """A process that ends resets its connections. A machine that vanishes only falls silent."""
        node.alive = False
        self._unfinished -= node.finished is None
        self.links.cut(node.number)
        for share in node.shares.values():
            share.stop_reading()
            for index in list(share.transfers.downloads):
                share.transfers.end(index)
        self.at(self.now + (4 if silently else 0.02), lambda: self.known_dead.add(node.address))


def _layout(size: int, coarseness: int) -> Layout:
    fine = Layout.of(size)
    chunk = fine.chunk_size * coarseness
    return fine if fine.count < 2 * coarseness else Layout(size, chunk, fine.piece_size, -(-size // chunk))


@contextmanager
def _running_in(world: World) -> Iterator[None]:
    """Gives the product's code the world's clock, and spares it from working out the same values again."""
    lowest = functools.lru_cache(1 << 16)(chunks.lowest)
    with ExitStack() as stack:
        for owner, name, value in (
            (neighbourhood, "time", SimpleNamespace(monotonic=lambda: world.now)),
            (neighbourhood, "lowest", lowest),
            (sources, "lowest", lowest),
            (neighbourhood, "LARGE_SWARM", 0 if world.model.mesh else sources.LARGE_SWARM),
            (neighbourhood, "to_bytes", int),  # no message is encoded, so sets of chunks travel as they are
            (neighbourhood, "to_bits", lambda bits: bits or 0),
            (Address, "parse", functools.cache(Address.parse)),
        ):
            stack.enter_context(patch.object(owner, name, value))
        gc.disable()
        stack.callback(gc.enable)
        yield


def simulate(model: Model) -> Figures:
    began = time.process_time()
    world = World(model)
    world.run()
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
        "upstream_copies": sum(node.read for node in world.nodes.values()) / size,
        "most_uploaded_copies": world.links.sent[:-1].max() / size,
        "median_peers": np.median(peers),
        "most_peers": int(peers.max()),
        "news_per_node": world.messages / len(world.nodes),
        "coordinator_calls_per_node": world.calls / len(world.nodes),
        "cpu_seconds": time.process_time() - began,
    }
