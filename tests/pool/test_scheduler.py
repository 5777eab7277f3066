import pytest

from rolloutd.pool import events as e
from rolloutd.pool.scaling import CULPRITS_TOLERATED
from rolloutd.protocol import Draining, NotReady, Overloaded
from tests.pool.harness import Harness


def fixed(workers, **limits):
    return Harness(min_workers=workers, max_workers=workers, **limits)


def of_type(commands, kind):
    return [command for command in commands if isinstance(command, kind)]


def test_work_goes_to_the_fewest_slots_and_a_group_is_not_split():
    h = fixed(2)
    h.submit(8)
    for _ in range(6):
        h.submit()
    assert h.loads() == [8, 6]


def test_work_waits_for_a_ready_worker():
    h = Harness(auto_ready=False)
    request = h.submit()
    assert h.commands == [e.Spawn("w1", "env", 0)]
    assert h.feed(e.WorkerReady("w1")) == [e.Dispatch("w1", request, 1)]


def test_the_pool_grows_at_exactly_90_percent_up_to_its_maximum():
    h = Harness(max_workers=3, slots=10, max_slots=40)
    sizes = []
    for _ in range(40):
        h.submit()
        sizes.append(len(h.loads()))
    assert sizes == [1] * 8 + [2] * 9 + [3] * 23


def test_the_pool_shrinks_to_the_peak_of_a_quiet_spell_by_draining():
    h = Harness(max_workers=4, slots=10, max_slots=40, shrink_after=10)
    requests = [h.submit() for _ in range(36)]
    for request in requests[:26]:
        h.finish(request)
    h.wait(9)
    assert len(h.loads()) == 4
    h.wait(2)
    assert len(h.loads()) == 2
    assert not of_type(h.commands, e.AbortAttempt)
    h.start_order()
    h.wait(11)
    assert h.loads() == [0]


def test_lagging_loops_grow_the_pool_a_worker_at_a_time():
    h = Harness(max_workers=4)
    for _ in range(10):
        h.submit()
    h.wait(1, lag=1.0)
    assert len(h.loads()) == 2
    h.wait(10, lag=1.0)
    assert len(h.loads()) == 4


def test_a_new_worker_takes_the_backlog_at_once():
    h = Harness(auto_ready=False, max_workers=2, slots=2, max_slots=4)
    h.feed(e.WorkerReady("w1"))
    for _ in range(7):
        h.submit()
    assert len(of_type(h.feed(e.WorkerReady("w2")), e.Dispatch)) == 3


def test_a_group_past_the_cap_runs_alone_while_other_workers_carry_on():
    h = fixed(2, slots=2, max_slots=4)
    first, second = h.submit(), h.submit()
    large, small = h.submit(9), h.submit()
    assert large.worker is None
    assert small.worker is not None
    h.finish(first if first.worker is not small.worker else second)
    assert sorted(h.loads()) == [2, 9]
    assert h.submit().worker is small.worker


def test_small_requests_do_not_overtake_a_group_that_is_waiting_for_room():
    h = fixed(1, slots=4, max_slots=4)
    running = [h.submit() for _ in range(4)]
    group, late = h.submit(3), h.submit()
    assert h.start_order() == [*running, group, late]


def test_clients_share_by_slots_and_not_by_requests():
    h = fixed(1, slots=4, max_slots=4)
    h.submit(4, "blocker")
    for _ in range(10):
        h.submit(4, "groups")
    for _ in range(40):
        h.submit(1, "singles")
    first = h.start_order()[1:26]
    assert [request.client for request in first].count("groups") == 5


def test_a_higher_priority_goes_first_but_cannot_starve_a_lower():
    h = fixed(1, slots=1, max_slots=1)
    h.submit()
    low = h.submit(priority=-1)
    while low.worker is None:
        h.submit(priority=5)
        h.wait(1)
        h.finish(h.running()[0])
        assert h.now < 40
    assert h.now > 30


def test_urgent_requests_that_never_wait_cannot_starve_a_group():
    h = fixed(1, slots=4, max_slots=4)
    h.submit()
    group = h.submit(4)
    while group.worker is None:
        h.submit(priority=5)
        h.wait(1)
        h.finish(h.running()[0])
        assert h.now < 40


