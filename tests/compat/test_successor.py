"""What a reader leaves to the swarm, when it takes over from one that died."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import pytest
from p2pimg.pull.habits import Habits
from p2pimg.pull.stock import Stock

from p2pimg.oci.chunks import MIN_CHUNK, Layout
from p2pimg.pull import reader
from p2pimg.transfer.traffic import Traffic


class AskedError(Exception):
    pass


def lacking_only_the_first_chunk(stock):
    """The neighbours say that it is on its way. Asking the registry raises AskedError with the range."""

    def open_blob(*_, start, stop, **__):
        raise AskedError(start, stop)

    stock.have = stock.layout.all & ~1
    parts = SimpleNamespace(
        traffic=Traffic(),
        upstreams=SimpleNamespace(open_blob=open_blob),
        policy=SimpleNamespace(max_token_age=30),
    )
    blob = SimpleNamespace(digest=None)
    return reader.Reader(parts, Habits(), blob, stock, ("app", None), lambda: 1, lambda age: None)


async def test_a_chunk_that_neighbours_only_promise_each_other_is_read_in_the_end(monkeypatch):
    monkeypatch.setattr(reader, "_SWARM_SILENCE", 0.1)
    successor = lacking_only_the_first_chunk(Stock(Layout.of(6 * MIN_CHUNK)))
    with pytest.raises(AskedError) as asked:
        await asyncio.wait_for(successor._read_all(), 30)
    assert asked.value.args == (0, MIN_CHUNK)


async def test_a_chunk_that_is_still_arriving_is_left_to_the_swarm(monkeypatch):
    monkeypatch.setattr(reader, "_SWARM_SILENCE", 0.1)
    stock = Stock(Layout.of(6 * MIN_CHUNK))
    stock.progressed = time.monotonic() + 3600
    successor = lacking_only_the_first_chunk(stock)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(successor._read_all(), 0.6)
    assert not successor.unread()
