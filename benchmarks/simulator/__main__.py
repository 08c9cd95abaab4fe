"""Simulate cold rollouts of a 17 GB image at 10 Gbit/s, and check the simulator against measured runs."""

from __future__ import annotations

import argparse
import dataclasses
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import results
from benchmarks.results import Figures
from benchmarks.simulator import check
from benchmarks.simulator.model import Model
from benchmarks.simulator.world import simulate

SIZES = (100, 2500)
SLOW, CHURN = 0.02, 0.05


def _models(given: argparse.Namespace) -> dict[str, list[Model]]:
    """By name, one for each seed."""
    models = {}
    seeds = range(given.seed, given.seed + given.seeds)
    for nodes in given.nodes:
        plain = Model(nodes, coarseness=given.coarseness, silence=given.silence)
        troubled = dataclasses.replace(plain, slow=round(SLOW * nodes), churn=CHURN)
        for kind, model in (("healthy", plain), ("troubled", troubled)):
            if given.only in (None, kind):
                name = f"{nodes}-{kind}-coarseness-{model.coarseness}"
                models[name] = [dataclasses.replace(model, seed=seed) for seed in seeds]
    return models


def _describe(run: Figures) -> str:
    return (
        f"p50 {run['p50']:.3f} and p99 {run['p99']:.3f} of one direct pull,"
        f" {run['upstream_copies']:.3f} upstream copies, at most {run['most_peers']} peers,"
        f" {run['unfinished']} unfinished ({run['cpu_seconds']:.0f} CPU s)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulator", description=__doc__)
    add = parser.add_argument
    add("--nodes", type=int, nargs="*", default=list(SIZES), help="with no number, only the check runs")
    add("--only", choices=["healthy", "troubled"], help="troubled: 2%% slow uplinks and 5%% churn")
    add("--coarseness", type=int, default=1, help="how many chunks count as one; 1 is exact")
    add("--silence", type=float, default=Model.silence, help="seconds until a silent node is taken for dead")
    add("--seed", type=int, default=1, help="the first seed")
    add("--seeds", type=int, default=1, metavar="N", help="how many to run; gives the median and the worst")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 2), help="runs at once")
    add("--no-check", action="store_true", help="leave out the check against measured runs")
    given = parser.parse_args()
    if min(*given.nodes, given.jobs, given.coarseness, given.seeds) < 1:
        parser.error("--nodes, --jobs, --seeds and --coarseness must be 1 or more")
    models, stuck = _models(given), False
    with ProcessPoolExecutor(given.jobs) as pool:
        pending = {name: pool.map(simulate, seeded) for name, seeded in models.items()}
        for name, seeded in models.items():
            runs = []
            for model, run in zip(seeded, pending[name], strict=True):
                print(f"{name}, simulated with seed {model.seed}: {_describe(run)}", flush=True)
                runs.append({**run, "model": dataclasses.asdict(model)})
                results.save("simulator", {}, name, runs)
                stuck |= run["unfinished"] > 0
            if len(p99s := [run["p99"] for run in runs]) > 1:
                print(
                    f"{name}: p99 {statistics.median(p99s):.3f} on the median seed, {max(p99s):.3f} at worst"
                )
        cases = () if given.no_check else check.CASES
        for case, run in zip(cases, pool.map(check.compare, cases), strict=True):
            if run:
                results.save("simulator", {}, f"check-{case}", [run])
                print(
                    "{}: simulated {simulated:.2f}, measured {measured:.2f}, {error:+.0%}".format(case, **run)
                )
            else:
                print(f"{case}: not checked; measure it with python -m benchmarks --only {case}")
    sys.exit(stuck)


if __name__ == "__main__":
    main()
