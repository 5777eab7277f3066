"""Answered model calls outlive their worker, and work outlives a cut connection."""

import asyncio
import subprocess
import sys

import pytest

from rolloutd.clients import AsyncClient, Model
from tests.daemon import Daemon, eventually
from tests.server.training.conftest import PLAYER, env_status, kill_busy_workers, outlast, start
from tests.server.training.peers import Held, Wire


async def kill_at(daemon, client, engine, held):
    """Kill the worker once `held` calls wait, and wait for the rerun to reach the same point."""
    await eventually(lambda: engine.holding == held and engine.answered)
    await outlast(daemon, 0.3)  # The worker's last messages leave on a thread of their own.
    calls, gone = len(engine.requests), engine.disconnects
    kill_busy_workers(daemon)
    await eventually(lambda: engine.disconnects == gone + held and len(engine.requests) >= calls + held)


def replies(trace):
    return [message["content"] for message in trace.messages if message["role"] == "assistant"]


async def test_a_rerun_samples_only_what_was_not_answered(daemon, client):
    before = env_status(daemon)["replayed_tokens"]
    with Held(lambda prompt: prompt.startswith("turn 3") and "of 0" not in prompt) as engine:
        group = start(client.run_group({"turns": 5}, 3, model=Model("m", engine.url), policy_version=1))
        await eventually(lambda: len(engine.answered) == 5 + 3 + 3)
        await kill_at(daemon, client, engine, 2)
        engine.holds = lambda prompt: prompt.startswith("turn 4")
        await eventually(lambda: len(engine.answered) == 5 + 4 + 4)
        await kill_at(daemon, client, engine, 2)
        engine.holds = lambda prompt: False
        traces = await group
    assert len(engine.answered) == 15
    assert sorted(reply for trace in traces for reply in replies(trace)) == sorted(f"answer {n}" for n in range(15))
    assert [(trace.attempts, trace.usage.replayed_tokens) for trace in traces] == [(1, 0), (3, 8), (3, 8)]
    assert {turn.policy_version for trace in traces for turn in trace.turns} == {1}
    await eventually(lambda: env_status(daemon)["replayed_tokens"] >= before + 16)


async def test_from_the_first_prompt_that_differs_it_samples_anew(daemon, client):
    with Held(lambda prompt: prompt.startswith("turn 3") and len(engine.answered) == 3) as engine:
        rollout = start(client.run_rollout({"turns": 4, "differs_from": 1}, model=Model("m", engine.url)))
        await eventually(lambda: len(engine.answered) == 3)
        await kill_at(daemon, client, engine, 1)
        trace = await rollout
    assert replies(trace) == ["answer 0", "answer 3", "answer 4", "answer 5"]
    assert (trace.usage.replayed_tokens, trace.usage.discarded_tokens) == (2, 4)


async def test_an_agents_calls_are_replayed(daemon, client):
    with Held(lambda prompt: prompt == "agent 2") as engine:
        rollout = start(client.run_rollout({"agent_timeout": 600}, model=Model("m", engine.url)))
        await eventually(lambda: len(engine.answered) == 2)
        await kill_at(daemon, client, engine, 1)
        engine.holds = lambda prompt: False
        trace = await rollout
    assert (trace.attempts, replies(trace)) == (2, ["answer 0", "answer 1", "answer 2"])


@pytest.mark.parametrize(
    ("kind", "limit", "answers"), [("Ranked", "1GiB", 6), ("Player", "0", 10), ("Player", "300", 9)]
)
async def test_what_is_replayed_of_a_group_that_is_scored_together_or_past_the_bound(kind, limit, answers):
    with (
        Daemon(f"{PLAYER}:{kind}", "--workers", "1", env={"ROLLOUTD_MAX_REPLAY_BYTES": limit}) as daemon,
        Held(lambda prompt: prompt.startswith("turn 2")) as engine,
    ):
        async with AsyncClient(daemon.address) as client:
            group = start(client.run_group({"turns": 3}, 2, model=Model("m", engine.url)))
            await eventually(lambda: len(engine.answered) == 4)
            await kill_at(daemon, client, engine, 2)
            engine.holds = lambda prompt: False
            assert [(trace.error, len(trace.turns)) for trace in await group] == [(None, 3)] * 2
        assert len(engine.answered) == answers
        assert ("max_replay_bytes is reached" in daemon.log()) == (limit == "300")


async def test_a_request_that_must_not_run_twice_is_not_replayed():
    with Daemon(f"{PLAYER}:Once", "--workers", "1") as daemon, Held(lambda prompt: "turn 1" in prompt) as engine:
        async with AsyncClient(daemon.address) as client:
            rollout = start(client.run_rollout({"turns": 2}, model=Model("m", engine.url)))
            await eventually(lambda: len(engine.requests) == 2)
            kill_busy_workers(daemon)
            assert ((await rollout).error.code, len(engine.requests)) == ("worker_died", 2)


async def test_work_outlives_a_cut_and_so_do_replies_that_it_swallowed(daemon):
    waiting = {"lost", "during", "after"}
    with Held(lambda prompt: prompt.split()[0] in waiting) as engine:
        async with Wire(int(daemon.address.rpartition(":")[2])) as wire, AsyncClient(wire.address) as client:
            model, done = Model("m", engine.url), daemon.status()["completed"]
            rollouts = [start(client.run_rollout({"prompt": prompt}, model=model)) for prompt in waiting]
            await eventually(lambda: engine.holding == 3)
            await outlast(daemon, 0.6)
            wire.lossy = True
            waiting.remove("lost")
            await eventually(lambda: wire.swallowed)
            wire.cut()
            waiting.remove("during")
            await outlast(daemon, 2.5)
            assert daemon.status()["completed"] == done + 2
            wire.is_cut = False
            await client.health()
            waiting.clear()
            traces = await asyncio.gather(*rollouts)
    assert [(trace.reward, trace.attempts) for trace in traces] == [(1, 1)] * 3
    assert len(engine.requests) == 3


async def test_work_is_cancelled_when_the_time_to_reconnect_is_over():
    script = """
import os, sys, threading
from rolloutd.clients import Client, Model
run = Client(sys.argv[1]).run_rollout
threading.Thread(target=run, args=[{}], kwargs={"model": Model("m", sys.argv[2])}, daemon=True).start()
os._exit(0) if input() == "vanish" else sys.exit()
"""
    for seconds, way in (("1.5", "vanish"), ("3600", "exit without a close")):
        variables = {"ROLLOUTD_RECONNECT_TIMEOUT": seconds}
        with Daemon(f"{PLAYER}:Player", "--workers", "1", env=variables) as daemon, Held(lambda _: True) as engine:
            with subprocess.Popen([sys.executable, "-c", script, daemon.address, engine.url], stdin=-1) as trainer:
                await eventually(lambda engine=engine: engine.holding)
                trainer.communicate(f"{way}\n".encode())
            await eventually(lambda engine=engine: engine.disconnects)
