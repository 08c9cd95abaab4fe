"""Rewrite the pin files with the newest releases that pyproject.toml allows. Run it with Python 3.11."""

import json
import re
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def resolve(extras: str) -> set[str]:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed"]
    report = json.loads(subprocess.check_output([*command, "--report", "-", f".{extras}"], cwd=CHECKOUT))
    packages = (item["metadata"] for item in report["install"] if not item["is_direct"])
    return {
        f"{re.sub(r'[-_.]+', '-', package['name']).lower()}=={package['version']}" for package in packages
    }


def write(name: str, purpose: str, *lines: str) -> None:
    (CHECKOUT / name).write_text("\n".join([f"# {purpose} Written by `make pins`.", *lines, ""]))


if __name__ == "__main__":
    if sys.version_info[:2] != (3, 11):
        sys.exit("Pins must install on the oldest Python too: make clean pins PYTHON=python3.11")
    running = resolve("")
    developing = resolve("[test,lint,bench]") - running
    write("requirements.txt", "What the daemon runs with.", *sorted(running))
    write(
        "requirements-dev.txt", "Tests, linters and benchmarks.", "-r requirements.txt", *sorted(developing)
    )
