"""This release understands version 1 as it was first spoken. Add to protocol-1.json, but change nothing."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from p2pimg.cluster import wire
from p2pimg.cluster.keys import Keys
from p2pimg.cluster.link import Handlers
from p2pimg.cluster.ranking import Rings, rank, slot_of
from p2pimg.oci.chunks import Cutter, Layout, seal_of
from p2pimg.oci.digest import Digest
from p2pimg.swarm.torrents import describe
from tests.cluster.messages import all_calls

GOLDEN = json.loads(Path(__file__).with_name("protocol-1.json").read_text())
CALLS = all_calls()


def named(value):
    """As JSON, with every field under its name, so that one which has moved or been renamed shows."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: named(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [named(item) for item in value]
    return value.hex() if isinstance(value, bytes) else value


def includes(ours, theirs):
    """Fields may have been added since."""
    if isinstance(theirs, dict):
        return all(key in ours and includes(ours[key], item) for key, item in theirs.items())
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(includes, ours, theirs))
    return ours == theirs


def agreements():
    """What nodes never tell each other, and so must work out alike."""
    members = [f"10.0.0.{number}:5051" for number in range(20)]
    keys, data = Keys("a key for tests that is long enough"), bytes(range(256)) * 8192
    blob = SimpleNamespace(digest=Digest.of(data), layout=Layout.of(len(data)), folder="unused")
    cutter = Cutter(blob.layout, 1)
    cutter.update(data[: blob.layout.length(1)])
    chunk = cutter.finish()
    return {
        "slots": [slot_of(route) for route in ("roster", "budget/registry.test", blob.digest)],
        "ranks": rank(7, members)[:4],
        "neighbours": sorted(Rings(members).neighbours(members[0])),
        "predecessor": Rings(members).predecessor(members[0], 0),
        "layouts": [named(Layout.of(size)) for size in (1 << 20, (1 << 20) + 1, 10**8, 17 * 10**9)],
        "certificate": Digest.of("".join(keys.trusted).encode()),
        "login": keys.fingerprint("user", "password"),
        "seal": seal_of({1: chunk}).hex(),
        "info-hash": str(describe(blob, chunk, keys.secret("info-hashes"), None).ti.info_hashes().v1),
    }


def test_nodes_of_any_release_work_out_the_same():
    assert agreements() == GOLDEN["agreements"]


def test_the_greeting():
    hello = wire.decode(bytes.fromhex(GOLDEN["hello"]["bytes"]), wire.Hello)
    assert includes(named(hello), GOLDEN["hello"]["value"])


@pytest.mark.parametrize("name", GOLDEN["calls"])
def test_a_call_and_its_answer(name):
    for part, kind in (("call", CALLS[name]), ("answer", wire.answer_type(CALLS[name]))):
        golden = GOLDEN["calls"][name][part]
        (frame,) = wire.decode(bytes.fromhex(golden["bytes"]), list[wire.Frame])
        assert (frame.id, frame.name) == (7, name if part == "call" else wire.OK)
        value = wire.decode(frame.body, kind)
        assert includes(named(value), golden["value"])

        plain = msgspec.msgpack.decode(frame.body)
        if isinstance(value, msgspec.Struct):
            # Past any that this release knows, as a later one would send them.
            ours = msgspec.msgpack.decode(wire.encode(value))
            later = [*ours, "new"] if isinstance(plain, list) else {**plain, "new": [1, {"a": 2}]}
            assert wire.decode(wire.encode(later), kind) == value


def test_a_call_from_a_later_release_is_unsupported():
    (frame,) = wire.decode(b"\x91\x93\x07\xa8Teleport\x80", list[wire.Frame])
    with pytest.raises(wire.ERRORS["Unsupported"], match="Teleport"):
        Handlers().start_frame(frame, "peer:1")
