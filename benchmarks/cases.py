"""The cases that `make bench` runs, and what each should show."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks import loopback, real_image, rollout
from benchmarks.results import Figures
from benchmarks.scenario import SIX_LAYERS, Scenario
from tests.lab.images import GIB

ALL = ("p2pimg", "torrent", "cache", "direct")
SCALING = {"cold-2": 2, "cold-4": 4, "cold-8": 8, "cold-16": 16}
"""The cases behind the charts, with their numbers of nodes."""

LIMIT_MBIT = 24
_LIMIT = f"{LIMIT_MBIT * 1000 // 8}kB"


class Figure(NamedTuple):
    label: str
    path: str
    """Keys into a run's JSON, joined by dots. A list at the end stands for its largest item."""
    at_most: float | None = None
    at_least: float | None = None


@dataclass(frozen=True)
class Case:
    about: str
    settings: Figures
    contenders: Mapping[str, Callable[[], Figures]]
    figures: tuple[Figure, ...]
    """Shown for each contender that has them. Targets are for p2pimg alone."""
    slow_baselines: tuple[str, ...] = ()
    """Contenders that take a link's time once per node and little processor, and so can run side by side."""
    prepare: Callable[[], object] = lambda: None


def _ratio(at_most: float | None = None) -> Figure:
    return Figure("slowest node over one direct pull", "ratio", at_most)


def _copies(at_most: float | None = None) -> Figure:
    return Figure("copies from the registry", "registry.copies", at_most)


_BUSY = Figure("share of the processors in use", "machine_busy")


def _rollouts(shrink: float) -> dict[str, Case]:
    def case(
        name: str, about: str, scenario: Scenario, who: tuple[str, ...], *figures: Figure
    ) -> tuple[str, Case]:
        if shrink < 1:
            layers = tuple(size * shrink for size in scenario.layers)
            scenario = dataclasses.replace(scenario, nodes=min(scenario.nodes, 4), layers=layers)

        def alone() -> float:
            return rollout.direct_pull_seconds(scenario.alone())

        def run(contender: str) -> Figures:
            return rollout.with_ratios(rollout.measure(scenario, contender, f"{name}-{contender}"), alone())

        contenders = {contender: functools.partial(run, contender) for contender in who}
        shown = (Figure("slowest node, s", "slowest"), *figures, _BUSY)
        slow = ("cache", "direct") if name in SCALING else ()
        return name, Case(about, dataclasses.asdict(scenario), contenders, shown, slow, alone)

    ours, swarms = ALL[:1], ALL[:2]
    cold = "nodes at 25 Mbit/s, a cold 60 MiB image of six layers"
    return dict(
        [
            *(case(f"cold-{n}", f"{n} {cold}", Scenario(n), ALL, _ratio(), _copies()) for n in (2, 4, 8)),
            case(
                "cold-16",
                f"16 {cold}",
                Scenario(16),
                ALL,
                _ratio(1.2),
                _copies(1.05),
                Figure("manifest GETs", "registry.manifest_gets", 1),
                Figure("requests to the registry", "registry.requests"),
                Figure("connections to the registry", "registry.connections"),
                Figure("share of bytes through the swarm", "share.swarm", at_least=0.8),
            ),
            # Pulling directly would take 48 times 63 seconds.
            case(
                "cold-48",
                "48 nodes at 8 Mbit/s, the same image",
                Scenario(48, 8),
                swarms,
                _ratio(1.3),
                _copies(),
            ),
            case(
                "fast-link",
                "4 nodes at 400 Mbit/s, the same image sixteen times as large",
                Scenario(4, 400, tuple(16 * size for size in SIX_LAYERS)),
                ours,
                _ratio(1.2),
                _copies(1.05),
            ),
            case(
                "mesh",
                "12 nodes at 25 Mbit/s, the same image, under the rules for a large swarm",
                Scenario(12, mesh=True),
                ours,
                _ratio(),
                _copies(),
            ),
            case(
                "slow-node",
                "cold-16, one node with a third of the uplink",
                Scenario(slow_nodes=1),
                swarms,
                Figure("slowest other node over one direct pull", "ratio_of_others", 1.35),
            ),
            case(
                "small-layers",
                "4 nodes at 50 Mbit/s, 30 cold layers of 400 KiB",
                Scenario(4, 50, (400 / 1024,) * 30),
                ALL,
                _ratio(1.5),
                _copies(),
            ),
            case(
                "slow-registry",
                "cold-16, each registry connection limited to a quarter of the link",
                Scenario(connection_rate=25 / 4),
                ours,
                _ratio(1),
                _copies(),
                Figure("most connections open at once", "registry.most_open"),
            ),
            case(
                "warm",
                "one node holds a 40 MiB layer and 11 more pull it, at 25 Mbit/s",
                Scenario(12, layers=(40,), warm_nodes=1),
                ours,
                _ratio(),
                _copies(0),
                Figure("copies uploaded by the holder", "uploaded_copies.0", 2),
            ),
            case(
                "zones",
                "cold-16 in two zones",
                Scenario(zones=2),
                swarms,
                _ratio(),
                _copies(),
                Figure("copies crossing between the zones", "copies_between_zones"),
            ),
            *(
                case(
                    f"{way}load-limit",
                    f"4 nodes at 100 Mbit/s, a cold 30 MiB layer, --{way}load-limit at {LIMIT_MBIT} Mbit/s",
                    Scenario(4, 100, (30,), options=(f"--{way}load-limit", _LIMIT)),
                    ours,
                    Figure(f"highest {way}load of any node in 2 s, Mbit/s", f"peak_mbit.{way}"),
                )
                for way in ("up", "down")
            ),
        ]
    )


