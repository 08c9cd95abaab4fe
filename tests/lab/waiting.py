"""Waiting for something to become true."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_for(probe: Callable[[], T], what: str, timeout: float = 60, interval: float = 0.05) -> T:
    """Return the probe's first true result. An OSError, such as a refused connection, means "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := probe():
                return result
            last = repr(result)
        except OSError as error:
            last = repr(error)
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}; last saw {last}")
        time.sleep(interval)
