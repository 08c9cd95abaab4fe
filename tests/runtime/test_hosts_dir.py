import errno
import os
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from p2pimg.runtime.containerd import hosts_dir
from p2pimg.runtime.routing import Routing
from tests.runtime.trees import plant, snapshot

MIRROR = "http://127.0.0.1:5050"
OURS = {"capabilities": ["pull", "resolve"]}
THEIRS = """\
# Ask the platform team before you edit this.
server = "https://registry.example"
ca = "root.crt"

# The office cache
[host."https://cache.example"]
  capabilities = [
    "pull",
  ]
  client = [
    ["me.cert", "me.key"],
  ]
  [host."https://cache.example".header]
    x-team = "gpu"
"""
FILES = {
    "plain": THEIRS,
    "crlf": THEIRS.replace("\n", "\r\n"),
    "bom": "\ufeff" + THEIRS,
    "bom, crlf, no final newline": "\ufeff" + THEIRS.strip().replace("\n", "\r\n"),
    "no final newline": 'server = "https://registry.example"',
    "empty": "",
    "only a bom": "\ufeff",
    "only a comment": "# nothing yet \u2028 café",
    "a host with only a subtable": '[host."https://cache.example".header]\nx = "1"\n',
    "bare host table": "[host]\n",
    "header table first": '[header]\nx = "1"\n[host."https://cache.example"]\n',
    "a table inside a string": 'note = """\n[host."https://no.example"]\n"""\n',
    "already names the mirror": THEIRS + f'[host."{MIRROR}/"]\n  capabilities = ["pull"]\n',
}


def install(root, **options):
    return hosts_dir.install(root, Routing.parse(options.pop("mirror", MIRROR), **options))


def read(root, folder):
    return tomllib.loads((root / folder / "hosts.toml").read_bytes().decode())


def actions(outcomes):
    return {outcome.path.parent.name: outcome.action for outcome in outcomes}


def test_missing_folders_are_made_and_taken_away_again(tmp_path):
    root = tmp_path / "containerd/certs.d"
    assert actions(install(root, excluded=["a.example"])) == {"_default": "created", "a.example": "created"}
    assert read(root, "_default") == {"host": {MIRROR: OURS}}
    install(root, only=["b.example"])
    hosts_dir.remove(root)
    assert snapshot(tmp_path) == {}


def test_a_full_disk_changes_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = snapshot(plant(tmp_path, {"a.example/hosts.toml": THEIRS}))
    monkeypatch.setattr(os, "fsync", full)
    assert {outcome.note for outcome in install(tmp_path)} == {"left alone: No space left on device"}
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
def test_mirror_comes_first_and_removal_restores_every_byte(tmp_path, text, strict):
    root = plant(tmp_path, {"registry.example/hosts.toml": text})
    before, theirs = snapshot(root), tomllib.loads(text.removeprefix("\ufeff"))

    install(root, strict=strict)
    got = read(root, "registry.example")
    if strict:
        assert got == {"server": MIRROR, **OURS, "host": {MIRROR: OURS}}
    else:
        others = [(url, host) for url, host in theirs.pop("host", {}).items() if MIRROR not in url]
        assert list(got.pop("host").items()) == [(MIRROR, OURS), *others]
        assert got == theirs
    installed = snapshot(root)
    assert set(actions(install(root, strict=strict)).values()) == {"unchanged"}
    assert snapshot(root) == installed

    assert actions(hosts_dir.remove(root)) == {"_default": "deleted", "registry.example": "restored"}
    assert snapshot(root) == before


def test_comments_stay_with_their_table_and_line_ends_stay_uniform(tmp_path):
    install(plant(tmp_path, {"a.example/hosts.toml": FILES["crlf"]}))
    data = (tmp_path / "a.example/hosts.toml").read_bytes()
    assert b'# The office cache\r\n[host."https://cache.example"]' in data
    assert data.count(b"\n") == data.count(b"\r\n")


def test_certificates_found_by_name_are_named(tmp_path):
    names = ["ca.crt", "old.crt", "me.cert", "me.key", "both.cert", "README"]
    root = plant(tmp_path, {f"a.example:5000/{name}": name for name in names})
    before = snapshot(root)
    install(root)
    assert read(root, "a.example:5000") == {
        "ca": ["ca.crt", "old.crt"],
        "client": [["both.cert", "both.cert"], ["me.cert", "me.key"]],
        "host": {MIRROR: OURS},
    }
    hosts_dir.remove(root)
    assert snapshot(root) == before


