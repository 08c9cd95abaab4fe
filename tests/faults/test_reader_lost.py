"""The node that reads the registry fails in the middle of a layer."""

import pytest

from tests.faults.scenes import takeover
from tests.faults.site import total
from tests.lab.images import MIB

pytestmark = [pytest.mark.real, pytest.mark.usefixtures("transport")]

SIZE = 16 * MIB


@pytest.mark.parametrize(
    ("role", "fault"), [("reader", "killed"), ("reader", "cut off"), ("coordinating reader", "killed")]
)
def test_another_node_resumes_where_the_reader_stopped(wired, role, fault):
    outcome = takeover(wired, 4, SIZE, [role], fault)
    assert outcome.resumes == 0
    assert outcome.copies <= 1.3
    assert outcome.copies - outcome.unshared <= 1.25
    assert [seen for seen in wired.registry.log if "Range" in seen.headers]


def test_the_reader_freezes_with_two_coordinators_and_all_finish_once_thawed(wired):
    outcome = takeover(wired, 5, SIZE, ["reader", "coordinator", "deputy"], "frozen")
    assert outcome.resumes == 0
    assert outcome.copies <= 1.3
    assert outcome.copies - outcome.unshared <= 1.25
    for victim in outcome.victims:
        victim.thaw()
    wired.pull(outcome.victims, "app")
    assert wired.sent() / SIZE <= outcome.copies + 0.2


def test_a_slowed_reader_hands_over(wired):
    outcome = takeover(wired, 4, 2 * SIZE, ["reader"], "slowed")
    assert outcome.resumes == 0
    assert outcome.copies <= 1.3
    assert outcome.copies - outcome.unshared <= 1.25
    assert total(outcome.victims, "received_bytes_total") < 0.7 * 2 * SIZE
