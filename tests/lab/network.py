"""Hosts in network namespaces, joined by a bridge that is itself in a namespace. There is no route out.

Rates are in Mbit/s. Shape only a host's own link; keep the sum over all hosts under about 200 Mbit/s
for each core, or the processor is what gets measured.
"""

from __future__ import annotations

import ctypes
import ipaddress
import itertools
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from tests.lab.host import LOOPBACK, Host, Word
from tests.lab.needs import need_program, need_root
from tests.lab.waiting import wait_for

_IPV4 = ipaddress.ip_network("10.77.0.0/16")
_IPV6 = ipaddress.ip_network("fd77::/64")
_CLONE_NEWNET = 0x40000000
_QUEUE_MS = 50
_libc = ctypes.CDLL(None, use_errno=True)


class Traffic(NamedTuple):
    """Bytes on a link, with packet headers."""

    sent: int
    received: int

    def since(self, earlier: Traffic) -> Traffic:
        return Traffic(self.sent - earlier.sent, self.received - earlier.received)


def _join(namespace: int) -> None:
    if _libc.setns(namespace, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "can't enter a network namespace")


def _bucket(device: str, mbit: float | None) -> str:
    if mbit is None:
        return f"qdisc replace dev {device} root handle 2: pfifo limit 10000"
    burst = max(32 << 10, int(mbit * 1e6 / 8 * 0.004))
    shape = f"rate {int(mbit * 1e6)}bit burst {burst} latency {_QUEUE_MS}ms"
    return f"qdisc replace dev {device} root handle 1: tbf {shape}"


class Namespace(Host):
    """A host with a network stack of its own."""

    def __init__(self, name: str, namespace: str, number: int, ipv4: bool, ipv6: bool) -> None:
        self.name = name
        self.namespace = namespace
        self.address6 = str(_IPV6[number]) if ipv6 else None
        self.address = str(_IPV4[number] if ipv4 else _IPV6[number])
        self._prefixes = [f"{_IPV4[number]}/16"] * ipv4 + [f"{_IPV6[number]}/64 nodad"] * ipv6

    def wrap(self, argv: Sequence[Word]) -> list[str]:
        return super().wrap(["nsenter", f"--net=/run/netns/{self.namespace}", *argv])

    @contextmanager
    def entered(self) -> Iterator[None]:
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.namespace}") as here:
            _join(here.fileno())
            try:
                yield
            finally:
                _join(home.fileno())

    def port(self, usual: int, count: int = 1) -> int:
        return usual

    def batch(self, program: str, *commands: str) -> None:
        """Run `ip` or `tc` commands, all in one process."""
        self.run(program, "-batch", "-", input="\n".join(commands) + "\n")

    def bring_up(self, device: str) -> None:
        addresses = (f"address add {prefix} dev {device}" for prefix in self._prefixes)
        self.batch("ip", "link set lo up", *addresses, f"link set {device} up")

    def traffic(self, device: str = "eth0") -> Traffic:
        with self.entered():
            table = Path("/proc/thread-self/net/dev").read_text()
        rows = {row[0]: row for line in table.splitlines() if (row := line.replace(":", " ").split())}
        return Traffic(sent=int(rows[device][9]), received=int(rows[device][1]))


class Node(Namespace):
    """A host with one link, `eth0`, to the network's bridge."""

    def plug(self, hub: Namespace, socket: str, bridge: str) -> None:
        self._hub, self._socket, self._bridge = hub, socket, bridge
        hub.batch(
            "ip",
            f"link add {socket} type veth peer name eth0 netns {self.namespace}",
            f"link set {socket} master {bridge} up",
        )
        self.bring_up("eth0")

    def shape(self, up: float | None, down: float | None) -> None:
        """Set both rates, at any time. None lifts the limit."""
        self.batch("tc", _bucket("eth0", up))
        self._hub.batch("tc", _bucket(self._socket, down))

    @contextmanager
    def delayed(self, milliseconds: float) -> Iterator[None]:
        """Delay every packet by this much in each direction, within the block.

        The packets pass through two programs of the vde project, since some kernels have no netem. That
        costs processor time for each packet, so keep delayed links to about 100 Mbit/s in all.
        """
        need_program("vde_switch", "wirefilter")
        hub, direct = self._hub, self._bridge
        detour, near, far = (f"{self._socket}{suffix}" for suffix in ("-br", "-near", "-far"))
        hub.batch(
            "ip",
            f"link add {detour} up type bridge mcast_snooping 0",
            *(f"tuntap add dev {tap} mode tap" for tap in (near, far)),
            f"link set {near} master {detour} txqueuelen 10000 up",
            f"link set {far} master {direct} txqueuelen 10000 up",
        )
        with ExitStack() as stack:
            stack.callback(hub.batch, "ip", *(f"link delete {device}" for device in (detour, near, far)))
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lab-vde-")))
            for command, device in (
                (f"vde_switch --hub --tap {near} --sock {folder}/switch", near),
                (f"wirefilter -v {folder}/switch:tap://{far} -d {milliseconds}", far),
            ):
                # Both programs stop at the end of their input, so they get one that never ends.
                script = f"mkfifo {folder}/{device} && exec {command} <>{folder}/{device}"
                stack.enter_context(hub.spawn("sh", "-c", script, log=folder / "vde.log"))
                wait_for((folder / "switch" / "ctl").exists, "vde_switch to listen")
                wait_for(lambda tap=device: "LOWER_UP" in hub.run("ip", "link", "show", tap).stdout, device)
            stack.callback(self._move, direct)
            self._move(detour)
            yield

    def _move(self, bridge: str) -> None:
        self._bridge = bridge
        self._hub.batch("ip", f"link set {self._socket} master {bridge}")

    def cut(self) -> None:
        """Lose every packet, without telling either end."""
        self._hub.batch("ip", f"link set {self._socket} nomaster")

    def drop(self, match: str) -> None:
        """Lose the incoming packets that an nftables expression matches, such as `tcp dport 5052`."""
        need_program("nft")
        chain = f"chain incoming {{ type filter hook input priority 0; {match} drop; }}"
        self.run("nft", "-f", "-", input=f"table inet lab {{\n{chain}\n}}\n")
        self._filtered = True

    _filtered = False

    def heal(self) -> None:
        """Undo `cut` and `drop`."""
        self._hub.batch("ip", f"link set {self._socket} master {self._bridge}")
        if self._filtered:
            self.run("nft", "delete table inet lab")
            self._filtered = False


