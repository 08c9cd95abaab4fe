"""Many clients, each in a process of its own, that start at the same instant."""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Protocol, Self

from tests.lab import client
from tests.lab.client import Pull
from tests.lab.host import Host


class Source(Protocol):
    """Where a client runs and what it pulls from. A Daemon is one."""

    host: Host
    url: str


class Direct:
    """A host that pulls straight from a registry."""

    def __init__(self, host: Host, url: str) -> None:
        self.host, self.url = host, url


class Pulls:
    """Entering starts the processes, `start` lets them go, and `wait` collects a Pull from each.

    With `hashing`, only that many clients, counted from the last, check digests. The others check lengths.
    """

    def __init__(
        self,
        sources: Iterable[Source],
        image: str,
        *,
        ns: str | None = "registry.test",
        login: tuple[str, str] | None = None,
        timeout: float = 120,
        hashing: int | None = None,
    ) -> None:
        self._sources = list(sources)
        self._first_hashing = 0 if hashing is None else len(self._sources) - hashing
        self._order = {"image": image, "ns": ns, "login": login, "timeout": timeout}
        self._timeout = timeout
        self._clients: list[subprocess.Popen[str]] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for index, source in enumerate(self._sources):
                order = json.dumps(
                    {"url": source.url, "hashing": index >= self._first_hashing, **self._order}
                )
                with source.host.entered():
                    process = subprocess.Popen(
                        [sys.executable, "-I", "-S", client.__file__, order],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        text=True,
                        # Linux may share the processors out by session. In this one, all clients together
                        # would get as much as a single daemon.
                        start_new_session=True,
                    )
                self._clients.append(stack.enter_context(process))
                stack.callback(process.kill)
            for process in self._clients:
                if process.stdout.readline() != "ready\n":
                    raise RuntimeError("a client failed to start")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self) -> None:
        self.started = time.monotonic() + 0.05
        for process in self._clients:
            print(self.started, file=process.stdin, flush=True)

    def run(self) -> list[Pull]:
        self.start()
        return self.wait()

    @property
    def done(self) -> bool:
        return all(process.poll() is not None for process in self._clients)

    def wait(self, only: Iterable[Source] | None = None) -> list[Pull]:
        """In the order of the sources. A failed or overdue pull has `error` set; nothing is raised."""
        clients = self._clients if only is None else [self._clients[self._sources.index(one)] for one in only]
        return [self._result(process) for process in clients]

    def _result(self, process: subprocess.Popen[str]) -> Pull:
        try:
            output, _ = process.communicate(timeout=max(1, self.started + self._timeout - time.monotonic()))
        except subprocess.TimeoutExpired:
            return Pull(self._timeout, error=f"not finished after {self._timeout:g} s")
        if process.returncode:
            return Pull(time.monotonic() - self.started, error=f"the client ended with {process.returncode}")
        return Pull(**json.loads(output))


def pull_together(
    sources: Iterable[Source],
    image: str,
    *,
    ns: str | None = "registry.test",
    login: tuple[str, str] | None = None,
    timeout: float = 120,
) -> list[Pull]:
    """Pull everywhere at once, and raise unless every pull succeeds."""
    with Pulls(sources, image, ns=ns, login=login, timeout=timeout) as pulls:
        pulls.start()
        results = pulls.wait()
    if errors := [f"client {index}: {pull.error}" for index, pull in enumerate(results) if pull.error]:
        raise client.PullError("\n".join(errors))
    return results
