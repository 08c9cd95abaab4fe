"""The requests and answers of `preheat`, `cache` and `purge`. Answers are what `--json` prints."""

import msgspec

from p2pimg.cluster.wire import Call
from p2pimg.oci.login import Login

MAX_IMAGES = 64


class Trouble(msgspec.Struct):
    name: str
    address: str
    reason: str


class Selection(msgspec.Struct, omit_defaults=True):
    labels: dict[str, str] = {}
    names: tuple[str, ...] = ()
    count: int = 0
    share: float = 0


class Heated(msgspec.Struct):
    image: str
    digest: str = ""
    error: str = ""  # why no node could get it
    finished: bool = False
    ready: int = 0  # nodes
    unpacking: int = 0
    failed: list[Trouble] = []
    bytes_held: int = 0  # summed over the nodes that have not failed
    bytes_wanted: int = 0


class Heating(msgspec.Struct):
    images: list[Heated]
    node_count: int
    nodes: list[str] = []  # only in the last message
    unreachable: list[Trouble] = []  # alive a moment before, and silent from the start
    seconds: float = 0


class Preheat(Call[Heating]):
    """A stream."""

    images: list[str]
    selection: Selection = msgspec.field(default_factory=Selection)
    logins: dict[str, Login] = {}  # by registry
    pin: bool = False
    unpack: bool = False
    timeout: float = 7200
    include: list[str] = []  # patterns for a model's files
    exclude: list[str] = []


class CachedImage(msgspec.Struct):
    image: str
    digest: str
    size: int  # of the platforms whose manifests are held
    held: int
    pins: list[str] = []  # why it is pinned: pin, keep-warm or import
    nodes: int = 1  # that hold all of it
    partial_nodes: int = 0


class Holdings(msgspec.Struct):
    images: list[CachedImage]
    nodes: int
    used: int
    limit: int
    failed: list[Trouble] = []
    unreachable: list[Trouble] = []


class ListCache(Call[Holdings]):
    images: list[str] = []  # only these
    cluster: bool = False


class Change(msgspec.Struct):
    image: str
    nodes: int = 0  # on which there was something to do
    freed: int = 0
    kept: int = 0  # bytes that other images, containerd or a running pull still need
    imported: bool = False


class Changes(msgspec.Struct):
    images: list[Change]
    failed: list[Trouble] = []
    unreachable: list[Trouble] = []


class Remove(Call[Changes]):
    images: list[str]
    cluster: bool = False


class Unpin(Call[Changes]):
    images: list[str]
    cluster: bool = False


class Purge(Call[Changes]):
    images: list[str]
