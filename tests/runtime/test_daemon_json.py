import json

import pytest

from p2pimg.runtime.docker import daemon_json
from p2pimg.runtime.routing import Routing
from tests.runtime.trees import plant, snapshot

MIRROR = "http://127.0.0.1:5050"
THEIRS = '{\r\n\t"debug": true, "registry-mirrors": ["https://cache.example"]\r\n}'


@pytest.mark.parametrize(
    ("text", "others"),
    [
        (None, []),
        ("", []),
        ('{"registry-mirrors": null}', []),
        ("\ufeff" + THEIRS, ["https://cache.example"]),
        (f'{{"registry-mirrors": ["https://cache.example", "{MIRROR}/"]}}', ["https://cache.example"]),
    ],
)
def test_mirror_comes_first_and_removal_restores_every_byte(tmp_path, text, others):
    before = snapshot(plant(tmp_path, {} if text is None else {"docker/daemon.json": text}))
    path = tmp_path / "docker/daemon.json"
    daemon_json.install(path, Routing("http://127.0.0.1:1"))
    daemon_json.install(path, Routing(MIRROR))
    assert json.loads(path.read_text())["registry-mirrors"] == [MIRROR, *others]
    assert daemon_json.install(path, Routing(MIRROR))[0].action == "unchanged"
    daemon_json.remove(path)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("reinstall", [False, True])
def test_edits_made_since_are_kept(tmp_path, reinstall):
    path = plant(tmp_path, {"daemon.json": THEIRS}) / "daemon.json"
    daemon_json.install(path, Routing(MIRROR))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"mtu": 9000}))
    if reinstall:
        daemon_json.install(path, Routing(MIRROR))
    daemon_json.remove(path)
    assert json.loads(path.read_text()) == json.loads(THEIRS) | {"mtu": 9000}
    assert list(snapshot(tmp_path)) == ["daemon.json"]


def test_excluding_docker_hub_takes_the_mirror_out(tmp_path):
    daemon_json.install(tmp_path / "daemon.json", Routing(MIRROR))
    daemon_json.install(tmp_path / "daemon.json", Routing.parse(MIRROR, excluded=["docker.io"]))
    assert snapshot(tmp_path) == {}


@pytest.mark.parametrize("text", ['{"debug": true,}', "[]", '{"registry-mirrors": "x"}'])
def test_a_file_that_cannot_be_parsed_is_left_alone(tmp_path, text):
    before = snapshot(plant(tmp_path, {"daemon.json": text}))
    assert daemon_json.install(tmp_path / "daemon.json", Routing(MIRROR))[0].action == "failed"
    assert snapshot(tmp_path) == before
