import asyncio
import gc
import sys
import weakref

import pytest
from aiohttp import web

from rolloutd.envs import Env, Rollout, Task, group_reward, metric, reward
from rolloutd.envs.testing import run_group, run_rollout, tool_call
from rolloutd.protocol import BadRequest, Budgets
from tests.envs.harness import Base, eventually, load, serve


class Sum(Task):
    answer: str


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


class Sums(Env[Sum]):
    def tasks(self):
        return [Sum(prompt="What is 2 + 3?", answer="5")]

    async def rollout(self, task: Sum, r: Rollout) -> None:
        await r.chat(tools=[add]).send(task.prompt)

    @reward
    def correct(self, task: Sum, trace) -> float:
        return float(task.answer in trace.completion)


class Scored(Base):
    @reward
    def one(self, task, trace):
        return 1


def test_a_tool_a_reply_and_a_reward():
    trace = run_rollout(Sums, replies=[tool_call("add", a=2, b=3), "It is 5."])
    assert [(m["role"], m["content"]) for m in trace.messages][2:] == [("tool", "5"), ("assistant", "It is 5.")]
    assert (trace.reward, trace.rewards, trace.stop_condition) == (1.0, {"correct": 1.0}, "completed")


def test_an_empty_reply_is_scored():
    assert run_rollout(Sums, replies=[""]).reward == 0.0


def test_turns_system_prompt_weights_and_metrics():
    class Talk(Base):
        system_prompt = "Be brief."

        async def rollout(self, task, r):
            chat = r.chat()
            r.info["first"] = await chat.send(task.prompt)
            await chat.send(await r.chat(trained=False).send("Play the user."))
            r.metrics["sends"] = 2

        @reward(weight=0.5)
        def plain(self, trace):
            return len(trace.info["first"])

        @reward(weight=-2)
        async def awaited(self, t, tr):
            return t.prompt == "hello" and tr.completion == "last"

        @metric
        def absent(self):
            return None

        @metric
        def turns(self, r: Rollout):
            return len(r.trace.turns)

    trace = run_rollout(Talk, replies=["abc", "more", "last"])
    assert [m["content"] for m in trace.messages] == ["Be brief.", "hello", "abc", "more", "last"]
    assert [m["content"] for m in trace.conversations()[1]] == ["Play the user.", "more"]
    assert (trace.reward, trace.rewards) == (-0.5, {"plain": 3.0, "awaited": 1.0})
    assert trace.metrics == {"sends": 2.0, "turns": 3.0}


def test_a_prompt_of_messages_brings_its_own_system_prompt():
    class Prompted(Scored):
        system_prompt = "Ours."

    prompt = [{"role": "system", "content": "Theirs."}, {"role": "user", "content": "Hi"}]
    assert run_rollout(Prompted, {"prompt": prompt, "unused": 1}, replies="Yes").messages[:-1] == prompt


async def test_bad_tasks_and_ungrouped_requests_are_refused():
    class Grouped(Base):
        @group_reward
        def rank(self, traces):
            return range(len(traces))

    async with serve(Sums) as served:
        for task, words in [(1, "Use 0 to 0"), (-1, "no task -1"), ({"prompt": "x"}, "'answer'")]:
            with pytest.raises(BadRequest, match=words):
                await served.one(task)
    async with serve(Grouped) as served:
        with pytest.raises(BadRequest, match="run_group"):
            await served.one()
        assert [trace.reward for trace in await served.group(n=3)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("own", "flag", "asked", "expected"),
    [(3, None, None, 3), (3, 5, None, 5), (3, None, 9, 9), (3, 5, 9, 5), (3, 5, 2, 2), (None, None, None, None)],
)
def test_whose_budget_wins(own, flag, asked, expected):
    loaded = load(type("Limited", (Scored,), {"max_turns": own, "max_total_tokens": 70}), max_turns=flag)
    assert loaded.budgets(Budgets(max_turns=asked)) == Budgets(max_turns=expected, max_total_tokens=70)


async def same_chat(r):
    chat = r.chat()
    while True:
        try:
            await chat.send("again")
        except Exception:
            continue


