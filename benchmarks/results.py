"""benchmarks/out/: figures as JSON, one file for each case, and the logs of the latest runs."""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tests.lab.needs import CHECKOUT

OUT = Path(os.environ.get("BENCH_OUT") or CHECKOUT / "benchmarks" / "out")

Figures = dict[str, Any]


@contextmanager
def scratch(name: str) -> Iterator[Path]:
    """A folder for one run. Afterwards only its logs and metrics remain, in out/logs/NAME."""
    kept = OUT / "logs" / name
    shutil.rmtree(kept, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="p2pimg-bench-") as folder:
        try:
            yield Path(folder)
        finally:
            kept.mkdir(parents=True, exist_ok=True)
            for pattern in ("*.log", "*/*.log", "*/*.prom"):
                for path in Path(folder).glob(pattern):
                    shutil.copy(path, kept / "-".join(path.relative_to(folder).parts))


def load(case: str) -> Figures | None:
    with suppress(FileNotFoundError):
        return json.loads((OUT / f"{case}.json").read_text())
    return None


def save(case: str, settings: Figures, contender: str, runs: list[Figures], append: bool = False) -> None:
    """Replace, or add to, one contender's runs. Those of others stay, unless the settings have changed."""
    settings = json.loads(json.dumps(settings))
    record = load(case)
    if not record or record.get("settings") != settings:
        record = {"settings": settings, "runs": {}}
    earlier = record["runs"].get(contender, []) if append else []
    record["runs"][contender] = earlier + [{**rounded(run), "taken": _circumstances()} for run in runs]
    OUT.mkdir(parents=True, exist_ok=True)
    (OUT / f"{case}.json").write_text(json.dumps(record, indent=1) + "\n")


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [rounded(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value


def _circumstances() -> Figures:
    commit = None
    with suppress(OSError):
        describe = ["git", "-C", CHECKOUT, "describe", "--always", "--dirty"]
        commit = subprocess.run(describe, capture_output=True, text=True).stdout.strip()
    return {
        "at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "commit": commit,
        "cores": os.cpu_count(),
        "machine": platform.machine(),
        "python": platform.python_version(),
    }
