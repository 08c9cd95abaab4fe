"""A mesh on links so slow that one piece takes longer than a tick. The clock is simulated."""

from benchmarks.simulator.model import Model
from benchmarks.simulator.world import simulate
from tests.lab.images import MIB


def test_slow_links_are_not_taken_for_stalls_and_the_reader_uploads_about_one_copy():
    layers = 20 * MIB, 6 * MIB, 3 * MIB
    run = simulate(Model(20, layers, 3e6 / 8, spread=0.05, step=0.05, connect=0.05, mesh=True))
    assert run["most_uploaded_copies"] <= 1.3
    assert run["slowest"] <= 1.4
