"""A coordinator's rules for one registry's budget. No I/O: events in, then `decide` gives the answers.

1. A permit is one connection. Live permits never exceed the limit, in the cluster or on a node.
2. Every request takes a turn from a token bucket, on a new permit or on one that is reused.
3. More urgent claims go first; among equals, the repository that holds least, then the one served longest
   ago. Bulk reads leave one connection free, and spare ones leave half.
4. An idle permit is recalled as soon as someone needs its place. A busy bulk one is recalled only for a
   claim that has starved.
5. A 429 or 503 stops all turns until the pause is over. Then one probe goes, and its answer ends the pause.
6. A permit that is not renewed lapses after PERMIT_TTL. One that is renewed but unknown is adopted, so the
   budget outlives its coordinator.
"""

import random
from collections import Counter
from dataclasses import dataclass

import msgspec

from p2pimg.cluster.wire import Call

PERMIT_TTL = 4.0
PROBE_TTL = 10.0
MAX_PAUSE = 600.0
MAX_WAITING = 20_000
METADATA, SMALL, BULK, SPARE = range(4)
STARVED_AFTER = {METADATA: 2.0, SMALL: 3.0, BULK: 10.0}
LET_GO_RATE = 2.0  # clients per second, in the whole cluster
LET_GO_WITHIN = 45.0


@dataclass(frozen=True, slots=True)
class Limits:
    connections: int
    node_connections: int
    rate: float
    bandwidth: int = 0


class Claim(msgspec.Struct, array_like=True):
    id: str  # chosen by the node, so that asking again is harmless
    node: str
    repository: str
    urgency: int


class Turn(msgspec.Struct, omit_defaults=True):
    granted: bool = False
    bandwidth: float = 0


class Standing(msgspec.Struct, omit_defaults=True):
    limit: int = 0
    permits: list[Claim] = []
    waiting: int = 0
    paused_for: float = 0
    quota_remaining: int | None = None
    quota_limit: int | None = None
    bandwidth: float = 0  # for each permit that is reading a blob
    recalled: list[str] = []


class Acquire(Call[Turn]):
    registry: str
    claim: Claim
    reuse: bool = False
    wait: bool = True
    forwarded: bool = False


class Park(Call[None]):
    """Answered when the idle connection must close."""

    registry: str
    claim: Claim
    forwarded: bool = False


class Report(Call[Standing]):
    registry: str
    held: list[Claim] = []
    released: list[str] = []
    answered: str = ""  # the permit on which the registry has just answered
    throttled: bool = False
    retry_after: float | None = None
    quota_remaining: int | None = None
    quota_limit: int | None = None
    forwarded: bool = False


class LetGo(Call[float]):
    """How many seconds a client that has waited too long must still wait for its turn to leave."""

    registry: str


@dataclass(slots=True)
class _Permit:
    claim: Claim
    until: float
    since: float
    idle: bool = False
    recalled: bool = False


@dataclass(slots=True)
class _Waiter:
    call: Acquire
    since: float


