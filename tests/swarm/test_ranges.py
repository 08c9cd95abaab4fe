"""When a reader concludes that the registry limits each connection. The clock is the test's."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from p2pimg.transfer import throttle_probe, traffic
from p2pimg.transfer.traffic import Inflow, Traffic

KIB, MIB = 1 << 10, 1 << 20


class ProbedError(Exception):
    pass


@pytest.mark.parametrize(
    ("portion", "waiting", "remaining", "probed"),
    [
        pytest.param(16 * KIB, 0.5, 100 * MIB, True, id="a trickle"),
        pytest.param(256 * KIB, 0.99, 100 * MIB, True, id="bursts"),
        pytest.param(256 * KIB, 0.5, 100 * MIB, False, id="a busy node"),
        pytest.param(256 * KIB, 0.5, 1000 * MIB, True, id="a busy node, and too much left to mind the waste"),
    ],
)
async def test_a_steady_rate_is_not_blamed_on_the_registry_if_the_node_is_the_limit(
    monkeypatch, portion, waiting, remaining, probed
):
    clock, step = [1.0], portion / (4 * MIB)

    async def arrive():
        clock[0] += step * waiting
        return bytes(portion)

    async def read_for(seconds):
        for _ in range(round(seconds / step)):
            clock[0] += step * (1 - waiting)
            await first.read(portion)

    def sample(length):
        raise ProbedError

    monkeypatch.setattr(traffic, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(
        throttle_probe, "asyncio", SimpleNamespace(sleep=read_for, timeout=throttle_probe.asyncio.timeout)
    )
    first = Inflow(arrive, Traffic(), "upstream")
    asking = throttle_probe.ThrottleProbe().limit_of("registry.test", first, remaining, sample)
    if probed:
        with pytest.raises(ProbedError):
            await asking
    else:
        assert await asking is None


@pytest.mark.parametrize(("link_is_full", "limit"), [(False, 4 * MIB), (True, None)])
async def test_a_second_connection_that_only_takes_from_other_blobs_shows_no_limit(
    monkeypatch, link_is_full, limit
):
    clock, portion, node = [1.0], 16 * KIB, Traffic()

    async def arrive():
        return bytes(portion)

    async def step(other_blobs):
        clock[0] += portion / (4 * MIB)
        node.received["upstream"] += other_blobs * portion
        await first.read(portion)

    async def read_for(seconds):
        for _ in range(round(seconds * 4 * MIB / portion)):
            await step(other_blobs=3)

    @asynccontextmanager
    async def sample(length):
        portions = [bytes(portion)] * (length // portion)

        async def arrive_beside():
            await step(other_blobs=3 - link_is_full)
            return portions.pop() if portions else b""

        yield Inflow(arrive_beside, node, "upstream")

    for module in (traffic, throttle_probe):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(
        throttle_probe, "asyncio", SimpleNamespace(sleep=read_for, timeout=throttle_probe.asyncio.timeout)
    )
    first = Inflow(arrive, node, "upstream")
    assert await throttle_probe.ThrottleProbe().limit_of("registry.test", first, 100 * MIB, sample) == limit
