"""One connection to a peer, carrying many calls at once.

A call on its own HTTP request would cost several times the CPU, and could not tell a frozen peer from one
that is holding a long poll.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any, TypeVar

import aiohttp
import msgspec
from aiohttp import web

from p2pimg.cluster import wire
from p2pimg.cluster.wire import Call, Frame, Hello, Unreachable
from p2pimg.oci.errors import Error, Unavailable, quote

log = logging.getLogger(__name__)

R = TypeVar("R")
C = TypeVar("C", bound=Call[Any])
Socket = aiohttp.ClientWebSocketResponse | web.WebSocketResponse

TICK = 0.5
SILENCE = 6  # ticks after a ping. Ticks, not seconds: a node that was stalled itself must not blame others
REST = 20  # ticks between the pings of an idle link
_MAX_QUEUED = 32 << 20
_BATCH = 1 << 20
_PENDING = CoroutineType, asyncio.Future


class Handlers:
    """What this node does for each call. A handler gets the call and the caller's address."""

    def __init__(self) -> None:
        self._table: dict[str, tuple[type[Any], Callable[[Any, str], Any]]] = {}
        self.add(wire.Ping, lambda call, caller: None)

    def add(self, kind: type[C], handler: Callable[[C, str], Any]) -> None:
        """The handler returns the answer, or a coroutine or future that gives it."""
        self._table[kind.__name__] = kind, handler
        wire.prepare(kind)

    def start(self, call: Call[Any], caller: str) -> Any:
        return self._find(type(call).__name__)[1](call, caller)

    def start_frame(self, frame: Frame, caller: str) -> Any:
        kind, handler = self._find(frame.name)
        return handler(wire.decode(frame.body, kind), caller)

    def _find(self, name: str) -> tuple[type[Any], Callable[[Any, str], Any]]:
        if name not in self._table:
            raise wire.Unsupported(f"this release has no call {quote(name)}")
        return self._table[name]


