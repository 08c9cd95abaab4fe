"""What a node that was given a lease makes of the next ranks' answers. No I/O."""

from collections.abc import Collection, Container

from p2pimg.cluster.leases import Placement, Sighting

_USUAL_WAIT = 1.0
_LONG_WAIT = 20.0  # a rank that is dead or frozen ends it much sooner


def wait_for_ranks(placement: Placement) -> float:
    """Ranks that are slow are usually passed over, but not on a new coordinator's word alone."""
    return _LONG_WAIT if placement.unsure else _USUAL_WAIT


def rival_reader(placement: Placement, sightings: Collection[Sighting], unwanted: Container[str]) -> str:
    """A lapsed one counts only if the owner knows of no earlier reader; else it has judged that one."""
    readers = [sighting.reader for sighting in sightings]
    readers += [sighting.lapsed for sighting in sightings if placement.lease == 1]
    return next((reader for reader in readers if reader and reader not in unwanted), "")
