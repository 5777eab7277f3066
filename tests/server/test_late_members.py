"""One slow member of a group, or one slow teardown, costs the others nothing."""

import asyncio
import os
import signal
from pathlib import Path

import pytest

from rolloutd.clients import Client, Model
from tests.daemon import Daemon, eventually
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.server.stage import TOY

MEMBERS = Path(__file__).with_name("members.py")
ENVS = {"plain": "Members", "ranked": "Ranked", "once": "Once"}
DEADLINE = 1.5
PATIENCE = 10
QUICK = ["finishes"] * 3


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    envs = [f"{name}={MEMBERS}:{kind}" for name, kind in ENVS.items()]
    runtime = "--runtime", "tests.server.slow_runtime:SlowRuntime"
    with Daemon(*envs, *runtime, "--workers", "1", env={"PYTHONPATH": str(Path(__file__).parents[2])}) as running:
        with Client(
            running.address
        ) as client:  # A worker's first rollout imports things, which no deadline should pay.
            for env in ENVS:
                task = {"folder": str(tmp_path_factory.mktemp("first")), "parts": QUICK}
                client.run_group(task, 1, model=TOY, env=env)
        yield running


class Play:
    def __init__(self, client, folder):
        self._client, self._folder = client, folder
        self.started = []

    def task(self, *parts):
        return {"folder": str(self._folder), "parts": parts}

    def start(self, *parts, env="plain", model=TOY, **options):
        work = self._client.run_group(self.task(*parts), len(parts), model=model, env=env, **options)
        self.started.append(asyncio.create_task(work))
        return self.started[-1]

    def starts(self):
        """The member and the worker's pid, for each."""
        return [tuple(map(int, line.split())) for line in (self._folder / "starts").read_text().splitlines()]

    def open(self, gate):
        (self._folder / gate).touch()


@pytest.fixture
async def play(daemon, client, tmp_path):
    play = Play(client, tmp_path)
    yield play
    play.open("go")
    play.open("tidy")
    await asyncio.gather(*play.started, return_exceptions=True)
    await eventually(lambda: daemon.status()["ready"] and not daemon.status()["running"])


def codes(traces):
    return [trace.error and trace.error.code for trace in traces]


@pytest.mark.parametrize(
    ("env", "part"),
    [
        ("plain", "waits, then tidies slowly"),
        ("plain", "waits, then blocks the loop"),
        ("plain", "waits in a slow sandbox"),
        ("ranked", "waits, then tidies slowly"),
        ("ranked", "waits, then blocks the loop"),
    ],
)
async def test_a_member_that_is_slow_to_stop_at_the_deadline_fails_alone_and_keeps_its_turns(play, env, part):
    traces = await play.start(*QUICK, part, env=env, timeout=DEADLINE)
    assert codes(traces) == [None, None, None, "deadline"]
    assert [trace.reward for trace in traces] == [{"plain": 1, "ranked": 1 + 3}[env]] * 3 + [None]
    late = traces[3]
    assert (len(late.turns), [message["role"] for message in late.messages]) == (1, ["user", "assistant"])


@pytest.mark.parametrize(("env", "reward"), [("plain", 1), ("ranked", 1 + 4)])
async def test_a_scored_member_whose_sandbox_outlasts_the_deadline_fails_nobody(play, env, reward):
    traces = await play.start(*QUICK, "keeps a slow sandbox", env=env, timeout=DEADLINE)
    assert codes(traces) == [None] * 4
    assert [trace.reward for trace in traces] == [reward] * 4


async def test_a_group_is_answered_while_a_scored_members_sandbox_is_still_closing(play):
    traces = await asyncio.wait_for(play.start(*QUICK, "keeps a slow sandbox"), PATIENCE)
    assert [trace.reward for trace in traces] == [1] * 4


async def test_a_rollout_is_answered_before_its_teardown_and_holds_its_slot_until_after(daemon, client, play):
    work = client.run_rollout(play.task("keeps a slow sandbox"), model=TOY, env="plain")
    assert (await asyncio.wait_for(work, PATIENCE)).reward == 1
    assert daemon.status()["running"] == 1
    play.open("tidy")
    await eventually(lambda: daemon.status()["running"] == 0)


async def test_each_members_slot_is_freed_after_its_own_teardown(daemon, play):
    work = play.start("finishes", "finishes", "keeps a slow sandbox", "waits")
    await eventually(lambda: daemon.status()["running"] == 2, PATIENCE)
    play.open("tidy")
    await eventually(lambda: daemon.status()["running"] == 1, PATIENCE)
    assert sum(worker["slots"] for worker in daemon.workers()) == 1
    assert not work.done()
    play.open("go")
    assert [trace.reward for trace in await work] == [1] * 4


async def test_status_counts_each_member_in_its_own_phase(daemon, play):
    def reply(body):
        part = body["messages"][-1]["content"]
        return asyncio.Future() if part == "waits for the model" else tool_call("wait") if "tool" in part else "done"

    def phases():
        [plain] = [env for env in daemon.status()["envs"] if env["name"] == "plain"]
        return {phase: count for phase, count in plain["phases"].items() if count}

    with ScriptedEndpoint(reply) as endpoint:
        parts = "waits", "waits for the model", "waits in a tool", "waits in a reward"
        work = play.start(*parts, model=Model("m", endpoint.url))
        try:
            await eventually(lambda: phases() == {"rollout": 1, "model": 1, "tool": 1, "scoring": 1}, PATIENCE)
        finally:
            work.cancel()
            await asyncio.wait([work])


async def kill_the_worker_of_the_last_member(daemon, play, env):
    work = play.start(*QUICK, "waits", env=env)
    await eventually(lambda: daemon.status()["running"] == 1, PATIENCE)
    os.kill(play.starts()[0][1], signal.SIGKILL)
    await eventually(lambda: work.done() or len(play.starts()) > 4)
    play.open("go")
    return await work


async def test_only_the_unfinished_member_runs_again_after_its_worker_dies(daemon, play):
    traces = await kill_the_worker_of_the_last_member(daemon, play, "plain")
    assert [(trace.reward, trace.attempts) for trace in traces] == [(1, 1), (1, 1), (1, 1), (1, 2)]
    assert sorted(member for member, _ in play.starts()) == [0, 1, 2, 3, 3]
    assert len({trace.id for trace in traces}) == 4


async def test_finished_members_keep_their_rewards_where_nothing_may_run_twice(daemon, play):
    traces = await kill_the_worker_of_the_last_member(daemon, play, "once")
    assert codes(traces) == [None, None, None, "worker_died"]
    assert [trace.reward for trace in traces] == [1, 1, 1, None]
    assert len(play.starts()) == 4


async def test_a_group_reward_sees_the_whole_group_after_its_worker_dies(client, play):
    work = play.start(*QUICK, "waits", env="ranked")
    await client.run_group(play.task("finishes"), 1, model=TOY, env="ranked")  # By now the three have finished.
    os.kill(play.starts()[0][1], signal.SIGKILL)
    play.open("go")
    assert [trace.reward for trace in await work] == [1 + 4] * 4
