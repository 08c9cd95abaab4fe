"""A link to a daemon's peer port, as another holder of the key would open it."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress
from socket import SHUT_RDWR

import aiohttp

from p2pimg.cluster import wire
from p2pimg.cluster.keys import Keys


@asynccontextmanager
async def link(daemon, hello=None):
    tls = Keys(daemon.key_file.read_text().strip()).client
    url = f"https://{daemon.peer_address}{wire.LINK_PATH}"
    async with aiohttp.ClientSession() as session, session.ws_connect(url, ssl=tls) as socket:
        await socket.send_bytes(hello or wire.encode(wire.Hello("127.0.0.1:1", "boot", "0", time.time())))
        wire.decode(await socket.receive_bytes(), wire.Hello)
        raw = socket.get_extra_info("socket")
        yield socket
        with suppress(OSError):
            raw.shutdown(SHUT_RDWR)  # an orderly close, with bytes still unsent, could outlast the loop
    while raw.fileno() != -1:  # noqa: ASYNC110 - there is no event for it
        await asyncio.sleep(0.001)