def _real_image() -> Case:
    settings = {"nodes": 4, "rate": 100}

    @functools.cache
    def alone() -> float:
        return real_image.rollout(1, settings["rate"], mirrored=False)["slowest"]

    def run(mirrored: bool, cached: bool = False) -> Figures:
        figures = real_image.rollout(**settings, mirrored=mirrored, cached=cached)
        return {**figures, "alone": alone(), "ratio": figures["slowest"] / alone()}

    return Case(
        "4 nodes at 100 Mbit/s, Debian with numpy, scipy and pyarrow, through containerd until it has run",
        settings,
        {"p2pimg": lambda: run(True), "cache": lambda: run(False, cached=True), "direct": lambda: run(False)},
        (
            Figure("image, MiB", "image_mib"),
            Figure("slowest node, s", "slowest"),
            _ratio(),
            Figure("copies from the registry", "copies"),
            Figure("written by a node's containerd, MiB", "containerd_written_mib"),
            Figure("written by a node's daemon, MiB", "daemon_written_mib"),
            _BUSY,
        ),
        prepare=alone,
    )


def _on_loopback(shrink: float) -> dict[str, Case]:
    def case(about: str, measure: Callable[..., Figures], settings: Figures, *figures: Figure) -> Case:
        return Case(about, settings, {"p2pimg": lambda: measure(**settings)}, figures)

    def sized(amount: float) -> int:
        return int(amount * shrink)

    heap = (Figure("idle heap, MiB", "idle_mib", 80), Figure("peak heap, MiB", "peak_mib", 200))
    peer = {"size": sized(1.5 * GIB)}
    return {
        "peer": Case(
            "one peer to one client, unshaped, 1.5 GiB; it should outrun containerd's unpacking of gzip",
            peer,
            {"p2pimg": lambda: loopback.peer_to_peer(**peer), "unpacking": real_image.unpacking},
            (
                Figure("MiB/s", "mib_per_second"),
                Figure("MiB/s after decompression", "unpacked_mib_per_second"),
                Figure("processor s/GiB in the receiving daemon", "receiver_cpu_per_gib", 5),
                Figure("processor s/GiB in the holder", "holder_cpu_per_gib"),
                _BUSY,
            ),
        ),
        "heap-4": case(
            "a 4 GiB layer through two daemons", loopback.heap, {"size": sized(4 * GIB), "nodes": 2}, *heap
        ),
        "heap-17": case(
            "a 17 GB layer through one daemon", loopback.heap, {"size": sized(17e9), "nodes": 1}, *heap
        ),
        "cached-blob": case(
            "a cached 1 GiB blob to a local client that checks its SHA-256",
            loopback.cached_blob,
            {"size": sized(GIB)},
            Figure("MiB/s", "mib_per_second"),
            Figure("MiB/s from nginx", "nginx_mib_per_second"),
            Figure("share of nginx's throughput", "ratio", at_least=0.7),
        ),
        "cached-tag": case(
            "10,000 resolves of a cached tag",
            loopback.cached_tag,
            {"requests": sized(10_000)},
            Figure("median, ms", "median_ms"),
            Figure("99th percentile, ms", "p99_ms", 5),
        ),
        "restart": case(
            "a restart after kill -9 with 10,000 blobs stored",
            loopback.restart,
            {"blobs": sized(10_000)},
            Figure("until ready, s", "seconds", 5),
            Figure("until ready with no blobs, s", "empty_seconds"),
            Figure("bytes of three images fetched again", "bytes_refetched", 0),
        ),
    }


def all_cases(shrink: float = 1) -> dict[str, Case]:
    """`shrink` scales sizes down, to try the benchmarks themselves."""
    return {**_rollouts(shrink), "real-image": _real_image(), **_on_loopback(shrink)}
