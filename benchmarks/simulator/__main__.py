"""Simulate cold rollouts of a 17 GB image at 10 Gbit/s, and check the simulator against measured runs."""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks import results
from benchmarks.simulator import check
from benchmarks.simulator.world import Model, simulate

SIZES = (100, 2500, 10_000)
SLOW, CHURN = 0.02, 0.05


def _models(given: argparse.Namespace) -> dict[str, Model]:
    models = {}
    for nodes in given.nodes:
        plain = Model(nodes, coarseness=given.coarseness, seed=given.seed)
        troubled = dataclasses.replace(plain, slow=round(SLOW * nodes), churn=CHURN)
        for kind, model in (("healthy", plain), ("troubled", troubled)):
            if given.only in (None, kind):
                models[f"{nodes}-{kind}-coarseness-{model.coarseness}"] = model
    return models


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulator", description=__doc__)
    add = parser.add_argument
    add("--nodes", type=int, nargs="*", default=list(SIZES), help="with no number, only the check runs")
    add("--only", choices=["healthy", "troubled"], help="troubled: 2%% slow uplinks and 5%% churn")
    add("--coarseness", type=int, default=1, help="how many chunks count as one; 1 is exact")
    add("--seed", type=int, default=1)
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 2), help="runs at once")
    given = parser.parse_args()
    if min(*given.nodes, given.jobs, given.coarseness) < 1:
        parser.error("--nodes, --jobs and --coarseness must be 1 or more")
    models, stuck = _models(given), False
    with ProcessPoolExecutor(given.jobs) as pool:
        for (name, model), run in zip(models.items(), pool.map(simulate, models.values()), strict=True):
            results.save("simulator", {}, name, [{**run, "model": dataclasses.asdict(model)}])
            print(
                f"{name}, simulated: p50 {run['p50']:.2f} and p99 {run['p99']:.2f} of one direct pull,"
                f" {run['upstream_copies']:.3f} upstream copies, at most {run['most_peers']} peers,"
                f" {run['unfinished']} unfinished ({run['cpu_seconds']:.0f} CPU s)",
                flush=True,
            )
            stuck |= run["unfinished"] > 0
        for case, run in zip(check.CASES, pool.map(check.compare, check.CASES), strict=True):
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
