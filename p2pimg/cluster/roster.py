"""The list of live nodes, kept from slow heartbeats by the owner of one route. No I/O."""

import msgspec

from p2pimg.cluster.wire import Call

ROUTE = "roster"
HEARTBEAT = 10.0
MAX_NODES = 20_000
PAGE = 1000


class Node(msgspec.Struct, omit_defaults=True):
    address: str
    name: str = ""
    zone: str = ""
    platform: str = ""
    release: str = ""
    labels: dict[str, str] = {}


class Heartbeat(Call[int]):
    """Answered with the number of live nodes."""

    node: Node
    leaving: bool = False


class ListNodes(Call[list[Node]]):
    """Up to PAGE nodes, in order of address."""

    after: str = ""


class Roster:
    def __init__(self) -> None:
        self._nodes: dict[str, tuple[Node, float]] = {}  # heard longest ago first

    def heartbeat(self, now: float, caller: str, call: Heartbeat) -> int:
        self._nodes.pop(call.node.address, None)
        if not call.leaving:
            self._nodes[call.node.address] = call.node, now
        self._expire(now)
        return len(self._nodes)

    def list_nodes(self, now: float, caller: str, call: ListNodes) -> list[Node]:
        self._expire(now)
        return [self._nodes[address][0] for address in sorted(self._nodes) if address > call.after][:PAGE]

    def _expire(self, now: float) -> None:
        while self._nodes:
            node, heard = next(iter(self._nodes.values()))
            if now - heard <= 2.5 * HEARTBEAT and len(self._nodes) <= MAX_NODES:
                break
            del self._nodes[node.address]
