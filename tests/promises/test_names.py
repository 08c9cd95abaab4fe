"""Every released Python name, argument, command, flag, message field and chart value is still there."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from tests.lab.host import LOOPBACK
from tests.lab.needs import CHECKOUT
from tests.lab.released import as_released, released_tree

SCRIPT = Path(__file__).with_name("surface.py")
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module")
def released():
    surface = json.loads(LOOPBACK.run(sys.executable, "-P", SCRIPT, env=as_released()).stdout)
    assert Path(surface["root"]).parent == released_tree()
    assert len(surface["names"]) > 2000
    assert [name for name, found in surface["names"].items() if found is None] == []
    return surface


@pytest.fixture(scope="module")
def today(released):
    names = json.dumps(list(released["names"]))
    surface = json.loads(LOOPBACK.run(sys.executable, "-P", SCRIPT, input=names).stdout)
    assert Path(surface["root"]).parent == CHECKOUT
    return surface


def nothing_in(broken):
    if broken := list(broken):
        pytest.fail("\n".join([f"{len(broken)} promises are broken:", *broken]), pytrace=False)


def broken_arguments(old, new):
    """Each parameter is [name, kind, has a default]."""
    kinds = {name: kind for name, kind, _ in new}
    optional = {name for name, kind, default in new if default or kind.startswith("VAR_")}
    positions = [name for name, kind, _ in new if kind in BY_POSITION]
    for position, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in kinds.values():
                yield f"no longer takes *{name}"
        elif name not in kinds:
            yield f"lost the argument {name}"
        elif kind in BY_POSITION and positions[position : position + 1] != [name]:
            yield f"no longer takes {name} in position {position}"
        elif default and name not in optional:
            yield f"now requires {name}"
    for name in kinds.keys() - optional - {name for name, _, _ in old}:
        yield f"has the new required argument {name}"


@pytest.mark.parametrize(
    ("new", "complaint"),
    [
        ([("a", False), ("b", True), ("c", True)], None),
        ([("a", False)], "lost the argument b"),
        ([("a", False), ("c", True), ("b", True)], "no longer takes b in position 1"),
        ([("a", False), ("b", False)], "now requires b"),
        ([("a", False), ("b", True), ("c", False)], "has the new required argument c"),
    ],
)
def test_the_check_of_arguments_sees_each_kind_of_break(new, complaint):
    old, new = ([(name, BY_POSITION[1], d) for name, d in one] for one in ([("a", False), ("b", True)], new))
    assert list(broken_arguments(old, new)) == ([complaint] if complaint else [])


def test_python_names(released, today):
    gone = {name for name in released["names"] if today["names"][name] is None}

    def owner(name):
        module, _, path = name.partition(":")
        return name.rpartition(".")[0] if "." in path else module if path else None

    nothing_in(f"{name} is gone" for name in sorted(gone) if owner(name) not in gone)


def test_python_arguments(released, today):
    def broken():
        for name, old in released["names"].items():
            new = today["names"][name]
            if old and new:
                problems = broken_arguments(old["parameters"], new["parameters"])
                yield from (f"{name} {problem}" for problem in problems)
                if old["async"] != new["async"]:
                    yield f"{name} {'is no longer' if old['async'] else 'has become'} async"

    nothing_in(broken())


def test_commands_and_flags(released, today):
    assert {"serve --peers", "preheat --pin", "cache rm"} <= set(released["command line"])
    nothing_in(
        f"`p2pimg {one}` is gone" for one in released["command line"] if one not in today["command line"]
    )


def test_calls_keep_their_names_and_their_fields_their_names_and_positions(released, today):
    assert any(field.startswith("call[1].") for field in released["calls"]["State"])

    def broken():
        for name, old in released["calls"].items():
            if (new := today["calls"].get(name)) is None:
                yield f"the call {name} is gone"
                continue
            yield from (f"{name}: {field} is gone or has moved" for field in old if field not in new)
            for field, required in new.items():
                owner = field.rpartition(".")[0].removesuffix("]").rstrip("0123456789").removesuffix("[")
                known = owner in ("call", "answer") or owner in old
                if required and known and not old.get(field):
                    yield f"{name}: {field} is required, but the release does not always send it"

    nothing_in(broken())


def chart_values(tree):
    def keys(values, path):
        for key, value in values.items() if isinstance(values, dict) else ():
            yield f"{path}.{key}"
            yield from keys(value, f"{path}.{key}")

    def allowed(schema, path):
        yield from (f"{path}={choice}" for choice in schema.get("enum", ()))
        for key, inner in schema.get("properties", {}).items():
            yield f"{path}.{key}"
            yield from allowed(inner, f"{path}.{key}")

    chart = tree / "daemonset" / "chart"
    return {
        *keys(yaml.safe_load((chart / "values.yaml").read_text()), "values"),
        *allowed(json.loads((chart / "values.schema.json").read_text()), "schema"),
    }


def test_chart_values():
    old = chart_values(released_tree())
    assert len(old) > 100
    nothing_in(f"{value} is gone" for value in sorted(old - chart_values(CHECKOUT)))
