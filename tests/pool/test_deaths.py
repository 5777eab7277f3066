"""The search for a request that kills its worker, beside neighbours that take too long to finish meanwhile."""

import random

import pytest

from rolloutd.pool import events as e
from rolloutd.pool.isolation import EXTRA_WORKERS, MAX_WAIT
from tests.pool.harness import Harness


def pool(workers=1, requests=256, **limits):
    h = Harness(min_workers=workers, max_workers=workers, **limits)
    return h, [h.submit() for _ in range(requests)]


def join(h):
    h.feed(e.WorkerJoined(f"joined-{len(h.commands)}", "env"))


def extras(h):
    return [worker for worker in h.fleet.workers.values() if worker.extra]


def test_a_named_request_fails_in_three_deaths_and_its_neighbours_suffer_one():
    h, (culprit, *neighbours) = pool()
    for _ in range(3):
        h.wait(1)
        h.crash(culprit)
        assert h.loads() == [255]
    assert h.outcome(culprit).error.code == "worker_died"
    assert {request.attempts for request in neighbours} == {2}
    assert not extras(h)
    assert not h.fleet.crashes.count


def test_requests_that_are_named_together_are_parted_and_only_the_culprit_fails():
    h, requests = pool()
    h.crash(*requests[:4])
    assert [worker.load for worker in extras(h)] == [1] * 4
    h.crash(requests[2])
    h.crash(requests[2])
    h.start_order()
    h.wait(0.5)
    assert [request for request in requests if isinstance(h.outcome(request), e.Fail)] == [requests[2]]
    assert not extras(h)


@pytest.mark.parametrize("index", [0, 77, 255])
def test_deaths_that_name_nobody_are_narrowed_down_and_no_neighbour_waits(index):
    h, requests = pool()
    culprit = requests[index]
    while not culprit.ended:
        h.kill(culprit.worker)
        assert not h.fleet.placement.queued
    assert h.outcome(culprit).error.code == "worker_died"
    assert culprit.deaths <= 9
    assert len(h.running()) == 255
    assert sum(request.deaths for request in requests) <= 3 * 256


def test_more_culprits_than_extra_workers_wait_their_turn_away_from_the_neighbours():
    h, requests = pool()
    culprits, neighbours = requests[:12], requests[12:]
    for culprit in culprits:
        h.crash(culprit)
    while running := [culprit for culprit in culprits if culprit.worker]:
        assert len(extras(h)) <= EXTRA_WORKERS
        h.wait(2 * MAX_WAIT)
        h.crash(running[0])
    assert {(h.outcome(each).error.code, each.deaths - culprits.index(each)) for each in culprits} == {
        ("worker_died", 3)
    }
    assert {(request.deaths, request.ended) for request in neighbours} == {(12, False)}


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("victims", ["one", "all"])
def test_kills_from_outside_fail_nobody(seed, victims):
    chance = random.Random(seed)
    h, requests = pool(workers=chance.choice([1, 3]), requests=64)
    for _ in range(40 if victims == "one" else 15):
        h.wait(1)
        workers = list(h.fleet.workers.values())
        for worker in chance.sample(workers, 1 if victims == "one" else len(workers)):
            by_chance = [attempt for attempt in worker.running if chance.random() < 0.02][:1]
            h.feed(e.WorkerExited(worker.id, "was killed by SIGKILL", e.Evidence(tuple(by_chance))))
    assert not any(request.ended for request in requests)


def test_two_tasks_whose_deaths_name_nobody_cannot_shield_each_other():
    h, requests = pool(requests=16)
    while running := [request for request in requests[:2] if request.worker]:
        h.kill(min(running, key=lambda request: request.deaths).worker)
    assert [h.outcome(request).error.code for request in requests[:2]] == ["worker_died"] * 2
    assert len(h.running()) == 14


def test_a_suspect_returns_to_the_pool_if_no_extra_worker_starts():
    h, (culprit, *_) = pool(requests=8)
    h.auto_ready = False
    h.crash(culprit)
    [extra] = extras(h)
    h.feed(e.WorkerReady(next(worker.id for worker in h.fleet.workers.values() if not worker.extra)))
    assert h.loads() == [7]
    assert e.Retire(extra.id) in h.wait(MAX_WAIT)
    assert h.loads() == [8]


def test_a_suspect_waits_for_an_extra_worker_however_long_its_client_has_been_paused():
    h = Harness()
    culprit, neighbour = h.submit(timeout=60), h.submit(timeout=60)
    h.feed(e.ClientPaused("a", True))
    h.wait(120)
    h.auto_ready = False
    h.crash(culprit)
    h.ready_all()
    assert (culprit.worker.extra, neighbour.worker.extra) == (True, False)


def test_with_joined_workers_alone_a_named_request_holds_up_nobody():
    h, (culprit, *_) = pool(workers=0)
    for _ in range(3):
        join(h)
        assert h.loads() == [256]
        h.crash(culprit)
    assert h.outcome(culprit).error.code == "worker_died"


def test_with_joined_workers_alone_deaths_that_name_nobody_split_the_suspects_in_halves():
    h, requests = pool(workers=0, requests=8)
    for _ in range(2):
        join(h)
        h.kill(requests[0].worker)
    join(h)
    assert h.running() == requests[:4]


def test_a_stall_is_blamed_on_the_request_that_was_executing():
    h, (culprit, *neighbours) = pool(requests=8, stall_timeout=5)
    for _ in range(3):
        worker = culprit.worker.id
        h.wait(5, silent=[worker])
        h.now += 0.5
        h.feed(e.Tick({worker: e.Evidence((culprit.attempt,), crashed=True)}))
    assert "stall_timeout" in h.outcome(culprit).error.cause
    assert {request.deaths for request in neighbours} == {1}


def test_a_culprit_that_runs_out_of_time_is_not_told_to_raise_its_timeout():
    h, _ = pool(requests=8)
    crashing, blocking = h.submit(timeout=5), h.submit(timeout=5)
    h.crash(crashing)
    h.wait(7)
    h.now += 0.5
    h.feed(e.Tick({blocking.worker.id: e.Evidence((blocking.attempt,), crashed=True)}))
    assert h.outcome(crashing).error.code == "worker_died"
    assert "SIGSEGV" in h.outcome(crashing).error.cause
    assert h.outcome(blocking).error.cause.endswith("this task's code blocks the event loop.")