def test_an_empty_folder_shadows_default_too_and_stays(tmp_path):
    (tmp_path / "a.example").mkdir()
    install(tmp_path)
    assert read(tmp_path, "a.example") == {"host": {MIRROR: OURS}}
    hosts_dir.remove(tmp_path)
    assert list(snapshot(tmp_path)) == ["a.example"]


def test_modes_owners_and_links_survive(tmp_path):
    root = plant(tmp_path / "hosts", {"a.example/hosts.toml": THEIRS, "b.example/ca.crt": ""})
    plant(tmp_path, {"managed/b.toml": THEIRS})
    (root / "a.example/hosts.toml").chmod(0o640)
    if os.geteuid() == 0:
        os.chown(root / "a.example/hosts.toml", 12, 34)
    (root / "b.example/hosts.toml").symlink_to("../../managed/b.toml")
    (root / "c.example").symlink_to("a.example")
    before = snapshot(tmp_path)

    assert "failed" not in actions(install(root)).values()
    during = snapshot(tmp_path)
    assert all(during[name][:3] == entry[:3] for name, entry in before.items())
    for folder in ("a.example", "b.example", "c.example"):
        assert list(read(root, folder)["host"]) == [MIRROR, "https://cache.example"]
    hosts_dir.remove(root)
    assert snapshot(tmp_path) == before


def test_one_file_cannot_be_both_mirrored_and_excluded(tmp_path):
    root = plant(tmp_path, {"a.example/hosts.toml": THEIRS})
    (root / "b.example").symlink_to("a.example")
    (failure,) = (o for o in install(root, excluded=["b.example"]) if o.action == "failed")
    assert "b.example" in failure.note
    assert (root / "a.example/hosts.toml").read_text() == THEIRS


def test_edits_made_since_are_kept(tmp_path):
    root = plant(tmp_path, {"a.example/hosts.toml": THEIRS.strip()})
    install(root)
    extra = '[host."https://new.example"]\n'
    for folder in ("a.example", "_default"):
        path = root / folder / "hosts.toml"
        path.write_text(path.read_text().replace("gpu", "cpu") + extra)
    plant(root, {"later.example/hosts.toml": THEIRS})
    install(root, mirror="http://127.0.0.1:6060")
    hosts_dir.remove(root)
    assert (root / "a.example/hosts.toml").read_text() == THEIRS.replace("gpu", "cpu") + extra
    assert (root / "_default/hosts.toml").read_text() == extra
    assert (root / "later.example/hosts.toml").read_text() == THEIRS


def test_a_certificate_added_since_keeps_its_folder(tmp_path):
    install(tmp_path)
    plant(tmp_path, {"_default/ca.crt": "mine"})
    hosts_dir.remove(tmp_path)
    assert list(snapshot(tmp_path)) == ["_default", "_default/ca.crt"]


def test_a_setting_added_to_the_mirror_does_not_fall_to_the_registry(tmp_path):
    install(tmp_path)
    path = tmp_path / "_default/hosts.toml"
    path.write_text(path.read_text() + "skip_verify = true\n")
    hosts_dir.remove(tmp_path)
    assert path.read_text() == "# skip_verify = true\n"


def test_a_file_rewritten_without_comments_is_named_and_can_be_cleaned(tmp_path):
    install(plant(tmp_path, {"a.example/hosts.toml": THEIRS}))
    plant(tmp_path, {"a.example/hosts.toml": tomlkit.dumps(read(tmp_path, "a.example"))})
    assert "--mirror" in hosts_dir.remove(tmp_path)[-1].note
    hosts_dir.remove(tmp_path, MIRROR)
    assert read(tmp_path, "a.example") == tomllib.loads(THEIRS)


