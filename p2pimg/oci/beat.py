"""Periodic work keeps to one beat. Waking an idle process costs more than most of that work does."""

import time


def until_beat(period: float) -> float:
    """Seconds until the next multiple of `period`. A timer may fire just early, which is not a new beat."""
    left = period - time.monotonic() % period
    return left if left > period / 10 else left + period
