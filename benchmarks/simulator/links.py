"""The bandwidth model: flows that share each node's uplink and downlink fairly, in steps of time.

A cell is one chunk on one node, and holds how many of its bytes are there. A flow fills one cell from
another, and may carry the whole pieces that its source had when the step began. So a chunk is passed on
while it arrives, and each hop costs at least one step and one piece.

Each flow is in a queue, which stands for one connection. A queue's flows take their turns in the order in
which they were opened, and it is queues that share the links.
"""

from __future__ import annotations

import numpy as np

_ROUNDS = 4  # of handing what one flow leaves to the others
_FLOW = ("target", "source", "receiver", "sender", "length", "piece", "queue", "begins")


class Links:
    def __init__(self, up: list[float], down: list[float], cells: int, step: float) -> None:
        """`up` and `down` are bytes per second, by node."""
        self.held = np.zeros(cells)
        self.sent, self.received = np.zeros(len(up)), np.zeros(len(up))
        self._up, self._down = np.array(up) * step, np.array(down) * step
        self._flows = np.zeros((len(_FLOW), 0))
        self._moved_at, self._turn = np.zeros(0), np.zeros(0)
        self._opened = 0
        self._open = np.zeros(0, dtype=bool)
        self._free: list[int] = []
        self._new: dict[int, tuple[float, ...]] = {}
        self._closed: list[int] = []

    def open(self, *flow: float) -> int:
        """Takes the fields of _FLOW in order, and gives the flow's number."""
        if not self._free:
            old = len(self._open)
            more = old // 4 + 64
            self._flows = np.pad(self._flows, ((0, 0), (0, more)))
            self._open, self._moved_at = np.pad(self._open, (0, more)), np.pad(self._moved_at, (0, more))
            self._turn = np.pad(self._turn, (0, more))
            self._free = list(range(old + more - 1, old - 1, -1))
        number = self._free.pop()
        self._new[number] = flow
        return number

    def close(self, number: int) -> None:
        self._new.pop(number, None)
        self._closed.append(number)

    def moved_at(self, number: int) -> float:
        """When the flow last carried a byte, or 0."""
        return 0 if number in self._new else self._moved_at.item(number)

    def cut(self, node: int) -> None:
        self._up[node] = self._down[node] = 0

    def advance(self, now: float) -> list[int]:
        """Moves one step's bytes, and gives the flows whose cell is now full."""
        self._settle()
        numbers = np.flatnonzero(self._open & (self._flows[-1] <= now))
        if not len(numbers):
            return []
        numbers = numbers[np.lexsort((self._turn[numbers], self._flows[-2, numbers]))]
        flows = self._flows[:, numbers]
        target, source, receiver, sender = flows[:4].astype(np.intp)
        length, piece, queue = flows[4:7]
        there = self.held[source]
        ready = np.where(there >= length, length, np.floor(there / piece) * piece)
        is_first = np.append(True, queue[1:] != queue[:-1])
        firsts, place = np.flatnonzero(is_first), np.cumsum(is_first) - 1

        def ahead(amounts: np.ndarray) -> np.ndarray:
            """For each flow, the sum over those before it in its queue."""
            before = np.cumsum(amounts) - amounts
            return before - before[firsts][place]

        movable = np.clip(ready - self.held[target], 0, self._down[receiver])
        movable[ahead((ready < length).astype(np.intp)) > 0] = 0
        shares = self._share_out(np.add.reduceat(movable, firsts), sender[firsts], receiver[firsts])
        moved = np.clip(shares[place] - ahead(movable), 0, movable)
        np.add.at(self.held, target, moved)
        self.sent += np.bincount(sender, moved, len(self.sent))
        self.received += np.bincount(receiver, moved, len(self.sent))
        self._moved_at[numbers[moved > 0]] = now
        full = self.held[target] >= length - 0.5
        self.held[target[full]] = length[full]
        return numbers[full].tolist()

    def _settle(self) -> None:
        if self._new:
            numbers = list(self._new)
            self._flows[:, numbers] = np.array(list(self._new.values())).T
            self._open[numbers], self._moved_at[numbers] = True, 0
            self._turn[numbers] = self._opened + np.arange(len(numbers))
            self._opened += len(numbers)
        self._open[self._closed] = False
        self._free += self._closed
        self._new, self._closed = {}, []

    def _share_out(self, wanted: np.ndarray, sender: np.ndarray, receiver: np.ndarray) -> np.ndarray:
        up, down, nodes = self._up.copy(), self._down.copy(), len(self._up)
        moved = np.zeros(len(wanted))
        hungry = np.flatnonzero(wanted > 0)
        for _ in range(_ROUNDS):
            out, into, left = sender[hungry], receiver[hungry], wanted[hungry] - moved[hungry]
            fair_up = up / np.maximum(np.bincount(out, minlength=nodes), 1)
            fair_down = down / np.maximum(np.bincount(into, minlength=nodes), 1)
            given = np.minimum(left, np.minimum(fair_up[out], fair_down[into]))
            moved[hungry] += given
            up = np.maximum(up - np.bincount(out, given, nodes), 0)
            down = np.maximum(down - np.bincount(into, given, nodes), 0)
            hungry = hungry[(left - given > 0.1) & (up[out] > 0.1) & (down[into] > 0.1)]
            if not len(hungry):
                break
        return moved
