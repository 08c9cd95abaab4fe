"""A simulated node. Its neighbours, its news, its sources and its remedies are the product's own code.

What does I/O in the product is modelled here: `Transfers` stands for pull/exchange.py, and `Share` for
pull/{share,seeker,reader,lease}.py.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from p2pimg.cluster.leases import GATHERING, Announce, Join, Leave, Placement, Renew
from p2pimg.oci.chunks import Layout, indexes
from p2pimg.oci.digest import Digest
from p2pimg.pull.chain import Pace
from p2pimg.pull.neighbour import Mood, Neighbour, State
from p2pimg.pull.neighbourhood import TICK, Neighbourhood
from p2pimg.pull.passing import PORTION
from p2pimg.pull.remedies import REPAIR_AFTER, Download, Remedies, Remedy
from p2pimg.pull.stock import Stock
from p2pimg.pull.suspects import Suspects

if TYPE_CHECKING:
    from benchmarks.simulator.world import World

ENDLESS = 1e18


@dataclass(frozen=True, slots=True)
class Layer:
    digest: Digest
    layout: Layout
    first_cell: int  # within a node's cells; after its chunks comes one for what the registry has sent


class Node:
    """Stands for cluster/network.py."""

    def __init__(self, world: World, number: int, address: str, start: float) -> None:
        self.world, self.number, self.address, self.start = world, number, address, start
        self.own = {address}
        self.is_down = world.known_dead.__contains__
        self.alive = True
        self.finished: float | None = None
        self.contacted: set[str] = set()
        self.shares: dict[Digest, Share] = {}
        self.suspects = Suspects()
        self.first_cell = number * world.cells_per_node
        self.read = 0.0
        self.pace = Pace(lambda: world.rates[number], lambda: world.idle[number])

    def tell(self, address: str, state: State) -> None:
        self.contacted.add(address)
        self.world.mail.append((address, state, self.address))

    def refuse(self, state: State, sender: str) -> None:
        if state.mood in (Mood.LINKED, Mood.WILLING):
            self.tell(sender, State(state.digest, state.size, Mood.GONE))


class _Stock(Stock):
    """A chunk's entry in the list is only its index."""

    def __init__(self, layout: Layout, world: World) -> None:
        super().__init__(layout)
        self.chunks = range(layout.count)
        self.progressed = world.now
        self._world = world

    def learn(self, chunks: Iterable[int], seal: bytes) -> None:
        for index in chunks:
            if not self.known >> index & 1:
                self.known |= 1 << index
                self.progressed = self._world.now


@dataclass(slots=True)
class _Download(Download):
    flows: list[tuple[Neighbour, int]] = field(default_factory=list)  # from its source and its helpers


class Transfers:
    def __init__(self, share: Share) -> None:
        self.coming = 0
        self.swarming = 0
        self.passing = False
        self.downloads: dict[int, _Download] = {}
        self._share, self._world, self._around = share, share.world, share.around
        self._remedies = Remedies(share.around)

    def begin(self, index: int, source: Neighbour, *, repair: bool = False) -> None:
        bit, now = 1 << index, self._world.now
        sources = self._around.sources
        if source.swarms and not repair:
            self.swarming |= bit
        elif not (source.have & bit or sources.passes_on(source)):
            return
        self.passing = sources.is_passed_on
        self.coming |= bit
        self.downloads[index] = _Download(source, now, now, flows=[self._open(index, source)])

    def arrived(self, index: int) -> None:
        self._remedies.arrived(self._world.now, self.downloads[index])
        self.end(index)

    def end(self, index: int) -> None:
        keep = ~(1 << index)
        self.coming &= keep
        self.swarming &= keep
        self._around.sources.wary |= self.passing
        self.passing = False
        for source, flow in self.downloads.pop(index).flows:
            source.taking &= keep
            self._world.close(flow)

    def progressed(self, download: _Download) -> float:
        return max(self._world.links.moved_at(flow) for _, flow in download.flows)

    def watch(self, now: float) -> None:
        stock, receiving = self._share.stock, self._world.rates[self._share.node.number]
        for index, download in list(self.downloads.items()):
            download.progressed = self.progressed(download)
            stock.progressed = max(stock.progressed, download.progressed)
            remedy, other = self._remedies.judge(
                now, index, download, stock.have, 0 if receiving else math.inf
            )
            if remedy in (Remedy.BEGIN_ANEW, Remedy.REPAIR):
                self._abandon(index)
            if other and remedy is Remedy.REPAIR:
                self.begin(index, other, repair=True)
            elif other and self.swarming >> index & 1:
                download.ready = now
                download.helpers.append(other)
                next_second = 1 - (now + self._share.node.start) % 1  # when libtorrent dials a helper
                download.flows.append(self._open(index, other, next_second))

    def _abandon(self, index: int) -> None:
        self.end(index)
        self._world.links.held[self._share.first_cell + index] = 0

    def _open(self, index: int, source: Neighbour, delay: float = 0) -> tuple[Neighbour, int]:
        share, world = self._share, self._world
        peer, layout, cell = world.nodes[source.address], share.layer.layout, share.layer.first_cell + index
        source.taking |= 1 << index
        flow = world.links.open(
            share.node.first_cell + cell,
            peer.first_cell + cell,
            share.node.number,
            peer.number,
            layout.chunk_size if index < layout.count - 1 else layout.length(index),
            PORTION if self.passing else layout.piece_size,
            world.now + world.model.connect + delay,
        )
        world.owners[flow] = share, index
        return source, flow


