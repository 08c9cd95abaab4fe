"""Peers that keep sending corrupt chunks, and registries that this node can't reach. No I/O."""

STRIKES = 3
MEMORY = 600.0
OUTAGE_MEMORY = 30.0
_MAX_SUSPECTS = 1024


class Suspects:
    def __init__(self) -> None:
        self._strikes: dict[str, tuple[int, float]] = {}
        self._outages: dict[str, float] = {}

    def strike(self, now: float, address: str) -> None:
        count, until = self._strikes.pop(address, (0, 0))
        self._strikes[address] = (count + 1 if now < until else 1), now + MEMORY
        if len(self._strikes) > _MAX_SUSPECTS:
            del self._strikes[next(iter(self._strikes))]

    def note_registry(self, now: float, registry: str, *, reached: bool) -> None:
        self._outages.pop(registry, None)
        if not reached:
            self._outages[registry] = now + OUTAGE_MEMORY
        if len(self._outages) > _MAX_SUSPECTS:
            del self._outages[next(iter(self._outages))]

    def out_of_reach(self, now: float, registry: str) -> bool:
        return now < self._outages.get(registry, 0)

    def avoided(self, now: float) -> list[str]:
        return [
            address for address, (count, until) in self._strikes.items() if count >= STRIKES and now < until
        ]
