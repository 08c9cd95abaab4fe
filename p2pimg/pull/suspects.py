"""Peers that keep sending corrupt chunks. No I/O."""

STRIKES = 3
MEMORY = 600.0
_MAX_SUSPECTS = 1024


class Suspects:
    def __init__(self) -> None:
        self._strikes: dict[str, tuple[int, float]] = {}

    def strike(self, now: float, address: str) -> None:
        count, until = self._strikes.pop(address, (0, 0))
        self._strikes[address] = (count + 1 if now < until else 1), now + MEMORY
        if len(self._strikes) > _MAX_SUSPECTS:
            del self._strikes[next(iter(self._strikes))]

    def avoided(self, now: float) -> list[str]:
        return [
            address for address, (count, until) in self._strikes.items() if count >= STRIKES and now < until
        ]
