"""How release 0.1.0 passed a small blob on. Its classes still work under their old names."""

import asyncio

import pytest
from p2pimg.pull.passing import Passing
from p2pimg.pull.sources import HOP_PATIENCE, SMALL_BLOB_PATIENCE, Sources

from p2pimg.oci.errors import Unavailable
from tests.compat.test_rules import neighbour

DATA = bytes(range(256)) * 400


async def drain(passing, received):
    async for portion in passing.portions(10_000):
        received += portion


@pytest.mark.parametrize("sound", [True, False])
async def test_the_last_byte_waits_for_the_hash(sound):
    passing, received = Passing(len(DATA)), bytearray()
    sending = asyncio.create_task(drain(passing, received))
    passing.add(DATA)
    await asyncio.sleep(0.01)
    assert received == DATA[:-1]
    if sound:
        passing.verified()
    passing.end()
    (outcome,) = await asyncio.gather(sending, return_exceptions=True)
    assert (received == DATA, isinstance(outcome, Unavailable)) == (sound, not sound)


def small(predecessor, **fields):
    sources = Sources("10.0.0.1:5051", 1)
    vars(sources).update(fields, predecessor=predecessor)
    return sources


def source_at(now, sources, *neighbours):
    return next((source for _, source in sources.choose(now, 1, 0, 0, neighbours)), None)


@pytest.mark.parametrize(("fields", "taken"), [({}, True), ({"large": True}, False), ({"wary": 1}, False)])
def test_it_is_taken_early_only_in_a_chain_and_only_once(fields, taken):
    before = neighbour(swarms=False, coming=1, live=1)
    assert (source_at(1, small(before, **fields), before) is before) == taken


@pytest.mark.parametrize(("rate", "hops"), [(0, 0), (1_000_000, 20)])
def test_a_busy_chain_is_given_time_to_bring_it(rate, hops):
    before, other = neighbour(swarms=False, rate=rate), neighbour(swarms=False, have=1)
    sources, patience = small(before, pullers=20), SMALL_BLOB_PATIENCE + hops * HOP_PATIENCE
    moments = 1, 0.99 + patience, 1.01 + patience
    assert [source_at(now, sources, before, other) for now in moments] == [None, None, other]
