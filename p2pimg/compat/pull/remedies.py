"""What to do about a chunk that is late. No I/O: the daemon and the simulator run the same rules.

1. A chunk whose source has gone is begun anew.
2. One that has stopped is repaired: fetched whole from a second source, without the swarm.
3. One that is far slower than the rest gets a helper, a second source in its torrent. That is a neighbour
   with an uplink to spare, or after twice as long, any: but not while this node keeps up with its source,
   and never a source that is still feeding the chain.
4. In a large swarm a chunk gets a helper once it pauses, or while the downlink has room.
"""

from dataclasses import dataclass, field
from enum import Enum, auto

from p2pimg.compat.pull.neighbour import Aside, Neighbour
from p2pimg.compat.pull.neighbourhood import Neighbourhood
from p2pimg.compat.pull.sources import QUIET

REPAIR_AFTER = 2.0  # without a byte, from a source that has the whole chunk
REPAIR_PATIENTLY_AFTER = 6.0  # if the source is waiting for it too, or this node is busy with other chunks
HELP_AFTER = 0.4
STUCK_AFTER = 0.7
_KEEPING_UP = 0.75  # of the source's rate


class Remedy(Enum):
    NONE = auto()
    BEGIN_ANEW = auto()
    REPAIR = auto()
    HELP = auto()


@dataclass(slots=True)
class Download:
    source: Neighbour
    began: float
    progressed: float
    ready: float | None = None  # since when only the source's speed has held it up
    helpers: list[Neighbour] = field(default_factory=list)


class Remedies:
    def __init__(self, around: Neighbourhood) -> None:
        self._around = around
        self._typical = 1.0  # seconds that a chunk takes, once its source has it

    def arrived(self, now: float, download: Download) -> None:
        self._typical += (min(now - (download.ready or now), 2 * self._typical + 0.5) - self._typical) / 4

    def judge(
        self, now: float, index: int, download: Download, have: int, idle: float
    ) -> tuple[Remedy, Neighbour | None]:
        """The remedy and its second source. `idle` is the seconds since the swarm last brought anything."""
        around, source, bit = self._around, download.source, 1 << index
        sources, neighbours = around.sources, around.members.values()
        gone = around.members.get(source.address) is not source or not source.offer & bit
        if gone and not download.helpers:
            sources.wary |= bit
            return Remedy.BEGIN_ANEW, None
        overtaken = sources.is_overtaken(index, have)
        if (source.have & bit and idle > 1) or source.silent > QUIET:
            patience = REPAIR_AFTER
        else:
            # Far down a chain, a chunk is announced long before it comes. Whoever is stuck will mend it.
            queued = source is sources.predecessor and source.coming & bit and not overtaken
            patience = max(REPAIR_PATIENTLY_AFTER, (queued and sources.patience()) or 0)
        if now - download.progressed > patience:
            return Remedy.REPAIR, sources.second_source(index, neighbours, desperate=True)
        other = (
            self._mesh_helper(now, bit, download)
            if sources.large
            else self._chain_helper(now, index, download, overtaken)
        )
        return Remedy.HELP if other else Remedy.NONE, other

    def _mesh_helper(self, now: float, bit: int, download: Download) -> Neighbour | None:
        if now - (download.ready or download.began) <= HELP_AFTER * (1 + len(download.helpers)):
            return None
        if not self._around.pace.has_room() and now - download.progressed <= STUCK_AFTER:
            return None
        awake = (n for n in self._around.members.values() if n.swarms and n.silent < QUIET)
        holders = (n for n in awake if n.have & ~n.scarce & ~n.taking & bit)
        return min(holders, key=lambda n: (n.taking.bit_count(), n.load), default=None)

    def _chain_helper(self, now: float, index: int, download: Download, overtaken: bool) -> Neighbour | None:
        around, source, bit = self._around, download.source, 1 << index
        sources, neighbours = around.sources, around.members.values()
        shunned = source.aside == Aside.SLOW and source is not sources.predecessor
        if shunned or overtaken or any(n.have & bit and (n is source or not n.load) for n in neighbours):
            download.ready = download.ready or now
            lateness = (now - download.ready) / (1 if overtaken else 2 + 3 * self._typical)
            if (shunned and not download.helpers) or lateness > 1:
                keeping_up = not overtaken and around.pace.rate() > _KEEPING_UP * source.rate > 0
                desperate = lateness > 2 and not around.aside and not keeping_up
                other = sources.second_source(index, neighbours, desperate=desperate)
                feeds_all = other and other.scarce & bit and other.load
                if other and other.swarms and not (other.taking & bit or feeds_all):
                    return other
        return None
