import asyncio

import pytest

from rolloutd.evals.breaker import Breaker, Stopped
from rolloutd.evals.run import for_each
from rolloutd.protocol.trace import Trace, TraceError


async def started_before_a_stop(code_of, *, tasks=1000, rollouts=1, at_once=32, has_succeeded=False, enabled=True):
    """None if the run went to its end. Failures are instant, and successes are slow."""
    breaker = Breaker(tasks, has_succeeded=has_succeeded, enabled=enabled)
    started = 0

    async def settle(task):
        nonlocal started
        await breaker.admit()
        started += 1
        code = code_of(task)
        for _ in range(1 if code else 30):
            await asyncio.sleep(0)
        breaker.report(task, [Trace(error=code and TraceError("model", "no", code=code))])

    try:
        await for_each((task for task in range(tasks) for _ in range(rollouts)), settle, at_once)
    except Stopped:
        return started
    assert started == tasks * rollouts
    return None


@pytest.mark.parametrize(("code", "most"), [("model_unreachable", 3), ("model_key", 10), ("exception", 20)])
@pytest.mark.parametrize("at_once", [1, 32])
async def test_one_reason_stops_the_run_early(code, most, at_once):
    assert most <= await started_before_a_stop(lambda task: code, at_once=at_once) < most + at_once


async def test_a_fault_that_begins_midway_stops_the_run():
    assert await started_before_a_stop(lambda task: "model_unavailable" if task >= 200 else None) < 500


@pytest.mark.parametrize("code", ["exception", "model_key"])
async def test_many_quick_failures_among_slow_successes_do_not(code):
    assert await started_before_a_stop(lambda task: code if task % 2 else None, at_once=256) is None


@pytest.mark.parametrize("code", ["exception", "model_key"])
async def test_a_few_bad_tasks_at_the_start_do_not(code):
    assert (
        await started_before_a_stop(lambda task: code if task < 5 else None, tasks=30, rollouts=16, at_once=4) is None
    )


async def test_a_resume_gets_past_the_tasks_that_failed_before():
    assert await started_before_a_stop(lambda task: "exception" if task < 60 else None, has_succeeded=True) is None


async def test_keep_going_never_stops():
    assert await started_before_a_stop(lambda task: "model_key", enabled=False) is None
