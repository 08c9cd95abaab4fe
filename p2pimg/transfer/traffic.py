"""Counts what this node moves, and holds it to its limits."""

import asyncio
import threading
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable

from p2pimg.schedule.handover import too_full_to_cut as too_full_to_cut

_PEAK_DECAY = 0.995  # at each report from the swarm
_MAX_REGISTRIES = 256  # clients choose these names, and each is a metric label


class Pacer:
    """A token bucket that may run into debt. A rate of 0 is no limit."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._free_at = 0.0

    def charge(self, count: int) -> float:
        """Gives the seconds until the debt is paid."""
        if not self.rate:
            return 0
        now = time.monotonic()
        self._free_at = max(self._free_at, now - 0.1) + count / self.rate
        return self._free_at - now

    async def take(self, count: int) -> None:
        if (delay := self.charge(count)) > 0:
            await asyncio.sleep(delay)


class Traffic:
    def __init__(self, upload_limit: int = 0, download_limit: int = 0) -> None:
        self.received = Counter({"upstream": 0, "swarm": 0, "peer": 0})
        self.sent = Counter({"swarm": 0, "peer": 0, "client": 0})
        self.wasted = 0  # bytes that the swarm delivered twice
        self.corrupt = Counter({"disk": 0, "swarm": 0, "peer": 0, "upstream": 0})
        self.events = Counter(
            dict.fromkeys(
                ("lease", "handover", "repair", "relay", "stale", "let_go", "cut_short", "prefetch"), 0
            )
        )
        self.upstream_requests: Counter[tuple[str, str, int]] = Counter()  # registry, kind, status
        self.client_requests: Counter[tuple[str, int]] = Counter()  # kind, status
        self.up, self.down = Pacer(upload_limit), Pacer(download_limit)
        self.rate = 0.0  # bytes per second received lately, from anywhere
        self.sending = 0.0  # and sent to other nodes
        self.uplink_idle = False  # it sends far less than its link has been seen to carry
        self._peak = 0.0
        self._swarm_received = 0
        self._totals: deque[tuple[float, int, int]] = deque(maxlen=3)
        self._registries: set[str] = set()

    def swarm_moved(self, sent: int, received: int, wasted: int) -> None:
        """libtorrent keeps to the limits itself. Charging its bytes here leaves the streams only the rest."""
        self.sent["swarm"] += sent
        self.wasted += wasted
        self._swarm_received += received
        now, total = (
            time.monotonic(),
            self._swarm_received + self.received["upstream"] + self.received["peer"],
        )
        self._totals.append((now, total, self.sent["swarm"] + self.sent["peer"]))
        (then, *before), (_, *after) = self._totals[0], self._totals[-1]
        self.rate, self.sending = (
            (new - old) / max(now - then, 0.1) for old, new in zip(before, after, strict=True)
        )
        self._peak = max(self.rate, self.sending, self._peak * _PEAK_DECAY)
        self.uplink_idle = self.sending < self._peak / 3
        for pacer, count in ((self.up, sent), (self.down, received)):
            if pacer.charge(0) < 1:
                pacer.charge(count)

    def upstream_answered(self, registry: str, kind: str, status: int) -> None:
        if len(self._registries) < _MAX_REGISTRIES:
            self._registries.add(registry)
        self.upstream_requests[registry if registry in self._registries else "other", kind, status] += 1


class StreamFlow:
    """One direction of the streams' traffic. Their threads call it."""

    def __init__(self, counts: Counter[str], pacer: Pacer) -> None:
        self._counts, self._pacer, self._lock = counts, pacer, threading.Lock()

    def limit(self) -> float:
        return self._pacer.rate

    def moved(self, count: int) -> float:
        with self._lock:
            self._counts["peer"] += count
            return self._pacer.charge(count)


class Inflow:
    """Turns a stream into `read(at most)`, counting and pacing its bytes."""

    def __init__(self, read: Callable[[], Awaitable[bytes]], traffic: Traffic, source: str) -> None:
        self.total = self.reads = 0
        self.waited = 0.0  # seconds spent waiting for the stream
        self.arrived = time.monotonic()  # when `total` last grew
        self._read, self._traffic, self._source = read, traffic, source
        self._rest = b""

    async def read(self, limit: int) -> bytes:
        if not self._rest:
            began = time.monotonic()
            self._rest = await self._read()
            self.waited += time.monotonic() - began
            self.reads += 1
            self.total, self.arrived = self.total + len(self._rest), time.monotonic()
            self._traffic.received[self._source] += len(self._rest)
            await self._traffic.down.take(len(self._rest))
        part, self._rest = self._rest[:limit], self._rest[limit:]
        return part