async def new_chats(r):
    while True:
        await r.chat().send("again")


async def task_group(r):
    async with asyncio.TaskGroup() as group:
        group.create_task(same_chat(r))
        group.create_task(same_chat(r))


async def twelve_at_once(r):
    await asyncio.gather(*(r.chat().send(f"call {index}") for index in range(12)))


@pytest.mark.parametrize("play", [same_chat, new_chats, task_group, twelve_at_once])
async def test_a_spent_budget_ends_any_loop_and_is_scored(play):
    class Endless(Scored):
        max_turns = 3

        async def rollout(self, task, r):
            await play(r)

    async with serve(Endless) as served:
        trace = await served.one()
        assert (trace.reward, trace.stop_condition, len(trace.turns)) == (1.0, "max_turns_reached", 3)
        assert len(served.endpoint.requests) == 3


def test_code_after_a_refused_send_still_runs():
    class Looping(Scored):
        max_turns = 2

        async def rollout(self, task, r):
            r.info["reply"] = await r.chat(tools=[add]).send(task.prompt)
            r.info["why"] = r.stopped

    trace = run_rollout(Looping, replies=lambda messages: tool_call("add", a=1, b=1))
    assert trace.info == {"reply": "", "why": "max_turns_reached"}


async def exits():
    sys.exit(3)


async def stray_cancel():
    raise asyncio.CancelledError


async def cancels_itself():
    asyncio.current_task().cancel()
    await asyncio.sleep(0)


async def exits_in_a_task():
    await asyncio.gather(exits(), return_exceptions=True)


async def interrupts():
    raise KeyboardInterrupt


@pytest.mark.parametrize("where", ["rollout", "tool", "reward"])
@pytest.mark.parametrize("fault", [exits, stray_cancel, cancels_itself, exits_in_a_task, interrupts])
async def test_an_exit_or_a_stray_cancel_fails_only_its_rollout(where, fault):
    faults = [fault]

    async def maybe(place):
        if place == where and faults:
            await faults.pop()()

    async def tool():
        await maybe("tool")

    class Faulty(Base):
        async def rollout(self, task, r):
            await r.chat(tools=[tool]).send(task.prompt)
            await maybe("rollout")

        @reward
        async def one(self):
            await maybe("reward")
            return 1

    async with serve(Faulty, lambda body: "done" if len(body["messages"]) > 1 else tool_call("tool")) as served:
        traces = await served.group(n=3)
    (failed,) = [trace for trace in traces if trace.error]
    assert (failed.reward, failed.error.phase) == (None, "scoring" if where == "reward" else "rollout")
    assert fault.__name__.removesuffix("_in_a_task") in failed.error.traceback
    assert [trace.reward for trace in traces if trace is not failed] == [1, 1]


async def test_a_swallowed_model_fault_is_no_zero():
    class Swallows(Scored):
        async def rollout(self, task, r):
            try:
                await r.chat().send(task.prompt)
            except Exception:
                r.info["caught"] = True

    async with serve(Swallows, lambda body: web.Response(status=500)) as served:
        trace = await served.one()
    assert (trace.reward, trace.error.phase, trace.info) == (None, "model", {"caught": True})


async def hang_after_first(body):
    if len(body["messages"]) > 1:
        await asyncio.Event().wait()
    return "first"


class TwoTurns(Scored):
    async def rollout(self, task, r):
        chat = r.chat()
        await chat.send("one")
        await chat.send("two")


async def test_the_deadline_keeps_the_turns_so_far():
    async with serve(TwoTurns, hang_after_first) as served:
        trace = await served.one(timeout=1.5)
        assert (trace.reward, trace.error.code, trace.error.phase) == (None, "deadline", "model")
        assert (trace.completion, trace.stop_condition) == ("first", "error")
        assert served.runner.tainted is None


async def test_a_group_cancels_whole():
    async with serve(TwoTurns, hang_after_first) as served:
        job = served.job(n=4)
        group = asyncio.create_task(served.runner.run(job))
        await eventually(lambda: len(served.endpoint.requests) == 8)
        assert set(job.phases.values()) == {"model"}
        group.cancel()
        with pytest.raises(asyncio.CancelledError):
            await group
        await eventually(lambda: served.endpoint.disconnects == 4)


