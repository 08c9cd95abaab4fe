import pytest

from tests.faults.site import Site, errors_logged


@pytest.fixture
def site(tmp_path):
    """On loopback. No fault may make a daemon log an error."""
    with Site(tmp_path) as made:
        yield made
        assert not errors_logged(made.daemons)


@pytest.fixture
def wired(tmp_path, network):
    """The same in namespaces, at 32 Mbit/s."""
    with Site(tmp_path, network, rate=32) as made:
        made.small_buffers = True
        yield made
        assert not errors_logged(made.daemons)