class Budget:
    def __init__(self, limits: Limits, now: float, rng: random.Random) -> None:
        self.limits = limits
        self.permits: dict[str, _Permit] = {}
        self.waiting: dict[str, _Waiter] = {}
        self.quota: tuple[int | None, int | None] = None, None
        self._rng = rng
        self._tokens, self._filled = self._burst, now
        self._paused_until = 0.0
        self._strikes = 0  # pauses in a row; while above 0, only a probe may go
        self._probe, self._probe_until = "", 0.0
        self._served: dict[str, float] = {}
        self._released: dict[str, float] = {}  # so that a late renewal does not bring one back
        self._next_exit = 0.0

    @property
    def _burst(self) -> float:
        return max(1.0, self.limits.rate)

    def ask(self, now: float, call: Acquire) -> bool:
        """False if the queue is full."""
        if call.reuse:
            self._hold(now, call.claim)
            if permit := self.permits.get(call.claim.id):
                permit.idle = False
        if call.claim.id not in self.waiting:
            if len(self.waiting) >= MAX_WAITING:
                return False
            self.waiting[call.claim.id] = _Waiter(call, now)
        return True

    def park(self, now: float, claim: Claim) -> None:
        self._hold(now, claim)
        if permit := self.permits.get(claim.id):
            permit.idle = True

    def report(self, now: float, call: Report) -> None:
        for claim in call.held:
            self._hold(now, claim)
        if call.quota_remaining is not None:
            self.quota = call.quota_remaining, call.quota_limit
        if call.throttled:
            self.pause(now, call.retry_after)
        elif call.answered and call.answered == self._probe:
            self._strikes, self._probe = 0, ""
            self._tokens, self._filled = 1, now  # the backlog leaves at the rate, not in a burst
        for id in call.released:
            self.permits.pop(id, None)
            self.waiting.pop(id, None)
            self._released[id] = now + PERMIT_TTL
            if id == self._probe:
                self._probe = ""

    def pause(self, now: float, seconds: float | None) -> None:
        if now >= self._paused_until:
            self._strikes += 1
        elif seconds is None:
            return  # it was already on its way when the pause began
        if seconds is None:
            seconds = min(2.0 ** min(self._strikes, 6), 60) * self._rng.uniform(0.5, 1)
        self._paused_until = max(self._paused_until, now + min(max(seconds, 0.5), MAX_PAUSE))
        self._probe = ""

    def let_go(self, now: float) -> float:
        if self._next_exit - now >= LET_GO_WITHIN:
            return self._rng.uniform(0, LET_GO_WITHIN)
        turn = max(now, self._next_exit)
        self._next_exit = turn + 1 / LET_GO_RATE
        return turn - now

    def standing(self, now: float) -> Standing:
        return Standing(
            self.limits.connections,
            [permit.claim for permit in self.permits.values()],
            len(self.waiting),
            max(0, self._paused_until - now),
            *self.quota,
            self._share(),
            [id for id, permit in self.permits.items() if permit.recalled],
        )

    def decide(self, now: float) -> dict[str, Turn]:
        """The answers that are now due, by claim. Recalls show in `permits`."""
        self._expire(now)
        answers: dict[str, Turn] = {}
        while self._may_send(now) and (waiter := self._next(now, answers)):
            claim = waiter.call.claim
            del self.waiting[claim.id]
            self.permits[claim.id] = _Permit(claim, now + PERMIT_TTL, now)
            self._served[claim.repository] = now
            self._tokens -= 1
            if self._strikes:
                self._probe, self._probe_until = claim.id, now + PROBE_TTL
            answers[claim.id] = Turn(True, self._share())
        for id in [id for id, waiter in self.waiting.items() if not waiter.call.wait]:
            del self.waiting[id]
            answers[id] = Turn(False)
        return answers

    def _may_send(self, now: float) -> bool:
        self._tokens = min(self._burst, self._tokens + (now - self._filled) * self.limits.rate)
        self._filled = now
        probing = self._probe and now < self._probe_until
        return bool(self.waiting) and self._tokens >= 1 and now >= self._paused_until and not probing

    def _next(self, now: float, answers: dict[str, Turn]) -> _Waiter | None:
        """The best claim that fits. Makes way for better ones that don't fit yet."""
        # A permit whose holder is in the queue again competes like a new claim.
        busy = [permit for id, permit in self.permits.items() if not permit.idle and id not in self.waiting]
        held = Counter(permit.claim.repository for permit in busy)
        on_node = Counter(permit.claim.node for permit in self.permits.values())
        bulk_on_node = Counter(permit.claim.node for permit in busy if permit.claim.urgency >= BULK)
        limits, bulk = self.limits, bulk_on_node.total()
        leaving = [permit for permit in self.permits.values() if permit.recalled]

        def order(waiter: _Waiter) -> tuple[int, int, float, float]:
            claim = waiter.call.claim
            # A claim that has starved ranks with small ones, so a stream of those can't hold it off for ever.
            aged = claim.urgency == BULK and now - waiter.since > 3 * STARVED_AFTER[BULK]
            served = self._served.get(claim.repository, float("-inf"))
            return claim.urgency - aged, held[claim.repository], served, waiter.since

        for place, waiter in enumerate(sorted(self.waiting.values(), key=order)):
            claim, own = waiter.call.claim, self.permits.get(waiter.call.claim.id)
            ceiling = limits.connections // 2 if claim.urgency == SPARE else max(1, limits.connections - 1)
            bulk_on_node_full = bulk_on_node[claim.node] >= max(1, limits.node_connections - 1)
            class_full = claim.urgency >= BULK and (bulk >= ceiling or bulk_on_node_full)
            node_full = on_node[claim.node] - bool(own) >= limits.node_connections
            full = len(self.permits) - bool(own) >= limits.connections
            if waiter.call.reuse and (not own or own.recalled or class_full or full):
                del self.waiting[claim.id]
                answers[claim.id] = Turn(False)
                if own and not own.recalled:
                    own.recalled = True
                    leaving.append(own)
            elif not (class_full or node_full or full):
                return waiter
            elif waiter.call.wait and place < 2 * limits.connections:
                node = claim.node if node_full or (class_full and bulk_on_node_full) else None
                self._make_way(now, waiter, node, class_full, held, leaving)
        return None

    def _make_way(
        self,
        now: float,
        waiter: _Waiter,
        node: str | None,
        class_full: bool,
        held: Counter[str],
        leaving: list[_Permit],
    ) -> None:
        claim = waiter.call.claim
        if freed := next((permit for permit in leaving if node in (None, permit.claim.node)), None):
            leaving.remove(freed)
            return
        permits = [p for p in self.permits.values() if not p.recalled and node in (None, p.claim.node)]
        victims = [] if class_full else [p for p in permits if p.idle or p.claim.id in self.waiting]
        if not victims and now - waiter.since > STARVED_AFTER.get(claim.urgency, float("inf")):
            # Among bulk reads, only a repository with two connections more than the claim's gives way.
            least = held[claim.repository] + 2 if claim.urgency == BULK else 0
            victims = [p for p in permits if p.claim.urgency >= BULK and not p.idle]
            victims = [p for p in victims if held[p.claim.repository] >= least or p.claim.urgency == SPARE]
        if victims:
            max(
                victims, key=lambda p: (p.idle, p.claim.urgency, held[p.claim.repository], -p.since)
            ).recalled = True

    def _hold(self, now: float, claim: Claim) -> None:
        if permit := self.permits.get(claim.id):
            permit.until = now + PERMIT_TTL
        elif claim.id not in self._released and len(self.permits) < MAX_WAITING:
            self.permits[claim.id] = _Permit(claim, now + PERMIT_TTL, now)

    def _share(self) -> float:
        reading = sum(not permit.idle and permit.claim.urgency > METADATA for permit in self.permits.values())
        return self.limits.bandwidth / max(1, reading)

    def _expire(self, now: float) -> None:
        for id in [id for id, permit in self.permits.items() if now >= permit.until]:
            del self.permits[id]
            if id == self._probe:
                self._probe = ""
        while self._released and now >= self._released[oldest := next(iter(self._released))]:
            del self._released[oldest]
        if len(self._served) > MAX_WAITING:
            self._served.clear()
