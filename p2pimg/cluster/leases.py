"""A coordinator's rules for blobs. No I/O: the time comes in with each event.

1. A blob has at most one live lease. It lasts LEASE_TTL from its last renewal. Renewals may only be stuck in
   a queue, so for GRACE more it passes to no node but one that is stalled or has given up on the reader.
2. A node gets the lease only if no holder that it has not already given up on is known.
3. A renewal for a blob with no live lease is adopted, so a reader outlives its coordinator.
4. Neighbours come from the node's own zone. A zone with no copy has one gateway, which alone reaches out.
5. While a crowd gathers, a node's neighbours are named GATHERING late. Else the first to come would meet
   one nearer neighbour after another, and fill their hosts' neighbour tables.
6. A stalled node is told of holders. In a large zone they take turns, or all would rush to the same two.
7. All of it is soft: nodes announce again, and what is not renewed expires.
"""

from collections import OrderedDict
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import islice
from typing import Annotated

import msgspec

from p2pimg.cluster.ranking import Rings
from p2pimg.cluster.wire import Call, Name
from p2pimg.oci.digest import Digest

LEASE_TTL = 4.0
GRACE = 20.0
GATEWAY_TTL = 6.0
MEMBER_TTL = 900.0
GATHERING = 0.1
_CROWD = range(17, 1024)  # pullers: fewer are no burden, and more change each other's neighbours little
_LARGE_ZONE = 64
_TURN = 4.0
MAX_HOLDERS = 64  # per blob and zone, beside those that are pulling; more would only cost memory
MAX_PULLERS = 16384
MAX_ZONES = 64  # per blob
MAX_ENTRIES = 500_000
MAX_LISTED = 1024  # in one call

_Digests = Annotated[list[Digest], msgspec.Meta(max_length=MAX_LISTED)]


class Placement(msgspec.Struct, omit_defaults=True):
    neighbours: list[str] = []
    sources: list[str] = []  # to use besides: holders, or for a gateway, nodes of another zone
    lease: int = 0  # the epoch, if the asker is now the reader
    rate: float = 0  # bytes per second that the last reader reached
    reader: str = ""
    stocked: bool = False  # a holder is known
    gateway: bool = False
    pullers: int = 0
    unsure: bool = False  # the coordinator is new, and the next ranks may know of a reader that it does not

    @property
    def early(self) -> bool:
        return not self.lease and self.pullers in _CROWD


class Join(Call[Placement]):
    digest: Digest
    zone: Name = ""
    can_read: bool = True
    stalled: bool = False
    # Dead, corrupt or without the blob, as far as the asker can tell:
    avoid: Annotated[list[Name], msgspec.Meta(max_length=MAX_LISTED)] = []


class Renew(Call[bool]):
    digest: Digest
    epoch: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
    zone: Name = ""
    tentative: bool = False  # the caller has yet to read, and yields to a reader that may only be late


class Leave(Call[None]):
    """Ends the lease, if the caller has it."""

    digest: Digest
    still_pulling: bool = False
    rate: float = 0
    reader: Name = ""  # the lease is this node's, as the next ranks have told the caller


class Announce(Call[None]):
    zone: Name = ""
    held: _Digests = []
    dropped: _Digests = []
    pulling: _Digests = []


class Sighting(msgspec.Struct):
    holders: list[str]
    pullers: list[str]
    reader: str
    lapsed: str = ""  # a reader whose lease is within its grace


class Locate(Call[Sighting]):
    digest: Digest


class CountCopies(Call[list[int]]):
    """How many nodes other than the caller hold each."""

    digests: _Digests


