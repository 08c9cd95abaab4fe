"""How a large swarm is fed, and what its nodes take: the rules alone, with a clock that the test moves."""

from p2pimg.pull.duties import Duties, Duty
from p2pimg.pull.grants import OVERDUE_AFTER, PER_NEIGHBOUR, TAKE_UP_WITHIN, Grants
from p2pimg.pull.sources import BLOBS_PER_SOURCE, QUIET, WINDOW

from tests.compat.test_rules import ALL, chosen, following, neighbour


def takers(count):
    return [neighbour(f"10.0.1.{number}:5051", allows_rest=True) for number in range(1, count + 1)]


def mesh(neighbours):
    sources = following(neighbours[0])
    sources.large = True
    return sources


def test_a_source_grants_each_chunk_to_one_neighbour_in_turn():
    neighbours, grants = takers(3), Grants()
    grants.decide(1, 0b1111, neighbours, busy=False)
    assert [n.granted for n in neighbours] == [0b1001, 0b0010, 0b0100]
    grants.decide(1, ALL, neighbours, busy=False)
    assert grants.placing == 3 * PER_NEIGHBOUR


def test_a_grant_moves_on_if_it_is_ignored_or_its_neighbour_falls_silent():
    (idle, dying, other), grants = takers(3), Grants()
    grants.decide(1, 0b11, [idle, dying], busy=False)
    dying.coming = dying.granted
    grants.decide(1.1 + TAKE_UP_WITHIN, 0b11, [idle, dying, other], busy=False)
    assert (idle.granted, dying.granted, other.granted) == (0, 0b10, 0b01)
    dying.silent, other.have = QUIET, 0b01
    grants.decide(1.2 + TAKE_UP_WITHIN, 0b11, [idle, dying, other], busy=False)
    assert (dying.granted, other.granted) == (0, 0b10)


def test_a_second_copy_leaves_only_when_it_is_overdue_and_the_uplink_is_free():
    (first, second), grants = takers(2), Grants()
    first.have = 0b1
    for turn, busy, granted in ((1, False, 0), (2, True, 0), (3, False, 0b1)):
        grants.decide(turn * OVERDUE_AFTER, 0b1, [first, second], busy=busy)
        assert second.granted == granted


def test_a_neighbour_of_an_earlier_release_gets_no_grants():
    old, new = neighbour(), *takers(1)
    Grants().decide(1, 0b11, [old, new], busy=False)
    assert (old.granted, new.granted) == (0, 0b11)


def test_only_granted_chunks_are_taken_from_a_source_unless_it_knows_no_grants():
    far = WINDOW + 5
    source = neighbour(have=ALL, scarce=ALL, allows_rest=True, grants=1 << far)
    assert chosen(mesh([source]), [source]) == {far: source}
    source = neighbour(have=0b1, scarce=0b1)
    assert chosen(mesh([source]), [source]) == {0: source}


def test_a_whole_chunk_that_the_others_lack_goes_first():
    first, second = neighbour(have=0b0111, live=0b1000), neighbour(have=0b0101)
    assert chosen(mesh([first]), [first, second])[1] is first


def test_chunks_that_nobody_offers_do_not_hold_the_window_back():
    giver = neighbour(have=1 << WINDOW)
    assert chosen(mesh([giver]), [giver]) == {WINDOW: giver}


def test_a_chunk_that_was_begun_in_vain_is_next_taken_only_whole():
    giver = neighbour(live=0b1)
    sources = mesh([giver])
    sources.wary = 0b1
    assert chosen(sources, [giver]) == {}
    giver.have = 0b1
    assert chosen(sources, [giver]) == {0: giver}


def test_neighbours_that_are_busy_with_other_blobs_give_one_chunk_between_them():
    neighbours = [neighbour(have=ALL) for _ in range(6)]
    sources = mesh(neighbours)
    sources.elsewhere = lambda address: BLOBS_PER_SOURCE
    assert len(chosen(sources, neighbours)) == 1


def test_duties_count_only_other_blobs_and_end_with_them():
    duties = Duties()
    duties.note("one", Duty(takers=["a"], givers=["b"], placing=3))
    assert (duties.serves("two"), duties.takes_from("two", "b"), duties.placing("two")) == (True, 1, 3)
    assert (duties.serves("one"), duties.takes_from("one", "b"), duties.placing("one")) == (False, 0, 0)
    assert not duties.serves("two", but_node="a")
    duties.note("one", Duty())
    assert not duties.serves("two")
