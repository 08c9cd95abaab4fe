"""Tells the journal what this node's transfers know of a blob."""

from collections.abc import Callable

from p2pimg.oci.digest import Digest
from p2pimg.pull.journal.pull import Arrival
from p2pimg.pull.shares import Shares

__all__ = ["arrivals_of"]


def arrivals_of(shares: Shares) -> Callable[[Digest], Arrival]:
    def look(digest: Digest) -> Arrival:
        if not (share := shares.active.get(digest)):
            return Arrival()
        return Arrival(share.stock.have.bit_count() * share.stock.layout.chunk_size, moving=True)

    return look
