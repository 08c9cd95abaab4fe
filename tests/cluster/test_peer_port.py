"""A real daemon outlives whatever a holder of the key sends to its peer port.

It runs in a network namespace with no way out, so that no invented name or address leads anywhere.
"""

import asyncio
import json
import random
from contextlib import suppress

import aiohttp
import msgspec
import pytest
from msgspec.inspect import type_info

from p2pimg.cluster import wire
from p2pimg.cluster.wire import Frame
from tests.cluster.messages import DIGESTS, all_calls, damage, invent
from tests.lab.daemon import Daemon, new_key_file
from tests.lab.needs import CHECKOUT
from tests.lab.network import Network
from tests.lab.peer_link import link

pytestmark = pytest.mark.real

CALLS = all_calls()
LAST = 2**31


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peer-port")
    absent = folder / "absent.sock"
    options = ["--containerd-socket", absent, "--docker-socket", absent, "--max-wait", "2"]
    with Network() as network:
        upstreams, host = {"registry.test": "http://127.0.0.1:1"}, network.add()
        key_file = new_key_file(folder)
        with Daemon(folder / "daemon", upstreams, host=host, key_file=key_file, options=options) as running:
            yield running


def frame(id, name, body):
    return Frame(id, name, msgspec.Raw(wire.encode(body)))


async def answers_to(socket, message):
    """Those that come before the answer to a ping sent after it. None if the link is closed instead."""
    answers = {}
    with suppress(ConnectionError):
        await socket.send_bytes(message if isinstance(message, bytes) else wire.encode(message))
        await socket.send_bytes(wire.encode([frame(LAST, "Ping", {})]))
    while LAST not in answers:
        if (received := await socket.receive()).type is not aiohttp.WSMsgType.BINARY:
            return None
        answers |= {answer.id: answer for answer in wire.decode(received.data, list[Frame])}
    del answers[LAST]
    return answers


def talk(daemon, *messages, hello=None):
    """Sends each on a link of its own, then makes sure that the daemon is well."""

    async def send(message, hello):
        async with asyncio.timeout(60), link(daemon, hello) as socket:
            return await answers_to(socket, message)

    logged = len(daemon.process.output())
    with daemon.host.entered():
        outcomes = [asyncio.run(send(message, hello)) for message in messages]
        assert asyncio.run(send([], None)) == {}
    assert daemon.get("/healthz").status == 200
    lines = daemon.process.output()[logged:].splitlines()
    assert [line for line in lines if '"error"' in line and json.loads(line)["level"] == "error"] == []
    return outcomes


def test_the_reference_names_every_call_that_a_daemon_answers(daemon):
    names = list(CALLS)
    (answers,) = talk(daemon, [frame(id, name, None) for id, name in enumerate(names, 1)])
    assert {answer.name for answer in answers.values()} == {"Invalid", "Unsupported"}
    answered = [names[id - 1] for id, answer in answers.items() if answer.name == "Invalid"]
    reference = (CHECKOUT / "docs" / "protocol.md").read_text()
    assert "Join" in answered
    assert [name for name in answered if f"`{name}`" not in reference] == []


def test_unknown_calls_are_refused_and_unknown_fields_ignored(daemon):
    later = {"digest": DIGESTS[0], "priority": [1, {"x": 2}]}
    (answers,) = talk(daemon, wire.encode([[1, "Teleport", {}], [2, "Locate", later, "a fourth item"]]))
    assert (answers[1].name, answers[2].name) == ("Unsupported", wire.OK)


def test_a_flood_of_calls_that_wait_is_refused_at_the_limit(daemon):
    waiting = {"key": "flood", "max_age": 0.0, "wait": True}
    (answers,) = talk(daemon, [frame(id, "Lookup", waiting) for id in range(1, wire.MAX_CALLS + 102)])
    refusals = [answer for answer in answers.values() if answer.name != wire.OK]
    assert len(refusals) == 100
    assert str(wire.MAX_CALLS) in wire.decode(refusals[0].body, str)


def test_a_message_past_a_limit_closes_its_link(daemon):
    too_long = [frame(1, "Ping", {"padding": bytes(wire.MAX_MESSAGE)})]
    too_many = [frame(1, "Ping", {})] * (wire.MAX_FRAMES + 1)
    *refused, allowed = talk(daemon, too_long, too_many, b"\x91" * 100_000, too_many[1:])
    assert refused == [None] * 3
    assert allowed[1].name == wire.OK


@pytest.mark.parametrize("hello", [b"\xc1", wire.encode({"address": 5}), wire.encode([])], ids=repr)
def test_a_bad_greeting_closes_its_link(daemon, hello):
    assert talk(daemon, [], hello=hello) == [None]


def test_damaged_frames_do_no_harm(daemon):
    rng = random.Random(1)
    sound = wire.encode([frame(1, "Locate", {"digest": DIGESTS[0]}), frame(2, wire.CANCEL, None)])
    outcomes = talk(daemon, *(damage(sound, rng) for _ in range(20)))
    assert None in outcomes
    assert any(outcomes)


@pytest.mark.parametrize("wrong", [0, 0.2])
def test_calls_with_odd_contents_do_no_harm(daemon, wrong):
    rng, shapes = random.Random(1), {name: type_info(call) for name, call in CALLS.items()}
    names = rng.sample(list(CALLS) * 30, 30 * len(CALLS))
    frames = [frame(id, name, invent(shapes[name], rng, wrong=wrong)) for id, name in enumerate(names, 1)]
    outcomes = talk(daemon, *(frames[start : start + 200] for start in range(0, len(frames), 200)))
    assert None not in outcomes
    assert {wire.OK, "Invalid"} <= {answer.name for answers in outcomes for answer in answers.values()}
