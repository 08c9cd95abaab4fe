import pytest

from tests.upstream.faulty import FaultyRegistry, in_thread


@pytest.fixture(autouse=True)
def _no_logins_of_whoever_runs_the_tests(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "no-docker-config"))


@pytest.fixture(scope="module")
def upstream():
    """The embedded registry, for a whole module. Each test uses repositories of its own."""
    with in_thread(FaultyRegistry(auth="bearer")) as (registry, _):
        yield registry
