"""This node's links to other nodes, and theirs to it."""

import asyncio
import inspect
import logging
import os
import secrets
import ssl
import time
from collections.abc import AsyncIterator, Callable, Container
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
from aiohttp import web

from p2pimg import __version__
from p2pimg.cluster import wire
from p2pimg.cluster.keys import Keys
from p2pimg.cluster.link import REST, TICK, Answerer, Handlers, Link, Socket
from p2pimg.cluster.wire import Call, Hello, Unreachable
from p2pimg.oci.address import Address
from p2pimg.oci.beat import until_beat
from p2pimg.oci.errors import Error, NotFound, Unavailable

log = logging.getLogger(__name__)

R = TypeVar("R")

UNPLACED = "self"  # this node's address until a connection shows what others see
_DIAL_DEADLINE = 8
_DIAL_PATIENCE = 4  # ticks after which a peer that is still being dialled is passed over
_IDLE_TICKS = 120
_DOWN_FOR = 5.0
_MAX_LINKS = 4096
_MAX_CALLERS = 20_000


class Network:
    def __init__(self, keys: Keys, port: int, address: Address | None) -> None:
        self.keys = keys
        self.address = str(address) if address else UNPLACED
        self.boot = secrets.token_hex(8)
        self.handlers = Handlers()
        self.app = web.Application(client_max_size=1024)
        self.app.router.add_get(wire.LINK_PATH, self._accept)
        self.links: dict[str, Link] = {}
        self.down: dict[str, tuple[float, str]] = {}  # address: when, and why
        self.own = {self.address, UNPLACED}  # every address that leads here
        self.listed: Container[
            str
        ] = ()  # addresses that are dialled again, and so stay down until they answer
        self.keep: Container[str] = ()  # those whose links stay open
        self.on_change: list[Callable[[], None]] = []
        self._port, self._given = port, address is not None
        self._dialling: dict[str, int] = {}
        self._tasks: dict[Link, asyncio.Task[None]] = {}
        self._callers: set[asyncio.Task[Any]] = set()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=5),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=1 << 19,
        )

    def server_context(self) -> ssl.SSLContext:
        """Follows `rekey`, so that a rotation needs no restart."""

        def use_current(connection: Any, name: str | None, context: object) -> None:
            connection.context = self.keys.server

        self.keys.server.sni_callback = use_current
        return self.keys.server

    def rekey(self, keys: Keys) -> None:
        withdrawn = self.keys.trusted - keys.trusted
        self.keys = keys
        if withdrawn:  # whoever connected with that key must prove itself again
            for task in (*self._callers, *self._tasks.values()):
                task.cancel()

    def is_down(self, address: str) -> bool:
        return address in self.down

    def boot_of(self, address: str) -> str | None:
        if address in self.own:
            return self.boot
        link = self.links.get(address)
        return link.hello.boot if link and link.hello and not link.failure else None

    async def ask(self, address: str, call: Call[R], timeout: float = 10) -> R:
        """Raises Unreachable within about 4 s if the peer is dead or frozen, whatever the timeout."""
        try:
            async with asyncio.timeout(timeout):
                if address in self.down:
                    raise Unreachable(f"peer {address}: {self.down[address][1]}")
                if address not in self.own:
                    try:
                        return await self.dial(address).ask(call)
                    except Unreachable:
                        if address not in self.own:  # else the dial has just shown that it is this node
                            raise
                result = self.handlers.start(call, self.address)
                answer: R = await result if inspect.isawaitable(result) else result
                return answer
        except TimeoutError:
            raise Unreachable(f"peer {address}: no answer within {timeout:g} s") from None

    def tell(self, address: str, call: Call[Any], *, can_wait: bool = False) -> None:
        """Best effort. Only for calls whose handlers do not wait."""
        if address in self.own:
            self.handlers.start(call, self.address)
        elif address not in self.down:
            self.dial(address).tell(call, can_wait=can_wait)

    @asynccontextmanager
    async def get(self, address: str, path: str, silence: float = 5) -> AsyncIterator[aiohttp.StreamReader]:
        """Bulk bytes, on a connection of their own so that calls don't queue behind them."""
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=4, connect=_DIAL_DEADLINE, sock_read=silence)
        try:
            async with self._session.get(
                f"https://{address}{path}", ssl=self.keys.client, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    kind = NotFound if response.status == 404 else Unavailable
                    raise kind(f"peer {address} answered {response.status} for {path}")
                yield response.content
        except (aiohttp.ClientError, TimeoutError, ssl.SSLError) as error:
            raise Unreachable(f"peer {address}: {_explain(error)}") from None

    def dial(self, address: str) -> Link:
        link = self.links.get(address)
        if link is None or link.failure:
            link = Link(address)
            if len(self.links) >= _MAX_LINKS:
                link.fail("this node has too many links")
                return link
            self.links[address] = link
            self._dialling[address] = 0
            self._tasks[link] = asyncio.create_task(self._run_link(link))
            self._tasks[link].add_done_callback(lambda _: self._ended(link))
        return link

    def is_dialling(self, address: str) -> bool:
        return address in self._dialling

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(until_beat(TICK))
                self._tick()
        finally:
            tasks = [*self._tasks.values(), *self._callers]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._session.close()

    def _tick(self) -> None:
        if any(link.overdue for link in self.links.values()):
            # Nodes often fail together. Finding out now spares a pull a wait for each in turn.
            for address, link in self.links.items():
                if address in self.keep:
                    link.doubt()
        rest = min(max(REST, len(self.links)), _IDLE_TICKS)  # about two idle pings a second in all
        for address, link in list(self.links.items()):
            if address in self._dialling:
                self._dialling[address] += 1
                if self._dialling[address] == _DIAL_PATIENCE:
                    self._mark_down(address, "it does not answer")
                    link.fail("it does not answer")
                    link.failure = None  # the dial goes on, and marks it up if it is only slow
            elif not link.tick(rest):
                self._mark_down(address, "it fell silent")
                link.fail("it fell silent")
                self._tasks[link].cancel()
            elif link.idle > _IDLE_TICKS and address not in self.keep:
                link.fail("the link was idle")
                self._tasks[link].cancel()
        now = time.monotonic()
        for address, (since, _) in list(self.down.items()):
            if address not in self.listed and address not in self._dialling and now - since > _DOWN_FOR:
                del self.down[address]

    async def _run_link(self, link: Link) -> None:
        def up() -> None:
            self._dialling.pop(link.address, None)
            self.down.pop(link.address, None)
            if link.hello and link.hello.boot == self.boot:
                self.own.add(link.address)
                self._tasks[link].cancel()
            self.changed()

        try:
            await link.run(lambda: self._connect(link.address), up)
        except (aiohttp.ClientError, OSError, Error, TypeError, ValueError) as error:
            self._mark_down(link.address, _explain(error))
            link.fail(_explain(error))

    def _ended(self, link: Link) -> None:
        link.fail("the connection closed")
        del self._tasks[link]
        if self.links.get(link.address) is link:
            del self.links[link.address]
            self._dialling.pop(link.address, None)

    async def _connect(self, address: str) -> tuple[Socket, Hello]:
        Address.parse(address)
        async with asyncio.timeout(_DIAL_DEADLINE):
            socket = await self._session.ws_connect(
                f"https://{address}{wire.LINK_PATH}", ssl=self.keys.client, max_msg_size=wire.MAX_MESSAGE
            )
            try:
                return socket, await self._greet(socket)
            except BaseException:
                socket._response.close()  # the public close() would wait for a peer that may be frozen
                raise

    async def _greet(self, socket: Socket) -> Hello:
        if not self._given and (local := socket.get_extra_info("sockname")):
            self._place(str(Address.of(local[0], self._port)))
        await socket.send_bytes(wire.encode(Hello(self.address, self.boot, __version__, time.time())))
        return wire.decode(await socket.receive_bytes(), Hello)

    def _place(self, seen: str) -> None:
        """A host's own name often leads to loopback, which is of no use to others."""
        if self.address == UNPLACED or (is_loopback(self.address) and not is_loopback(seen)):
            self.address = seen
            self.own.add(seen)
            self.changed()

    async def _accept(self, request: web.Request) -> web.StreamResponse:
        if len(self._callers) >= _MAX_CALLERS:
            raise web.HTTPServiceUnavailable(text="too many links")
        socket = web.WebSocketResponse(
            max_msg_size=wire.MAX_MESSAGE, compress=False, heartbeat=60, timeout=0.2
        )
        try:
            await socket.prepare(request)
        except ConnectionError:
            return web.Response(status=400)  # the dialler has gone
        task = asyncio.current_task()
        assert task
        self._callers.add(task)
        try:
            async with asyncio.timeout(_DIAL_DEADLINE):
                hello = await self._greet(socket)
            if hello.address in self.down:
                del self.down[hello.address]
                self.dial(hello.address)
                self.changed()
            await Answerer(self.handlers, hello.address, lambda: self._saw_life(hello)).run(socket)
        except (OSError, Error, TypeError, aiohttp.ClientError) as error:
            log.debug("a caller failed its greeting", extra={"error": _explain(error)})
        finally:
            self._callers.discard(task)
        return socket

    def pass_over(self, address: str, reason: str) -> None:
        """It counts as down until it is dialled."""
        if address not in self.links:
            self._mark_down(address, reason)

    def _saw_life(self, peer: Hello) -> None:
        if link := self.links.get(peer.address):
            link.saw_life(peer.boot)

    def _mark_down(self, address: str, reason: str) -> None:
        was_up = address not in self.down
        self.down[address] = time.monotonic(), reason
        if was_up:
            log.info("a peer is down", extra={"peer": address, "reason": reason})
            self.changed()

    def changed(self) -> None:
        for callback in self.on_change:
            callback()


def is_loopback(address: str) -> bool:
    return address.startswith(("127.", "[::1]:"))


def _explain(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError | ssl.SSLCertVerificationError):
        return "it has a different cluster key"
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "it closed the connection; it may not accept this cluster key"
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, aiohttp.ClientConnectorError) and not isinstance(error, aiohttp.ClientSSLError):
        return os.strerror(error.errno).lower() if error.errno and error.errno > 0 else "can't connect"
    return str(error) or type(error).__name__
