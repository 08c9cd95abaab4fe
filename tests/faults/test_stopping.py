"""Daemons that are told to stop in the middle of a pull."""

import signal

from tests.faults.site import finish, total
from tests.lab.images import MIB


def test_sigterm_hands_the_lease_over_and_lets_open_responses_finish(site, transport):
    site.push("app", 16 * MIB)
    site.registry.faults.rate = 4 * MIB
    daemons = site.cluster(3)
    pulls = site.begin(daemons, "app")
    site.await_sent(3 * MIB)
    reader = max(daemons, key=lambda daemon: daemon.received()["upstream"])
    assert reader.terminate() == 0
    assert [pull.resumes for pull in finish(pulls.values())] == [0] * 3
    others = [daemon for daemon in daemons if daemon is not reader]
    assert total(others, "received_bytes_total", source="upstream") > 4 * MIB
    assert site.sent() <= 1.3 * 16 * MIB
    assert [daemon.terminate() for daemon in others] == [0, 0]


def test_nodes_that_all_stop_at_once_finish_their_layer_first(site):
    site.push("app", 12 * MIB)
    site.registry.faults.rate = 4 * MIB
    daemons = site.cluster(2, "--drain-timeout", "60")
    pulls = site.begin(daemons, "app")
    site.await_sent(4 * MIB)
    for daemon in daemons:
        daemon.process.signal(signal.SIGTERM)
    assert [pull.resumes for pull in finish(pulls.values())] == [0, 0]
    assert [daemon.process.wait() for daemon in daemons] == [0, 0]
    assert site.sent() <= 1.3 * 12 * MIB


def test_sigterm_ends_a_daemon_whose_peer_is_frozen_and_whose_registry_stalls(site):
    site.push("app", 8 * MIB)
    site.registry.faults.stall_after = 2 * MIB
    stopping, frozen = site.cluster(2, "--drain-timeout", "1")
    pulls = site.begin([stopping, frozen], "app")
    site.await_sent(2 * MIB)
    frozen.freeze()
    assert stopping.terminate(30) == 0
    assert isinstance(pulls[stopping].exception(30), ConnectionRefusedError)  # closed cleanly, so it resumed