class Share:
    def __init__(self, node: Node, layer: Layer) -> None:
        self.node, self.layer, self.world = node, layer, node.world
        self.first_cell = node.first_cell + layer.first_cell
        self.stock = _Stock(layer.layout, self.world)
        self.around = Neighbourhood(node, node.suspects, layer.digest, self.stock, "", node.pace)
        self.around.swarm = b"same" if layer.layout.count > 1 else b""
        self.transfers = Transfers(self)
        self._joined = 0.0
        self._shy_until = 0.0
        self._epoch = 0
        self._stream: int | None = None  # the flow from the registry
        self._reading: int | None = None
        self._sample = 0.0, 0.0, 0.0

    def work(self, now: float) -> None:
        stock, around, transfers = self.stock, self.around, self.transfers
        members = around.members.values()
        around.choose()
        for index, source in around.sources.choose(now, stock.known, stock.have, transfers.coming, members):
            transfers.begin(index, source)
        seeded = 0
        for n in members:
            seeded |= ~n.have if n.follows else n.takes
        live = transfers.swarming | seeded & stock.have if around.swarm else int(transfers.passing)
        around.tell(now, transfers.coming, live)

    def tick(self, now: float, number: int) -> None:
        self.around.tick(number)
        if self.stock.complete:
            return
        self.transfers.watch(now)
        idle = now - self.stock.progressed
        if self._stream is not None:
            self._keep_lease(now, number)
        elif self.around.needs_coordinator or self.around.is_overdue(idle, now - self._joined):
            self.join(now, stalled=self.around.wants_holders(idle))

    def join(self, now: float, *, stalled: bool = False) -> None:
        self._joined, self.around.needs_coordinator = now, False
        call = Join(self.layer.digest, "", now >= self._shy_until, stalled, self.around.avoided())
        placement = self.world.ask(self.world.leases.join, self.node, call)
        if placement.early:
            leases, address = self.world.leases, self.node.address
            self.world.at(now + GATHERING, lambda: self._place(leases.refresh(address, call, placement)))
        else:
            self._place(placement)

    def _place(self, placement: Placement) -> None:
        now = self.world.now
        self.world.dirty[self] = None
        self._epoch = placement.lease
        self.around.meet(placement.neighbours, placement.sources, placement.pullers)
        if placement.lease:
            world, cell = self.world, self.first_cell + self.layer.layout.count
            ends = self.node.number, world.registry
            self._stream = world.links.open(cell, world.registry_cell, *ends, ENDLESS, 1, now + TICK / 10)
            world.links.held[cell], self._reading = 0, None
            world.readers[self] = None
            self._sample = now, world.links.received[self.node.number], world.links.sent[self.node.number]

    def read(self, now: float) -> None:
        """Cuts chunks from what the registry has sent. A successor reads only what its neighbours lack."""
        held, layout, stock = self.world.links.held, self.layer.layout, self.stock
        cell = self.first_cell + layout.count
        stock.progressed = now
        while not stock.complete:
            if self._reading is None:
                downloads = self.transfers.downloads.items()
                moving = sum(
                    1 << i for i, d in downloads if now - self.transfers.progressed(d) < REPAIR_AFTER
                )
                self._reading = next(indexes(layout.all & ~(stock.have | self.around.held | moving)), None)
            if self._reading is None:
                held[cell] = 0
            if self._reading is None or held[cell] < (length := layout.length(self._reading)):
                return
            index, self._reading = self._reading, None
            held[cell] -= length
            held[self.first_cell + index] = length
            self.node.read += length
            if index in self.transfers.downloads:
                self.transfers.end(index)
            stock.scarce |= 1 << index & ~stock.have
            self.gain(now, index)

    def gain(self, now: float, index: int) -> None:
        stock, world = self.stock, self.world
        stock.known |= 1 << index
        stock.have |= 1 << index
        stock.progressed = now
        world.dirty[self] = None
        if stock.have == stock.layout.all:
            stock.complete, stock.seal = True, b"seal"
            self.stop_reading()
            world.ask(world.leases.announce, self.node, Announce(held=[self.layer.digest]))
            world.completed(self.node)

    def stop_reading(self) -> None:
        if self._stream is not None:
            self.world.links.close(self._stream)
            self._stream = None
            del self.world.readers[self]

    def _keep_lease(self, now: float, number: int) -> None:
        world, node, digest = self.world, self.node, self.layer.digest
        if number % 4 == 0:
            world.ask(world.leases.renew, node, Renew(digest, self._epoch))
        then, received, sent = self._sample
        if now - then < 2:
            return
        self._sample = now, world.links.received[node.number], world.links.sent[node.number]
        backlog = (self.stock.scarce & ~self.around.held).bit_count()
        pullers = self.around.pullers()
        choked = self._sample[2] - sent < (self._sample[1] - received) / 2 or any(n.shuns for n in pullers)
        if choked and backlog > 2 and len(pullers) > 1 and self._epoch < 6:
            self.stop_reading()
            world.ask(world.leases.leave, node, Leave(digest, still_pulling=True))
            self._joined, self._shy_until, self.around.orphan_until = now, now + 2, now + 0.5
