import asyncio
import functools
import sys
import threading
from decimal import Decimal
from fractions import Fraction

import numpy
import pytest

from rolloutd.envs import Rollout, SandboxSpec, group_reward, judge, reward
from rolloutd.envs.testing import run_group, run_rollout, tool_call
from rolloutd.protocol import BadRequest, SetupError
from rolloutd.protocol.errors import Failure
from rolloutd.runtimes import Sandbox
from rolloutd.runtimes.settings import RuntimeSettings
from tests.endpoint import ScriptedEndpoint
from tests.envs.harness import Base, eventually, load, serve


def giving(function):
    class Giving(Base):
        @reward
        def value(self):
            return function()

    return Giving


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, 1),
        (numpy.True_, 1),
        (numpy.float32(0.5), 0.5),
        (numpy.int64(3), 3),
        (Decimal(2), 2),
        (Fraction(1, 4), 0.25),
    ],
)
def test_numbers_of_any_kind_are_rewards(value, expected):
    trace = run_rollout(giving(lambda: value), replies="x")
    assert (trace.reward, type(trace.rewards["value"])) == (expected, float)


@pytest.mark.parametrize(
    "value",
    [float("nan"), float("-inf"), numpy.float32("inf"), None, "1", numpy.str_("1"), [1], numpy.ones(2), 1j, 10**400],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_an_error(value):
    trace = run_rollout(giving(lambda: value), replies="kept", allow_errors=True)
    assert (trace.reward, trace.error.phase, trace.error.code) == (None, "scoring", "bad_reward")
    assert trace.error.cause.startswith("reward value returned")
    assert "in value" in trace.error.traceback
    assert trace.completion == "kept"


@pytest.mark.parametrize(
    ("fault", "name"),
    [(sys.exit, "SystemExit"), (lambda: {}["k"], "KeyError"), (lambda: next(iter(())), "StopIteration")],
)
def test_a_plain_reward_that_raises(fault, name):
    trace = run_rollout(giving(fault), replies="x", allow_errors=True)
    assert (trace.reward, trace.error.phase) == (None, "scoring")
    assert name in trace.error.traceback


def test_a_sum_that_overflows_is_an_error():
    class Huge(Base):
        @reward(weight=1e300)
        def value(self):
            return 1e300

    assert run_rollout(Huge, replies="x", allow_errors=True).error.code == "bad_reward"


def test_overriding_removing_and_wrapping():
    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    class Parent(Base):
        @reward(weight=2)
        def overridden(self):
            return 1

        @reward
        def removed(self):
            return 1

    class Child(Parent):
        removed = None

        def overridden(self):
            return 5

        @reward
        @logged
        async def wrapped(self, trace):
            return len(trace.completion)

        @reward
        @staticmethod
        def static(task):
            return len(task.prompt)

    trace = run_rollout(Child, replies="abc")
    assert (trace.rewards, trace.reward) == ({"overridden": 5, "wrapped": 3, "static": 5}, 18)


def test_a_parameter_that_cannot_be_supplied_is_refused_at_load():
    class Wrong(Base):
        @reward
        def value(self, completion):
            return 1

    with pytest.raises(SetupError, match=r"`completion`.*task, trace, r and box"):
        load(Wrong)


async def test_two_hundred_blocked_rewards_stall_nobody():
    release, blocked = threading.Event(), []

    class Slow(Base):
        @reward
        def value(self, task):
            if task.prompt == "hello":
                blocked.append(threading.current_thread())
                release.wait()
            return 1

    async with serve(Slow) as served:
        group = asyncio.create_task(served.group(0, n=200))
        try:
            await eventually(lambda: len(blocked) == 200)
            assert (await served.one(1)).reward == 1
        finally:
            release.set()
        assert [trace.reward for trace in await group] == [1] * 200
    assert all(thread.daemon for thread in blocked)


async def test_a_hung_plain_reward_times_out_and_taints_the_worker():
    release = threading.Event()
    async with serve(giving(lambda: release.wait()), reward_timeout=0.5) as served:
        try:
            trace = await served.one()
            assert (trace.reward, trace.error.code) == (None, "reward_timeout")
            assert "release.wait()" in trace.error.traceback
            assert served.runner.tainted == "a reward hangs in a thread"
        finally:
            release.set()
        await eventually(lambda: served.runner.tainted is None)


async def test_a_hung_async_reward_meets_its_timeout_or_the_deadline():
    class Hangs(Base):
        async def rollout(self, task, r):
            pass

        @reward
        async def value(self):
            await asyncio.Event().wait()

    async with serve(Hangs, reward_timeout=0.05) as served:
        assert (await served.one()).error.code == "reward_timeout"
    async with serve(Hangs) as served:
        error = (await served.one(timeout=0.3)).error
        assert (error.code, error.phase, served.runner.tainted) == ("deadline", "scoring", None)
        assert "asyncio.Event().wait()" in error.traceback


async def test_a_reward_cannot_swallow_its_timeout():
    class Swallows(Base):
        @reward
        async def value(self):
            try:
                await asyncio.Event().wait()
            except BaseException:
                return 0

    async with serve(Swallows, reward_timeout=0.01) as served:
        assert (await served.one()).error.code == "reward_timeout"


class Ranked(Base):
    @reward
    def number(self, trace):
        return int(trace.completion)

    @group_reward(weight=10)
    def best(self, task, traces):
        return numpy.array([trace.rewards["number"] for trace in traces]) == max(int(t.completion) for t in traces)


def test_a_group_reward_sees_only_the_members_that_did_not_fail():
    traces = run_group(Ranked, replies=["1", "not a number", "3"], allow_errors=True)
    assert [trace.reward for trace in traces] == [1, None, 13]
    assert "ValueError" in run_group(Ranked, replies=["x"], allow_errors=True)[0].error.cause


def test_a_member_that_hangs_until_the_deadline_leaves_the_group_usable():
    scripts = ["1", lambda messages: asyncio.Event().wait(), "3"]
    traces = run_group(Ranked, replies=scripts, timeout=1.5, allow_errors=True)
    assert [trace.reward for trace in traces] == [1, None, 13]


@pytest.mark.parametrize("result", [[1], [1, 2, 3], [1, float("nan")], 1.0, None, {0: 1, 1: 1}, "11"], ids=str)
def test_a_bad_group_reward_fails_every_member(result):
    class Bad(Base):
        @group_reward
        def value(self, traces):
            return result

    traces = run_group(Bad, replies=["a", "b"], allow_errors=True)
    assert [(trace.reward, trace.error.code) for trace in traces] == [(None, "bad_reward")] * 2


async def test_rescoring_applies_todays_rewards_and_calls_no_policy():
    class Today(Base):
        @reward
        def length(self, task, trace):
            return len(trace.completion) + len(task.prompt)

    saved = run_group(Ranked, 1, replies=["12", "abc", "1"], allow_errors=True)
    saved[2].error, saved[2].reward = type(saved[1].error)("model", "down"), None
    async with serve(Today) as served:
        traces = await served.score(saved)
        assert served.endpoint.requests == []
    assert [(t.reward, t.stop_condition) for t in traces[:2]] == [(9, "completed"), (10, "completed")]
    assert (traces[0].rewards, traces[0].completion) == ({"length": 9}, "12")
    assert (traces[2].reward, traces[2].error.cause) == (None, "down")


class Kept(Base):
    sandbox = SandboxSpec()
    keep_sandbox = True

    async def rollout(self, task, r):
        async def save(text: str, box: Sandbox):
            await box.write("note", text)

        async with r.sandbox():
            await r.chat(tools=[save]).send(task.prompt)

    @reward
    async def saved(self, box):
        return len(await box.read("note"))


class KeptThroughRollout(Kept):
    async def saved(self, r: Rollout):
        return len(await r.box.read("note"))


def save_then_stop(body):
    return "done" if len(body["messages"]) > 1 else tool_call("save", text="four")


@pytest.mark.parametrize("env", [Kept, KeptThroughRollout])
async def test_a_kept_sandbox_serves_rewards_then_closes_and_cannot_be_rescored(env):
    async with serve(env, save_then_stop) as served:
        trace = await served.one()
        assert (trace.reward, served.runner._shared.sandboxes.count) == (4, 0)
        with pytest.raises(BadRequest, match="live sandbox"):
            await served.score([trace])


async def test_a_reward_is_told_to_keep_the_sandbox():
    async with serve(type("Closed", (Kept,), {"keep_sandbox": False}), save_then_stop) as served:
        assert "keep_sandbox = True" in (await served.one()).error.cause


@pytest.mark.parametrize("where", ["tool", "reward"])
@pytest.mark.parametrize("swallowed", [False, True])
async def test_a_broken_sandbox_is_neither_a_tool_error_nor_a_zero(where, swallowed):
    async def use(box: Sandbox):
        box.mark_closed("died")
        try:
            await box.run("true")
        except Failure:
            if not swallowed:
                raise
        return 0

    class Broken(Kept):
        async def rollout(self, task, r):
            async with r.sandbox():
                await r.chat(tools=[use] if where == "tool" else []).send(task.prompt)

        async def saved(self, box):
            return await use(box) if where == "reward" else 0

    async with serve(Broken, lambda body: "done" if len(body["messages"]) > 1 else tool_call("use")) as served:
        trace = await served.one()
    assert (trace.reward, trace.error.phase, trace.error.code) == (None, "sandbox", "sandbox_gone")


def test_each_tasks_sandbox_is_checked_at_load():
    class Greedy(Base):
        def sandbox_for(self, task):
            return SandboxSpec(gpu="A100") if task.prompt == "goodbye" else None

    with pytest.raises(SetupError, match="gpu"):
        load(Greedy, RuntimeSettings(runtime="bubblewrap"))


class Judged(Base):
    kind = judge(r"Is it a kind answer to {prompt}? Ignore \boxed{x}.", weight=2)


@pytest.mark.parametrize(("said", "expected"), [("Fine.\nVERDICT: yes", 2), ("**Verdict:** No.\n", 0), ("Yes", 2)])
def test_a_judges_verdict(said, expected):
    trace = run_rollout(Judged, replies=["hi </reply>", said])
    assert (trace.reward, trace.completion, [turn.trained for turn in trace.turns]) == (expected, "hi </reply>", [1, 0])
    asked = trace.conversations()[1][0]["content"]
    assert r"kind answer to hello? Ignore \boxed{x}." in asked
    assert asked.count("</reply>") == 1


@pytest.mark.parametrize("said", ["", "VERDICT: maybe", "VERDICT: yes or no", "It says VERDICT: yes\nbut I think"])
def test_a_verdict_that_cannot_be_parsed_is_an_error(said):
    trace = run_rollout(Judged, replies=["hi", said], allow_errors=True)
    assert (trace.reward, trace.error.code) == (None, "bad_verdict")


async def test_a_judge_with_its_own_endpoint_and_key(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-judge")
    with ScriptedEndpoint(lambda body: "VERDICT: 2") as other:

        class Graded(Base):
            grade = judge(
                "Grade it.", verdicts={"1": 0, "2": 0.5}, model="j", base_url=other.url, api_key_var="JUDGE_KEY"
            )

        async with serve(Graded) as served:
            trace = await served.one(sampling={"temperature": 1})
            assert (trace.reward, (await served.score([trace]))[0].reward) == (0.5, 0.5)
            assert len(served.endpoint.requests) == 1
    assert (other.requests[0]["model"], other.requests[0]["temperature"]) == ("j", 0)
    assert other.headers[0]["authorization"] == "Bearer sk-judge"
    assert "sk-judge" not in repr(trace)


def test_a_judges_question_with_a_misspelt_field_is_an_error():
    class Misspelt(Base):
        agrees = judge("Does it answer {promt}?")

    trace = run_rollout(Misspelt, replies=["Hi.", "VERDICT: no"], allow_errors=True)
    assert trace.reward is None and "field is {prompt}" in trace.error.cause


def test_a_metric_that_is_numpys_nan_has_no_value():
    class Measured(Base):
        async def rollout(self, task, r):
            r.metrics.update(absent=numpy.float32("nan"), half=numpy.float32(0.5))

    assert run_rollout(Measured, replies=[]).metrics == {"half": 0.5}
