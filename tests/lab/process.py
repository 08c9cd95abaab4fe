"""A program running in the background, with its output in a file."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

import psutil

from tests.lab.waiting import wait_for

T = TypeVar("T")

recent_logs: dict[Path, None] = {}
"""Every log opened since this was last cleared. tests/conftest.py shows them when a test fails."""


def tail(log: Path, lines: int = 40) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 400 * lines))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except FileNotFoundError:
        return ""


class Process:
    """Started by `Host.spawn`. Leaving the `with` block kills it and its process group."""

    frozen = False

    def __init__(self, argv: Sequence[str], log: Path, env: Mapping[str, str], forks: bool = False) -> None:
        self.log = log
        self._forks = forks
        log.parent.mkdir(parents=True, exist_ok=True)
        recent_logs[log] = None
        # Die with a killed test run. The kernel ties this to the starting thread, so others go without.
        if threading.current_thread() is threading.main_thread():
            argv = ["setpriv", "--pdeathsig", "KILL", *argv]
        with log.open("ab") as output:
            self._child = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env, start_new_session=True
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def pid(self) -> int:
        """The program's id as this process sees it. In a box, it is the child of a wrapper."""
        if not self._forks:
            return self._child.pid
        return self.wait_for(psutil.Process(self._child.pid).children, "the program to start")[0].pid

    @property
    def returncode(self) -> int | None:
        return self._child.poll()

    @property
    def running(self) -> bool:
        return self.returncode is None

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait_for(self, probe: Callable[[], T], what: str, timeout: float = 60) -> T:
        """Like `waiting.wait_for`, but gives up as soon as the program ends."""

        def while_running() -> T:
            if not self.running:
                raise RuntimeError(
                    f"waited for {what}, but it ended with {self.returncode}:\n{tail(self.log)}"
                )
            return probe()

        return wait_for(while_running, what, timeout)

    def wait(self, timeout: float = 60) -> int:
        return self._child.wait(timeout)

    def signal(self, number: int) -> None:
        os.kill(self.pid, number)

    def freeze(self) -> None:
        """Stop it with its sockets open."""
        os.killpg(self._child.pid, signal.SIGSTOP)
        self.frozen = True

    def thaw(self) -> None:
        os.killpg(self._child.pid, signal.SIGCONT)
        self.frozen = False

    def terminate(self, timeout: float = 60) -> int:
        """SIGTERM; returns the exit status."""
        if self.running:
            self.signal(signal.SIGTERM)
        return self.wait(timeout)

    def kill(self) -> None:
        if self.running and self._forks:
            # Let the wrapper reap the program: a box can't end while a zombie of its own waits outside.
            with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
                for program in psutil.Process(self._child.pid).children():
                    program.kill()
                    self._child.send_signal(signal.SIGCONT)
                    self.wait(10)
        if self.running:
            os.killpg(self._child.pid, signal.SIGKILL)
        self.wait()

    def cpu_seconds(self) -> float:
        times = psutil.Process(self.pid).cpu_times()
        return times.user + times.system

    def thread_seconds(self) -> dict[int, float]:
        """Processor time by thread. The main thread, which runs a daemon's event loop, has the id `pid`."""
        return {one.id: one.user_time + one.system_time for one in psutil.Process(self.pid).threads()}

    def heap_bytes(self) -> int:
        """Resident anonymous memory, which leaves out mapped files and the page cache."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("RssAnon:")[1].split()[0]) * 1024

    def descriptors(self) -> int:
        return psutil.Process(self.pid).num_fds()
