"""What a node's blobs need to know of each other, since they share its link. No I/O."""

from collections.abc import Collection
from typing import NamedTuple


class Duty(NamedTuple):
    """One blob's."""

    takers: Collection[str] = ()  # nodes that need the uplink
    givers: Collection[str] = ()  # nodes that chunks are coming from
    placing: int = 0  # chunks on their way out that no neighbour has yet, in a large swarm


class Duties:
    def __init__(self) -> None:
        self._by_blob: dict[str, Duty] = {}

    def note(self, blob: str, duty: Duty) -> None:
        if any(duty):
            self._by_blob[blob] = duty
        else:
            self._by_blob.pop(blob, None)

    def serves(self, but_blob: str, but_node: str = "") -> bool:
        """Whether another node needs the uplink for another blob."""
        others = (duty for blob, duty in self._by_blob.items() if blob != but_blob)
        return any(node != but_node for duty in others for node in duty.takers)

    def takes_from(self, but_blob: str, node: str) -> int:
        """How many other blobs are coming from a node."""
        return sum(node in duty.givers for blob, duty in self._by_blob.items() if blob != but_blob)

    def placing(self, but_blob: str = "") -> int:
        """The most of any one blob."""
        return max([duty.placing for blob, duty in self._by_blob.items() if blob != but_blob], default=0)
