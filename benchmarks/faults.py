"""How long rollouts take, and how many copies they cost, when nodes fail or come late. Needs root."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable

from benchmarks import results
from tests.faults import scenes
from tests.faults.site import Site, errors_logged, start
from tests.lab.images import MIB
from tests.lab.network import Network

SIZE = 40 * MIB
MOST_COPIES = 1.3
MOST_SECONDS_LATE = 15
MOST_SECONDS_LATE_IF_KILLED = 4
NAME_DELAY = 20


def _link_seconds(size: int, rate: float) -> float:
    return size * 8 / (rate * 1e6)


def _takeover(roles: list[str], fault: str) -> Callable[[Site], results.Figures]:
    def play(site: Site) -> results.Figures:
        outcome = scenes.takeover(site, 8, SIZE, roles, fault)
        late = outcome.seconds - _link_seconds(SIZE, site.rate)
        most = MOST_SECONDS_LATE_IF_KILLED if fault == "killed" else MOST_SECONDS_LATE
        return _figures(outcome, seconds_late=late, most_seconds_late=most)

    return play


def _staggered(site: Site) -> results.Figures:
    outcome, early = scenes.staggered(site, 16, SIZE)
    return _figures(outcome, joined_while_cold=early)


def _late_name(site: Site) -> results.Figures:
    return _figures(scenes.late_name(site, 16, SIZE // 4, NAME_DELAY))


def _dead_entries(site: Site) -> results.Figures:
    """Thirty small layers, so that many coordinators are needed: first with no dead entry, then with 40."""
    daemons, seconds, size = site.add(4), [], 0
    hosts = [site.network.add(), site.network.add()]
    hosts[0].cut()
    for dead in ([], [f"{host.address}:{port}" for host in hosts for port in range(6000, 6020)]):
        size += site.push(f"dead{len(dead)}", *[100_000] * 30).size
        for daemon in daemons:
            daemon.kill()
            daemon.peers += dead
        start(daemons, peers=len(daemons))
        pulls = site.pull(daemons, f"dead{len(dead)}")
        seconds.append(max(pull.seconds for pull in pulls))
    outcome = scenes.Outcome(seconds[1], site.sent() / size, sum(pull.resumes for pull in pulls))
    return _figures(outcome, seconds_without=seconds[0])


def _figures(outcome: scenes.Outcome, **more: float) -> results.Figures:
    figures = {"seconds": outcome.seconds, "copies": outcome.copies, "resumes": outcome.resumes, **more}
    return {name: round(value, 2) for name, value in figures.items()}


# Each with the rate of its links, in Mbit/s.
CASES = {
    "reader-killed": (40, _takeover(["reader"], "killed")),
    "coordinating-reader-killed": (40, _takeover(["coordinating reader"], "killed")),
    "reader-and-two-frozen": (40, _takeover(["reader", "coordinator", "deputy"], "frozen")),
    "reader-slowed": (40, _takeover(["reader"], "slowed")),
    "two-others-slowed": (40, _takeover(["coordinator", "neighbour"], "slowed")),
    "staggered-joiners": (16, _staggered),
    "late-name": (25, _late_name),
    "dead-entries": (40, _dead_entries),
}


def run(name: str) -> results.Figures:
    rate, play = CASES[name]
    with (
        results.scratch(f"faults-{name}") as folder,
        Network() as network,
        Site(folder, network, rate) as site,
    ):
        figures = play(site)
        figures["errors_logged"] = len(errors_logged(site.daemons))
    figures["within_limits"] = (
        figures["copies"] <= MOST_COPIES
        and figures.get("seconds_late", 0) <= figures.pop("most_seconds_late", 0)
        and not figures["resumes"] + figures["errors_logged"]
    )
    return {**figures, "mbit": rate, "load_average": round(os.getloadavg()[0], 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    cases = (results.load("faults") or {}).get("cases", {})
    chosen = parser.parse_args().only
    for name in chosen:
        cases[name] = run(name)
        print(f"{name}: {json.dumps(cases[name])}", flush=True)
        record = {"cores": os.cpu_count(), "cases": cases}
        (results.OUT / "faults.json").write_text(json.dumps(record, indent=1) + "\n")
    sys.exit(not all(cases[name]["within_limits"] for name in chosen))


if __name__ == "__main__":
    main()