def test_a_full_queue_refuses_with_a_hint_and_names_the_setting():
    h = fixed(1, slots=1, max_slots=1, max_queued=3, max_queued_bytes=1000)
    for _ in range(4):
        assert h.outcome(h.submit(size=300)) is None
    error = h.outcome(h.submit()).error
    assert isinstance(error, Overloaded)
    assert error.retry_after > 0
    assert "max_queued (3)" in str(error)
    assert h.outcome(h.submit(cannot_retry=True)) is None
    assert "max_queued_bytes" in str(h.outcome(h.submit(size=300, cannot_retry=True)).error)


def test_one_client_cannot_keep_another_out_of_the_queue():
    h = fixed(1, slots=1, max_slots=1, max_queued=10)
    hog = [h.submit(client="hog") for _ in range(11)]
    other = [h.submit(client="other") for _ in range(10)]
    assert [h.outcome(request) is None for request in other] == [True] * 5 + [False] * 5
    assert [h.outcome(request) is None for request in hog] == [True] * 6 + [False] * 5
    assert h.fleet.placement.queued == 10


def test_cancelled_work_holds_its_slots_until_the_worker_confirms():
    h = fixed(1, slots=1, max_slots=1)
    first, second = h.submit(), h.submit()
    assert h.feed(e.CancelRequested("someone else", first.id)) == []
    assert h.feed(e.CancelRequested("a", first.id)) == [e.AbortAttempt("w1", 1), e.ConfirmCancel(first)]
    assert h.feed(e.Finished("w1", 1)) == [e.Dispatch("w1", second, 2)]


def test_a_stalled_client_waits_and_others_pass():
    h = fixed(1, slots=1, max_slots=1)
    first, held, other = h.submit(), h.submit(), h.submit(client="b")
    h.feed(e.ClientStalled("a", True))
    assert h.start_order() == [first, other]
    h.feed(e.ClientStalled("a", False))
    assert held.worker is not None


def test_a_reply_from_a_superseded_attempt_is_dropped():
    h = fixed(2, stall_timeout=5)
    request = h.submit()
    worker, attempt = request.worker.id, request.attempt
    assert [kill.worker for kill in of_type(h.wait(6, silent=[worker]), e.Kill)] == [worker]
    assert h.feed(e.Finished(worker, attempt)) == []
    assert h.finish(request) == [e.Deliver(request)]
    assert request.attempts == 2


@pytest.mark.parametrize("workers", [1, 2, 5])
@pytest.mark.parametrize("killers", [[0], [63], [7, 8, 40]])
def test_killers_fail_alone_and_every_neighbour_is_delivered(workers, killers):
    h = fixed(workers)
    requests = [h.submit() for _ in range(64)]
    deadly = [requests[index] for index in killers]
    while not all(request.ended for request in requests):
        if doomed := [request.worker for request in deadly if request.worker]:
            h.kill(doomed[0])
        elif running := h.running():
            h.finish(running[0])
        else:
            h.wait(1)
    for request in requests:
        if request in deadly:
            assert h.outcome(request).error.code == "worker_died"
            assert int(request.strikes) == 3
            assert request.attempts <= (8 if len(killers) == 1 else 32)
        else:
            assert h.outcome(request) == e.Deliver(request)


@pytest.mark.parametrize("how", ["with their template", "by stalling"])
def test_workers_that_die_together_cost_each_request_one_death(how):
    h = fixed(3, stall_timeout=5)
    requests, workers = [h.submit() for _ in range(9)], list(h.fleet.workers.values())
    if how == "by stalling":
        h.wait(6, silent=[worker.id for worker in workers])
    else:
        h.feed(e.TemplateLost([worker.id for worker in workers]))
        for worker in workers:
            h.kill(worker)
    assert [request.attempts for request in requests] == [2] * 9


def test_what_must_not_run_twice_fails_at_the_first_death():
    h = fixed(1)
    request = h.submit(repeatable=False)
    h.kill(request.worker)
    assert not h.outcome(request).error.retryable
    assert request.attempts == 1


