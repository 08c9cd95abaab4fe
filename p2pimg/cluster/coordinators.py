"""Finds the coordinators, and sends each call to the one that owns its route."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from p2pimg.cluster.names import Name
from p2pimg.cluster.network import Network, is_loopback
from p2pimg.cluster.ranking import rank, slot_of
from p2pimg.cluster.wire import Call, Unreachable
from p2pimg.oci.address import Address
from p2pimg.oci.beat import until_beat
from p2pimg.oci.errors import Error, Unavailable

R = TypeVar("R")

COPIES = 3  # ranks that hear of everything, so that the next can stand in
SURVEYED = 6  # ranks that are asked before anyone goes to the registry
PROBED = 64  # up to this many members are dialled ahead of need, so that dead ones cost a pull nothing
_MAX_MEMBERS = 16384
_MAX_MET = 256
_DIALS_PER_SECOND = 50  # a coordinator that is busy with handshakes would seem dead
_REDIALS_AT_ONCE = 12
_LONGEST_SPREAD = 160
_CROWD = 250  # nodes; fewer can all dial at once
_CALM_ROUNDS = 6  # of probing, left out while no link changes
# With more members than PROBED:
_RANKED = 256
_SWEPT_AT_ONCE = 32
_CUT_OFF = 32  # members down, and none up, after which the rest are not worth a pull's wait


def redial_spread(cluster_size: int, live: int, members: int) -> float:
    """Seconds over which nodes come back to a coordinator. The fewer others are left, the sooner."""
    if cluster_size < _CROWD:
        return 0
    return min(cluster_size // _DIALS_PER_SECOND, _LONGEST_SPREAD) * min(live / max(members - 1, 1), 1)


class Introduce(Call[None]):
    """I am one of my own --peers. A coordinator with an older list adds me, so that views converge."""

    member: str


class Coordinators:
    def __init__(
        self, network: Network, peers: Sequence[Address], wait: float, remembered: Sequence[str]
    ) -> None:
        self.network = network
        self.members: list[str] = []
        self.cluster_size = 1  # as the roster last said
        self.resolved = not peers
        self.settled = asyncio.Event()  # the first round of dialling is over
        self.on_resolved: Callable[[list[str]], None] = lambda members: None
        self._peers, self._wait, self._remembered = peers, wait, list(remembered)
        self._fixed = {str(peer) for peer in peers if peer.is_ip}
        self._names = [Name(peer, self._on_new_answer) for peer in set(peers) if not peer.is_ip]
        self._member_set: set[str] = set()
        self._cut_off = False
        self._met: dict[str, float] = {}
        self._introduced: dict[str, str] = {}
        self._ranks: dict[int, list[str]] = {}
        self._alone_since: float | None = None
        self._jitter = random.random()
        self._started = time.monotonic()
        self._changes = 0
        network.on_change.append(self._on_change)
        network.handlers.add(Introduce, self._on_introduce)
        self._update()

    @property
    def configured(self) -> bool:
        return bool(self._peers)

    def live(self) -> list[str]:
        """The members that have answered, this node included."""
        return [member for member in self.members if self.network.boot_of(member)]

    def top(self, route: str | int, count: int = COPIES) -> list[str]:
        """The best ranks not known to be down. This node alone, if there is none."""
        slot = route if isinstance(route, int) else slot_of(route)
        if slot not in self._ranks:
            self._ranks[slot] = rank(slot, self.members)[:_RANKED]
        found: dict[str, str] = {}  # by boot, since a dual-stack node is listed twice
        for member in () if self._cut_off else self._ranks[slot]:
            if not self.network.is_down(member):
                found.setdefault(self.network.boot_of(member) or member, member)
                if len(found) == count:
                    break
        return list(found.values()) or [self.network.address]

    async def ask(self, route: str, call: Call[R], timeout: float = 10) -> R:
        """The owner's answer, or the next rank's while it is silent."""
        for _ in range(PROBED):
            await self._await_company()
            owner, *spares = self.top(route)
            watched = [self.network.dial(spare) for spare in spares if spare not in self.network.own]
            for link in watched:  # so that several frozen ranks cost one wait
                link.watchers += 1
            try:
                return await self.network.ask(owner, call, timeout)
            except Unreachable:
                if not self.network.is_down(owner):
                    if self.network.boot_of(owner):
                        raise  # alive, but too slow: a second owner would do more harm than the wait
                    await asyncio.sleep(0.02)
            finally:
                for link in watched:
                    link.watchers -= 1
        raise Unavailable("no coordinator answers")

    def tell(self, route: str, call: Call[Any], *, skip_owner: bool = False, can_wait: bool = False) -> None:
        for member in self.top(route)[skip_owner:]:
            self.network.tell(member, call, can_wait=can_wait)

    async def survey(
        self, route: str, call: Call[R], *, skip: int = 1, timeout: float = 1
    ) -> list[tuple[str, R]]:
        """What the next ranks say. Those that are slow to answer are left out."""

        async def ask(member: str) -> list[tuple[str, R]]:
            try:
                return [(member, await self.network.ask(member, call, timeout))]
            except Error:
                return []

        answers = await asyncio.gather(*map(ask, self.top(route, SURVEYED)[skip:]))
        return [answer for some in answers for answer in some]

    @property
    def waiting_for_peers(self) -> bool:
        """With no coordinator in reach, going alone at once would send every node to the registry."""
        if not self.alone:
            return False
        self._alone_since = self._alone_since or time.monotonic()
        # A name that does not resolve yet is a cluster starting up. Addresses that refuse are likelier gone.
        patience = self._wait * (0.25 if self.resolved else 1) * (1 + self._jitter / 6)
        return time.monotonic() - self._alone_since < patience

    @property
    def alone(self) -> bool:
        """No coordinator is in reach, so this node answers its own calls."""
        return self.configured and (self._cut_off or all(map(self.network.is_down, self.members)))

    async def _await_company(self) -> None:
        await self.settled.wait()
        while self.waiting_for_peers:  # noqa: ASYNC110 - it also ends by the clock
            await asyncio.sleep(0.1)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for name in self._names:
                tasks.create_task(name.follow(lambda: bool(self._company())))
            view = self._view()
            while True:
                self._probe()
                await asyncio.sleep(until_beat(0.25) if self.settled.is_set() else 0.02)
                for _ in range(_CALM_ROUNDS):
                    if view != (view := self._view()) or self.network.down or not self.settled.is_set():
                        break
                    await asyncio.sleep(until_beat(0.5))

    def _view(self) -> tuple[int, int]:
        return self._changes, len(self.network.links)

    def _on_change(self) -> None:
        self._changes += 1

    def _company(self) -> list[str]:
        """The other members that are up."""
        network = self.network
        return [
            m for m in network.links if m in self._member_set and m not in network.own and network.boot_of(m)
        ]

    def _spread(self) -> float:
        """Coordinators themselves wait for nothing, since they must agree on who owns a budget."""
        if self.cluster_size < _CROWD or not self.network.own.isdisjoint(self._member_set):
            return 0
        return redial_spread(self.cluster_size, len(self._company()), len(self.members))

    def _on_new_answer(self) -> None:
        known = self._member_set
        self._update()
        for member in self._member_set - known if len(self.members) <= PROBED and self._spread() else ():
            self.network.pass_over(member, "it is new, and this node's turn to dial has not come")
        self._probe()

    def _update(self) -> None:
        named = {member for name in self._names for member in name.members}
        listed = self._fixed | named
        if listed:
            self.resolved = True
            self.on_resolved(sorted(listed))
        if self._names and not named:
            listed |= set(self._remembered)
        members = sorted(listed | set(self._met))[:_MAX_MEMBERS]
        if members != self.members:
            self.members, self._member_set, self._ranks = members, set(members), {}
            self.network.listed = self._member_set
            self.network.keep = self._member_set if len(members) <= PROBED else ()
            self.network.changed()

    def _probe(self) -> None:
        network, now = self.network, time.monotonic()
        probed = self.members if len(self.members) <= PROBED else []
        own = sorted(network.own & self._member_set, key=lambda member: (is_loopback(member), member))
        listed_as = own and (network.address if is_loopback(own[0]) else own[0])
        for member in probed:
            if member in network.own:
                continue
            if boot := network.boot_of(member):
                if member in self._met:
                    self._met[member] = now
                if listed_as and self._introduced.get(member) != boot:
                    self._introduced[member] = boot
                    network.tell(member, Introduce(listed_as))
            elif member not in network.down:
                network.dial(member)
        self._redial(probed, now - 1 - self._jitter * self._spread())
        cut_off = not probed and self._sweep(now)
        if cut_off != self._cut_off:
            self._cut_off = cut_off
            network.changed()
        if not self.alone:
            self._alone_since = None
        self._introduced = {
            member: self._introduced[member] for member in probed if member in self._introduced
        }
        for member in [member for member, seen in self._met.items() if now - seen > 60]:
            del self._met[member]
            self._update()
        pending = not all(name.tried for name in self._names) or any(
            network.is_dialling(member) and not network.is_down(member) for member in probed
        )
        if not pending or now - self._started > 2.5:
            self.settled.set()

    def _redial(self, members: list[str], failed_before: float) -> None:
        """A few at a time. Where processors are short, all at once would time out together, every time."""
        network = self.network
        room = _REDIALS_AT_ONCE - sum(map(network.is_dialling, members))
        due = [member for member in self._due(members, failed_before) if member not in network.own]
        for member in due[: max(room, 0)]:
            network.dial(member)

    def _due(self, members: Iterable[str], failed_before: float) -> list[str]:
        """Those to dial again, the longest since its last failure first."""
        network = self.network
        down = sorted((network.down[member][0], member) for member in members if member in network.down)
        return [member for since, member in down if since < failed_before and not network.is_dialling(member)]

    def _sweep(self, now: float) -> bool:
        """Too many to dial them all: try the dead again, and others as long as most turn out dead.

        True if this node seems cut off from them.
        """
        network, company = self.network, self._company()
        down = self._member_set.intersection(network.down)
        for member in self._due(down, now - 3)[:2]:
            network.dial(member)
        if len(company) < len(down) < _RANKED:
            room = _SWEPT_AT_ONCE - sum(
                network.is_dialling(m) and m not in network.down for m in network.links
            )
            untried = self._member_set.difference(network.down, network.links, network.own)
            for member in random.sample(list(untried), max(0, min(room, len(untried)))):
                network.dial(member)
        return not company and len(down) >= _CUT_OFF

    def _on_introduce(self, call: Introduce, caller: str) -> None:
        member = str(Address.parse(call.member))
        if member not in self.members and len(self._met) < _MAX_MET:
            self._met[member] = time.monotonic()
            self._update()