async def test_a_rollout_that_ignores_the_deadline_is_answered_and_taints_the_worker(monkeypatch):
    monkeypatch.setattr("rolloutd.envs.scope.shared.CANCEL_GRACE", (0.01, 0.01))
    release = asyncio.Event()

    class Stubborn(Scored):
        async def rollout(self, task, r):
            while not release.is_set():
                try:
                    await release.wait()
                except BaseException:
                    continue

    async with serve(Stubborn) as served:
        trace = await served.one(timeout=0.05)
        assert (trace.reward, trace.error.code) == (None, "deadline")
        assert "ignores cancellation" in served.runner.tainted
        release.set()
        await eventually(lambda: served.runner.tainted is None)
        assert trace.reward is None


async def test_tasks_left_running_end_before_the_rewards_and_those_of_setup_do_not():
    left = []

    async def forever():
        await asyncio.Event().wait()

    class Leaky(Base):
        async def setup(self):
            left.append(asyncio.create_task(forever()))

        async def rollout(self, task, r):
            left.extend([asyncio.create_task(forever()), asyncio.create_task(r.chat().send("unawaited"))])

        @reward
        def ended(self):
            return sum(task.cancelled() for task in left)

        async def teardown(self):
            left[0].cancel()

    async with serve(Leaky, lambda body: forever()) as served:
        assert (await served.one()).reward == 2
        assert not left[0].done()
    await eventually(left[0].cancelled)


def test_the_helper_reports_failures_and_short_scripts():
    class Broken(Base):
        @reward
        def divide(self):
            return 1 / 0

    with pytest.raises(AssertionError, match=r"(?s)reward divide raised ZeroDivisionError.*return 1 / 0"):
        run_rollout(Broken, replies="x")
    with pytest.raises(AssertionError, match="no reply left"):
        run_rollout(TwoTurns, replies=["only one"])


async def test_the_helper_works_inside_a_running_loop():
    task = Sum(prompt="What is 3 + 4?", answer="7")
    assert [trace.reward for trace in run_group(Sums, task, replies=["7", "8", "7"])] == [1, 0, 1]


@pytest.mark.parametrize("forgotten", ["Chat.send", "Rollout.run_agent"])
def test_a_missing_await_is_an_error_and_not_a_zero(forgotten):
    class Forgets(Sums):
        async def rollout(self, task, r):
            chat = r.chat()
            await chat.send(task.prompt)
            (chat.send if forgotten == "Chat.send" else r.run_agent)("true")

    trace = run_rollout(Forgets, replies=["4", "5"], allow_errors=True)
    assert (trace.reward, trace.error.code, trace.completion) == (None, "exception", "4")
    assert f"{forgotten}() was never awaited" in trace.error.cause


def test_a_send_in_a_task_that_never_began_is_no_missing_await():
    class Leaves(Sums):
        async def rollout(self, task, r):
            await r.chat().send(task.prompt)
            self.left = asyncio.create_task(r.chat().send("Too late."))

    assert run_rollout(Leaves, replies=["5"]).reward == 1


async def test_a_rollout_whose_first_call_fails_shows_what_it_asked():
    async with serve(Sums, lambda body: web.Response(status=400)) as served:
        refused = await served.one()
        served.endpoint.reply = lambda body: asyncio.Event().wait()
        late = await served.one(timeout=0.2)
    for trace in (refused, late):
        assert (trace.reward, trace.turns, trace.completion) == (None, [], "")
        assert trace.messages == [{"role": "user", "content": "What is 2 + 3?"}]


async def test_a_finished_rollout_is_freed_without_the_collector():
    sessions = []

    class Watched(Base):
        async def rollout(self, task, r):
            sessions.append(weakref.ref(r.scope.session))
            await r.chat().send(task.prompt)

    async with serve(Watched) as served:
        gc.disable()
        try:
            await served.group(n=2)
            await eventually(lambda: [session() for session in sessions] == [None, None])
        finally:
            gc.enable()
