"""Where chunks come from, and who steps aside: the rules alone, with a clock that the test moves."""

from p2pimg.pull.chain import FAR_BEHIND, Chain, Pace, redirect_for
from p2pimg.pull.neighbour import Aside, Neighbour
from p2pimg.pull.sources import ADRIFT_AFTER, BACKLOG, FIRST_TRIAL, QUIET, Invitations, Sources

from p2pimg.cluster.ranking import Rings
from p2pimg.oci.chunks import indexes

ALL = (1 << 40) - 1


def ring(count):
    """Addresses in the order of the chain."""
    addresses = [f"10.0.0.{number}:5051" for number in range(1, count + 1)]
    rings, order = Rings(addresses), addresses[:1]
    while len(order) < count:
        order.insert(0, rings.predecessor(order[0], 0))
    return order


def neighbour(address="10.0.1.1:5051", **said):
    return Neighbour(address, **{"heard": True, "swarms": True, "load": 1, **said})


def following(predecessor):
    sources = Sources("10.0.0.1:5051", 40)
    sources.predecessor = predecessor
    return sources


def chosen(sources, neighbours, now=1.0, have=0):
    found = {}
    for index, source in sources.choose(now, ALL, have, 0, neighbours):
        source.taking |= 1 << index
        found[index] = source
    return found


def test_chunks_are_taken_from_the_predecessor_while_they_arrive_there():
    before, other = neighbour(live=0b111), neighbour(have=0b11111)
    assert chosen(following(before), [other, before]) == {0: before, 1: before, 2: before}


def test_a_backlog_is_shared_only_with_a_spare_uplink():
    before, busy, spare = neighbour(have=ALL), neighbour(have=ALL), neighbour(have=ALL, load=0)
    taken = list(chosen(following(before), [before, busy, spare]).values())
    assert taken == [before] * BACKLOG + [spare] * BACKLOG


def test_a_silent_predecessor_is_replaced_at_once():
    before, other = neighbour(have=ALL, silent=QUIET), neighbour(have=0b1)
    assert chosen(following(before), [before, other]) == {0: other}


def test_a_source_is_spared_until_a_node_is_adrift():
    before, source = neighbour(), neighbour(have=0b11, scarce=0b11)
    sources = following(before)
    assert chosen(sources, [before, source], now=1) == {}
    assert chosen(sources, [before, source], now=1 + ADRIFT_AFTER - 0.1) == {}
    assert chosen(sources, [before, source], now=1 + ADRIFT_AFTER + 0.1) == {0: source, 1: source}


def test_an_idle_neighbour_that_is_ahead_is_used_unless_it_is_the_source():
    before, finished = neighbour(live=0b1), neighbour(have=ALL, load=0)
    assert chosen(following(before), [before, finished])[0] is finished
    before, source = neighbour(live=0b1), neighbour(have=ALL, scarce=ALL, load=0)
    assert chosen(following(before), [before, source]) == {0: before}


def test_a_large_swarm_takes_one_chunk_from_each_neighbour():
    neighbours = [neighbour(have=ALL) for _ in range(6)]
    sources = following(neighbours[0])
    sources.large = True
    assert list(chosen(sources, neighbours).values()) == neighbours


def test_a_source_tries_a_second_neighbour_and_keeps_it_only_if_it_gets_ahead():
    follower, other, invitations = neighbour(follows=True), neighbour(), Invitations()

    def guest_at(now):
        invitations.decide(now, ALL, [follower, other])
        return invitations.guest

    assert guest_at(1) is None
    assert guest_at(1 + FIRST_TRIAL) is other
    assert guest_at(2 + 2 * FIRST_TRIAL) is None
    other.have = 0b1111
    assert guest_at(2.1 + 2 * FIRST_TRIAL) is other


def test_a_follower_that_keeps_its_pace_is_seldom_tried():
    follower, other, invitations, trials = neighbour(follows=True), neighbour(), Invitations(), []
    for now in range(1, 26):
        follower.have = (1 << now) - 1
        invitations.decide(now, ALL, [follower, other])
        trials += [now] * (invitations.guest is other)
    assert trials == [3, 24]


def test_a_source_whose_follower_has_finished_leaves_the_rest_to_it():
    follower, other, invitations = neighbour(follows=True), neighbour(), Invitations()
    invitations.decide(1, 0b1, [follower, other])
    invitations.decide(1.5, 0b1, [other])
    assert invitations.guest is None
    invitations.decide(1.5 + ADRIFT_AFTER, 0b1, [other])
    assert invitations.guest is other


def fall_behind(chain, predecessor, since):
    predecessor.have = predecessor.taking = 0b111
    predecessor.rate = 3000
    for step in range(7):
        chain.watch(since + step / 4, 0, 0, predecessor)


def test_a_slow_predecessor_is_passed_by_and_a_second_one_shows_whose_fault_it_is():
    first, second, third, me = ring(4)
    members = [neighbour(first), neighbour(second, tail=first), neighbour(third, before=second)]
    chain = Chain(me, Pace(lambda: 1000))
    chain.arrange(0, members, is_source=False, large=False)
    assert chain.follows == third

    fall_behind(chain, members[2], since=1)
    chain.arrange(3, members, is_source=False, large=False)
    assert (chain.follows, chain.shunned, chain.aside) == (second, {third: Aside.SLOW}, Aside.NO)

    fall_behind(chain, members[1], since=6)
    chain.arrange(8, members, is_source=False, large=False)
    assert (chain.follows, chain.shunned, chain.aside) == (first, {}, Aside.SLOW)


def test_a_node_that_keeps_pace_shuns_nobody_however_long_its_backlog():
    before, me = ring(2)
    members, chain = [neighbour(before)], Chain(me, Pace(lambda: 2900))
    chain.arrange(0, members, is_source=False, large=False)
    fall_behind(chain, members[0], since=1)
    chain.arrange(3, members, is_source=False, large=False)
    assert (chain.follows, chain.shunned) == (before, {})


def test_a_late_joiner_is_passed_by():
    first, late, me = ring(3)
    members, chain = [neighbour(late, before=first)], Chain(me, Pace())
    chain.watch(1, (1 << FAR_BEHIND) - 1, 0, members[0])
    assert first in chain.arrange(1, members, is_source=False, large=False)
    assert chain.shunned == {late: Aside.LATE}


def test_late_nodes_line_up_but_not_behind_a_slow_one():
    slow, late, later = (
        neighbour(address, follows=True, aside=why)
        for address, why in zip(ring(3), (Aside.SLOW, Aside.LATE, Aside.LATE), strict=True)
    )
    assert [redirect_for(n, [slow, late, later]) for n in (late, later)] == ["", late.address]


def test_sets_of_chunks_are_read_lowest_first():
    assert list(indexes(0b101001)) == [0, 3, 5]
