"""How long a peer may stay silent before it counts as down. No I/O: the time comes in with each event.

Silence is only evidence of death. A peer that has been answering slowly is given longer, and so is every peer
of a node whose own event loop runs late, since that node may be what delays the answer.
"""

LONGEST_ALLOWANCE = 30.0
_ROUND_TRIPS = 4  # a call may take this many times the slowest recent one
_LAGS = 2  # a call passes through this node's loop twice
_HALF_LIFE = 10.0
_FIRST_PROBATION = 10.0
_LONGEST_PROBATION = 160.0


class Peak:
    """The highest recent value of a delay. It follows a rise at once, and then halves every ten seconds."""

    def __init__(self) -> None:
        self._value = self._since = 0.0

    def add(self, now: float, seconds: float) -> None:
        self._value, self._since = max(min(seconds, LONGEST_ALLOWANCE), self.at(now)), now

    def at(self, now: float) -> float:
        return float(self._value * 0.5 ** (max(now - self._since, 0) / _HALF_LIFE))


def allowance(round_trip: float, lag: float) -> float:
    """Seconds of silence to tolerate, beyond what a prompt peer of an unloaded node is given."""
    return min(_ROUND_TRIPS * round_trip + _LAGS * lag, LONGEST_ALLOWANCE)


class Probation:
    """Remembers a peer that came back from silence, so that work does not return to one that is flapping."""

    def __init__(self) -> None:
        self.until = 0.0
        self._length = 0.0

    def begin(self, now: float) -> None:
        """Each relapse doubles it. A long steady spell wipes the record."""
        relapse = now < self.until + _LONGEST_PROBATION
        self._length = max(min(2 * self._length * relapse, _LONGEST_PROBATION), _FIRST_PROBATION)
        self.until = now + self._length
