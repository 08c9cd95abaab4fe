"""Turns settings into the parts that the daemon runs."""

from collections.abc import Callable
from functools import partial

from p2pimg import config
from p2pimg.cluster.budget import Limits
from p2pimg.cluster.coordinators import PROBED, Coordinators
from p2pimg.cluster.keys import Keys
from p2pimg.cluster.network import Network
from p2pimg.config import Settings
from p2pimg.inheritance import Inheritance
from p2pimg.oci.address import Address
from p2pimg.runtime.containerd import images
from p2pimg.runtime.pulling.unpack import Unpacker
from p2pimg.store.cache import Cache
from p2pimg.swarm.session import Swarm
from p2pimg.transfer.parts import CarrierOptions, Parts, Policy
from p2pimg.transfer.permits import ClusterPermits
from p2pimg.transfer.tasks import Tasks
from p2pimg.transfer.traffic import Traffic
from p2pimg.unpack.client import FastUnpack
from p2pimg.unpack.settings import Setup
from p2pimg.upstream.client import Patience, Upstreams
from p2pimg.upstream.credentials import DockerConfig
from p2pimg.upstream.endpoints import UpstreamRules


def read_keys(settings: Settings) -> list[str]:
    if not settings.cluster_key_file:
        return []
    keys = [config.read_key(settings.cluster_key_file)]
    second = settings.accept_key_file
    if second and second.exists() and config.read_text(second, "the key file").strip():
        keys.append(config.read_key(second))
    return keys


def make_parts(settings: Settings, cache: Cache, keys: Keys, inheritance: Inheritance | None = None) -> Parts:
    peer, records = settings.peer_address, cache.records.table("peers")
    network = Network(keys, peer.port if peer else 0, settings.advertised)
    network.pinned = bool(peer and not peer.is_wildcard)
    remembered = [*map(str, settings.seed_peers)] or (records.get("members") or b"").decode().split()
    coordinators = Coordinators(network, settings.peers, settings.peer_wait, remembered)
    coordinators.on_resolved = lambda members: records.put("members", " ".join(members[:PROBED]).encode())
    tasks, traffic = Tasks(), Traffic(settings.upload_limit, settings.download_limit)
    permits = ClusterPermits(coordinators, tasks)
    rules = UpstreamRules(
        settings.upstream,
        settings.allow_registry,
        settings.allow_local_upstreams,
        settings.certs_dir,
        inherited=inheritance or Inheritance(settings),
    )
    swarm = peer and Swarm(
        Address(peer.host, peer.port + 1),
        traffic,
        tls=settings.swarm_tls,
        upload_limit=settings.upload_limit,
        download_limit=settings.download_limit,
        dscp=settings.swarm_dscp,
    )
    return Parts(
        _policy_of(settings),
        cache,
        network,
        coordinators,
        swarm or None,
        rules,
        Upstreams(rules, permits, traffic.upstream_answered, Patience(headers=settings.upstream_timeout)),
        permits,
        DockerConfig(settings.docker_config) if settings.docker_config else None,
        traffic,
        tasks,
        CarrierOptions(settings.transport, settings.swarm_dscp),
    )


def _policy_of(settings: Settings) -> Policy:
    return Policy(
        settings.zone,
        settings.tag_ttl,
        settings.auth_ttl,
        settings.auth_grace,
        settings.max_wait,
        settings.open_repository,
        settings.prefetch,
    )


def update_parts(parts: Parts, settings: Settings) -> None:
    """Changes the parts in place, since all who use them hold these very objects."""
    parts.rules.update(settings.upstream, settings.allow_registry, settings.allow_local_upstreams)
    vars(parts.policy).update(vars(_policy_of(settings)))  # it is frozen for everyone else
    parts.traffic.up.rate, parts.traffic.down.rate = settings.upload_limit, settings.download_limit
    parts.cache.resize(settings.cache_size, settings.min_free)


def limits_of(s: Settings, registry: str) -> Limits:
    return Limits(
        s.origin_connections.get(registry, s.origin_connections[""]),
        s.origin_node_connections.get(registry, s.origin_node_connections[""]),
        s.origin_rate.get(registry, s.origin_rate[""]),
        s.origin_bandwidth.get(registry, s.origin_bandwidth[""]),
    )


def image_lister(settings: Settings) -> Callable[[], dict[str, str]] | None:
    """What lists containerd's images, if they are to be adopted."""
    if not settings.containerd_root or not settings.adopt_images:
        return None
    if settings.containerd_images:
        return partial(images.read_list, settings.containerd_images)
    return partial(images.read_database, images.database_of(settings.containerd_root))


def make_unpacker(settings: Settings) -> Unpacker:
    listen = settings.listen
    return Unpacker(
        None if settings.unpack_with == "docker" else settings.containerd_socket,
        None if settings.unpack_with == "cri" else settings.docker_socket,
        str(Address("127.0.0.1", listen.port) if listen.is_wildcard else listen),
    )


def make_fast_unpack(s: Settings) -> FastUnpack | None:
    if s.fast_unpack and s.unpacker_socket:
        return FastUnpack(s.unpacker_socket)
    if s.fast_unpack and s.containerd_root:
        socket = s.folder / "unpacker.sock"
        return FastUnpack(Setup(socket, s.containerd_root, s.containerd_socket, s.containerd_config))
    return None
