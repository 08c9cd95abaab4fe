"""Sees one blob through to the end: finds its neighbours, and takes the lease when nobody else has it."""

import asyncio
import logging
import random
import time
from typing import TYPE_CHECKING

from p2pimg.cluster.leases import Announce, Join, Leave, Locate, Placement, Renew
from p2pimg.cluster.takeover import rival_reader, wait_for_ranks
from p2pimg.compat.pull.lease import Lease
from p2pimg.compat.pull.neighbourhood import STALLED_AFTER
from p2pimg.compat.pull.reader import Reader
from p2pimg.compat.pull.stock import Void
from p2pimg.oci.errors import Denied, Error, Forbidden, Invalid, NotFound, Unavailable
from p2pimg.oci.login import Login
from p2pimg.oci.reference import Repository
from p2pimg.transfer.lease_client import OUTAGE_PATIENCE as OUTAGE_PATIENCE
from p2pimg.transfer.lease_client import ReadFor as ReadFor
from p2pimg.transfer.lease_client import stand_ins
from p2pimg.transfer.tasks import Bell

if TYPE_CHECKING:
    from p2pimg.compat.pull.share import Share

log = logging.getLogger(__name__)

_COLD_PATIENCE = 4.0
_SHY_FOR = 2.0
_VACANT_AFTER = 1.0  # a lease that stays free this long is one that no other node wants
_GATEWAY_RENEWAL = 2.0
_REJOIN = 120.0


