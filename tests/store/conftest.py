import subprocess

import pytest

from tests.lab.needs import need_root
from tests.upstream.faulty import FaultyRegistry, in_thread


@pytest.fixture
def upstream():
    with in_thread(FaultyRegistry()) as (registry, _):
        registry.names = {"registry.test": registry.url}
        yield registry


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 32 MiB."""
    need_root()
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
