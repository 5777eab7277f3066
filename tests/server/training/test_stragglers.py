"""A time budget, spare members, and limits that hold across workers."""

import asyncio
import itertools
import json

import pytest

from rolloutd.clients import AsyncClient, BadRequest, Model
from rolloutd.envs import Limit
from tests.daemon import Daemon, eventually, rolloutd
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.server.training.conftest import PLAYER, env_status, kill_busy_workers, outlast, start
from tests.server.training.peers import Held

pytestmark = pytest.mark.lengthy


@pytest.mark.parametrize(
    ("task", "wrapped_up"),
    [({"turns": 2}, True), ({"then": "hangs"}, False), ({"agent_timeout": 600}, True)],
    ids=["in a call", "in its own code", "in an agent"],
)
async def test_max_seconds_ends_a_rollout_and_scores_it_as_truncated(client, task, wrapped_up):
    with Held(lambda prompt: prompt.split()[1] == "1") as engine:
        budgets = {"max_seconds": 3 if "agent_timeout" in task else 1}
        trace = await client.run_rollout(task, model=Model("m", engine.url), budgets=budgets)
        await eventually(lambda: not engine.holding)
    assert (trace.error, trace.reward, trace.truncated, trace.stop_condition) == (None, 1, True, "max_seconds")
    assert (len(trace.turns), "wrapped_up" in trace.info) == (1, wrapped_up)


async def test_max_seconds_cuts_a_tool_short(client):
    with ScriptedEndpoint(lambda body: tool_call("sleep")) as engine:
        task, budgets = {"then": "has a tool"}, {"max_seconds": 1}
        trace = await client.run_rollout(task, model=Model("m", engine.url), budgets=budgets)
    assert (trace.reward, trace.stop_condition, len(trace.turns), trace.info["wrapped_up"]) == (
        1,
        "max_seconds",
        1,
        True,
    )
    assert "tool_errors" not in trace.metrics


async def test_an_outage_does_not_count_against_max_seconds(daemon, client):
    with Held() as engine:
        engine.refuses = lambda prompt: 503 if "turn 1" in prompt else None
        rollout = start(client.run_rollout({"turns": 2}, model=Model("m", engine.url), budgets={"max_seconds": 2}))
        await outlast(daemon, 3)
        engine.refuses = lambda prompt: None
        trace = await rollout
    assert (trace.stop_condition, len(trace.turns)) == ("completed", 2)


async def test_the_wait_for_a_sandbox_does_not_count_against_max_seconds():
    flags = "--workers", "1", "--runtime", "subprocess", "--max-sandboxes", "1"
    with Daemon(f"{PLAYER}:Player", *flags) as daemon, Held(lambda prompt: True) as engine:
        async with AsyncClient(daemon.address) as client:
            task, model = {"then": "in a sandbox"}, Model("m", engine.url)
            first = start(client.run_rollout(task, model=model))
            await eventually(lambda: engine.holding)
            second = start(client.run_rollout(task, model=model, budgets={"max_seconds": 1}))
            await outlast(daemon, 1.5)
            engine.holds = lambda prompt: False
            traces = await asyncio.gather(first, second)
    assert [(trace.stop_condition, len(trace.turns)) for trace in traces] == [("completed", 1)] * 2


def members(traces):
    return [trace.info.get("member") for trace in traces]


async def test_spares_replace_a_slow_member_and_a_failed_one(daemon, client):
    before = env_status(daemon)
    with Held() as engine:
        engine.holds = lambda prompt: (
            prompt == "turn 1 of 1" or (prompt.startswith("turn 1") and engine.requests[8:] == [])
        )
        engine.refuses = lambda prompt: 400 if prompt == "turn 0 of 2" else None
        traces = await client.run_group({"turns": 2}, 3, spare=2, model=Model("m", engine.url))
        await eventually(lambda: engine.disconnects == 1 and not daemon.status()["running"])
    assert (members(traces), [(trace.reward, trace.dropped) for trace in traces]) == ([0, 3, 4], [(1, 2)] * 3)
    await eventually(lambda: env_status(daemon)["discarded_tokens"] == before["discarded_tokens"] + 2)
    assert [env_status(daemon)[name] - before[name] for name in ("completed", "dropped", "failed")] == [3, 2, 0]


async def test_too_few_spares_leave_errors_in_the_group(client):
    with Held(lambda prompt: "of 0" not in prompt) as engine:
        traces = await client.run_group({}, 3, spare=1, model=Model("m", engine.url), timeout=1)
    assert sorted(trace.error.code if trace.error else "" for trace in traces) == ["", "deadline", "deadline"]