@dataclass(slots=True)
class _Zone:
    holders: dict[str, float] = field(default_factory=dict)  # address: when it was last heard, oldest first
    pullers: dict[str, float] = field(default_factory=dict)
    rings: Rings | None = None  # built when someone first needs neighbours
    gateway: str = ""
    gateway_until: float = 0
    named: dict[str, float] = field(default_factory=dict)  # holders: until when they have had their turn

    def put(self, now: float, node: str, *, holds: bool) -> None:
        if (
            self.holders.pop(node, None) is None
            and self.pullers.pop(node, None) is None
            and self.rings is not None
        ):
            self.rings.add(node)
        group, bound = (self.holders, MAX_HOLDERS) if holds else (self.pullers, MAX_PULLERS)
        group[node] = now
        if len(group) > bound:
            self.drop(next(iter(group)))

    def drop(self, node: str) -> None:
        known = self.holders.pop(node, None) is not None or self.pullers.pop(node, None) is not None
        if known and self.rings is not None:
            self.rings.remove(node)
        if self.gateway == node:
            self.gateway = ""

    def near(self, node: str, avoid: Container[str]) -> list[str]:
        if self.rings is None:
            self.rings = Rings([*self.holders, *self.pullers])
        return self.rings.neighbours(node, avoid)

    def rescuers(self, now: float, avoid: set[str]) -> list[str]:
        # A node that has found a holder dead must be able to try them all, to get the lease.
        if len(self.holders) + len(self.pullers) <= _LARGE_ZONE or not avoid.isdisjoint(self.holders):
            return self.some_holders(avoid, 2)
        self.named = {node: until for node, until in self.named.items() if now < until}
        chosen = self.some_holders(self.named, 1)
        self.named.update(dict.fromkeys(chosen, now + _TURN))
        return chosen

    def some_holders(self, unwanted: Container[str], count: int) -> list[str]:
        return list(islice((node for node in reversed(self.holders) if node not in unwanted), count))


@dataclass(slots=True)
class _Blob:
    zones: dict[str, _Zone] = field(default_factory=dict)
    reader: str = ""
    reader_zone: str = ""
    until: float = 0
    epoch: int = 0
    rate: float = 0

    def zone(self, name: str) -> _Zone:
        if name not in self.zones:
            if len(self.zones) >= MAX_ZONES:
                del self.zones[next(iter(self.zones))]
            self.zones[name] = _Zone()
        return self.zones[name]

    def live_reader(self, now: float) -> str:
        return self.reader if now < self.until else ""

    def lapsed_reader(self, now: float) -> str:
        return self.reader if self.until <= now < self.until + GRACE else ""

    def entries(self) -> int:
        return 1 + sum(len(zone.holders) + len(zone.pullers) for zone in self.zones.values())


