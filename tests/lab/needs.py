"""What a test needs from the machine. A missing part skips the test, except in CI, where it fails it."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

CHECKOUT = Path(__file__).resolve().parents[2]

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLS = Path(os.environ.get("LAB_TOOLS") or _CACHE / "p2pimg-lab")
"""Filled by .ci/tools. Tests may keep other things here that are slow to make."""

_UNPACKED = ("kubernetes/bin", "coredns/bin", "docker/usr/bin", "docker/usr/sbin")
SEARCH_PATH = os.pathsep.join(
    [*(str(TOOLS / folder) for folder in _UNPACKED), os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"]
)
"""The PATH of every process that the lab starts."""


def missing(reason: str) -> NoReturn:
    """Skip or fail the running test; outside pytest, end the program."""
    if "PYTEST_VERSION" not in os.environ:
        sys.exit(f"This {reason}.")
    import pytest

    if os.environ.get("CI", "").lower() not in ("", "0", "false"):
        pytest.fail(f"{reason}, and CI skips nothing", pytrace=False)
    pytest.skip(reason)


def need_root() -> None:
    if os.geteuid() != 0:
        missing("needs root, to make namespaces")


def need_program(*names: str) -> str:
    """Check that all the programs exist, and return the path of the first."""
    paths = [shutil.which(name, path=SEARCH_PATH) or "" for name in names]
    if absent := [name for name, path in zip(names, paths, strict=True) if not path]:
        missing(f"needs {', '.join(absent)} (.ci/install provides what the tests use)")
    return paths[0]
