"""What a node pays as the list of coordinators grows, worked out with the product's own ranking."""

from __future__ import annotations

import time
from collections.abc import Iterable

from benchmarks.coordinator.pull import REGISTRY, Image
from benchmarks.results import Figures
from p2pimg.cluster import roster
from p2pimg.cluster.budgets import route_of
from p2pimg.cluster.coordinators import COPIES, PROBED
from p2pimg.cluster.ranking import SLOTS, rank, slot_of
from p2pimg.oci.digest import Digest

SIZES = (3, 16, 64, 128, 256, 512, 1000, 2500, 4000)
CACHED = 500  # blobs on a node; it also knows one fact about each
_NAME = "p2pimg-peers.p2pimg.svc.cluster.local"


def dns_answer_bytes(records: int, address_bytes: int) -> int:
    """A header, the question, and records whose name is a pointer to the question's."""
    return 12 + len(_NAME) + 2 + 4 + records * (12 + address_bytes)


def costs(size: int) -> Figures:
    members = [f"10.0.{number >> 8}.{number & 255}:5051" for number in range(size)]
    began = time.process_time()
    ranks = [rank(slot, members)[:COPIES] for slot in range(SLOTS)]
    ranking_seconds = time.process_time() - began

    def reached(routes: Iterable[str], copies: int) -> set[str]:
        return {member for route in routes for member in ranks[slot_of(route)][:copies]}

    image = Image("app", 0)
    lookups = [lookup.key for lookup in (image.tag, image.grant, image.body, *image.sightings)]
    told = [roster.ROUTE, route_of(REGISTRY), image.manifest, *image.blobs]
    cached = [Digest.of(str(number).encode()) for number in range(CACHED)]
    items = [*cached, *(f"blob/{image.repository}@{blob}" for blob in cached)]
    standing = size if size <= PROBED else 0
    return {
        "members": size,
        "dns_bytes": {"ipv4": dns_answer_bytes(size, 4), "ipv6": dns_answer_bytes(size, 16)},
        "ranking_seconds": ranking_seconds,
        "links_for_a_pull": max(standing, len(reached(lookups, 1) | reached(told, COPIES))),
        "links_to_announce": max(standing, len(reached(items, COPIES))),
        "items_announced": len(items) * min(COPIES, size),
    }
