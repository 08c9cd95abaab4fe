"""Holds a blob's lease while a reader works, and gives it up when another node would do better."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from statistics import fmean

from p2pimg.cluster.leases import LEASE_TTL, Placement, Renew
from p2pimg.compat.pull.neighbourhood import Neighbourhood
from p2pimg.compat.pull.reader import Reader
from p2pimg.compat.pull.stock import Stock
from p2pimg.oci.digest import Digest
from p2pimg.schedule.handover import Sample as Sample
from p2pimg.schedule.handover import uplink_lags as uplink_lags
from p2pimg.transfer.parts import Parts
from p2pimg.transfer.traffic import too_full_to_cut

_SAMPLE = 0.25
_FEWEST, _MOST = 8, 32  # samples to judge by
_EVIDENCE = 6 << 20  # bytes; on a slow link, one late chunk would otherwise look like a slow node
_RENEW_EVERY = 4  # samples
_MAX_EPOCH = 6  # past this, handing over is evidently not helping


class Lease:
    def __init__(
        self, parts: Parts, digest: Digest, placement: Placement, stock: Stock, around: Neighbourhood
    ) -> None:
        self.best_rate = 0.0  # of the whole node, since one blob's share of the link comes and goes
        self._expected = placement.rate
        self._parts, self._digest, self._stock, self._around = parts, digest, stock, around
        self._renewal = Renew(digest, placement.lease, parts.policy.zone)
        self._samples: deque[Sample] = deque(maxlen=_MOST + 1)

    async def keep(self, reader: Reader, leaving: Callable[[], bool]) -> str:
        """Returns, with the reason, when the reader should stop."""
        coordinators, traffic = self._parts.coordinators, self._parts.traffic
        asking: asyncio.Task[bool] | None = None
        ticks = 0
        while True:
            if ticks % _RENEW_EVERY == 0:
                # An answer can be long in coming down a full link, and the lease must not lapse meanwhile.
                coordinators.tell(self._digest, self._renewal, skip_owner=not asking)
                if not asking:
                    owner = coordinators.top(self._digest, 1)[0]
                    asking = self._parts.tasks.spawn(self._parts.network.ask(owner, self._renewal))
            before, has_heirs = time.monotonic(), bool(self._around.pullers())
            await asyncio.sleep(_SAMPLE)
            # A successor may have finished by now, and then no coordinator would refuse a renewal.
            if has_heirs and time.monotonic() - before > LEASE_TTL:
                return "this node stood still until its lease ran out"
            ticks += 1
            if asking and asking.done():
                if not asking.exception() and not asking.result():
                    return "another node has the lease"
                asking = None
            if not reader.streaming:
                self._samples.clear()
            sent = traffic.sent["swarm"] + traffic.sent["peer"]
            backlog = (self._stock.scarce & ~self._around.held).bit_count()
            self._samples.append(
                Sample(time.monotonic(), reader.total, reader.reads, traffic.rate, sent, backlog)
            )
            if self._around.pullers() and leaving():
                return "this node is stopping"
            if reason := self._bottleneck(reader):
                return reason

    def _bottleneck(self, reader: Reader) -> str | None:
        usual = max(self.best_rate, self._expected, self._parts.traffic.rate, 1)
        count = min(max(int(_EVIDENCE / usual / _SAMPLE), _FEWEST), _MOST)
        if len(self._samples) <= count:
            return None
        samples = list(self._samples)[-count - 1 :]
        old, new = samples[0], samples[-1]
        rate = (new.read - old.read) / (new.time - old.time)
        node_rate = fmean(sample.node_rate for sample in samples)
        self.best_rate = max(self.best_rate, node_rate)
        pullers = [n for n in self._around.pullers() if n.heard]
        remaining = reader.unread().bit_count() * self._stock.layout.chunk_size
        if not pullers or self._renewal.epoch >= _MAX_EPOCH or remaining < max(2 * rate, 1):
            return None
        if too_full_to_cut(new.read - old.read, new.reads - old.reads, remaining):
            return None
        if node_rate < self.best_rate / 4 or self.best_rate < self._expected / 2:
            return "its download is slow"
        if len(pullers) > 1 and uplink_lags(samples, shunned=any(n.shuns for n in pullers)):
            return "its uplink can't keep up"
        return None
