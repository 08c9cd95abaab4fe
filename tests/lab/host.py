"""A place to run programs and open sockets. `LOOPBACK` is this machine; network.py and box.py make others."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from tests.lab.needs import CHECKOUT, SEARCH_PATH
from tests.lab.ports import free_port
from tests.lab.process import Process

Word = str | int | float | Path


def endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """Ours, without the proxies and daemon settings of whoever runs the tests."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith("P2PIMG_")
    }
    return {**kept, "PATH": SEARCH_PATH, "PYTHONPATH": str(CHECKOUT), **(extra or {})}


class Host:
    name = "loopback"
    address = "127.0.0.1"
    address6: str | None = "::1"
    forks = False
    """Whether `wrap` leaves a parent process above the program."""

    def wrap(self, argv: Sequence[Word]) -> list[str]:
        """The command line that runs `argv` here."""
        return [str(word) for word in argv]

    def entered(self) -> AbstractContextManager[object]:
        """Sockets, threads and processes that this thread makes in the block are on this host's network."""
        return nullcontext()

    def port(self, usual: int, count: int = 1) -> int:
        """Where a server should listen: on its usual port if the lab made this host, else on a free one."""
        return free_port(count)

    def run(
        self,
        *argv: Word,
        check: bool = True,
        timeout: float = 120,
        input: str = "",
        env: Mapping[str, str] | None = None,
    ) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            self.wrap(argv),
            input=input,
            env=environment(env),
            timeout=timeout,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if check and done.returncode:
            command = shlex.join(map(str, argv))
            output = (done.stdout + done.stderr)[-4000:]
            raise RuntimeError(f"`{command}` on {self.name} ended with {done.returncode}:\n{output}")
        return done

    def spawn(self, *argv: Word, log: Path, env: Mapping[str, str] | None = None) -> Process:
        return Process(self.wrap(argv), log, environment(env), self.forks)


LOOPBACK = Host()
