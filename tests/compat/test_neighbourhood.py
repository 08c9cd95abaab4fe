"""What a node tells its neighbours, and what it does about late chunks. The network is a list."""

import pytest
from p2pimg.pull.chain import Pace
from p2pimg.pull.duties import Duty
from p2pimg.pull.neighbour import Mood, State, to_bytes
from p2pimg.pull.neighbourhood import SILENCE, STALLED_AFTER, Neighbourhood
from p2pimg.pull.remedies import REPAIR_PATIENTLY_AFTER, STUCK_AFTER, Download, Remedies, Remedy
from p2pimg.pull.sources import ADRIFT_AFTER
from p2pimg.pull.stock import Stock
from p2pimg.pull.suspects import Suspects

from p2pimg.oci.chunks import Layout
from p2pimg.oci.digest import Digest
from tests.compat.test_rules import ring

BLOB, SIZE = Digest.of(b"blob"), 40 << 20
BEFORE, ME, AFTER, RESERVE = ring(4)


class Node:
    def __init__(self, rate=0):
        self.address, self.own, self.told = ME, {ME}, []
        self.around = Neighbourhood(self, Suspects(), BLOB, Stock(Layout.of(SIZE)), "", Pace(lambda: rate))
        self.around.swarm = b"same"

    def is_down(self, address):
        return False

    def tell(self, address, state):
        self.told.append((address, state))

    def hear(self, sender, **said):
        urgent = self.around.hear(State(BLOB, SIZE, Mood.LINKED, swarm=b"same", **said), sender)
        self.work()
        return urgent

    def work(self):
        self.around.choose()
        self.around.tell(1, 0, 0)

    def last_told(self, address):
        return [state for to, state in self.told if to == address][-1]


@pytest.mark.parametrize(("allows_rest", "count"), [(True, 2), (False, 6)])
def test_a_reserve_neighbour_hears_less_often_if_its_release_allows_it(allows_rest, count):
    node = Node()
    for number in range(25):
        node.hear(BEFORE, allows_rest=True)
        node.hear(RESERVE, allows_rest=allows_rest)
        if not number:
            node.told.clear()
            continue
        node.around.tick(number)
        node.work()
    receivers = [address for address, _ in node.told]
    assert (receivers.count(RESERVE), receivers.count(BEFORE)) == (count, 6)


def test_a_neighbour_that_rests_is_dropped_that_much_later():
    node = Node()
    node.hear(BEFORE)
    node.hear(RESERVE, allows_rest=True, rests=to_bytes(8))
    left = []
    for number in range(SILENCE + 9):
        node.around.tick(number)
        left.append(len(node.around.members))
    assert left == [2] * SILENCE + [1] * 8 + [0]


def test_only_news_that_can_move_a_chunk_is_urgent():
    node = Node()
    assert [node.hear(sender) for sender in (BEFORE, RESERVE, BEFORE, RESERVE)] == [True, True, True, False]
    assert node.hear(RESERVE, takes=b"\1", asks=b"\1")


def test_a_node_that_serves_another_blob_does_not_pass_for_spare():
    node = Node()
    node.around.pace.duties.note("another", Duty(takers=[AFTER]))
    node.hear(RESERVE)
    node.hear(AFTER)
    assert (node.last_told(RESERVE).load, node.last_told(AFTER).load) == (1, 0)


def test_a_long_or_busy_chain_is_waited_for_and_a_broken_one_is_not():
    node = Node()
    node.hear(BEFORE)
    node.hear(RESERVE)
    assert node.around.wants_holders(ADRIFT_AFTER + 1)
    node.around.meet([], [], pullers=48)
    assert [node.around.wants_holders(idle) for idle in (ADRIFT_AFTER + 1, 10)] == [False, True]
    node.hear(BEFORE, rate=1 << 20)
    assert not node.around.wants_holders(10)
    node.around.drop(node.around.members[RESERVE], "it does not answer")
    assert node.around.wants_holders(STALLED_AFTER + 0.1)


def verdicts(node, moments, *, moving):
    remedies, download = Remedies(node.around), Download(node.around.members[BEFORE], 1, 1)
    for now in moments:
        download.progressed = now if moving else 1
        yield remedies.judge(now, 0, download, have=0, idle=0)[0]


@pytest.mark.parametrize(("coming", "remedy"), [(b"\1", Remedy.NONE), (b"", Remedy.REPAIR)])
def test_a_chunk_that_the_predecessor_still_awaits_is_left_to_it(coming, remedy):
    node = Node()
    node.hear(BEFORE, live=b"\1", coming=coming, rate=1 << 20)
    assert list(verdicts(node, [2 + REPAIR_PATIENTLY_AFTER], moving=False)) == [remedy]


@pytest.mark.parametrize(("rate", "remedy"), [(1000, Remedy.NONE), (300, Remedy.HELP)])
def test_a_busy_neighbour_is_asked_for_help_only_by_a_node_that_falls_behind(rate, remedy):
    node = Node(rate)
    node.hear(BEFORE, have=b"\1", rate=1000, load=1)
    node.hear(RESERVE, have=b"\1", load=1)
    node.around.members[BEFORE].taking = 1
    assert list(verdicts(node, [1, 20], moving=True)) == [Remedy.NONE, remedy]


@pytest.mark.parametrize(("moving", "remedy"), [(True, Remedy.NONE), (False, Remedy.HELP)])
def test_in_a_large_swarm_a_chunk_that_pauses_soon_gets_help(moving, remedy):
    node = Node(1000)
    node.hear(BEFORE, live=b"\1", large=True)
    node.hear(RESERVE, have=b"\1", load=1)
    assert list(verdicts(node, [1.1 + STUCK_AFTER], moving=moving)) == [remedy]


@pytest.mark.parametrize(("scarce", "remedy"), [(0, Remedy.HELP), (1, Remedy.NONE)])
def test_a_source_that_still_feeds_the_chain_is_no_helper(scarce, remedy):
    node = Node()
    node.hear(BEFORE, have=to_bytes(1), load=1)
    node.hear(RESERVE, have=to_bytes(1), scarce=to_bytes(scarce), load=1)
    node.around.members[BEFORE].taking = 1
    download = Download(node.around.members[BEFORE], began=1, progressed=60, ready=1)
    assert Remedies(node.around).judge(60, 0, download, 0, 0)[0] is remedy
