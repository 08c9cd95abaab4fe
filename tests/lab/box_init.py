"""The first process of a box: makes the new namespaces look like a machine, then becomes its init.

Run as a script by box.py, with the box's folder, its host name and its cgroup hierarchies as arguments.
"""

import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path

# kubelet writes these machine-wide settings unless they already have its values, so it is shown copies.
KUBELET_SYSCTLS = {"vm/overcommit_memory": 1, "kernel/panic": 10, "kernel/panic_on_oops": 1}


def mount(*arguments: object) -> None:
    subprocess.run(["mount", "--no-mtab", *map(str, arguments)], check=True)


def made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def mount_cgroups(hierarchies: list[str]) -> None:
    root = Path("/sys/fs/cgroup")
    if hierarchies == [""]:
        mount("-t", "cgroup2", "cgroup2", root)
        # v2 hands controllers down only from a group that has no processes of its own.
        leaf = made(root / "init")
        (leaf / "cgroup.procs").write_text("1")
        return
    mount("-t", "tmpfs", "tmpfs", root)
    for controllers in filter(None, hierarchies):
        folder = made(root / controllers.removeprefix("name="))
        mount(
            "-t",
            "cgroup",
            "-o",
            f"none,{controllers}" if "=" in controllers else controllers,
            "cgroup",
            folder,
        )
        if "," in controllers:
            for controller in controllers.split(","):
                (root / controller).symlink_to(folder.name)


def protect_sysctls(folder: Path) -> None:
    mount("--bind", "/proc/sys", "/proc/sys")
    mount("--bind", "/proc/sys/net", "/proc/sys/net")  # these belong to the network namespace
    mount("-o", "remount,bind,ro", "/proc/sys")
    for name, value in KUBELET_SYSCTLS.items():
        copy = made(folder / "sysctl") / Path(name).name
        copy.write_text(f"{value}\n")
        mount("--bind", copy, f"/proc/sys/{name}")


def main(folder: Path, name: str, hierarchies: list[str]) -> None:
    if os.getpid() != 1:
        sys.exit("box_init.py changes mounts, and runs only as the first process of a new box")
    socket.sethostname(name)
    mount("-t", "proc", "proc", "/proc")
    subprocess.run(["umount", "--no-mtab", "--lazy", "/sys"], check=True)
    mount("-t", "sysfs", "sysfs", "/sys")
    mount("-o", "remount,bind,ro", "/sys")
    mount_cgroups(hierarchies)
    protect_sysctls(folder)
    mount("-t", "tmpfs", "tmpfs", "/run")
    mount("--bind", made(folder / "var/lib"), "/var/lib")
    mount("--bind", made(folder / "var/log"), "/var/log")
    # Layered, not replaced: containerd writes to /opt, and Python may be installed there.
    for top in ("etc", "opt"):
        layers = f"lowerdir=/{top},upperdir={made(folder / top)},workdir={made(folder / 'work' / top)}"
        mount("-t", "overlay", "-o", layers, "overlay", f"/{top}")
    own_files = {
        "hosts": f"127.0.0.1 localhost {name}\n::1 localhost\n",
        "resolv.conf": "nameserver 127.0.0.1\n",
        "machine-id": f"{uuid.uuid4().hex}\n",
    }
    for file, text in own_files.items():
        Path("/etc", file).unlink(missing_ok=True)
        Path("/etc", file).write_text(text)
    mount("--make-rshared", "/")  # for kubelet; unshare has already cut the ties to the machine's mounts
    Path("/run/box-ready").touch()
    os.execvp("tini", ["tini", "--", "sleep", "infinity"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
