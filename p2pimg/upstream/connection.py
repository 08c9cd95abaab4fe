"""One socket to one origin. aiohttp speaks HTTP on it; when it opens and closes is decided here."""

import asyncio
import base64
import os
import socket
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from aiohttp.abc import ResolveResult
from aiohttp.connector import Connection as Checkout
from yarl import URL

from p2pimg import __version__
from p2pimg.upstream.endpoints import Origin
from p2pimg.upstream.guard import Local, check_address

SETTLE_SECONDS = 0.03  # for the other end to notice a close, before the next socket takes its place
# aiohttp stops reading the socket at twice this. Joining larger reads costs more CPU than it saves.
READ_BUFFER = 256 << 10
_UNACKNOWLEDGED_MS = 10_000

NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError)


@dataclass(frozen=True, slots=True)
class Route:
    """Requests with equal routes may share a connection."""

    origin: Origin
    permitted: frozenset[Local]
    tls: ssl.SSLContext | None
    proxy: URL | None = field(repr=False)
    last_address_first: bool


def basic(username: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{username}:{password}".encode(errors="surrogateescape")).decode()


def describe(error: BaseException) -> str:
    """The cause of a network error. aiohttp's own messages can hold the URL, so they are not used."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "unknown reason")
        return f"its certificate is not trusted ({reason}): see --certs-dir"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name does not resolve"
    for cause in (error, error.__cause__):
        if isinstance(cause, ssl.SSLError) and (reason := getattr(cause, "reason", None)):
            return f"TLS failed ({reason})"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError):
        at_proxy = " at the proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
        return os.strerror(error.errno).lower() + at_proxy
    if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError):
        return "the connection was cut"
    return f"the answer is not HTTP ({type(error).__name__})"


class GuardedResolver(aiohttp.ThreadedResolver):
    """Checks the very addresses that get dialled, so a name can't change between check and use."""

    def __init__(self, route: Route) -> None:
        super().__init__()
        self._route = route

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        results = await super().resolve(host, port, family)
        if self._route.proxy is None:  # otherwise `host` is the proxy, which the operator chose
            for result in results:
                check_address(host, result["host"], self._route.permitted)
        return results[::-1] if self._route.last_address_first else results


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A response may be long in coming, but a request that is not even acknowledged has met a dead path."""
    made = socket.socket(*address[:3])
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)
    return made


class _Connector(aiohttp.TCPConnector):
    transport: asyncio.Transport | None = None

    async def connect(self, *args: Any, **kwargs: Any) -> Checkout:
        checkout = await super().connect(*args, **kwargs)
        self.transport = checkout.transport
        return checkout


class Connection:
    def __init__(self, route: Route) -> None:
        self.route = route
        self._is_cut = False
        self._connector = _Connector(
            limit=1,
            resolver=GuardedResolver(route),
            use_dns_cache=False,
            happy_eyeballs_delay=None,  # a race would open two sockets on one permit
            keepalive_timeout=300,
            socket_factory=_socket,
            ssl=route.tls or True,
        )
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=READ_BUFFER,
            max_line_size=1 << 16,  # signed URLs are long
            max_field_size=1 << 16,
            headers={"User-Agent": f"p2pimg/{__version__}", "Accept-Encoding": "identity"},
        )

    @property
    def is_open(self) -> bool:
        transport = self._connector.transport
        return not self._is_cut and transport is not None and not transport.is_closing()

    async def send(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None, connect_seconds: float
    ) -> aiohttp.ClientResponse:
        return await self._session.request(
            method,
            url,
            headers=headers,
            data=body,
            allow_redirects=False,
            proxy=self.route.proxy,
            timeout=aiohttp.ClientTimeout(connect=connect_seconds),
        )

    def cut(self) -> None:
        """Close the socket now. A polite TLS shutdown could hold it open for many seconds."""
        if not self._is_cut:
            self._is_cut = True
            if self._connector.transport is not None:
                self._connector.transport.abort()

    async def close(self) -> None:
        self.cut()
        await self._session.close()
        await asyncio.sleep(SETTLE_SECONDS)