def test_a_new_mirror_url_replaces_the_old(tmp_path):
    install(plant(tmp_path, {"a.example/hosts.toml": THEIRS}))
    install(tmp_path, mirror="http://[::1]:6060/")
    assert list(read(tmp_path, "a.example")["host"]) == ["http://[::1]:6060", "https://cache.example"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[host\n", "line 1"),
        (THEIRS.encode("utf-16"), "UTF-8"),
        (b"host = 3\n", "table"),
        (b'host = { "https://a.example" = {} }\n', "put first"),
        (b'host."https://a.example".skip_verify = true\n', "put first"),
        (b"#" * (1 << 20), "larger"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_edited_is_left_alone_and_named(tmp_path, content, cause):
    root = plant(tmp_path, {"bad.example/hosts.toml": content, "good.example/hosts.toml": THEIRS})
    before, outcomes = snapshot(root), install(root)
    assert actions(outcomes) == {"_default": "created", "bad.example": "failed", "good.example": "changed"}
    assert cause in outcomes[1].note
    assert (root / "bad.example/hosts.toml").read_bytes() == content
    hosts_dir.remove(root)
    assert snapshot(root) == before


def test_a_file_broken_since_is_left_alone_until_it_is_mended(tmp_path):
    install(tmp_path)
    good = (path := tmp_path / "_default/hosts.toml").read_text()
    path.write_text(good + "[oops\n")
    assert actions(hosts_dir.remove(tmp_path)) == {"_default": "failed"}
    assert path.read_text() == good + "[oops\n"


def test_a_dangling_link_is_named(tmp_path):
    (tmp_path / "a.example").mkdir()
    (tmp_path / "a.example/hosts.toml").symlink_to("gone")
    assert "gone" in install(tmp_path)[1].note
    assert not (tmp_path / "a.example/gone").exists()


def test_an_excluded_registry_keeps_what_default_gave_it(tmp_path):
    root = plant(tmp_path, {"_default/hosts.toml": THEIRS, "own.example_5000_/hosts.toml": THEIRS})
    before = snapshot(root)
    install(root)
    install(root, excluded=["Other.Example", "own.example:5000"])
    assert (root / "own.example_5000_/hosts.toml").read_text() == THEIRS
    assert not (root / "own.example:5000").exists()
    rebased = THEIRS.replace('"root.', '"../_default/root.').replace('"me.', '"../_default/me.')
    assert read(root, "other.example") == tomllib.loads(rebased)

    install(root)
    assert not (root / "other.example").exists()
    hosts_dir.remove(root)
    assert snapshot(root) == before


def test_only_the_named_registries_are_mirrored(tmp_path):
    install(plant(tmp_path, {"a.example/hosts.toml": THEIRS}))
    install(tmp_path, only=["index.docker.io"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.example", "docker.io"]
    assert read(tmp_path, "docker.io") == {"host": {MIRROR: OURS}}
    assert (tmp_path / "a.example/hosts.toml").read_text() == THEIRS


def test_strict_mode_spares_the_registry_of_its_own_image(tmp_path):
    install(tmp_path, strict=True, own_image="own.example/p2pimg:1")
    assert read(tmp_path, "_default")["server"] == MIRROR
    assert read(tmp_path, "own.example") == {"host": {MIRROR: OURS}}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("rest", ["", '[host."https://cache.example"]\n', THEIRS])
def test_a_comment_on_the_first_line_stays_first(tmp_path, rest, strict):
    first = "# File generated by k3s. DO NOT EDIT.\n"
    install(plant(tmp_path, {"a.example/hosts.toml": first + rest}), strict=strict)
    assert (tmp_path / "a.example/hosts.toml").read_text().startswith(first)
    assert next(iter(read(tmp_path, "a.example")["host"])) == MIRROR


def test_concurrent_runs_and_readers_see_only_whole_files(tmp_path):
    root = plant(tmp_path, {"a.example/hosts.toml": THEIRS})
    before = snapshot(root)
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(install, root, mirror=f"http://127.0.0.1:{5000 + n}") for n in range(12)]
        for _ in range(300):
            assert list(read(root, "a.example")["host"])[-1] == "https://cache.example"
    assert not any("failed" in actions(run.result()).values() for run in runs)
    hosts_dir.remove(root)
    assert snapshot(root) == before


NAMES = st.sampled_from(["a.example", "b.example:5000", "docker.io"])
OPTIONS = st.fixed_dictionaries(
    {
        "mirror": st.sampled_from([MIRROR, "https://cache.example"]),
        "only": st.sets(NAMES, max_size=2),
        "excluded": st.sets(NAMES, max_size=2),
        "strict": st.booleans(),
        "own_image": st.sampled_from([None, "a.example/p2pimg"]),
    }
)
TREES = st.dictionaries(
    st.builds("{}/{}".format, NAMES | st.just("_default"), st.sampled_from(["hosts.toml", "ca.crt"])),
    st.sampled_from(list(FILES.values())),
)


@settings(derandomize=True, deadline=None, max_examples=120, database=None)
@given(TREES, st.lists(OPTIONS, min_size=1, max_size=3))
def test_only_the_last_run_counts_and_removal_undoes_them_all(files, runs):
    with tempfile.TemporaryDirectory() as scratch:
        root, fresh = (plant(Path(scratch, name), files) for name in ("root", "fresh"))
        before = snapshot(root)
        for options in runs:
            assert "failed" not in actions(install(root, **options)).values()
        install(fresh, **runs[-1])
        assert snapshot(root) == snapshot(fresh)
        hosts_dir.remove(root)
        assert snapshot(root) == before