class Network:
    """`hub` has an address too, and no limit on its rate. Any number of networks can exist at once."""

    def __init__(self, *, ipv4: bool = True, ipv6: bool = False) -> None:
        need_root()
        need_program("ip", "tc", "nsenter")
        self.nodes: list[Node] = []
        self._families = (ipv4, ipv6)
        self._prefix = f"lab-{os.getpid()}-{secrets.token_hex(2)}"
        self._numbers = itertools.count(11)
        self._namespaces: list[str] = []
        self._zones: dict[str, str] = {}
        self.hub = Namespace("hub", f"{self._prefix}-hub", 1, ipv4, ipv6)

    def __enter__(self) -> Self:
        try:
            self._create(self.hub)
            self.hub.batch("ip", "link add core type bridge mcast_snooping 0")
            # A bridge otherwise takes the lowest address among its ports, which changes as hosts come and go.
            self.hub.batch("ip", "link set core address 02:00:00:00:00:01")
            self.hub.bring_up("core")
            self._switch_off_firewall()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        commands = "".join(f"netns delete {name}\n" for name in self._namespaces)
        LOOPBACK.run("ip", "-force", "-batch", "-", input=commands)

    def add(
        self,
        name: str | None = None,
        *,
        rate: float | None = None,
        up: float | None = None,
        down: float | None = None,
        zone: str | None = None,
    ) -> Node:
        """A new host. `rate` stands for both `up` and `down`."""
        number = next(self._numbers)
        name = name or f"node{number - 10}"
        node = Node(name, f"{self._prefix}-{name}", number, *self._families)
        self._create(node)
        node.plug(self.hub, f"port{number}", self._zone_bridge(zone) if zone else "core")
        if rate or up or down:
            node.shape(up or rate, down or rate)
        self.nodes.append(node)
        return node

    def partition(self, *sides: Iterable[Node]) -> None:
        """Hosts on different sides can't reach each other. Hosts on no side still reach all."""
        groups = [list(side) for side in sides]
        for group in groups:
            others = [node for other in groups if other is not group for node in other]
            addresses = {address for node in others for address in (node.address, node.address6) if address}
            for family, is_six in (("ip", False), ("ip6", True)):
                if listed := ", ".join(address for address in addresses if (":" in address) == is_six):
                    for node in group:
                        node.drop(f"{family} saddr {{ {listed} }}")

    def heal(self) -> None:
        for node in self.nodes:
            node.heal()

    def zone_traffic(self, zone: str) -> Traffic:
        """What has left and entered a zone."""
        return self.hub.traffic(f"{self._zones[zone]}-out")

    def _switch_off_firewall(self) -> None:
        """With br_netfilter loaded, the bridge would spend processor time on every packet."""
        with self.hub.entered():
            for setting in Path("/proc/sys/net/bridge").glob("bridge-nf-call-*"):
                setting.write_text("0")

    def _zone_bridge(self, zone: str) -> str:
        if zone not in self._zones:
            bridge = self._zones[zone] = f"zone{len(self._zones)}"
            self.hub.batch(
                "ip",
                f"link add {bridge} up type bridge mcast_snooping 0",
                f"link add {bridge}-out type veth peer name {bridge}-in",
                f"link set {bridge}-out master {bridge} up",
                f"link set {bridge}-in master core up",
            )
        return self._zones[zone]

    def _create(self, host: Namespace) -> None:
        LOOPBACK.run("ip", "netns", "add", host.namespace)
        self._namespaces.append(host.namespace)
