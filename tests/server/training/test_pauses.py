"""A trainer pauses its rollouts, replaces its weights, and learns which weights sampled what."""

import asyncio

import pytest

from rolloutd.clients import AsyncClient, BadRequest, Cancelled, Client, Model
from tests.daemon import Daemon, eventually
from tests.server.training.conftest import PLAYER, env_status, outlast, start
from tests.server.training.peers import Held


def versions(trace):
    return [turn.policy_version for turn in trace.turns]


async def test_a_pause_holds_one_clients_calls_on_every_worker_and_stops_its_deadlines(daemon, client):
    with Held(lambda prompt: True) as engine, Held() as other:
        model = Model("m", engine.url)
        await client.resume(policy_version=7)
        options = {"model": model, "timeout": 2.5, "budgets": {"max_seconds": 2.5}}
        rollouts = [start(client.run_rollout({"turns": 2}, **options)) for _ in range(4)]
        await eventually(lambda: engine.holding == 4)
        await client.pause()
        rollouts.append(start(client.run_rollout({"turns": 2}, **options)))
        idle = start(client.pause(wait=True))
        async with AsyncClient(daemon.address) as second:
            assert (await second.run_rollout({}, model=Model("m", other.url))).reward == 1
        assert not idle.done() and daemon.status()["paused_clients"] == 1
        engine.holds = lambda prompt: False
        await idle
        await outlast(daemon, 6)  # Past the deadline, and past the client's own grace.
        assert len(engine.requests) == 4

        await client.resume(policy_version=8)
        traces = await asyncio.gather(*rollouts)
    assert [(trace.reward, trace.truncated) for trace in traces] == [(1, False)] * 5
    assert [(trace.policy_version, versions(trace)) for trace in traces] == [(7, [7, 8])] * 4 + [(8, [8, 8])]
    assert [body["cache_salt"] for body in engine.requests] == ["7"] * 4 + ["8"] * 6


async def test_a_deadline_runs_again_after_the_pause(client):
    await client.pause()
    with Held(lambda prompt: True) as engine:
        rollout = start(client.run_rollout({}, model=Model("m", engine.url), timeout=0.5))
        await client.resume()
        assert (await rollout).error.code == "deadline"


async def test_a_pause_does_not_count_against_an_agents_time_out(daemon, client):
    with Held(lambda prompt: prompt == "agent 1") as engine:
        rollout = start(client.run_rollout({"agent_timeout": 5}, model=Model("m", engine.url)))
        await eventually(lambda: engine.holding and engine.answered)
        await client.pause()
        engine.holds = lambda prompt: False
        await outlast(daemon, 5.5)
        await client.resume(policy_version=1)
        trace = await rollout
    assert (trace.error, trace.stop_condition, versions(trace)) == (None, "completed", [None, None, 1])


@pytest.mark.parametrize(("tries", "outcome"), [(41, (1, None, 2)), (40, (None, "model_unavailable", 1))])
async def test_an_agent_may_ask_again_all_through_a_pause_and_is_not_scored_if_it_gives_up(
    client, tmp_path, tries, outcome
):
    notes = tmp_path / "tries"
    with Held(lambda prompt: True) as engine:
        rollout = start(client.run_rollout({"agent_tries": tries, "notes": str(notes)}, model=Model("m", engine.url)))
        await eventually(lambda: engine.holding)
        await client.pause()
        engine.holds = lambda prompt: False
        await eventually(lambda: rollout.done() or (notes.exists() and len(notes.read_text()) == 41))
        await client.resume()
        trace = await rollout
    assert (trace.reward, trace.error and trace.error.code, len(trace.turns)) == outcome


async def test_a_pause_and_a_version_survive_a_new_broker():
    with Daemon(f"{PLAYER}:Player", "--workers", "1") as daemon, Held() as engine:
        async with AsyncClient(daemon.address) as client:
            await client.resume(policy_version=3)
            await client.pause()
            rollout = start(client.run_rollout({}, model=Model("m", engine.url)))
            await eventually(lambda: daemon.status()["running"])
            daemon.kill()
            await asyncio.to_thread(daemon.start)
            await eventually(lambda: env_status(daemon)["phases"] == {"model": 1})
            assert (daemon.status()["paused_clients"], engine.requests) == (1, [])
            await client.resume()
            assert versions(await rollout) == [3]


async def test_staleness_is_that_of_the_oldest_sampled_token(daemon, client):
    with Held(lambda prompt: "turn 1" in prompt or "late" in prompt) as engine:
        model = Model("m", engine.url)
        await client.resume(policy_version=2)
        old = start(client.run_group({"turns": 2}, 2, model=model))
        await eventually(lambda: engine.holding == 2 and len(engine.answered) == 2)
        await client.pause()
        waiting = start(client.run_rollout({"prompt": "late"}, model=model, policy_version=2))
        await client.resume(policy_version=9)
        assert await client.cancel(older_than=2) == 0
        assert await client.cancel(older_than=6) == 1
        with pytest.raises(Cancelled):
            await old
        engine.holds = lambda prompt: False
        assert (await waiting).policy_version == 9


@pytest.mark.parametrize("resumes", [False, True])
def test_a_stream_skips_finished_groups_that_were_cancelled_before_they_were_taken(daemon, resumes):
    version, seen = 0, []
    with Client(daemon.address) as client, Held() as engine:
        if resumes:
            client.resume(policy_version=0)
        done = daemon.status()["completed"]
        options = {} if resumes else {"policy_version": lambda: version}
        for group in client.stream([{}] * 8, 1, model=Model("m", engine.url), max_slots=4, **options):
            seen.append(group[0].policy_version)
            if version == 0:
                asyncio.run(eventually(lambda: daemon.status()["completed"] == done + 5))
                version = 9
                if resumes:
                    client.resume(policy_version=9)
                client.cancel(older_than=6)
    assert seen == [0, 9, 9, 9]


@pytest.mark.parametrize("version", [-1, 1.5, "3", 2**63])
async def test_a_bad_version_is_refused(client, version):
    with pytest.raises(BadRequest, match="whole number"):
        await client.resume(policy_version=version)
