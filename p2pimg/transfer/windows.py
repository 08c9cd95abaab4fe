"""Shares out the memory in which a node with no room keeps its chunks."""

from p2pimg.oci.chunks import Layout

_WINDOW = 64 << 20  # enough for nodes that start a moment apart to stay in step
_FEWEST_CHUNKS = 2  # one that is being read, and one that is arriving
_ALL_WINDOWS = 384 << 20  # three of the largest, as containerd fetches three layers at once


class Windows:
    def __init__(self) -> None:
        self._used = 0

    def take(self, layout: Layout) -> int:
        """How many chunks a new window may hold. 0 if it must wait for others to end."""
        capacity = min(max(_WINDOW // layout.chunk_size, _FEWEST_CHUNKS), layout.count)
        if self._used + _bytes(layout, capacity) > _ALL_WINDOWS:
            return 0
        self._used += _bytes(layout, capacity)
        return capacity

    def give_back(self, layout: Layout, capacity: int) -> None:
        self._used -= _bytes(layout, capacity)


def _bytes(layout: Layout, capacity: int) -> int:
    return min(capacity * layout.chunk_size, layout.size)
