"""What the pieces of this package work with."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from p2pimg.cluster.coordinators import Coordinators
from p2pimg.cluster.network import Network
from p2pimg.schedule.node import Transport
from p2pimg.store.cache import Cache
from p2pimg.swarm.session import Swarm
from p2pimg.transfer.permits import ClusterPermits
from p2pimg.transfer.tasks import Tasks
from p2pimg.transfer.traffic import Traffic
from p2pimg.upstream.client import Upstreams
from p2pimg.upstream.credentials import DockerConfig
from p2pimg.upstream.endpoints import UpstreamRules


@dataclass(frozen=True)
class Policy:
    """The options of the same names."""

    zone: str
    tag_ttl: float
    auth_ttl: float
    auth_grace: float
    max_wait: float
    open_repositories: Sequence[str]
    prefetch: bool

    @property
    def max_token_age(self) -> float:
        """A verdict is as old as the token that got it, so it starts with half its life left at least."""
        return self.auth_ttl / 2


@dataclass(frozen=True)
class CarrierOptions:
    """--transport and --swarm-dscp."""

    transport: Transport = "auto"
    dscp: int = 0


@dataclass(frozen=True)
class Parts:
    policy: Policy
    cache: Cache
    network: Network
    coordinators: Coordinators
    swarm: Swarm | None  # None on a node with no peers
    rules: UpstreamRules
    upstreams: Upstreams
    permits: ClusterPermits
    docker_config: DockerConfig | None
    traffic: Traffic
    tasks: Tasks
    carriers: CarrierOptions = field(default_factory=CarrierOptions)
