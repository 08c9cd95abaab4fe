"""Sends a verified extent of a file to a client, without copying it through the heap.

uvloop has no `loop.sendfile`, so a thread calls `os.sendfile` on a duplicate of the socket.
"""

import asyncio
import os
import select

from p2pimg.oci.errors import Unavailable
from p2pimg.pull.puller import Extent

CLIENT_SILENCE = 300.0  # a runtime may stop reading while it unpacks
_LINGER_MS = 20  # a thread waits this long for a quick client, and hands a slow one back to the loop


async def send_extent(transport: asyncio.Transport | None, extent: Extent) -> None:
    """Raises OSError if the client has gone, or has read nothing for CLIENT_SILENCE."""
    loop, sent = asyncio.get_running_loop(), 0
    async with asyncio.timeout(CLIENT_SILENCE):
        await asyncio.sleep(0)
        while transport and not transport.is_closing() and transport.get_write_buffer_size():  # noqa: ASYNC110
            await asyncio.sleep(0.002)  # transports give no signal when their buffer is quite empty
    while sent < extent.length:
        if not transport or transport.is_closing():
            raise ConnectionResetError("the client hung up")
        socket = transport.get_extra_info("socket").fileno()
        # The thread owns its descriptors, so a cancellation here can't pull them from under it.
        descriptors = os.dup(socket), os.dup(extent.file.fileno())
        work = loop.run_in_executor(None, _send, *descriptors, extent.offset + sent, extent.length - sent)
        work.add_done_callback(lambda done: done.cancelled() or done.exception())
        sent += await asyncio.shield(work)
        if sent < extent.length and not transport.is_closing():
            await _writable(socket)


def _send(socket: int, file: int, offset: int, length: int) -> int:
    sent, poll = 0, select.poll()
    poll.register(socket, select.POLLOUT)
    try:
        while sent < length:
            try:
                count = os.sendfile(socket, file, offset + sent, length - sent)
            except BlockingIOError:
                if poll.poll(_LINGER_MS):
                    continue
                break
            if not count:
                raise Unavailable("a chunk's file shrank while it was sent")
            sent += count
    finally:
        os.close(socket)
        os.close(file)
    return sent


async def _writable(socket: int) -> None:
    loop, ready, duplicate = asyncio.get_running_loop(), asyncio.Event(), os.dup(socket)
    loop.add_writer(duplicate, ready.set)
    try:
        async with asyncio.timeout(CLIENT_SILENCE):
            await ready.wait()
    finally:
        loop.remove_writer(duplicate)
        os.close(duplicate)
