"""How many nodes get an image from a registry that allows few manifest GETs and few connections.

    python -m benchmarks.quota [--nodes 32 --manifest-gets 10 --connections 8]

Everything runs on loopback and needs no root. The registry is simulated: past either limit it answers 429.
A pull that fails starts again after a pause, as a kubelet's would, so the direct pulls get a fair chance.
"""

from __future__ import annotations

import argparse
import http.client
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from benchmarks import results
from p2pimg.demo.images import MIB, make_image
from tests.lab.client import Client, PullError
from tests.lab.daemon import cluster
from tests.upstream.faulty import FaultyRegistry, in_thread

NAME = "registry.test"
LAYERS = (8 * MIB, 3 * MIB, 300_000)
TRIES = 5
PAUSE = 4.0  # at most, between tries


def tries_needed(url: str, seed: int) -> int | None:
    rng = random.Random(seed)
    for tries in range(1, TRIES + 1):
        with suppress(PullError, OSError, http.client.HTTPException), Client(url, NAME) as client:
            client.pull("app:1")
            return tries
        time.sleep(rng.uniform(0, PAUSE))
    return None


def measure(contender: str, nodes: int, manifest_gets: int, connections: int) -> results.Figures:
    with ExitStack() as stack:
        registry, _ = stack.enter_context(in_thread(FaultyRegistry(auth="bearer")))
        image = registry.add("app", "1", make_image(LAYERS, seed=1))
        registry.faults.manifest_quota, registry.faults.max_connections = manifest_gets, connections
        urls = [registry.url] * nodes
        if contender == "p2pimg":
            folder = stack.enter_context(results.scratch("quota-p2pimg"))
            options = ["--origin-connections", str(connections)]
            daemons = cluster(nodes, folder, {NAME: registry.url}, options=options, coordinators=3)
            urls = [daemon.url for daemon in stack.enter_context(daemons)]
        with ThreadPoolExecutor(nodes) as pool:
            tries = list(pool.map(tries_needed, urls, range(nodes)))
        counts = registry.counts
        return {
            "completed": sum(count is not None for count in tries),
            "completed_at_first_try": tries.count(1),
            "manifest_gets": registry.quota_used,
            "peak_connections": counts.peak_connections,
            "requests": counts.requests.total(),
            "answered_429": sum(seen.status == 429 for seen in registry.log),
            "copies": counts.blob_bytes / image.size,
        }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=32)
    parser.add_argument("--manifest-gets", type=int, default=10)
    parser.add_argument("--connections", type=int, default=8)
    settings = vars(parser.parse_args(argv))
    for contender in ("direct", "p2pimg"):
        figures = measure(contender, **settings)
        results.save("quota", settings, contender, [figures])
        print(f"{contender:7}", ", ".join(f"{name} {value:.4g}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
