"""A light client that asks for an image the way containerd does, checks it, and keeps nothing.

It resumes a body that ends early with a Range request, and fails on a reset or a wrong byte. Unlike
containerd it never falls back to the registry, so that every failure of a mirror shows.

Only the standard library is used: pulls.py runs dozens of these as scripts, with `python -I -S`.
"""

from __future__ import annotations

import base64
import hashlib
import http.client
import json
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from typing import Any, NamedTuple, Self
from urllib.parse import urlencode, urlsplit

ACCEPT = (
    "application/vnd.docker.distribution.manifest.v2+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, */*"
)
LAYERS_AT_ONCE = 3
FRUITLESS_RESUMES = 3


class PullError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class WrongBytes(PullError):
    pass


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Pull(NamedTuple):
    seconds: float
    digest: str = ""
    size: int = 0
    """Blob bytes received and checked."""
    resumes: int = 0
    finished: Mapping[str, float] = {}
    """Seconds from the start until the manifest, and each blob by digest, was complete."""
    error: str | None = None


class Client:
    """For the mirror or registry at `url`, as reached from `host`. `ns` names the registry to a mirror.

    With `hashing=False` it checks only the length of a blob, which leaves the processors to a benchmark.
    """

    def __init__(
        self,
        url: str,
        ns: str | None = None,
        login: tuple[str, str] | None = None,
        *,
        host: Any = None,
        timeout: float = 120,
        hashing: bool = True,
    ) -> None:
        self._hashing = hashing
        self.received = 0
        self.resumes = 0
        self._server = urlsplit(url).netloc
        self._query = f"?{urlencode({'ns': ns})}" if ns else ""
        self._login = login
        self._entered = host.entered if host else nullcontext
        self._timeout = timeout
        self._authorization: dict[str, str] = {}
        self._idle: list[http.client.HTTPConnection] = []
        self._counting = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._idle:
            self._idle.pop().close()

    def request(
        self, method: str, path: str, headers: Mapping[str, str] | None = None, body: Any = None
    ) -> Response:
        """Any request, sent as it is apart from `ns` and the answer to a challenge."""
        with self._open(method, path, headers or {}, body) as response:
            return Response(response.status, response.headers, response.read())

    def resolve(self, repository: str, tag: str) -> str:
        response = self.request("HEAD", f"/v2/{repository}/manifests/{tag}", {"Accept": ACCEPT})
        if response.status != 200:
            raise PullError(f"HEAD {repository}:{tag} gave {response.status}", response.status)
        return response.headers["Docker-Content-Digest"]

    def manifest(self, repository: str, digest: str) -> dict[str, Any]:
        status, _, body = self.request("GET", f"/v2/{repository}/manifests/{digest}", {"Accept": ACCEPT})
        if status != 200:
            raise PullError(f"GET manifest {digest} gave {status}: {body[:300]!r}", status)
        algorithm, _, expected = digest.partition(":")
        if hashlib.new(algorithm, body).hexdigest() != expected:
            raise WrongBytes(f"manifest {digest} has another digest")
        return json.loads(body)

    def blob(
        self, repository: str, digest: str, size: int, sink: Callable[[memoryview], object] | None = None
    ) -> None:
        """Read and check a blob. `sink` sees its bytes as they come."""
        algorithm, _, expected = digest.partition(":")
        hasher = hashlib.new(algorithm)
        buffer = memoryview(bytearray(256 << 10))
        offset = fruitless = 0
        while True:
            before = offset
            headers = {"Range": f"bytes={offset}-"} if offset else {}
            with self._open("GET", f"/v2/{repository}/blobs/{digest}", headers) as response:
                if response.status != (206 if offset else 200):
                    problem = f"GET blob {digest} from byte {offset} gave {response.status}"
                    raise PullError(f"{problem}: {response.read(300)!r}", response.status)
                while count := response.readinto(buffer):
                    if self._hashing:
                        hasher.update(buffer[:count])
                    offset += count
                    with self._counting:
                        self.received += count
                    if sink:
                        sink(buffer[:count])
            if offset >= size:
                break
            fruitless = 0 if offset > before else fruitless + 1
            if fruitless > FRUITLESS_RESUMES:
                raise PullError(f"blob {digest} keeps ending at byte {offset} of {size}")
            with self._counting:
                self.resumes += 1
        if hasher.hexdigest() != expected if self._hashing else offset != size:
            raise WrongBytes(f"blob {digest} has another digest")

    def pull(self, image: str) -> Pull:
        """Pull `repository:tag` or `repository@digest`; of an index, its first entry."""
        start, received, resumes = time.monotonic(), self.received, self.resumes
        repository, _, reference = image.partition("@" if "@" in image else ":")
        digest = self.resolve(repository, reference or "latest")
        manifest = self.manifest(repository, digest)
        if "manifests" in manifest:
            manifest = self.manifest(repository, manifest["manifests"][0]["digest"])
        finished = {"manifest": time.monotonic() - start}

        def fetch(entry: Mapping[str, Any]) -> None:
            self.blob(repository, entry["digest"], entry["size"])
            finished[entry["digest"]] = time.monotonic() - start

        fetch(manifest["config"])
        with ThreadPoolExecutor(LAYERS_AT_ONCE) as pool:
            list(pool.map(fetch, manifest["layers"]))
        return Pull(
            time.monotonic() - start, digest, self.received - received, self.resumes - resumes, finished
        )

    @contextmanager
    def _open(
        self, method: str, path: str, headers: Mapping[str, str], body: Any = None
    ) -> Iterator[http.client.HTTPResponse]:
        target = path + self._query if path.startswith("/v2/") and "?" not in path else path
        with self._exchange(method, target, {**self._authorization, **headers}, body) as response:
            challenge = response.headers.get("WWW-Authenticate", "")
            if response.status != 401 or "Authorization" in headers or not self._answer(challenge, path):
                yield response
                return
            response.read()
        with self._exchange(method, target, {**self._authorization, **headers}, body) as response:
            yield response

    @contextmanager
    def _exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: Any = None
    ) -> Iterator[http.client.HTTPResponse]:
        while True:
            try:
                connection, reused = self._idle.pop(), True
            except IndexError:
                connection = http.client.HTTPConnection(
                    self._server, timeout=self._timeout, blocksize=1 << 20
                )
                reused = False
            try:
                if not reused:
                    with self._entered():
                        connection.connect()
                connection.request(method, target, body, headers)
                response = connection.getresponse()
                break
            except BaseException as error:
                connection.close()
                # The server may have closed an idle connection; Go's client retries that too.
                if not (reused and isinstance(error, ConnectionError)):
                    raise
        reusable = False
        try:
            with closing(response):
                yield response
                reusable = response.isclosed() and not response.length and not response.will_close
        finally:
            if reusable:
                self._idle.append(connection)
            else:
                connection.close()

    def _answer(self, challenge: str, path: str) -> bool:
        basic = {}
        if self._login:
            basic["Authorization"] = f"Basic {base64.b64encode(':'.join(self._login).encode()).decode()}"
        if not challenge.lower().startswith("bearer "):
            self._authorization = basic
            return bool(basic)
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = urlsplit(fields.pop("realm"))
        if realm.netloc != self._server:
            raise PullError(f"the challenge sends the client to {realm.netloc}, away from {self._server}")
        if named := re.match(r"/v2/(.+)/(manifests|blobs|tags|referrers)/", path):
            fields.setdefault("scope", f"repository:{named[1]}:pull")
        asked = urlencode({name: fields[name] for name in ("service", "scope") if name in fields})
        target = f"{realm.path}?{'&'.join(filter(None, (realm.query, asked)))}"
        with self._exchange("GET", target, basic) as response:
            body = response.read()
        if response.status != 200:
            return False
        grant = json.loads(body)
        self._authorization = {"Authorization": f"Bearer {grant.get('token') or grant['access_token']}"}
        return True


def main() -> None:
    """Take an order as JSON, say "ready", read a start time on the monotonic clock, and print the Pull."""
    order = json.loads(sys.argv[1])
    image = order.pop("image")
    print("ready", flush=True)
    start = float(sys.stdin.readline())
    time.sleep(max(0, start - time.monotonic()))
    with Client(**order) as client:
        try:
            # Counted from the agreed start, so that waiting for a processor is not hidden.
            result = client.pull(image)._replace(seconds=time.monotonic() - start)
        except (PullError, OSError, http.client.HTTPException) as error:
            failure = f"{type(error).__name__}: {error}"
            result = Pull(time.monotonic() - start, "", client.received, client.resumes, error=failure)
    print(json.dumps(result._asdict()))


if __name__ == "__main__":
    main()
