"""A burst is spread over the workers that are starting for it, but never waits long for them."""

import itertools

import pytest

from rolloutd.pool import events as e
from rolloutd.pool.scaling import HOLD_SECONDS
from tests.pool.harness import Harness


def one_ready(**limits):
    h = Harness(**{"auto_ready": False, "max_workers": 4} | limits)
    h.feed(e.WorkerReady("w1"))
    return h


def burst(h, requests, slots=1):
    return [h.submit(slots) for _ in range(requests)]


@pytest.mark.parametrize("order", list(itertools.permutations(["w2", "w3", "w4"])))
@pytest.mark.parametrize(("requests", "slots"), [(512, 1), (64, 8), (1001, 1), (300, 1), (11, 48), (4, 100)])
def test_a_burst_comes_out_even(order, requests, slots):
    h = one_ready()
    burst(h, requests, slots)
    for worker in order:
        h.feed(e.WorkerReady(worker))
    assert h.fleet.placement.queued == 0
    if requests == 300:  # The first worker had 115 before the pool began to grow.
        assert sorted(h.loads()) == [92, 93, 115]
    else:
        assert max(h.loads()) - min(h.loads()) <= slots
        assert len(h.loads()) == 4


@pytest.mark.parametrize("delay", [1, 50, 200])
def test_workers_may_become_ready_in_the_middle_of_a_burst(delay):
    h = one_ready()
    for number in range(1, 513):
        h.submit()
        if number % delay == 0 or number == 512:
            h.ready_all()
    assert h.loads() == [128] * 4


def test_work_that_came_before_any_worker_is_spread_too():
    h = Harness(auto_ready=False, min_workers=4, max_workers=4)
    burst(h, 100)
    h.ready_all()
    assert h.loads() == [25] * 4


def test_slow_workers_hold_work_back_only_once_and_briefly():
    h = one_ready(max_workers=8, max_slots=2048)
    burst(h, 300)
    h.wait(HOLD_SECONDS - 0.5)
    burst(h, 100)
    assert h.loads() == [115]
    h.wait(0.5)
    assert h.loads() == [400]
    burst(h, 400)
    assert h.loads() == [800]


def test_a_later_burst_is_spread_again():
    h = one_ready(max_workers=8)
    burst(h, 400)
    h.ready_all()
    h.wait(10)
    burst(h, 624)
    h.ready_all()
    assert h.loads() == [128] * 8


def test_a_failed_start_ends_the_holding_back():
    h = one_ready()
    burst(h, 512)
    h.feed(e.WorkerExited("w2", "raised ImportError"))
    assert h.loads() == [512]


@pytest.mark.parametrize("event", [e.Reload("env", 1), e.WorkerBeat("w1", tainted="a hung thread")])
def test_nothing_is_held_back_for_a_replacement(event):
    h = Harness(min_workers=2, max_workers=2)
    h.auto_ready = False
    h.feed(event)
    burst(h, 400)
    assert h.fleet.placement.queued == 0


def test_holding_back_never_causes_a_refusal():
    h = one_ready(max_queued=10)
    assert not any(request.ended for request in burst(h, 522))


def test_holding_back_never_costs_a_request_its_deadline():
    h = one_ready()
    assert all(h.submit(timeout=HOLD_SECONDS).worker for _ in range(512))