def test_a_crash_loop_backs_off_shows_its_cause_and_ends_when_a_worker_lasts():
    h = Harness(auto_ready=False)
    waiting, spawned_at = h.submit(), []
    while not waiting.ended:
        if h.fleet.workers:
            spawned_at.append(h.now)
            h.feed(e.WorkerExited(next(iter(h.fleet.workers)), "raised ImportError"))
        else:
            h.wait(0.5)
    assert spawned_at == [0, 0, 0, 0.5, 1.5, 3.5, 7.5, 15.5]
    assert "ImportError" in h.outcome(waiting).error.cause
    assert isinstance(h.outcome(h.submit()).error, NotReady)
    h.auto_ready = True
    h.wait(17)
    assert "crash loop" in h.fleet.problem(h.now)
    h.wait(5)
    assert h.fleet.problem(h.now) is None


def test_one_deadline_covers_the_queue_and_the_worker():
    h = fixed(1, slots=1, max_slots=1)
    running, queued = h.submit(timeout=5), h.submit(timeout=2)
    h.wait(2.5)
    assert (h.outcome(queued).error.phase, h.outcome(running)) == ("queue", None)
    h.wait(4.5)
    assert h.outcome(running) is None
    h.wait(0.5)
    assert h.outcome(running).error.code == "deadline"
    assert h.loads() == [1]


def test_workers_are_recycled_by_count_and_by_memory():
    h = fixed(1, recycle_after=2, max_memory=100)
    first, second, third = h.submit(), h.submit(), h.submit()
    h.wait(0.5)
    assert first.worker is second.worker is not third.worker
    swollen = third.worker.id
    h.feed(e.WorkerBeat(swollen, memory=101))
    assert h.submit().worker.id != swollen
    assert e.Retire(swollen) in h.finish(third)


def test_a_reload_keeps_old_workers_until_new_ones_are_ready():
    h = fixed(1)
    h.auto_ready = False
    assert h.feed(e.Reload("env", 1)) == [e.Spawn("w2", "env", 1)]
    old = h.submit()
    h.feed(e.WorkerReady("w2"))
    assert (old.worker.id, h.submit().worker.id) == ("w1", "w2")
    assert h.finish(old) == [e.Deliver(old), e.Retire("w1")]


def test_a_drain_finishes_accepted_work_then_fails_what_outlasts_the_grace():
    h = fixed(1, slots=1, max_slots=1)
    quick, slow = h.submit(), h.submit()
    h.feed(e.Drain(10))
    assert isinstance(h.outcome(h.submit()).error, Draining)
    h.finish(quick)
    assert h.wait(10)[-1] == e.Exit()
    assert (h.outcome(quick), h.outcome(slow).error.code) == (e.Deliver(quick), "shutdown")


def run_with_killers(h, requests, deadly):
    """Gives the longest run of crashes."""
    longest = 0
    while not all(request.ended for request in requests):
        h.now += 0.01
        if doomed := [request.worker for request in deadly if request.worker]:
            h.crash(next(request for request in deadly if request.worker is doomed[0]))
        elif running := h.running():
            h.finish(running[0])
        else:
            h.wait(0.5)
        longest = max(longest, h.fleet.crashes.count)
    return longest


def test_many_rollouts_of_one_deadly_task_are_no_crash_loop_while_others_score():
    h = fixed(2)
    requests = [h.submit() for _ in range(64)]
    assert run_with_killers(h, requests, requests[:16]) == 0
    assert [h.outcome(request).error.code for request in requests[:16]] == ["worker_died"] * 16
    assert all(h.outcome(request) == e.Deliver(request) for request in requests[16:])


def test_when_every_rollout_kills_its_worker_the_rest_fail_soon_with_the_cause():
    h = fixed(2, slots=16, max_slots=16)
    requests = [h.submit() for _ in range(200)]
    run_with_killers(h, requests, requests)
    errors = [h.outcome(request).error for request in requests]
    assert 8 <= [error.code for error in errors].count("worker_died") - CULPRITS_TOLERATED <= 12
    assert all("SIGSEGV" in error.cause for error in errors)
    assert h.now < 60