class Seeker:
    def __init__(self, share: "Share") -> None:
        self.reading = False
        self._share, self._parts, self._digest = share, share.parts, share.digest
        self._stock, self._around = share.stock, share.around
        self._placement = Placement()
        self._joined = 0.0
        self._shy_until = 0.0
        self._obstacle: Error | None = None  # why this node's last attempt to read failed
        self._blocked_since = 0.0
        self._free_since: float | None = None  # since when nobody has been reading or holding it
        self._delegated = False
        self._nudged = Bell()
        self._letting_go: asyncio.Task[None] | None = None

    async def run(self) -> None:
        stock = self._stock
        while stock.have != stock.layout.all:
            if self._should_join():
                await self._join()
            else:
                await self._nudged.wait(5)
        stock.check_seal()

    def nudge(self) -> None:
        """Called at each tick and change, which spares this task a timer and a wake-up of its own."""
        stock = self._stock
        if not stock.complete and (stock.have == stock.layout.all or self._should_join()):
            self._nudged.ring()

    def check_deadline(self, now: float) -> None:
        """Fails the pull once it has made no progress for --max-wait, and its turn to leave has come."""
        max_wait = self._parts.policy.max_wait
        if now - self._stock.progressed < max_wait:
            self._letting_go = None
        elif not self._letting_go:
            self._letting_go = self._share.tasks.spawn(self._parts.permits.let_go(self._share.registry))
        elif self._letting_go.done():
            self._parts.traffic.events["let_go"] += 1
            self._stock.fail(
                Unavailable(f"{self._digest} has made no progress within --max-wait ({max_wait:g} s)")
            )

    def _should_join(self) -> bool:
        now = time.monotonic()
        since = now - self._joined
        if not self._joined or since > (_GATEWAY_RENEWAL if self._placement.gateway else _REJOIN):
            return True
        if self._around.needs_coordinator:
            return since > 0.2
        return self._around.is_overdue(now - self._stock.progressed, since)

    def _is_willing(self, now: float) -> bool:
        if now < self._shy_until or not self._share.sources:
            return False
        stopping = self._share.community.leaving and self._around.pullers()
        return self._is_vacant(now) or not (stopping or self._is_doubtful(now))

    def _is_doubtful(self, now: float) -> bool:
        """A node that could not reach the registry a moment ago lets all others go first."""
        share = self._share
        return bool(self._parts.swarm) and share.community.suspects.out_of_reach(now, share.registry)

    def _is_vacant(self, now: float) -> bool:
        return self._free_since is not None and now - self._free_since >= _VACANT_AFTER

    async def _join(self) -> None:
        now, coordinators, zone = time.monotonic(), self._parts.coordinators, self._parts.policy.zone
        first, self._around.needs_coordinator = not self._joined, False
        call = Join(
            self._digest,
            zone,
            self._is_willing(now),
            not first and self._around.wants_holders(now - self._stock.progressed),
            # What this node announced before it knew its address must not pass for another's copy.
            [*self._around.avoided(), *self._parts.network.own],
        )
        try:
            if not (placement := await self._ask(call)):
                return
            self._placement = placement
        except Unavailable as error:
            log.warning(
                "the coordinator gives no answer", extra={"digest": self._digest, "error": str(error)}
            )
            return
        finally:
            self._joined = time.monotonic() + (0 if first else random.uniform(0, 0.2))
        self._around.meet(placement.neighbours, placement.sources, placement.pullers)
        self._stock.on_change()
        free = not placement.lease and not placement.reader and not placement.stocked
        self._free_since = (self._free_since or self._joined) if free else None
        if placement.lease and await self._nobody_else_has_it():
            self._stock.trust_kept()
            await self._read(placement)
            return
        self._share.not_reading()
        if not placement.lease and not placement.stocked:
            self._stock.trust_kept()
        if free and self._share.repository and self._is_doubtful(now):
            self._delegate(self._share.repository)
        if self._is_vacant(now):
            self._give_up_if_hopeless()
        if first and placement.pullers <= 8:  # the next ranks need only a few, to tell a new owner of them
            coordinators.tell(self._digest, Announce(zone, pulling=[self._digest]), skip_owner=True)

    async def _ask(self, call: Join) -> Placement | None:
        """None if the neighbours complete the blob first: a silent coordinator must not hold up its end."""
        stock = self._stock
        asking = self._share.tasks.spawn(self._parts.coordinators.ask(self._digest, call, 20))
        asking.add_done_callback(lambda _: stock.bell.ring())
        try:
            while not asking.done() and stock.have != stock.layout.all:
                await stock.bell.wait(1)
            return asking.result() if asking.done() else None
        finally:
            asking.cancel()

    async def _nobody_else_has_it(self) -> bool:
        """The owner may be new, or see other members. So ask the next ranks before going to the registry."""
        flowing = self._around.members and time.monotonic() - self._stock.progressed < 2 * STALLED_AFTER
        if flowing and self._parts.coordinators.alone:  # a lease from itself says nothing of other readers
            return False
        unwanted = {*self._around.avoided(), *self._parts.network.own, ""}
        coordinators, digest, placement = self._parts.coordinators, self._digest, self._placement
        # The claim goes first, so that of two nodes with a lease each, at least one sees the other.
        claim = Renew(digest, placement.lease, self._parts.policy.zone, tentative=True)
        coordinators.tell(digest, claim, skip_owner=True)
        answers = await coordinators.survey(digest, Locate(digest), timeout=wait_for_ranks(placement))
        sightings = [sighting for _, sighting in answers]
        rival = rival_reader(placement, sightings, unwanted)
        sources = [node for s in sightings for node in (*s.holders, rival) if node not in unwanted]
        pullers = [node for s in sightings for node in s.pullers if node not in unwanted]
        self._around.meet(pullers, list(dict.fromkeys(sources))[:2])
        self._stock.on_change()
        if sources:
            coordinators.tell(digest, Leave(digest, still_pulling=True, reader=rival))
            return False
        # A successor reads only what its neighbours lack, so it must hear from them first.
        for _ in range(25 if self._placement.lease > 1 or pullers else 0):
            if all(neighbour.heard for neighbour in self._around.members.values()):
                break
            await asyncio.sleep(0.02)
        return True

    async def _read(self, placement: Placement) -> None:
        share = self._share
        lease = Lease(self._parts, self._digest, placement, self._stock, self._around)
        self._parts.traffic.events["lease"] += 1
        self.reading = True
        try:
            for source in list(share.sources):
                try:
                    await self._read_from(source, lease)
                    break
                except Void:
                    raise
                except (Denied, NotFound, Forbidden, Invalid) as error:
                    share.sources.remove(source)  # that speaks only for this repository and login
                    self._blocked(error)
                except Unavailable as error:
                    self._blocked(error)
                    self._note_registry(source[0], reached=False)
                    self._delegate(source[0])
                    break
        finally:
            self.reading = False
        share.not_reading()
        if self._stock.have != self._stock.layout.all:
            self._parts.coordinators.tell(self._digest, Leave(self._digest, True, lease.best_rate))
            self._joined = time.monotonic()
            self._shy_until, self._around.orphan_until = self._joined + _SHY_FOR, self._joined + 0.5
            self._stock.on_change()
            self._give_up_if_hopeless()

    async def _read_from(self, source: tuple[Repository, Login], lease: Lease) -> None:
        share = self._share
        assert share.blob

        def answered(login_age: float) -> None:
            self._note_registry(source[0], reached=True)
            share.upstream_answered(source, login_age)

        log.info("reading from the registry", extra={"digest": self._digest, "repository": str(source[0])})
        reader = Reader(
            self._parts,
            share.community.habits,
            share.blob,
            self._stock,
            source,
            share.elsewhere,
            answered,
            share.could_pass_on_more,
        )
        reading = share.tasks.spawn(reader.run())
        last_resort = share.community.leaving  # the others are stopping too, so a handover would find nobody
        keeping = share.tasks.spawn(lease.keep(reader, lambda: share.community.leaving and not last_resort))
        try:
            await asyncio.wait((reading, keeping), return_when=asyncio.FIRST_COMPLETED)
            if reading.done():
                reading.result()
            else:
                self._parts.traffic.events["handover"] += 1
                log.info("giving up the lease", extra={"digest": self._digest, "reason": keeping.result()})
            self._obstacle = None
        finally:
            reading.cancel()
            keeping.cancel()

    def _note_registry(self, repository: Repository, *, reached: bool) -> None:
        self._share.community.suspects.note_registry(time.monotonic(), repository.registry, reached=reached)

    def _blocked(self, error: Error) -> None:
        log.warning("can't read from the registry", extra={"digest": self._digest, "error": str(error)})
        if not self._obstacle or self._stock.progressed > self._blocked_since:
            self._blocked_since = time.monotonic()
        self._obstacle = error

    def _delegate(self, repository: Repository) -> None:
        if not self._delegated:
            call = ReadFor(repository.registry, repository.name, self._digest, self._stock.layout.size)
            for member in stand_ins(self._parts, self._digest):
                self._parts.network.tell(member, call)
                self._delegated = True

    def _give_up_if_hopeless(self) -> None:
        if not self._obstacle:
            return
        if self._share.sources and self._stock.have:
            patience = OUTAGE_PATIENCE
        else:
            patience = _COLD_PATIENCE if self._delegated or self._around.members else 0
        if time.monotonic() - max(self._blocked_since, self._stock.progressed) >= patience:
            raise self._obstacle
