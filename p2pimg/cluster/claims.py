"""Claims on a registry's budget, and the order in which they are served. No I/O.

Both orders are produced lazily, so finding the next claim does not cost more when thousands are waiting.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import islice

import msgspec

METADATA, SMALL, BULK, SPARE = URGENCIES = range(4)
GLANCE = 32  # claims of a kind that can't be served now are looked at only this deep


class Claim(msgspec.Struct, array_like=True):
    id: str  # chosen by the node, so that asking again is harmless
    node: str
    repository: str
    urgency: int
    size: int = 0  # of the blob, if one is to be read

    @property
    def tier(self) -> tuple[int, int]:
        """Lower goes first. Sizes count in steps of four, from 64 KiB."""
        return min(max(self.urgency, METADATA), SPARE), ((self.size >> 16).bit_length() + 1) // 2


@dataclass(frozen=True, slots=True)
class Waiter:
    claim: Claim
    since: float
    reuse: bool  # it has a connection already


_Line = OrderedDict[str, Waiter]


class Waiting:
    def __init__(self) -> None:
        self._all: dict[str, Waiter] = {}
        self._by_urgency: list[_Line] = [OrderedDict() for _ in URGENCIES]
        self._by_tier: dict[tuple[int, int], OrderedDict[str, _Line]] = {}  # repositories take turns

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, id: str) -> bool:
        return id in self._all

    def get(self, id: str) -> Waiter | None:
        return self._all.get(id)

    def has(self, urgency: int) -> bool:
        return bool(self._by_urgency[urgency])

    def add(self, waiter: Waiter) -> None:
        claim = waiter.claim
        self._all[claim.id] = self._by_urgency[claim.tier[0]][claim.id] = waiter
        repositories = self._by_tier.setdefault(claim.tier, OrderedDict())
        repositories.setdefault(claim.repository, OrderedDict())[claim.id] = waiter

    def remove(self, id: str, *, served: bool = False) -> None:
        if not (waiter := self._all.pop(id, None)):
            return
        claim, repositories = waiter.claim, self._by_tier[waiter.claim.tier]
        del self._by_urgency[claim.tier[0]][id], repositories[claim.repository][id]
        if not repositories[claim.repository]:
            del repositories[claim.repository]
        elif served:
            repositories.move_to_end(claim.repository)
        if not repositories:
            del self._by_tier[claim.tier]

    def oldest_first(self, closed: Container[int]) -> Iterator[Waiter]:
        lines = (islice(self._by_urgency[u].values(), GLANCE if u in closed else None) for u in URGENCIES)
        return iter(heapq.merge(*lines, key=lambda waiter: waiter.since))

    def best_first(self, closed: Container[int], held: Counter[str]) -> Iterator[Waiter]:
        """By urgency, then the repository that holds least, then size, then repositories in turn."""
        for urgency in URGENCIES:
            yield from islice(self._best_of(urgency, held), GLANCE if urgency in closed else None)

    def _best_of(self, urgency: int, held: Counter[str]) -> Iterator[Waiter]:
        tiers = [self._by_tier[tier] for tier in sorted(self._by_tier) if tier[0] == urgency]
        for repositories in tiers:
            for repository, line in repositories.items():
                if repository not in held:
                    yield from line.values()
        for repository in sorted(held, key=held.__getitem__):
            for repositories in tiers:
                if repository in repositories:
                    yield from repositories[repository].values()
