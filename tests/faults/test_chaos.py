import pytest

from benchmarks import chaos

pytestmark = [pytest.mark.real, pytest.mark.alone]


def test_a_short_run_of_every_fault_fails_no_pull_and_leaks_nothing(tmp_path):
    figures = chaos.run(tmp_path, nodes=4, pulls=100, seed=2)
    assert figures["problems"] == []
    assert figures["pulls"]["succeeded"] >= 100
    assert figures["faults"].keys() == set(chaos.Mischief.KINDS)
    assert figures["evictions"] > 0