async def test_spares_live_through_a_workers_death(daemon, client):
    with Held(lambda prompt: "of 3" not in prompt) as engine:
        group = start(client.run_group({}, 2, spare=2, model=Model("m", engine.url)))
        await eventually(lambda: engine.holding == 3 and daemon.status()["running"] == 3)
        kill_busy_workers(daemon)
        await eventually(lambda: engine.disconnects == 3)
        engine.holds = lambda prompt: "of 1" not in prompt
        assert members(await group) == [1, 3]


async def test_a_group_reward_sees_only_the_members_that_are_kept():
    with Daemon(f"{PLAYER}:Ranked", "--workers", "1") as daemon, Held(lambda prompt: "of 0" in prompt) as engine:
        async with AsyncClient(daemon.address) as client:
            traces = await client.run_group({}, 2, spare=1, model=Model("m", engine.url))
    assert (members(traces), [trace.rewards["peers"] for trace in traces]) == ([1, 2], [2, 2])


async def test_a_lone_rollout_takes_no_spare(client):
    with pytest.raises(BadRequest, match="run_group"):
        await client.run_rollout({}, model=Model("toy"), spare=1)


async def test_an_environments_limits_hold_across_workers_and_their_wait_is_not_the_rewards_time(tmp_path):
    async def uses(then, count):
        notes = tmp_path / then
        runs = [client.run_rollout({"then": then, "notes": str(notes)}, model=Model("toy")) for _ in range(count)]
        assert [trace.error for trace in await asyncio.gather(*runs)] == [None] * count
        spans = [list(map(float, line.split())) for line in notes.read_text().splitlines()]
        assert len({pid for pid, _, _ in spans}) == 2
        return sorted((began, ended) for _, began, ended in spans)

    with Daemon(f"{PLAYER}:Hurried", "--workers", "2") as daemon:
        async with AsyncClient(daemon.address) as client:
            for then, count in (("service", 40), ("service, in a thread", 8)):  # 40 take 2 s, and rewards have 1.5.
                spans = await uses(then, count)
                assert max(sum(a <= began < b for a, b in spans) for began, _ in spans) == 2
            began = asyncio.get_running_loop().time()
            assert all(at - began >= 0.099 * index for index, (at, _) in enumerate(await uses("paced", 8)))


async def test_an_endpoints_concurrency_holds_across_workers(daemon, client):
    with Held(lambda prompt: True) as engine:
        model = Model("m", engine.url, concurrency=3)
        rollouts = [start(client.run_rollout({}, model=model)) for _ in range(8)]
        await eventually(lambda: env_status(daemon)["phases"] == {"model": 8})
        assert engine.holding == 3
        engine.holds = lambda prompt: False
        assert [trace.reward for trace in await asyncio.gather(*rollouts)] == [1] * 8


def test_eval_keeps_to_a_rate_and_stores_it(tmp_path):
    with Held() as engine:
        flags = "--model", "m", "--base-url", engine.url, "--model-rate", "300/min", "--max-seconds", "90.5"
        assert rolloutd("eval", "arithmetic", "-n", 6, *flags, "-o", tmp_path / "run").returncode == 0
        assert rolloutd("eval", "--resume", tmp_path / "run").returncode == 0
    assert sum(later - earlier for earlier, later in itertools.pairwise(engine.accepted)) > 0.6
    assert "rate = 5.0" in (tmp_path / "run" / "config.toml").read_text()
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["errors"] == 0


@pytest.mark.parametrize("limits", [{}, {"concurrency": 0}, {"concurrency": 1.5}, {"rate": 0}, {"rate": "5"}])
def test_a_bad_limit_is_refused_where_it_is_declared(limits):
    with pytest.raises(ValueError, match="as in Limit"):
        Limit("search", **limits)


@pytest.mark.parametrize("limits", [{"concurrency": -1}, {"rate": "40/min"}])
async def test_a_judges_bad_limit_is_an_error_and_no_endless_wait(client, limits):
    trace = await client.run_rollout({"judge_limits": limits}, model=Model("toy"), timeout=5)
    assert (trace.error.code, "calls a second" in trace.error.cause) == ("exception", True)
    assert (await client.run_rollout({"judge_limits": {"concurrency": 1, "rate": 5}}, model=Model("toy"))).reward == 1
