"""What two nodes tell each other about a blob, and what each remembers of the other."""

from dataclasses import dataclass, field

from p2pimg.oci.address import Address
from p2pimg.schedule.messages import Aside as Aside
from p2pimg.schedule.messages import Mood as Mood
from p2pimg.schedule.messages import State as State
from p2pimg.schedule.messages import to_bits as to_bits
from p2pimg.schedule.messages import to_bytes as to_bytes


@dataclass(eq=False, slots=True)
class Neighbour:
    address: str
    wanted: bool = False
    pinned: bool = False  # named by the coordinator as a source, so kept whatever the rings say
    heard: bool = False
    silent: int = 0  # in ticks
    # As it last said:
    linked: bool = False
    local: bool = True
    swarms: bool = False
    complete: bool = False
    known: int = 0
    have: int = 0
    scarce: int = 0
    coming: int = 0
    live: int = 0
    takes: int = 0
    asks: int = 0
    follows: bool = False
    eager: bool = False
    invites: bool = False
    load: int = 0
    shuns: int = Aside.NO
    aside: int = Aside.NO
    before: str = ""
    tail: str = ""
    rate: int = 0
    redirect: str = ""
    allows_rest: bool = False
    grants: int = 0
    # What this node did:
    granted: int = 0
    granted_turn: int = 0
    taking: int = 0
    asking: int = 0
    listed: int = 0  # entries sent to it
    listed_before: int = 0
    told: tuple[object, ...] = ()
    told_offer: int = 0
    told_live: int = 0
    told_taking: int = 0
    due: bool = False
    untold: int = 0  # ticks
    told_have: int = 0
    told_rests: int = 0
    failures: int = 0
    repairs: int = 0
    swarm_address: Address = field(init=False)

    def __post_init__(self) -> None:
        host, port = Address.parse(self.address)
        self.swarm_address = Address(host, port + 1)

    @property
    def involved(self) -> bool:
        """Chunks move between it and this node, or soon may."""
        return bool(self.eager or self.follows or self.takes or self.taking or self.told_taking)

    @property
    def offer(self) -> int:
        """Over the swarm, a chunk can be taken while it is still arriving."""
        return self.have | self.live if self.swarms else self.have
