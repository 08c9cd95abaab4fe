"""The list of live nodes, kept from slow heartbeats by the owner of one route. No I/O."""

import heapq
from collections import OrderedDict

import msgspec

from p2pimg.cluster import wire
from p2pimg.cluster.wire import Call, Name

ROUTE = "roster"
HEARTBEAT = 10.0
MAX_NODES = 20_000
MAX_ENTRY = 32 << 10  # a node whose labels make it larger is listed without them
PAGE = 250  # so that a page fits in a message


class Node(msgspec.Struct, omit_defaults=True):
    address: Name
    name: Name = ""
    zone: Name = ""
    platform: Name = ""
    release: Name = ""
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
        # Heard longest ago first. Kept encoded, since a Kubernetes node may have hundreds of labels.
        self._nodes: OrderedDict[str, tuple[bytes, float]] = OrderedDict()

    def heartbeat(self, now: float, caller: str, call: Heartbeat) -> int:
        self._nodes.pop(call.node.address, None)
        if not call.leaving:
            if len(entry := wire.encode(call.node)) > MAX_ENTRY:
                entry = wire.encode(msgspec.structs.replace(call.node, labels={}))
            self._nodes[call.node.address] = entry, now
        self._expire(now)
        return len(self._nodes)

    def list_nodes(self, now: float, caller: str, call: ListNodes) -> list[Node]:
        self._expire(now)
        page = heapq.nsmallest(PAGE, (address for address in self._nodes if address > call.after))
        return [wire.decode(self._nodes[address][0], Node) for address in page]

    def _expire(self, now: float) -> None:
        while self._nodes:
            _, heard = next(iter(self._nodes.values()))
            if now - heard <= 2.5 * HEARTBEAT and len(self._nodes) <= MAX_NODES:
                break
            self._nodes.popitem(last=False)
