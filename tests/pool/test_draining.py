"""Recycling, reloading and shrinking always leave a ready worker."""

from collections import Counter

import pytest

from rolloutd.pool import events as e
from tests.pool.harness import Harness

REASONS = {
    "asked": e.RecycleWorker,
    "tainted": lambda worker: e.WorkerBeat(worker, tainted="a hung thread"),
    "oversized": lambda worker: e.WorkerBeat(worker, memory=101),
}


def states(h):
    return {worker.id: worker.state for worker in h.fleet.workers.values()}


def fail_starts(h):
    for worker, state in states(h).items():
        if state == "starting":
            h.feed(e.WorkerExited(worker, "was refused"))


@pytest.mark.parametrize("reason", [*REASONS, "used up"])
def test_a_worker_keeps_serving_until_there_is_room_for_its_replacement(reason):
    h = Harness(max_memory=100, recycle_after=1 if reason == "used up" else None)
    stragglers = []
    for _ in range(10):
        stragglers.append(h.submit())
        if reason in REASONS:
            h.feed(REASONS[reason](stragglers[-1].worker.id))
        h.wait(0.5)
    assert states(h) == {"w1": "draining", "w2": "draining", "w3": "ready"}
    assert h.loads() == [8]
    h.finish(stragglers[0])
    assert states(h) == {"w2": "draining", "w3": "draining", "w4": "ready"}


@pytest.mark.parametrize("workers", [1, 3])
def test_recycle_after_is_exact_though_workers_are_slow_to_start_and_to_exit(workers):
    h = Harness(auto_ready=False, min_workers=workers, max_workers=workers, recycle_after=2)
    requests = [h.submit() for _ in range(60)]
    while not all(request.ended for request in requests):
        for _ in range(3):
            h.ready_all()
            h.start_order()
            h.wait(0.5)
            assert h.fleet.problem(h.now) is None
        for worker in [worker for worker, state in states(h).items() if state == "stopping"]:
            h.feed(e.WorkerExited(worker, "exited with status 0"))
    assert max(Counter(c.worker for c in h.commands if isinstance(c, e.Dispatch)).values()) == 2


@pytest.mark.parametrize("reason", REASONS)
def test_all_but_the_last_ready_worker_drain_before_their_replacements_are_ready(reason):
    h = Harness(min_workers=2, max_workers=2, max_memory=100)
    h.auto_ready = False
    h.submit(), h.submit()
    h.feed(REASONS[reason]("w1"))
    h.feed(REASONS[reason]("w2"))
    assert states(h) == {"w1": "draining", "w2": "ready", "w3": "starting", "w4": "starting"}
    assert h.submit().worker.id == "w2"
    h.feed(e.WorkerReady("w4"))
    assert states(h)["w2"] == "draining"


def test_a_used_up_worker_serves_on_while_its_replacements_fail():
    h = Harness(recycle_after=1)
    h.auto_ready = False
    h.finish(h.submit())
    for _ in range(100):
        h.wait(0.5)
        fail_starts(h)
        h.finish(h.submit())
    assert h.fleet.crashes.looping
    h.auto_ready = True
    h.wait(40)
    assert "w1" not in states(h)
    assert h.loads() == [0]


def test_no_ready_worker_is_recycled_until_a_new_one_has_lasted():
    h = Harness(min_workers=3, max_workers=3)
    h.auto_ready = False
    h.feed(e.RecycleWorker("w1"))
    fail_starts(h)
    h.feed(e.RecycleWorker("w2"))
    h.feed(e.RecycleWorker("w3"))
    h.feed(e.WorkerReady("w5"))
    assert (states(h)["w2"], states(h)["w3"]) == ("ready", "ready")
    h.wait(5)
    assert (states(h)["w2"], states(h)["w3"]) == ("stopping", "stopping")


@pytest.mark.parametrize("workers", [1, 2])
def test_every_reload_starts_a_worker_whatever_stragglers_remain(workers):
    h = Harness(min_workers=workers, max_workers=workers)
    for generation in range(1, 12):
        for _ in range(workers):
            h.submit()
        h.feed(e.Reload("env", generation))
        assert generation in [worker.generation for worker in h.fleet.ready_workers()]
        assert len(h.fleet.workers) <= 3 * workers + generation


def shrunk():
    h = Harness(max_workers=2, slots=10, shrink_after=1, max_memory=100)
    requests = [h.submit() for _ in range(12)]
    for request in requests[2:-1]:
        h.finish(request)
    h.wait(2)
    assert states(h) == {"w1": "ready", "w2": "draining"}
    return h


def test_a_worker_that_drains_because_the_pool_shrank_is_taken_back():
    h = shrunk()
    for _ in range(13):
        h.submit()
    assert states(h) == {"w1": "ready", "w2": "ready"}
    assert h.loads() == [8, 8]


@pytest.mark.parametrize(
    "event", [*(reason("w2") for reason in REASONS.values()), e.TemplateLost(["w2"]), e.Reload("env", 1)]
)
def test_an_unfit_worker_is_not_taken_back(event):
    h = shrunk()
    h.feed(event)
    for _ in range(13):
        h.submit()
    assert states(h)["w2"] == "draining"
    assert len(h.loads()) == 2


@pytest.mark.parametrize("reason", REASONS)
def test_a_joined_worker_drains_at_once_even_if_it_is_the_last(reason):
    h = Harness(min_workers=0, max_workers=0, max_memory=100)
    h.feed(e.WorkerJoined("joined", "env"))
    request = h.submit()
    h.feed(REASONS[reason]("joined"))
    assert states(h) == {"joined": "draining"}
    assert e.Retire("joined") in h.finish(request)
    assert h.feed(e.RecycleWorker("joined")) == []
