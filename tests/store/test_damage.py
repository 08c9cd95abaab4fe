"""Crashes, and rot in each kind of file."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from p2pimg.demo.images import make_image
from tests.lab.daemon import Daemon, cluster
from tests.lab.waiting import wait_for
from tests.store.looks import MIB, damage_count, fetch, folder_of, holds, rot, settle


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


HARMS = [(name, harm) for name in ("0", "2", "list") for harm in (rot, truncate, lambda path: path.unlink())]


def test_kills_cost_little_and_leave_nothing(upstream, tmp_path):
    done, big = upstream.add("app", "1", make_image([2 * MIB, 24 * MIB])).layers
    with cluster(2, tmp_path, upstream.names) as (node, other), ThreadPoolExecutor() as pool:
        fetch(node, done)
        upstream.faults.rate = 8 * MIB
        for mark in (3, 7.3, 12.6, 18):
            client = pool.submit(fetch, node, big)
            wait_for(lambda m=mark: upstream.counts.blob_bytes > m * MIB, "progress", interval=0.005)
            node.kill()
            assert client.exception()
            node.start()
            assert not list(node.data_dir.rglob("*.tmp")) and holds(node, done)
        upstream.faults.rate = None
        fetch(node, big)
        assert upstream.counts.blob_bytes < 1.6 * big.size  # starting again each time would make it 2.4
        node.restart()
        other.wait_for_peers(2)
        upstream.counts.reset()
        for blob in (done, big):
            fetch(other, blob)
        assert upstream.counts.blob_bytes == damage_count(node) == 0
        assert set((node.data_dir / "blobs").iterdir()) == {folder_of(node, done), folder_of(node, big)}


def test_rot_is_never_served_and_is_mended(upstream, tmp_path):
    [blob] = upstream.add("app", "1", make_image([4 * MIB])).layers
    with Daemon(tmp_path / "n", upstream.names) as node, ThreadPoolExecutor() as pool:
        fetch(node, blob)
        settle(node)
        for name, harm in HARMS[:3] + HARMS[6:]:
            before = damage_count(node)
            upstream.counts.reset()
            harm(folder_of(node, blob) / name)
            list(pool.map(lambda _: fetch(node, blob), range(3)))
            assert damage_count(node) == before + 1
            assert 0 < upstream.counts.blob_bytes <= (blob.size if name == "list" else blob.size / 2)
            settle(node)
        shutil.rmtree(folder_of(node, blob))
        fetch(node, blob)
        assert holds(node, blob)


@pytest.mark.parametrize("harm", [rot, truncate])
def test_damage_after_the_hash_does_not_reach_a_slow_client(upstream, tmp_path, harm):
    """When the client pauses, some chunks are in its socket, and the next ones have been verified."""
    [blob] = upstream.add("app", "1", make_image([24 * MIB])).layers
    with Daemon(tmp_path / "n", upstream.names) as node:
        fetch(node, blob)
        settle(node)
        chunks = [path for path in folder_of(node, blob).iterdir() if path.name.isdecimal()]

        def harm_all(_):
            if chunks:
                time.sleep(0.3)
                node.freeze()  # or it may begin to mend the blob, and then find the rest as new damage
                while chunks:
                    harm(chunks.pop())
                node.thaw()

        fetch(node, blob, harm_all)
        assert damage_count(node) == 1


def test_rot_on_the_only_holder(upstream, tmp_path):
    blobs = upstream.add("app", "1", make_image([3 * MIB] * 3)).layers
    with cluster(2, tmp_path, upstream.names) as (holder, node):
        for blob in blobs:
            fetch(holder, blob)
        settle(holder)
        for blob, (name, harm) in zip(blobs, (HARMS[3], HARMS[5], HARMS[7]), strict=True):
            harm(folder_of(holder, blob) / name)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda blob: fetch(node, blob), blobs))
        assert damage_count(holder) == 3
        assert damage_count(node) == 0


def test_a_daemon_starts_on_a_folder_in_which_everything_is_damaged(upstream, tmp_path):
    image = upstream.add("app", "1", make_image([3 * MIB, 1000]))
    with Daemon(tmp_path / "n", upstream.names) as node:
        node.pull("app:1")
        node.terminate()
        for path in node.data_dir.glob("blobs/*/*"):
            rot(path)
        for name in ("format", "node-secret"):
            (node.data_dir / name).write_bytes(b"")
        truncate(node.data_dir / "records.db")
        node.start()
        assert node.pull("app:1").digest == image.manifest.digest
        assert damage_count(node) >= 5
        assert len((node.data_dir / "node-secret").read_bytes()) == 64
