"""Facts that the cluster checks with the registry once, and that each node then keeps on disk."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from p2pimg.cluster import wire
from p2pimg.cluster.budget import LET_GO_WITHIN
from p2pimg.cluster.facts import Checking, Fact, Lookup, Publish
from p2pimg.cluster.service import LOOKUP_POLL
from p2pimg.oci.errors import Denied, Error, Invalid, NotFound, Unavailable
from p2pimg.oci.reference import Repository
from p2pimg.pull.parts import Parts

PATIENCE = 3.0  # how long a check may take when something stale could be served instead
REFUSAL_TTL = 5.0
_OUTAGE_MEMORY = 3.0
_MAX_FLIGHTS = 4096
_MAX_REFUSALS = 4096


@dataclass(frozen=True, slots=True)
class Question:
    key: str
    repository: Repository
    max_age: float
    check: Callable[[], Awaitable[Fact]]
    asker: str  # the login's fingerprint: a refusal speaks only for it
    will_do: Callable[[Fact], bool] = lambda stale: False
    has_alternative: bool = False  # give up after PATIENCE
    keep: bool = True

    @property
    def refusal_key(self) -> str:
        return f"no/{self.key}#{self.asker}"


class _Record(msgspec.Struct, array_like=True):
    value: bytes
    checked: float
    lasting: bool = False
    stretch: float = 1


class Knowledge:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._coordinators = parts, parts.coordinators
        self._table = parts.cache.records.table("facts")
        self._refusals: dict[str, tuple[Fact, float]] = {}
        self._outages: dict[Repository, float] = {}
        self._flights: dict[str, asyncio.Task[Fact]] = {}
        self._refusal_ttl = min(REFUSAL_TTL, parts.policy.tag_ttl, parts.policy.auth_ttl)

    def get(self, key: str) -> Fact | None:
        """This node's own copy, however old."""
        if (stored := self._table.get(key)) is None:
            return None
        try:
            record = wire.decode(stored, _Record)
        except Invalid:
            return None
        # If the clock was set back, the age is unknown, and must not count as none.
        return Fact(key, record.value, abs(time.time() - record.checked), record.lasting, record.stretch)

    def keys(self) -> Iterator[str]:
        return (key for key, _ in self._table.items())

    def learn(self, fact: Fact) -> None:
        old = self.get(fact.key)
        if not old or fact.age < old.age - (0.05 if old.value == fact.value else 0):
            record = _Record(fact.value, time.time() - fact.age, fact.lasting, fact.stretch)
            self._table.put(fact.key, wire.encode(record))

    async def publish(self, fact: Fact) -> None:
        self.learn(fact)
        await self._send(fact.key, Publish([fact]))

    async def peek(self, key: str) -> Fact | None:
        """The newest copy that the coordinators or this node have. Never asks the registry."""
        for _, finding in await self._coordinators.survey(key, Lookup(key, 0, stand=False), skip=0):
            if finding.fact:
                self.learn(finding.fact)
        return self.get(key)

    async def need(self, question: Question) -> Fact:
        """A fresh answer or, while the registry gives none, a stale one that will do."""
        if (fact := self.get(question.key)) and fact.is_fresh(question.max_age):
            return fact
        refusal, until = self._refusals.get(question.refusal_key, (None, 0))
        if refusal and time.monotonic() < until:
            raise _refusal_error(refusal)
        flight = self._flight(question)
        patience = 0 if time.monotonic() < self._outages.get(question.repository, 0) else PATIENCE
        while True:
            await asyncio.wait([flight], timeout=patience)
            if flight.done() and not isinstance(flight.exception(), Unavailable):
                return flight.result()
            fact = self.get(question.key)
            will_do = fact and fact.value and question.will_do(fact)
            if (will_do or question.has_alternative) and patience:
                self._outages = {r: until for r, until in self._outages.items() if time.monotonic() < until}
                self._outages[question.repository] = time.monotonic() + _OUTAGE_MEMORY
            if fact and will_do:
                self._parts.traffic.events["stale"] += 1
                return fact
            if flight.done():
                return flight.result()
            if question.has_alternative and patience:
                raise Unavailable(f"{question.repository.registry} gives no verdict")
            patience = 1

    def _flight(self, question: Question) -> asyncio.Task[Fact]:
        key = question.refusal_key
        if key not in self._flights:
            if len(self._flights) >= _MAX_FLIGHTS:
                raise Unavailable(f"more than {_MAX_FLIGHTS} different things are being looked up")
            self._flights[key] = self._parts.tasks.spawn(self._ask_within_deadline(question))
            self._flights[key].add_done_callback(lambda _: self._flights.pop(key))
        return self._flights[key]

    async def _ask_within_deadline(self, question: Question) -> Fact:
        registry, max_wait = question.repository.registry, self._parts.policy.max_wait
        work = [self._parts.tasks.spawn(self._ask(question))]
        try:
            await asyncio.wait(work, timeout=max_wait)
            if not work[0].done():
                leaving = self._parts.tasks.spawn(self._parts.permits.let_go(registry))
                await asyncio.wait(
                    [*work, leaving], timeout=LET_GO_WITHIN, return_when=asyncio.FIRST_COMPLETED
                )
                leaving.cancel()
            if work[0].done():
                return work[0].result()
            self._parts.traffic.events["let_go"] += 1
            raise Unavailable(f"{registry} has not answered within --max-wait ({max_wait:g} s)")
        finally:
            work[0].cancel()

    async def _ask(self, question: Question) -> Fact:
        for turn in itertools.count():
            own = self.get(question.key)
            call = self._lookup(question, has_stale=bool(own and question.will_do(own)), wait=turn > 0)
            finding = await self._coordinators.ask(question.key, call, LOOKUP_POLL + 15)
            if finding.fact and question.keep:
                self.learn(finding.fact)
            if finding.fact and finding.fresh:
                self._outages.pop(question.repository, None)
                return finding.fact
            if finding.refusal:
                self._remember_refusal(finding.refusal)
                raise _refusal_error(finding.refusal)
            if finding.elected:
                return await self._check(question)
            if finding.failing:
                break
        raise Unavailable(f"{question.repository.registry} is not answering")

    def _lookup(self, question: Question, **how: bool) -> Lookup:
        return Lookup(question.key, question.max_age, question.refusal_key, self._refusal_ttl, **how)

    async def _check(self, question: Question) -> Fact:
        key = question.key
        outcome = Publish(ends=key)
        renewing = self._parts.tasks.spawn(self._renew_election(key))
        try:
            fact = await self._ask_next_ranks(question) or await question.check()
            if question.keep:
                self.learn(fact)
            self._outages.pop(question.repository, None)
            outcome.facts = [fact]
            return fact
        except (Denied, NotFound, Invalid) as error:
            code = error.code if isinstance(error, Invalid) else ""
            outcome.facts = [
                Fact(question.refusal_key, wire.encode((type(error).__name__, str(error), code)))
            ]
            self._remember_refusal(outcome.facts[0])
            raise
        except Unavailable:
            outcome.failed = True
            outcome.facts = [own] if (own := self.get(key)) else []
            raise
        finally:
            renewing.cancel()
            self._coordinators.tell(key, outcome)

    async def _ask_next_ranks(self, question: Question) -> Fact | None:
        """The owner may be new. Of two checkers elected by different owners, the lower address goes on."""
        me = self._coordinators.network.address
        for _ in range(100):
            answers = await self._coordinators.survey(question.key, self._lookup(question, stand=False))
            for _, finding in answers:
                if finding.fact and finding.fresh:
                    return finding.fact
                if finding.fact and question.keep:
                    self.learn(finding.fact)
            if not any(finding.checker and finding.checker < me for _, finding in answers):
                break
            await asyncio.sleep(0.05)
        return None

    async def _renew_election(self, key: str) -> None:
        while True:
            self._coordinators.tell(key, Checking(key))
            await asyncio.sleep(1)

    async def _send(self, key: str, call: Publish) -> None:
        self._coordinators.tell(key, call, skip_owner=True)
        with suppress(Error):  # the next ranks have it
            await self._coordinators.network.ask(self._coordinators.top(key, 1)[0], call, 1)

    def _remember_refusal(self, refusal: Fact) -> None:
        self._refusals.pop(refusal.key, None)
        self._refusals[refusal.key] = refusal, time.monotonic() + self._refusal_ttl - refusal.age
        if len(self._refusals) > _MAX_REFUSALS:
            del self._refusals[next(iter(self._refusals))]


def _refusal_error(refusal: Fact) -> Error:
    kind, message, code = wire.decode(refusal.value, tuple[str, str, str])
    return Invalid(message, code) if code else wire.ERRORS.get(kind, Unavailable)(message)
