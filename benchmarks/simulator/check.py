"""The simulator against the rollouts that `python -m benchmarks` has measured."""

from __future__ import annotations

import statistics

from benchmarks import results
from benchmarks.results import Figures
from benchmarks.simulator.model import Model
from benchmarks.simulator.world import simulate

CASES = ("cold-8", "cold-16", "cold-48", "slow-node", "mesh", "fast-link", "crowd")
_SEEDS = (1, 2, 3)


def compare(case: str) -> Figures | None:
    """None if the case has not been measured. Both figures are medians of the slowest ordinary node."""
    record = results.load(case)
    runs = [run for run in record["runs"].get("p2pimg", ()) if not run["errors"]] if record else []
    if not runs:
        return None
    settings = record["settings"]
    layers = tuple(int(size * 2**20) for size in settings["layers"])
    models = [
        Model(
            settings["nodes"],
            layers,
            settings["rate"] * 1e6 / 8,
            settings["slow_nodes"],
            spread=0.05,
            seed=seed,
            mesh=settings.get("mesh", False),
        )
        for seed in _SEEDS
    ]
    simulated = statistics.median(simulate(model)["slowest_of_others"] for model in models)
    measured = statistics.median(run["ratio_of_others"] for run in runs)
    return {
        "simulated": simulated,
        "measured": measured,
        "error": simulated / measured - 1,
        "measured_runs": len(runs),
        "machine_busy": statistics.median(run["machine_busy"] for run in runs),
    }
