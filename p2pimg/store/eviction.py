"""Makes room. Blobs go in this order, least recently used first within each group:

1. partial blobs of which nothing arrived
2. tiny blobs, while they take more than their share of the cache
3. blobs that enough other nodes hold, and partial ones
4. the cluster's last copies
5. blobs fetched ahead of a client that is still to read them
6. the other tiny blobs

Pinned blobs never go, nor those that a client or a neighbour is reading.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from itertools import accumulate, chain, islice
from typing import TYPE_CHECKING

from p2pimg.store import inventory
from p2pimg.store.blob import Blob, writing
from p2pimg.store.ledger import cost

if TYPE_CHECKING:
    from p2pimg.store.cache import Cache

log = logging.getLogger(__name__)

MAX_BLOBS = 100_000
_TINY_SHARE = 0.1
_ASKED_AT_ONCE = 512
_SETTLING = 0.5  # a reader that has had its last byte lets go of the blob a moment later


class Evictor:
    def __init__(self, cache: "Cache") -> None:
        self._cache, self._ledger = cache, cache.ledger

    async def make_room(self, size: int, used_before: float = math.inf) -> bool:
        """Evicts nothing unless that makes enough room. One call at a time."""
        short = await self._shortfall(size)
        if short <= 0:
            return True
        can_go = self._test(used_before)
        deadline = time.monotonic() + _SETTLING
        while not self._enough(short, can_go):
            hopeful = self._enough(short, lambda b: can_go(b) or (b.finished and b.users > 0))
            if not hopeful or time.monotonic() > deadline:
                return False
            await asyncio.sleep(0.05)
        return await self._evict(short, can_go, spare_tiny=False)

    async def trim(self) -> None:
        """Frees what it can, if the limit has been lowered or others have filled the disk."""
        if (short := await self._shortfall(0)) > 0:
            await self._evict(short, self._test(math.inf), spare_tiny=True)

    async def _shortfall(self, size: int) -> int:
        cache = self._cache
        arriving = [blob for blob in self._ledger.partial if blob.users]
        spare = await writing(inventory.free_space, cache.root, ()) - cache.floor
        if arriving and spare - size < sum(blob.size for blob in arriving):
            spare = await writing(inventory.free_space, cache.root, arriving) - cache.floor
        cache.capacity = max(0, min(cache.limit, cache.used + spare))
        crowded = size > 0 and len(cache.blobs) >= MAX_BLOBS
        return max(cache.used + size - cache.limit, size - spare, int(crowded))

    def _test(self, used_before: float) -> Callable[[Blob], bool]:
        cache = self._cache
        return lambda blob: (
            blob.used < used_before and cache.is_idle(blob) and not cache.is_pinned(blob.digest)
        )

    def _enough(self, short: int, can_go: Callable[[Blob], bool]) -> bool:
        if short > self._ledger.total:
            return False
        everything = chain(self._ledger.oldest_first(tiny=False), self._ledger.oldest_first(tiny=True))
        return any(freed >= short for freed in accumulate(map(cost, filter(can_go, everything))))

    async def _evict(self, short: int, can_go: Callable[[Blob], bool], *, spare_tiny: bool) -> bool:
        async with aclosing(self._in_order(can_go, spare_tiny)) as blobs:
            async for blob in blobs:
                if can_go(blob):
                    log.info("evicting", extra={"digest": blob.digest, "size": blob.size})
                    self._cache.evictions += not blob.empty
                    await self._cache.remove(blob)
                    if (short := short - cost(blob)) <= 0:
                        return True
        return False

    async def _in_order(self, can_go: Callable[[Blob], bool], spare_tiny: bool) -> AsyncGenerator[Blob]:
        cache, ledger = self._cache, self._ledger

        def oldest(*, tiny: bool, besides: Iterable[Blob] = ()) -> list[Blob]:
            passed = set(besides)
            blobs = (blob for blob in ledger.oldest_first(tiny=tiny) if blob not in passed)
            return list(islice(filter(can_go, blobs), _ASKED_AT_ONCE))

        def too_many_tiny() -> bool:
            crowded = len(cache.blobs) >= MAX_BLOBS and len(ledger.tiny.blobs) > MAX_BLOBS / 2
            return crowded or ledger.tiny.total > _TINY_SHARE * cache.limit

        for blob in [blob for blob in ledger.partial if blob.empty]:
            yield blob
        while too_many_tiny() and (
            blob_at_front := next(filter(can_go, ledger.oldest_first(tiny=True)), None)
        ):
            yield blob_at_front
        awaited: list[Blob] = []
        while batch := oldest(tiny=False, besides=awaited):
            now = time.monotonic()
            awaited += [blob for blob in batch if now < blob.awaited_until]
            batch = [blob for blob in batch if now >= blob.awaited_until]
            plenty = await cache.plentiful([blob.digest for blob in batch if blob.finished])
            for blob in batch:
                if not blob.finished or (blob.digest in plenty and await self._still_plentiful(blob, can_go)):
                    yield blob
            for blob in batch:
                yield blob
        for blob in reversed(awaited):
            yield blob
        while not spare_tiny and (batch := oldest(tiny=True)):
            for blob in batch:
                yield blob

    async def _still_plentiful(self, blob: Blob, can_go: Callable[[Blob], bool]) -> bool:
        """In a rollout all nodes make room at once, and each would count on the copies of the others.

        So a node gives up its place among the holders first, and counts again.
        """
        cache, goes = self._cache, False
        if can_go(blob):
            cache.on_change(blob.digest, False)
            try:
                goes = blob.digest in await cache.plentiful([blob.digest]) and can_go(blob)
            finally:
                if not goes and cache.finished(blob.digest):
                    cache.on_change(blob.digest, True)
        return goes