class _Channel:
    """Frames queued in one turn of the loop leave in one message."""

    def __init__(self) -> None:
        self._queue: list[Frame] = []
        self._queued = 0
        self._wake = asyncio.Event()
        self._held_back = False

    def _send(self, id: int, name: str, body: bytes | msgspec.Raw) -> None:
        self._enqueue(id, name, body)
        if not self._held_back:
            self._wake.set()

    def _enqueue(self, id: int, name: str, body: bytes | msgspec.Raw) -> None:
        if self._queued <= _MAX_QUEUED:
            self._queue.append(Frame(id, name, msgspec.Raw(body)))
            self._queued += len(body) + 64

    async def _pump(self, socket: Socket, receive: Callable[[Frame], None]) -> None:
        reading = asyncio.create_task(self._read(socket, receive))
        writing = asyncio.create_task(self._write(socket))
        try:
            await asyncio.wait((reading, writing), return_when=asyncio.FIRST_COMPLETED)
        finally:
            reading.cancel()
            writing.cancel()
            for result in await asyncio.gather(reading, writing, return_exceptions=True):
                if isinstance(result, Exception):
                    expected = isinstance(result, Error | OSError | aiohttp.ClientError)
                    log.log(logging.DEBUG if expected else logging.ERROR, "link failed", exc_info=result)

    async def _read(self, socket: Socket, receive: Callable[[Frame], None]) -> None:
        while (message := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
            for frame in wire.decode(message.data, list[Frame]):
                receive(frame)

    async def _write(self, socket: Socket) -> None:
        while self._queued <= _MAX_QUEUED:
            if self._queue:
                await socket.send_bytes(self._next_message())
            else:
                self._wake.clear()
                await self._wake.wait()

    def _next_message(self) -> bytes:
        count, size = len(self._queue), self._queued
        if size > _BATCH:
            count = size = 0
            while size < _BATCH:
                size += len(self._queue[count].body) + 64
                count += 1
        batch, self._queue = self._queue[:count], self._queue[count:]
        self._queued -= size
        return wire.encode(batch)


class Answerer(_Channel):
    """The side that was dialled."""

    def __init__(self, handlers: Handlers, caller: str, on_frame: Callable[[], object] = bool) -> None:
        super().__init__()
        self._handlers, self._caller, self._on_frame = handlers, caller, on_frame
        self._running: dict[asyncio.Future[Any], int] = {}
        self._by_id: dict[int, asyncio.Future[Any]] = {}

    async def run(self, socket: Socket) -> None:
        try:
            await self._pump(socket, self._receive)
        finally:
            for work in list(self._running):
                work.cancel()

    async def _read(self, socket: Socket, receive: Callable[[Frame], None]) -> None:
        """Sends the answers that are ready at once, which spares a wake-up of the writer for each message."""
        while (message := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
            self._on_frame()
            self._held_back = not self._queue  # else the writer is at work, and has to keep the bound
            for frame in wire.decode(message.data, list[Frame]):
                receive(frame)
            held_back, self._held_back = self._held_back, False
            if self._queued > _BATCH:
                self._wake.set()
            elif held_back and self._queue:
                await socket.send_bytes(self._next_message())

    def _receive(self, frame: Frame) -> None:
        if frame.name == wire.CANCEL:
            if work := self._by_id.get(frame.id):
                work.cancel()
            return
        try:
            if len(self._running) >= wire.MAX_CALLS:
                raise Unavailable(f"more than {wire.MAX_CALLS} calls are open on one link")
            result = self._handlers.start_frame(frame, self._caller)
        except Exception as error:
            self._refuse(frame.id, error)
            return
        if isinstance(result, _PENDING):
            work = self._by_id[frame.id] = asyncio.ensure_future(result)
            self._running[work] = frame.id
            work.add_done_callback(self._finished)
        elif frame.id:
            self._send(frame.id, wire.OK, wire.encode(result))

    def _finished(self, work: asyncio.Future[Any]) -> None:
        id = self._running.pop(work)
        self._by_id.pop(id, None)
        if work.cancelled():
            return
        if error := work.exception():
            self._refuse(id, error)
        elif id:
            self._send(id, wire.OK, wire.encode(work.result()))

    def _refuse(self, id: int, error: BaseException) -> None:
        if not isinstance(error, Error):
            log.error("a peer's call failed", exc_info=error)
            error = Unavailable("the peer failed; see its log")
        if id:
            self._send(id, type(error).__name__, wire.encode(str(error)))


class Link(_Channel):
    """The side that dials. Calls may be made at once; they leave when the connection is up."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self.address = address
        self.hello: Hello | None = None
        self.skew = 0.0  # the peer's clock less ours
        self.idle = 0  # ticks since anything but a ping was sent
        self.watchers = 0  # callers who would turn to this peer next, and so want to know that it lives
        self.failure: str | None = None
        self._unconfirmed = False  # something was told since the peer last answered
        self._waiting: dict[int, asyncio.Future[Frame]] = {}
        self._last_id = 0
        self._silent = 0
        self._pinged = 0

    async def run(
        self, connect: Callable[[], Awaitable[tuple[Socket, Hello]]], up: Callable[[], None]
    ) -> None:
        socket, self.hello = await connect()
        self.skew = self.hello.time - time.time()
        self._silent = self._pinged = 0
        try:
            up()
            await self._pump(socket, self._receive)
        finally:
            self.fail("the connection closed")
            try:
                async with asyncio.timeout(0.2):
                    await socket.close()
            except (TimeoutError, OSError, aiohttp.ClientError):
                pass  # a frozen peer never answers the closing handshake

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(Unreachable(f"peer {self.address}: {self.failure}"))

    @property
    def overdue(self) -> bool:
        """True for one tick, when a ping has gone unanswered for a while."""
        return self._pinged == 2

    def saw_life(self, boot: str) -> None:
        """The peer has spoken on its own link. That is as good as a ping, unless an answer is awaited."""
        if not self._waiting and self.hello and self.hello.boot == boot:
            self._silent = 0

    def tick(self, rest: int = REST) -> bool:
        """Call every TICK. False once the peer has stayed silent too long."""
        self.idle = 0 if self._waiting or self.watchers else self.idle + 1
        in_doubt = self.idle == 0 or (self._unconfirmed and self.idle < 4)
        self._silent += 1
        if self._pinged:
            self._pinged += 1
        elif self._silent >= (2 if in_doubt else rest):
            self._pinged = 1
            self._send(-1, "Ping", wire.encode(wire.Ping()))
        if self._queue:
            self._wake.set()
        return self._pinged <= SILENCE

    def doubt(self) -> None:
        """Pings the peer soon, unless it speaks first."""
        self.idle, self._unconfirmed = 0, True

    def tell(self, call: Call[Any], *, can_wait: bool = False) -> None:
        """A call that `can_wait` leaves with the next one, or at the next tick."""
        self.doubt()
        (self._enqueue if can_wait else self._send)(0, type(call).__name__, wire.encode(call))

    async def ask(self, call: Call[R]) -> R:
        if self.failure or len(self._waiting) >= wire.MAX_CALLS:
            raise Unreachable(f"peer {self.address}: {self.failure or 'too many calls are open'}")
        self.idle = 0
        id = self._last_id = self._last_id + 1
        answer = self._waiting[id] = asyncio.get_running_loop().create_future()
        self._send(id, type(call).__name__, wire.encode(call))
        try:
            frame = await answer
        except asyncio.CancelledError:
            self._send(id, wire.CANCEL, wire.NOTHING)
            raise
        finally:
            del self._waiting[id]
        if frame.name != wire.OK:
            raise wire.ERRORS.get(frame.name, Unavailable)(wire.decode(frame.body, str))
        result: R = wire.decode(frame.body, wire.answer_type(type(call)))
        return result

    def _receive(self, frame: Frame) -> None:
        self._silent = self._pinged = 0
        self._unconfirmed = False
        if (answer := self._waiting.get(frame.id)) and not answer.done():
            answer.set_result(frame)
