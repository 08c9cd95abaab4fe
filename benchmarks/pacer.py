"""A TCP relay that limits each connection's replies, as object stores do.

    python -m benchmarks.pacer ADDRESS PORT TARGET_PORT MBIT

nginx's limit_rate would give every request its first second for free, which favours small ranges.
"""

from __future__ import annotations

import asyncio
import math
import sys
import time
from contextlib import suppress

SLICE = 16 << 10
CATCH_UP = 0.02
"""Seconds of lateness that a connection may make up for."""


async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter, bytes_per_second: float) -> None:
    due = 0.0
    with suppress(ConnectionError):
        while data := await source.read(SLICE):
            due = max(due, time.monotonic() - CATCH_UP) + len(data) / bytes_per_second
            await asyncio.sleep(due - time.monotonic())
            sink.write(data)
            await sink.drain()
    sink.close()


async def relay(address: str, port: int, target_port: int, mbit: float) -> None:
    async def connected(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(address, target_port)
        await asyncio.gather(
            copy(from_client, to_server, math.inf), copy(from_server, to_client, mbit * 1e6 / 8)
        )

    async with await asyncio.start_server(connected, address, port) as server:
        print("listening", flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(relay(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
