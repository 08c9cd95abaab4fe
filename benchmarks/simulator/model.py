"""What is simulated: the image, the links and the troubles."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from p2pimg.oci.chunks import Chunk, Layout
from p2pimg.oci.digest import Digest

MB = 1_000_000
IMAGE = tuple(int(size * MB) for size in (6400, 4700, 3100, 2050, 720, 29.5, 0.4, 0.1))
"""17 GB: model weights, two layers of GPU libraries, wheels, tools, a base system, two tiny ones."""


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
    """Seconds from asking for a chunk until its first byte can leave."""
    silence: float = 4
    """Seconds until others take a silent node for dead. One whose process ends is missed at once."""
    coarseness: int = 1
    """How many chunks count as one. Pieces keep their size."""
    patience: float = 6
    """Direct pulls after which the run is given up."""
    seed: int = 1
    mesh: bool = False
    """The nodes follow the rules for a large swarm, however few they are."""
    transport: str = "auto"

    @property
    def alone(self) -> float:
        return sum(self.layers) / self.rate


@dataclass(frozen=True, slots=True)
class Layer:
    digest: Digest
    layout: Layout
    entries: dict[int, Chunk]
    """Its chunk list. No bytes move, so the hashes are blanks of the right length."""
    first_cell: int
    """Within a node's cells. After those of its chunks comes one for what the registry has sent."""


def layers_of(model: Model) -> list[Layer]:
    layers, first_cell = [], 0
    for position, size in enumerate(model.layers):
        layout = Layout.of(size)
        if layout.count >= 2 * model.coarseness:
            chunk_size = layout.chunk_size * model.coarseness
            layout = Layout(size, chunk_size, layout.piece_size, -(-size // chunk_size))
        entries = {index: _entry(layout, index) for index in range(layout.count)}
        digest = Digest(f"sha256:{hashlib.sha256(str(position).encode()).hexdigest()}")
        layers.append(Layer(digest, layout, entries, first_cell))
        first_cell += layout.count + 1
    return layers


def _entry(layout: Layout, index: int) -> Chunk:
    length = layout.length(index)
    return Chunk(index, layout.offset(index), length, bytes(32), bytes(20 * -(-length // layout.piece_size)))
