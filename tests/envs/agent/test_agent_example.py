"""examples/agent: mini-swe-agent through a real daemon, in bubblewrap with no network."""

import asyncio
import json
import runpy
import subprocess

import pytest

from rolloutd.clients import AsyncClient, Model
from rolloutd.protocol.messages import Budgets
from tests.daemon import Daemon
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.runtimes.local import need_bubblewrap
from tests.shared_data import ROOT

pytestmark = [pytest.mark.rig, pytest.mark.timeout(600)]

EXAMPLE = ROOT / "examples" / "agent"
SCRIPT = runpy.run_path(str(EXAMPLE / "scripted_model.py"))


def daemon(*arguments):
    need_bubblewrap()
    subprocess.run([ROOT / "tests/rigs/agent.sh"], check=True)
    return Daemon(str(EXAMPLE / "repair.py"), "--runtime", "bubblewrap", "--workers", "1:1", *arguments)


# Each start of the agent takes seconds of CPU, and tests/inference drives the other two APIs with their SDKs.
@pytest.mark.parametrize(
    "api", ["openai", *(pytest.param(api, marks=pytest.mark.slow) for api in ("openai/responses", "anthropic"))]
)
async def test_it_repairs_the_bug_and_every_call_is_in_the_trace(api):
    with ScriptedEndpoint(SCRIPT["reply"]) as endpoint, daemon("--option", f"model={api}/policy") as running:
        async with AsyncClient(running.address) as client:
            trace = await client.run_rollout(0, model=Model("policy", endpoint.url), sampling={"temperature": 0.7})
    assert (trace.error, trace.reward, trace.stop_condition, trace.branches) == (None, 1.0, "completed", [])
    assert [trace.messages[turn.message]["content"] for turn in trace.turns] == [text for text, _ in SCRIPT["STEPS"]]
    for turn, request in zip(trace.turns, endpoint.requests, strict=True):
        assert [sent["content"] for sent in request["messages"]] == [
            kept["content"] for kept in trace.messages[: turn.message]
        ]
        assert (request["model"], request["temperature"]) == ("policy", 0.7)
    assert "1.5" in trace.messages[-2]["content"]


@pytest.mark.slow
async def test_it_scores_0_when_the_model_gives_up_or_runs_out_of_turns():
    def give_up(body):
        first = len(body["messages"]) == 2
        return tool_call("bash", command="cat /proc/net/dev" if first else SCRIPT["STEPS"][-1][1])

    with ScriptedEndpoint(SCRIPT["reply"]) as able, ScriptedEndpoint(give_up) as idle, daemon() as running:
        async with AsyncClient(running.address) as client:
            stopped, gave_up = await asyncio.gather(
                client.run_rollout(0, model=Model("policy", able.url), budgets=Budgets(max_turns=1)),
                client.run_rollout(0, model=Model("policy", idle.url)),
            )
    assert (stopped.reward, stopped.stop_condition, len(able.requests)) == (0.0, "max_turns_reached", 1)
    assert (gave_up.reward, gave_up.stop_condition) == (0.0, "completed")
    interfaces = json.loads(gave_up.messages[-2]["content"])["output"].splitlines()[2:]
    assert [line.split()[0] for line in interfaces] == ["lo:"]
