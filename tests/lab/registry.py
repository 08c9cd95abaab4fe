"""Debian's docker-registry, and what its own log says that it served."""

from __future__ import annotations

import json
import re
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from tests.lab.client import Client, Response
from tests.lab.host import LOOPBACK, Host, endpoint
from tests.lab.images import Image
from tests.lab.needs import need_program
from tests.lab.waiting import wait_for

_ACCESS = re.compile(r'^(\S+) - \S+ \[.*?\] "(\w+) (\S+) [^"]*" (\d+) (\d+) "[^"]*" "([^"]*)"', re.MULTILINE)
_CONNECTION = re.compile(r'"http\.request\.remoteaddr":"([^"]+)"')
_ESTABLISHED = "01"


class Request(NamedTuple):
    client: str
    method: str
    path: str
    status: int
    size: int
    agent: str


@dataclass(frozen=True)
class Counts:
    blob_bytes: int
    blob_gets: int
    manifest_gets: int
    """Those answered with a manifest, which are the ones that spend a quota."""
    manifest_heads: int
    requests: int
    connections: int
    """How many carried a request, not how many were open at once."""


class Registry:
    """Daemons and containerd know it as `name`, which no DNS resolves, and reach it at `url`.

    With `logins` it wants Basic authentication. With `proxy_for`, a URL, it is a pull-through cache.
    """

    def __init__(
        self,
        folder: Path,
        host: Host = LOOPBACK,
        *,
        name: str = "registry.test",
        port: int | None = None,
        logins: Mapping[str, str] | None = None,
        proxy_for: str | None = None,
    ) -> None:
        need_program("docker-registry", *["htpasswd"] * bool(logins))
        self.folder, self.host, self.name = folder, host, name
        self.port = port or host.port(5000)
        self.address = endpoint(host.address, self.port)
        self.url = f"http://{self.address}"
        self._logins = dict(logins or {})
        self._proxy_for = proxy_for
        self._log = folder / "registry.log"
        self._counted_from = 0

    def __enter__(self) -> Self:
        self.start()
        self.reset_counts()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def upstreams(self) -> dict[str, str]:
        """For a Daemon."""
        return {self.name: self.url}

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        config = {
            "version": "0.1",
            "log": {"level": "info", "formatter": "json"},
            "storage": {"filesystem": {"rootdirectory": str(self.folder / "storage")}},
            "http": {"addr": self.address, "secret": "only signs upload state"},
        }
        if self._logins:
            self.set_logins(self._logins)
            config["auth"] = {"htpasswd": {"realm": self.name, "path": str(self.folder / "htpasswd")}}
        if self._proxy_for:
            config["proxy"] = {"remoteurl": self._proxy_for}
        (self.folder / "config.yml").write_text(json.dumps(config))
        self.process = self.host.spawn("docker-registry", "serve", self.folder / "config.yml", log=self._log)
        try:
            with self.client() as client:
                self.process.wait_for(lambda: client.request("GET", "/"), "the registry")
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """`start` brings it back with the same port and content."""
        self.process.kill()

    def set_logins(self, logins: Mapping[str, str]) -> None:
        """Replace the users and passwords of a registry that was made with some. Takes effect at once."""
        self._logins = dict(logins)
        entries = [
            LOOPBACK.run("htpasswd", "-niBC4", user, input=password).stdout
            for user, password in logins.items()
        ]
        (self.folder / "htpasswd").write_text("".join(entries))

    def client(self) -> Client:
        """Logged in, and on the registry's own host, where no link slows it."""
        return Client(self.url, login=next(iter(self._logins.items()), None), host=self.host)

    def push(self, name: str, image: Image) -> str:
        """Push as `repository:tag`, reset the counts, and return the reference with the registry's name."""
        repository, _, tag = name.partition(":")
        with self.client() as client:
            for blob in image.blobs:
                if isinstance(blob.source, Path) and not self._proxy_for:
                    self._link(repository, blob.digest, blob.source)
                if client.request("HEAD", f"/v2/{repository}/blobs/{blob.digest}").status == 200:
                    continue
                opened = _expect(202, client.request("POST", f"/v2/{repository}/blobs/uploads/"))
                upload = urlsplit(opened.headers["Location"])
                target = f"{upload.path}?{upload.query}&digest={blob.digest}"
                with blob.open() as content:
                    _expect(201, client.request("PUT", target, {"Content-Length": str(blob.size)}, content))
            headers = {"Content-Type": image.manifest.media_type}
            path = f"/v2/{repository}/manifests/{tag or 'latest'}"
            _expect(201, client.request("PUT", path, headers, image.manifest.data))
        self.reset_counts()
        return f"{self.name}/{repository}:{tag or 'latest'}"

    def _link(self, repository: str, digest: str, file: Path) -> None:
        """Put a file into the registry's storage without copying it, which a large layer would wait for."""
        root = self.folder / "storage" / "docker" / "registry" / "v2"
        algorithm, _, code = digest.partition(":")
        data = root / "blobs" / algorithm / code[:2] / code / "data"
        link = root / "repositories" / repository / "_layers" / algorithm / code / "link"
        for path in (data, link):
            path.parent.mkdir(parents=True, exist_ok=True)
        if not data.exists():
            data.symlink_to(file.resolve())
        link.write_text(digest)

    def reset_counts(self) -> None:
        self._counted_from = self._settled_size()

    def requests(self) -> list[Request]:
        """Since the last reset. A response is logged when it ends, so one to a frozen client is missing."""
        return _requests(self._new_log())

    def counts(self) -> Counts:
        log = self._new_log()
        requests = _requests(log)
        served = [request for request in requests if request.method == "GET" and request.status < 300]
        blobs = [request.size for request in served if "/blobs/" in request.path]
        return Counts(
            blob_bytes=sum(blobs),
            blob_gets=len(blobs),
            manifest_gets=sum("/manifests/" in request.path for request in served),
            manifest_heads=sum(one.method == "HEAD" and "/manifests/" in one.path for one in requests),
            requests=len(requests),
            connections=len(set(_CONNECTION.findall(log))),
        )

    def open_connections(self) -> int:
        """Right now, idle ones included."""
        return len(self._connections())

    def busiest_client(self) -> str:
        """The IPv4 address for which the most bytes are waiting to be sent."""
        row = max(self._connections(), key=lambda row: int(row[4].partition(":")[0], 16))
        return socket.inet_ntoa(int(row[2].partition(":")[0], 16).to_bytes(4, sys.byteorder))

    def _connections(self) -> list[list[str]]:
        """Rows of the kernel's table: number, local address, remote address, state, queues."""
        table = Path(f"/proc/{self.process.pid}/net/{'tcp6' if ':' in self.host.address else 'tcp'}")
        rows = (line.split() for line in table.read_text().splitlines()[1:])
        return [row for row in rows if row[1].endswith(f":{self.port:04X}") and row[3] == _ESTABLISHED]

    def _new_log(self) -> str:
        end = self._settled_size()
        return self._log.read_bytes()[self._counted_from : end].decode(errors="replace")

    def _settled_size(self) -> int:
        """A client has its last byte a moment before the line about it is written."""

        def settled() -> bool:
            before = self._log.stat().st_size
            time.sleep(0.15)
            return self._log.stat().st_size == before

        wait_for(settled, "the registry's log to settle", interval=0)
        return self._log.stat().st_size


def _requests(log: str) -> list[Request]:
    return [
        Request(client, method, path, int(status), int(size), agent)
        for client, method, path, status, size, agent in _ACCESS.findall(log)
    ]


def _expect(status: int, response: Response) -> Response:
    if response.status != status:
        raise RuntimeError(f"the registry answered a push with {response.status}: {response.body[:300]!r}")
    return response
