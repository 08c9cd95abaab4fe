"""Real daemons in front of several faulty registries.

Budgets and pauses are kept by registry, so tests that each use their own can share one cluster.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from p2pimg.cluster.budgets import route_of
from p2pimg.cluster.ranking import rank, slot_of
from p2pimg.demo.images import Image, make_image
from tests.lab.client import Pull
from tests.lab.daemon import Daemon, cluster
from tests.upstream.faulty import FaultyRegistry, in_thread

Login = tuple[str, str] | None

_seeds = itertools.count()


class Upstream(FaultyRegistry):
    name: str

    def publish(self, image: str, *sizes: int) -> Image:
        """A new image, which shares no blob with any other."""
        repository, _, tag = image.partition(":")
        return self.add(repository, tag, make_image(sizes, f"{self.name}/{next(_seeds)}"))

    def pull(self, daemon: Daemon, image: str, login: Login = None) -> Pull:
        with daemon.client(login, ns=self.name) as client:
            return client.pull(image)

    def pull_all(self, orders: Iterable[tuple[Daemon, str]], login: Login = None) -> list[Pull]:
        """All at once."""
        orders = list(orders)
        with ThreadPoolExecutor(len(orders)) as pool:
            return list(pool.map(lambda order: self.pull(*order, login), orders))

    def ask(self, daemon: Daemon, path: str, login: Login = None, method: str = "GET"):
        with daemon.client(login, ns=self.name) as client:
            return client.request(method, f"/v2/{path}")

    def resolve(self, daemon: Daemon, image: str, login: Login = None) -> str | int:
        """The digest, or the status of the refusal."""
        response = self.ask(daemon, image.replace(":", "/manifests/", 1), login, "HEAD")
        return response.headers["Docker-Content-Digest"] if response.status == 200 else response.status

    def statuses(self, daemon: Daemon, name: str, image: Image, login: Login = None) -> set[int]:
        """Of every way to ask for a part of `name:1`."""
        paths = ["manifests/1", f"manifests/{image.manifest.digest}", f"blobs/{image.layers[0].digest}"]
        return {self.ask(daemon, f"{name}/{p}", login, m).status for p in paths for m in ("HEAD", "GET")}

    @contextmanager
    def silenced(self, how: str) -> Iterator[None]:
        if how == "down":
            self.run(self.stop())
        self.faults.hang = how == "hanging"
        self.throttle(600 if how == "throttling" else 0, retry_after="1")
        try:
            yield
        finally:
            self.faults.hang = False
            self.throttle(0)
            if how == "down":
                self.run(self.start())


@dataclass
class Site:
    nodes: list[Daemon]
    registries: dict[str, Upstream]

    def __getitem__(self, name: str) -> Upstream:
        return self.registries[name]

    def total(self, metric: str, **labels: str) -> float:
        samples = (sample for node in self.nodes for sample in node.metrics().samples)
        return sum(s.value for s in samples if s.name == metric and labels.items() <= s.labels.items())

    def by_budget_rank(self, registry: Upstream) -> list[Daemon]:
        order = rank(slot_of(route_of(registry.name)), [node.peer_address for node in self.nodes])
        return sorted(self.nodes, key=lambda node: order.index(node.peer_address))

    def start(self) -> None:
        for node in self.nodes:
            node.start(wait=False)
        for node in self.nodes:
            node.wait_ready()
        for node in self.nodes:
            node.wait_for_peers(len(node.peers))


@contextmanager
def open_site(
    nodes: int, folder: Path, registries: Mapping[str, str], options: str = "", **more
) -> Iterator[Site]:
    """`registries` maps NAME, for NAME.test, to its kind of login. No daemon may log an error."""
    with ExitStack() as stack:
        running = {}
        for name, auth in registries.items():
            running[name], run = stack.enter_context(in_thread(Upstream(auth=auth)))
            running[name].name, running[name].run = f"{name}.test", run
        urls = {registry.name: registry.url for registry in running.values()}
        daemons = stack.enter_context(cluster(nodes, folder, urls, options=options.split(), **more))
        yield Site(daemons, running)
        logs = [daemon.log.read_text() for daemon in daemons if daemon.log.exists()]
        errors = [line for log in logs for line in log.splitlines() if '"level": "error"' in line]
        assert not errors, errors
