"""Instruments that run beside a measurement."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Generic, Self, TypeVar

import psutil

T = TypeVar("T")


class Sampler(Generic[T]):
    """Calls `probe` at the start and end of the `with` block, and every `interval` seconds between."""

    def __init__(self, probe: Callable[[], T], interval: float) -> None:
        self.times: list[float] = []
        self.values: list[T] = []
        self._probe, self._interval = probe, interval
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True)

    def __enter__(self) -> Self:
        self._sample()
        self._thread.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        if not failure:
            self._sample()

    def _repeat(self) -> None:
        while not self._stop.wait(self._interval):
            self._sample()

    def _sample(self) -> None:
        self.values.append(self._probe())
        self.times.append(time.monotonic())


class MachineLoad:
    """The share of all processors in use during the `with` block. Near 1, they are what was measured."""

    busy = 0.0

    def __enter__(self) -> Self:
        self._start, self._idle = time.monotonic(), self._idle_seconds()
        return self

    def __exit__(self, *_: object) -> None:
        available = (time.monotonic() - self._start) * (os.cpu_count() or 1)
        self.busy = max(0.0, 1 - (self._idle_seconds() - self._idle) / available)

    @staticmethod
    def _idle_seconds() -> float:
        times = psutil.cpu_times()
        return times.idle + times.iowait