class Leases:
    def __init__(self) -> None:
        self._blobs: OrderedDict[Digest, _Blob] = OrderedDict()
        self._touches = 0  # since the last expiry; each may have added entries

    def __len__(self) -> int:
        return len(self._blobs)

    def entries(self) -> int:
        return sum(blob.entries() for blob in self._blobs.values())

    def join(self, now: float, node: str, call: Join) -> Placement:
        blob = self._blob(now, call.digest)
        zone = blob.zone(call.zone)
        zone.put(now, node, holds=False)
        avoid = {*call.avoid, node}
        placement = Placement(zone.near(node, avoid), pullers=len(zone.pullers))
        reader = blob.live_reader(now)
        if not reader and not call.stalled and blob.reader not in avoid:
            reader = blob.lapsed_reader(now)
        local = zone.holders and zone.some_holders(avoid, 1)
        others = (other for other in blob.zones.values() if other.holders and other.some_holders(avoid, 1))
        stocked = zone if local else next(others, None)
        if call.can_read and not stocked and reader in ("", node):
            blob.epoch += reader != node
            blob.reader, blob.reader_zone, blob.until = node, call.zone, now + LEASE_TTL
            placement.lease, placement.rate, reader = blob.epoch, blob.rate, node
        placement.reader, placement.stocked = reader, stocked is not None
        if local:
            placement.sources = zone.rescuers(now, avoid) if call.stalled else []
        elif len(blob.zones) > 1 and (reader == node or not reader or blob.reader_zone != call.zone):
            self._reach_out(now, node, blob, zone, stocked, avoid, placement)
        return placement

    def refresh(self, node: str, call: Join, placement: Placement) -> Placement:
        """Brings the neighbours of an early placement up to date."""
        if (blob := self._blobs.get(call.digest)) and (zone := blob.zones.get(call.zone)):
            placement.neighbours, placement.pullers = zone.near(node, call.avoid), len(zone.pullers)
        return placement

    def _reach_out(
        self,
        now: float,
        node: str,
        blob: _Blob,
        zone: _Zone,
        stocked: _Zone | None,
        avoid: set[str],
        to: Placement,
    ) -> None:
        if to.reader == node:  # a successor needs what its predecessor left in other zones
            others = [other for other in blob.zones.values() if other is not zone] if blob.epoch > 1 else []
            to.sources = [source for other in others[:3] for source in other.near(node, avoid)[:2]]
        elif zone.gateway in avoid or not zone.gateway or now >= zone.gateway_until:
            zone.gateway, zone.gateway_until, to.gateway = node, now + GATEWAY_TTL, True
            if stocked:
                to.sources = stocked.some_holders(avoid, 3)
            elif to.reader:  # the reader's uplink is needed for its own zone, so it is the last resort
                near = blob.zone(blob.reader_zone).near(node, avoid | {to.reader})
                to.sources = near[:3] or [to.reader]

    def renew(self, now: float, node: str, call: Renew) -> bool:
        blob = self._blob(now, call.digest)
        lapsed = blob.lapsed_reader(now) if call.tentative else ""
        if (blob.live_reader(now) or lapsed) not in ("", node):
            return False
        blob.zone(call.zone).put(now, node, holds=False)
        blob.reader, blob.reader_zone, blob.until = node, call.zone, now + LEASE_TTL
        blob.epoch = max(blob.epoch, call.epoch)
        return True

    def leave(self, now: float, node: str, call: Leave) -> None:
        if blob := self._blobs.get(call.digest):
            if blob.reader == node:
                blob.reader, blob.rate, blob.until = call.reader, call.rate, now + LEASE_TTL
            if not call.still_pulling:
                for zone in blob.zones.values():
                    zone.drop(node)

    def announce(self, now: float, node: str, call: Announce) -> None:
        for digest in call.dropped:
            for zone in self._blobs[digest].zones.values() if digest in self._blobs else ():
                if node in zone.holders:
                    zone.drop(node)
        for digest in call.pulling:
            self._blob(now, digest).zone(call.zone).put(now, node, holds=False)
        for digest in call.held:
            blob = self._blob(now, digest)
            blob.zone(call.zone).put(now, node, holds=True)
            if blob.reader == node:
                blob.reader, blob.epoch, blob.rate = "", 0, 0

    def locate(self, now: float, node: str, call: Locate) -> Sighting:
        blob = self._blobs.get(call.digest) or _Blob()
        zones = blob.zones.values()
        holders = [holder for zone in zones for holder in zone.some_holders({node}, 8)]
        pullers = [other for zone in zones for other in islice(reversed(zone.pullers), 4) if other != node]
        return Sighting(holders[:16], pullers[:8], blob.live_reader(now), blob.lapsed_reader(now))

    def count_copies(self, now: float, node: str, call: CountCopies) -> list[int]:
        blobs = (self._blobs.get(digest) or _Blob() for digest in call.digests)
        return [sum(len(z.holders) - (node in z.holders) for z in blob.zones.values()) for blob in blobs]

    def expire(self, now: float) -> None:
        entries = self._touches = 0
        for digest, blob in reversed(list(self._blobs.items())):
            for name, zone in list(blob.zones.items()):
                for group in (zone.holders, zone.pullers):
                    while group and now - group[oldest := next(iter(group))] > MEMBER_TTL:
                        zone.drop(oldest)
                if not zone.pullers:
                    zone.rings = None
                    if not zone.holders:
                        del blob.zones[name]
            entries += blob.entries()
            if not blob.live_reader(now) and (not blob.zones or entries > MAX_ENTRIES):
                del self._blobs[digest]

    def _blob(self, now: float, digest: Digest) -> _Blob:
        self._touches += 1
        if self._touches > MAX_ENTRIES // 4:
            self.expire(now)
        if digest in self._blobs:
            self._blobs.move_to_end(digest)
        else:
            self._blobs[digest] = _Blob()
        return self._blobs[digest]
