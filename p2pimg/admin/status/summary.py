"""Adds nodes' observations up to the cluster's status and chunk map. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from p2pimg.admin.messages import Trouble
from p2pimg.admin.status.observer import MAX_CELLS, Observation
from p2pimg.admin.status.reports import (
    HISTORY,
    SOURCES,
    Column,
    NodeStatus,
    Pace,
    RegistryStatus,
    Rollout,
    Row,
    Status,
    Transfer,
)
from p2pimg.oci.chunks import Layout
from p2pimg.oci.digest import Digest

MAX_ROWS = 256  # above this many nodes, a row stands for a band of them
_BANDS = 100
_SAMPLED = 4  # nodes of each band
_SLOWEST = 6
_MAX_ROLLOUTS = 12
_MAX_COLUMNS = 160
_SAME_ROLLOUT = 60.0  # a longer pause, with no node pulling, begins a new rollout

Part = tuple[NodeStatus, Transfer]


def status_of(asked: str, observations: Sequence[Observation], unreachable: list[Trouble]) -> Status:
    nodes = sorted((o.node for o in observations), key=lambda node: (len(node.name), node.name, node.address))
    received = Counter(dict.fromkeys(SOURCES, 0))
    for node in nodes:
        received.update(node.received)
    registries = _registries(observations)
    # With no mirror, each node would have fetched what it served, or at least what it has preheated.
    wanted = sum(max(node.sent.get("client", 0), sum(node.received.values())) for node in nodes)
    requests = sum(node.requests for node in nodes)
    return Status(
        asked,
        True,
        len(nodes),
        nodes,
        unreachable,
        sum(node.cache_bytes for node in nodes),
        sum(node.cache_limit for node in nodes),
        dict(received),
        wanted,
        max(0, wanted - received["upstream"]),
        requests,
        max(0, requests - sum(registry.requests for registry in registries)),
        registries,
        _rollouts(nodes),
    )


def history_of(observations: Sequence[Observation]) -> dict[str, list[int]]:
    def total(source: str) -> list[int]:
        series = [o.history[source] for o in observations if len(o.history.get(source, ())) == HISTORY]
        return list(map(sum, zip([0] * HISTORY, *series, strict=True)))

    return {source: total(source) for source in SOURCES}


def _registries(observations: Sequence[Observation]) -> list[RegistryStatus]:
    found: dict[str, RegistryStatus] = {}
    # The budget's owner hears every node's quota, so its word is the newest, and goes last.
    views = sorted((v for o in observations for v in o.registries), key=lambda v: bool(v.connections_limit))
    for view in views:
        old = found.get(view.name, RegistryStatus(view.name))
        quotas = [v for v in (old, view) if v.quota_remaining is not None] or [view]
        quota = quotas[-1] if view.connections_limit else min(quotas, key=lambda v: v.quota_remaining or 0)
        found[view.name] = msgspec.structs.replace(
            view,
            requests=old.requests + view.requests,
            throttled=old.throttled + view.throttled,
            quota_remaining=quota.quota_remaining,
            quota_limit=quota.quota_limit,
        )
    return [found[name] for name in sorted(found)]


def parts_in(nodes: Sequence[NodeStatus]) -> dict[str, list[Part]]:
    """For each repository, the nodes in its latest rollout, slowest first."""
    everyone: defaultdict[str, list[Part]] = defaultdict(list)
    for node in nodes:
        for transfer in node.transfers:
            everyone[transfer.repository].append((node, transfer))
    latest: dict[str, list[Part]] = {}
    for repository, parts in everyone.items():
        began_ago, latest[repository] = None, []
        for node, transfer in sorted(parts, key=lambda part: part[1].ended_ago or 0):
            ended_ago = transfer.ended_ago or 0
            if began_ago is not None and ended_ago > began_ago + _SAME_ROLLOUT:
                break
            began_ago = max(began_ago or 0, ended_ago + transfer.seconds)
            latest[repository].append((node, transfer))
        latest[repository].sort(key=lambda part: (part[1].held / (part[1].size or 1), -part[1].seconds))
    return latest


def _rollouts(nodes: Sequence[NodeStatus]) -> list[Rollout]:
    rollouts = []
    for repository, parts in parts_in(nodes).items():
        transfers = [transfer for _, transfer in parts]
        ended_ago = min(t.ended_ago or 0 for t in transfers)
        rollouts.append(
            Rollout(
                repository,
                len(parts),
                sum(map(_is_finished, transfers)),
                sum(t.held for t in transfers),
                sum(t.size for t in transfers),
                round(max((t.ended_ago or 0) + t.seconds for t in transfers) - ended_ago, 2),
                None if any(t.ended_ago is None for t in transfers) else ended_ago,
                [
                    Pace(n.name, n.address, t.held, t.size, t.seconds, _is_finished(t))
                    for n, t in parts[:_SLOWEST]
                ],
            )
        )
    return sorted(rollouts, key=lambda rollout: (rollout.ended_ago or 0, -rollout.size))[:_MAX_ROLLOUTS]


def _is_finished(transfer: Transfer) -> bool:
    return transfer.ended_ago is not None and transfer.held == transfer.size


def columns_of(sizes: Mapping[Digest, int]) -> list[Column]:
    """The largest blobs first. Chunks share a cell once there are too many to draw."""
    blobs = sorted(sizes.items(), key=lambda blob: (-blob[1], blob[0]))[:_MAX_COLUMNS]
    scale = min(1, MAX_CELLS / max(1, sum(Layout.of(size).count for _, size in blobs)))
    return [Column(digest, size, max(1, int(Layout.of(size).count * scale))) for digest, size in blobs]


def bands_of(parts: Sequence[Part]) -> list[tuple[str, int, list[str]]]:
    """The map's rows: a name, how many nodes it stands for, and the addresses to ask."""
    nodes = [node for node, _ in parts]
    if len(nodes) <= MAX_ROWS:
        nodes.sort(key=lambda node: (node.zone, len(node.name), node.name, node.address))
        return [(node.name, 1, [node.address]) for node in nodes]
    nodes.reverse()
    bands = []
    for band in range(_BANDS):
        start, stop = band * len(nodes) // _BANDS, (band + 1) * len(nodes) // _BANDS
        sample = nodes[start:stop][::-1][:: -(-(stop - start) // _SAMPLED)]  # its slowest among them
        bands.append((f"{start + 1}-{stop}", stop - start, [node.address for node in sample]))
    return bands


def rows_of(bands: Sequence[tuple[str, int, list[str]]], cells: Mapping[str, str]) -> list[Row]:
    rows = []
    for name, count, addresses in bands:
        sample = [cells[address] for address in addresses if address in cells]
        if count == 1:
            rows.append(Row(name, "".join(sample)))
        else:
            shares = zip(*(row.replace("*", "9").encode() for row in sample), strict=False)
            rows.append(Row(name, "".join(chr(sum(cell) // len(cell)) for cell in shares), count))
    return rows
