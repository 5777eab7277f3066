"""A group's slots are freed member by member, before or after its reply."""

import pytest

from rolloutd.pool import events as e
from tests.pool.harness import Harness


def test_the_reply_is_delivered_while_teardowns_hold_slots():
    h = Harness(slots=4, max_slots=4)
    group, waiting = h.submit(4), h.submit(3)
    assert h.feed(e.Finished("w1", 1, "reply", held=2)) == [e.Deliver(group, "reply")]
    assert (group.held, h.loads()) == (2, [2])
    assert h.feed(e.SlotsFreed("w1", 1, 1)) == [e.Dispatch("w1", waiting, 2)]
    assert h.feed(e.SlotsFreed("w1", 1, 0)) == []
    assert h.fleet.workers["w1"].running == {2: waiting}
    assert h.feed(e.SlotsFreed("w1", 1, 0)) == h.feed(e.SlotsFreed("w9", 1, 0)) == []


@pytest.mark.parametrize(("reports", "held"), [([3], 3), ([2, 3], 2), ([9], 4), ([0], 1), ([-5], 1)])
def test_a_running_request_holds_at_least_one_slot_and_never_gains_one(reports, held):
    h = Harness()
    group = h.submit(4)
    for report in reports:
        h.feed(e.SlotsFreed("w1", 1, report))
    assert (group.held, h.loads(), h.fleet.placement.running) == (held, [held], held)
    assert h.finish(group) == [e.Deliver(group)]
    assert (group.held, h.loads()) == (0, [0])


@pytest.mark.parametrize(("freed_to", "finished_with", "held"), [(2, 3, 2), (0, 3, 0), (4, -1, 0), (4, 9, 4)])
def test_the_lowest_report_counts_whichever_came_first(freed_to, finished_with, held):
    h = Harness()
    h.submit(4)
    h.feed(e.SlotsFreed("w1", 1, freed_to))
    h.feed(e.Finished("w1", 1, held=finished_with))
    assert h.loads() == [held]
    assert bool(h.fleet.workers["w1"].running) == bool(held)


def test_a_cancelled_group_frees_its_slots_one_by_one():
    h = Harness()
    group = h.submit(4)
    h.feed(e.CancelRequested("a", group.id))
    h.feed(e.SlotsFreed("w1", 1, 3))
    assert h.loads() == [3]
    assert h.feed(e.Finished("w1", 1, held=1)) == []
    h.feed(e.SlotsFreed("w1", 1, 0))
    assert h.loads() == [0]


def test_a_draining_worker_is_retired_after_its_last_teardown():
    h = Harness()
    group = h.submit(4)
    h.feed(e.Reload("env", 1))
    assert h.feed(e.Finished("w1", 1, held=1)) == [e.Deliver(group)]
    assert e.Retire("w1") in h.feed(e.SlotsFreed("w1", 1, 0))


def test_a_retry_takes_all_of_its_slots_again():
    h = Harness()
    group = h.submit(4)
    h.feed(e.SlotsFreed("w1", 1, 0))
    h.kill(group.worker)
    assert (group.held, group.worker.load, h.fleet.placement.running) == (4, 4, 4)
    h.feed(e.Finished(group.worker.id, 2, held=2))
    assert h.fleet.placement.running == 2


def test_a_teardown_is_no_suspect_in_a_death_but_its_neighbour_was_not_alone():
    h = Harness()
    done, neighbour = h.submit(2), h.submit()
    h.feed(e.Finished("w1", 1, held=1))
    h.kill(neighbour.worker)
    assert (done.deaths, done.attempts, done.held) == (0, 1, 0)
    assert (neighbour.deaths, neighbour.strikes) == (1, 0)
