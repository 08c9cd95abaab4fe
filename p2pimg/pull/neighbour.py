"""What two nodes tell each other about a blob, and what each remembers of the other."""

from dataclasses import dataclass, field
from enum import IntEnum

from p2pimg.cluster.wire import Call
from p2pimg.oci.address import Address
from p2pimg.oci.chunks import Chunk
from p2pimg.oci.digest import Digest


class Mood(IntEnum):
    WILLING = 0  # I answer because you asked
    LINKED = 1  # I want you as a neighbour
    BYE = 2  # neither of us needs the other
    GONE = 3  # I have nothing of this blob for you
    VOID = 4  # the registry's bytes were wrong: drop them


class Aside(IntEnum):
    NO = 0
    LATE = 1
    SLOW = 2


class State(Call[None], array_like=True):
    """Sent at once when the receiver is waiting for it, else each second, or as `rests` says.

    Sets of chunks are little-endian bit fields. Fields go by position, so new ones come last.
    """

    digest: Digest
    size: int
    mood: int
    zone: str = ""
    swarm: bytes = b""  # equal on nodes whose torrents fit each other. Empty: fetch from me over HTTP
    known: bytes = b""
    have: bytes = b""
    scarce: bytes = b""  # held, but not from this zone's swarm: leave them to my follower
    coming: bytes = b""
    live: bytes = b""  # I have a torrent for these. Of a small blob: I pass it on as it arrives
    takes: bytes = b""  # I am fetching these from you
    follows: bool = False  # you are my predecessor
    eager: bool = False  # I may take from you, so tell me of new chunks at once
    invites: bool = False  # you may take my scarce chunks
    orphan: bool = False  # I have just given up the lease
    load: int = 0  # chunks that others are waiting for from me; 0 if my uplink is spare
    seal: bytes = b""
    chunks: list[Chunk] = []
    shuns: int = Aside.NO  # you hold me up: step aside
    aside: int = Aside.NO
    before: str = ""  # my predecessor, to follow if you pass me by
    tail: str = ""
    rate: int = 0  # bytes per second that I am receiving, of all blobs
    redirect: str = ""  # line up behind this node instead of me
    large: bool = False  # the swarm is; its first nodes joined before the coordinator could say so
    asks: bytes = b""  # of `takes`: I am waiting for you to have the torrent
    allows_rest: bool = False  # I understand `rests` and `grants`
    rests: bytes = b""  # one byte: the ticks by which my next word may be late
    grants: bytes = b""  # of `scarce`, in a large swarm: these are yours to take


def to_bytes(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")


def to_bits(data: bytes) -> int:
    return int.from_bytes(data, "little")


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
