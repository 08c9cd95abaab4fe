"""A machine for containerd, dockerd or kubelet: a network host with its own mounts, processes and cgroups.

/etc, /opt, /run, /var/lib and /var/log are the box's own, and the machine's sysctls are read-only in it.
All other paths are the machine's. Leaving the `with` block ends every process in the box.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Self

from tests.lab import cgroups
from tests.lab.host import Host, Word, environment
from tests.lab.needs import need_program, need_root
from tests.lab.network import Namespace
from tests.lab.process import Process

_NAMESPACES = ("--mount", "--uts", "--ipc", "--pid", "--cgroup")


class Box(Host):
    forks = True

    def __init__(self, host: Namespace, folder: Path) -> None:
        need_root()
        need_program("unshare", "nsenter", "tini")
        self.host = host
        self.folder = folder.resolve()
        self.name, self.address, self.address6 = host.name, host.address, host.address6

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.group = cgroups.Group()
            stack.callback(self.group.remove)
            init = [sys.executable, "-I", Path(__file__).with_name("box_init.py"), self.folder, self.name]
            unshare = self.host.wrap(["unshare", *_NAMESPACES, "--kill-child", *init, *self.group.folders])
            first = Process(
                self.group.joining() + unshare, self.folder / "init.log", environment(), forks=True
            )
            stack.enter_context(first)
            self.pid = first.pid
            first.wait_for(self.path("/run/box-ready").exists, f"box {self.name}")
            if cgroups.UNIFIED:
                self._delegate_controllers()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def wrap(self, argv: Sequence[Word]) -> list[str]:
        enter = super().wrap(["nsenter", "--target", self.pid, "--net", *_NAMESPACES, *argv])
        return self.group.joining("init" if cgroups.UNIFIED else "") + enter

    def entered(self) -> AbstractContextManager[object]:
        return self.host.entered()

    def port(self, usual: int, count: int = 1) -> int:
        return usual

    def path(self, inside: str | Path) -> Path:
        """How this process reaches a file or socket of the box."""
        return Path(f"/proc/{self.pid}/root") / str(inside).lstrip("/")

    def write(self, inside: str | Path, text: str) -> None:
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)

    def add_names(self, address: str, *names: str) -> None:
        with self.path("/etc/hosts").open("a") as hosts:
            hosts.write(f"{address} {' '.join(names)}\n")

    def _delegate_controllers(self) -> None:
        [folder] = self.group.folders.values()
        for pid in (folder / "cgroup.procs").read_text().split():
            (folder / "init/cgroup.procs").write_text(pid)
        for controller in (folder / "cgroup.controllers").read_text().split():
            (folder / "cgroup.subtree_control").write_text(f"+{controller}")
