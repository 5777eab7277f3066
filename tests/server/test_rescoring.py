"""A trace whose reward failed is rescored as the rollout that it was."""

from pathlib import Path

import pytest
from aiohttp import web

from rolloutd.clients import Model
from tests.daemon import Daemon
from tests.endpoint import ScriptedEndpoint

TALKER = Path(__file__).with_name("talker.py")
BUDGETS = {"max_turns_reached": {"max_turns": 2}, "max_total_tokens": {"max_total_tokens": 6}}


@pytest.fixture(scope="module")
def daemon():
    with Daemon(f"alone={TALKER}:Talker", f"grouped={TALKER}:Talkers", "--workers", "1") as running:
        yield running


@pytest.fixture(scope="module")
def model():
    def reply(body):
        if len(body["messages"]) < 9:
            return "more"
        return web.json_response({"error": {"message": "This model's maximum context length is 8 tokens"}}, status=400)

    with ScriptedEndpoint(reply) as endpoint:
        yield Model("m", endpoint.url)


async def rescore_after_mending(client, model, mended, env, limit, fault):
    task, options = {"mended": str(mended), "limit": limit, "fault": fault}, {"model": model, "env": env}
    traces = await client.run_group(task, 2, budgets=BUDGETS.get(limit), **options)
    assert [trace.error.phase for trace in traces] == ["scoring"] * 2
    traces = await client.score(traces, grouped=True, **options)  # A second failure must not lose it either.
    assert [(trace.error.phase, trace.reward) for trace in traces] == [("scoring", None)] * 2
    mended.touch()
    return await client.score(traces, grouped=True, **options)


@pytest.mark.parametrize(
    ("env", "limit", "fault"),
    [
        ("alone", "max_turns_reached", "raises"),
        ("alone", "max_turns_reached", "gives NaN"),
        ("alone", "max_total_tokens", "raises"),
        ("alone", "context_overflow", "raises"),
        ("grouped", "max_turns_reached", "raises"),
    ],
)
async def test_a_mended_reward_sees_the_limit_that_stopped_the_rollout(client, model, tmp_path, env, limit, fault):
    traces = await rescore_after_mending(client, model, tmp_path / "mended", env, limit, fault)
    assert [(trace.stop_condition, trace.reward, trace.error) for trace in traces] == [(limit, 1, None)] * 2


async def test_a_mended_reward_sees_that_nothing_stopped_the_rollout(client, model, tmp_path):
    traces = await rescore_after_mending(client, model, tmp_path / "mended", "alone", "completed", "raises")
    assert [(trace.stop_condition, trace.reward, trace.error) for trace in traces] == [("completed", 1, None)] * 2
