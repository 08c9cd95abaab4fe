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


class State(Call[None], array_like=True):
    """Sent on every change, and each second. Sets of chunks are little-endian bit fields."""

    digest: Digest
    size: int
    mood: int
    zone: str = ""
    swarm: bytes = b""  # equal on nodes whose torrents fit each other. Empty: fetch from me over HTTP
    known: bytes = b""
    have: bytes = b""
    closed: bytes = b""  # held, but offered to another neighbour: get it from the swarm
    wants: bytes = b""
    starving: bytes = b""  # wanted, and on its way from nobody
    alone: bool = False  # no other neighbour of mine is pulling
    orphan: bool = False  # I have just given up the lease
    seal: bytes = b""
    chunks: list[Chunk] = []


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
    alone: bool = False
    known: int = 0
    have: int = 0
    closed: int = 0
    wants: int = 0
    starving: int = 0
    # What this node did:
    granted: int = 0
    listed: int = 0  # entries sent to it
    listed_before: int = 0
    told: tuple[object, ...] = ()
    fetching: int = 0
    failures: int = 0
    repairs: int = 0
    swarm_address: Address = field(init=False)

    def __post_init__(self) -> None:
        host, port = Address.parse(self.address)
        self.swarm_address = Address(host, port + 1)

    @property
    def open(self) -> int:
        return self.have & ~self.closed
