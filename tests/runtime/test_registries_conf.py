import tomllib

import pytest

from p2pimg.runtime.crio import registries_conf
from p2pimg.runtime.routing import Routing
from tests.runtime.trees import plant, snapshot

THEIRS = """\
\ufeffunqualified-search-registries = ["docker.io"]
[[registry]]
location = "docker.io"
[[registry.mirror]]
location = "cache.example/hub"

[[registry]]
prefix = "old.example/team"
location = "new.example/team"
insecure = true

[[registry]]
location = "ports.example:5000"
"""


def install(root, **options):
    (outcome,) = registries_conf.install(root, Routing.parse("http://127.0.0.1:5050", **options))
    entries = tomllib.loads((root / registries_conf.DROP_IN).read_text())["registry"]
    return outcome, {entry["prefix"]: entry for entry in entries}


def test_the_users_entries_are_repeated_behind_the_mirror(tmp_path):
    before = snapshot(plant(tmp_path, {"registries.conf": THEIRS.replace("\n", "\r\n")}))
    outcome, entries = install(tmp_path, excluded=["quay.io"])
    assert entries["docker.io"]["mirror"] == [
        {"location": "127.0.0.1:5050/docker.io", "insecure": True},
        {"location": "cache.example/hub"},
    ]
    assert entries["old.example/team"] == {
        "prefix": "old.example/team",
        "location": "new.example/team",
        "insecure": True,
        "mirror": [{"location": "127.0.0.1:5050/new.example/team", "insecure": True}],
    }
    assert "nvcr.io" in entries
    assert not {"quay.io", "ports.example:5000"} & set(entries)
    assert "ports.example:5000" in outcome.note
    assert install(tmp_path, excluded=["quay.io"])[0].action == "unchanged"
    registries_conf.remove(tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "block",
    [
        '[[registry]]\nlocation = "ghcr.io"\nblocked = true\n',
        '[[registry]]\nprefix = "*.io"\nblocked = true\n',
        '[registries.block]\nregistries = ["ghcr.io"]\n',
    ],
)
def test_a_blocked_registry_stays_blocked(tmp_path, block):
    _, entries = install(plant(tmp_path, {"registries.conf.d/10-policy.conf": block}))
    assert "ghcr.io" not in entries
    assert "public.ecr.aws" in entries


def test_only_the_named_registries_are_mirrored(tmp_path):
    _, entries = install(plant(tmp_path, {"registries.conf": THEIRS}), only=["a.example"])
    assert list(entries) == ["a.example"]


@pytest.mark.parametrize("text", ["[[registry", "registry = 3", "[[registry]]\ninsecure = true"])
def test_nothing_is_written_beside_a_file_that_cannot_be_read(tmp_path, text):
    before = snapshot(plant(tmp_path, {"registries.conf": text}))
    (outcome,) = registries_conf.install(tmp_path, Routing())
    assert (outcome.action, outcome.path.name) == ("failed", "registries.conf")
    assert snapshot(tmp_path) == before
