"""Rollouts wait for an endpoint that has answered before, and move off an engine that dies."""

import asyncio
import os
import signal
import urllib.request
from collections import Counter

import pytest
from aiohttp import web

from rolloutd.clients import AsyncClient, BadRequest, Model
from tests.daemon import Daemon, eventually, free_port, rolloutd
from tests.endpoint import ScriptedEndpoint
from tests.server.training.conftest import PLAYER, env_status, outlast, start
from tests.server.training.peers import Held


async def test_an_outage_fails_nothing_is_shown_and_ends_in_no_stampede():
    port = free_port()
    with Daemon(f"{PLAYER}:Player", "--workers", "1", "--http", f"127.0.0.1:{port}") as daemon, Held() as engine:
        async with AsyncClient(daemon.address) as client:
            model, down = Model("m", engine.url), True
            engine.refuses = lambda prompt: 503 if down and "turn 1" in prompt else None
            groups = [start(client.run_group({"turns": 3}, 8, model=model)) for _ in range(32)]
            await eventually(lambda: [each["waiting"] >= 250 for each in env_status(daemon)["outages"]] == [True])
            calls = len(engine.requests)
            await outlast(daemon, 5)  # Longer than four retries take.
            assert len(engine.requests) - calls < 64  # Of 256 waiting calls, few try.

            assert f"OUTAGE of {engine.url}" in rolloutd("status", "--connect", daemon.address).stdout
            assert f"OUTAGE of {engine.url}" in rolloutd("top", "--connect", daemon.address).stdout
            metrics = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
            assert 'rolloutd_model_outages{env="Player"} 1.0' in metrics
            assert 'rolloutd_model_retries_total{env="Player"} 0.0' not in metrics
            assert "has an outage" in daemon.log() and "503: not now" in daemon.log()

            engine.holds, engine.accepted, down = lambda prompt: True, [], False
            await eventually(lambda: engine.holding == 256)
            assert engine.accepted[-1] - engine.accepted[0] > 0.5  # A busy machine can only spread them more.
            engine.holds = lambda prompt: False
            traces = [trace for group in await asyncio.gather(*groups) for trace in group]
        assert [(trace.reward, len(trace.turns)) for trace in traces] == [(1, 3)] * 256
        assert len(engine.answered) == 3 * 256
        await eventually(lambda: not env_status(daemon)["outages"] and "outage is over" in daemon.log())


async def test_a_worker_that_starts_during_an_engines_restart_waits_too(daemon, client):
    with Held() as engine:
        model = Model("m", engine.url)
        assert (await client.run_rollout({}, model=model)).reward == 1
    rollout = start(client.run_rollout({}, model=model))
    await eventually(lambda: env_status(daemon)["outages"])
    for worker in daemon.workers():  # So that no worker is left that has seen the engine.
        os.kill(worker["pid"], signal.SIGKILL)
    await outlast(daemon, 5)
    with Held(port=engine.port):
        trace = await rollout
    assert (trace.error, trace.attempts > 1) == (None, True)


async def test_an_endpoint_that_has_never_answered_fails_after_its_retries(client):
    with Held() as engine:
        engine.refuses = lambda prompt: 503
        nobody = Model("m", f"http://127.0.0.1:{free_port()}/v1")
        runs = [client.run_rollout({}, model=model) for model in (Model("m", engine.url), nobody)]
        traces = await asyncio.gather(*runs)
    assert [trace.error.code for trace in traces] == ["model_unavailable", "model_unreachable"]
    assert len(engine.requests) == 5


async def test_an_outage_that_outlasts_the_deadline_is_named_as_the_cause(client):
    with Held() as engine:
        engine.refuses = lambda prompt: 503 if "turn 1" in prompt else None
        trace = await client.run_rollout({"turns": 2}, model=Model("m", engine.url), timeout=2)
    assert (trace.error.code, trace.reward, len(trace.turns)) == ("model_unavailable", None, 1)
    assert "deadline" in trace.error.cause


async def test_a_long_call_between_two_outages_does_not_use_up_the_outage_timeout(tmp_path):
    statuses = iter([None, 503, 503, None])

    async def reply(body):
        if len(engine.requests) == 3:  # The endpoint is back, and works on the call until the next outage.
            await asyncio.sleep(1.2)
        return web.json_response({}, status=status) if (status := next(statuses)) else "answer"

    (tmp_path / "short.toml").write_text("[model]\noutage_timeout = 1\nbackoff = 0.01\n")
    with Daemon(f"{PLAYER}:Player", "-c", str(tmp_path / "short.toml")) as daemon, ScriptedEndpoint(reply) as engine:
        async with AsyncClient(daemon.address) as client:
            trace = await client.run_rollout({"turns": 2}, model=Model("m", engine.url))
    assert (trace.error, len(engine.requests)) == (None, 4)


async def test_a_rate_limit_is_waited_for_while_the_first_answer_is_still_coming(daemon, client):
    with Held(lambda prompt: True) as api:
        api.refuses = lambda prompt: 429 if api.holding >= 2 else None
        group = start(client.run_group({}, 6, model=Model("m", api.url)))
        await outlast(daemon, 5)
        api.holds = lambda prompt: False
        assert [trace.reward for trace in await group] == [1] * 6


def keys(engine):
    return Counter(headers["x-sgl-routing-key"] for headers in engine.headers)


async def test_groups_spread_over_engines_and_each_stays_on_one_with_one_key(client):
    with Held(lambda prompt: True) as a, Held(lambda prompt: True) as b:
        model = Model("m", [a.url, b.url])
        groups = [start(client.run_group({"turns": 3}, 4, model=model)) for _ in range(6)]
        await eventually(lambda: a.holding + b.holding == 24)
        a.holds = b.holds = lambda prompt: False
        await asyncio.gather(*groups)
    assert [list(keys(engine).values()) for engine in (a, b)] == [[12] * 3] * 2
    assert not keys(a).keys() & keys(b).keys()


async def test_rollouts_move_off_a_dead_engine_which_is_used_again_when_it_is_back(client):
    with Held(lambda prompt: "turn 1" in prompt) as b:
        with Held(b.holds) as a:
            model = Model("m", [a.url, b.url])
            groups = [start(client.run_group({"turns": 3}, 2, model=model)) for _ in range(4)]
            await eventually(lambda: (a.holding, b.holding) == (4, 4))
        await eventually(lambda: b.holding == 8)
        b.holds = lambda prompt: False
        assert [trace.reward for group in await asyncio.gather(*groups) for trace in group] == [1] * 8
        assert len(a.answered) + len(b.answered) == 24

        with Held(port=a.port) as a:

            async def is_used():
                await asyncio.gather(*(client.run_rollout({}, model=model) for _ in range(4)))
                return a.answered

            await eventually(is_used)


async def test_an_engine_that_never_came_up_fails_no_rollout(client):
    with Held() as engine:
        model = Model("m", [f"http://127.0.0.1:{free_port()}/v1", engine.url])
        traces = await asyncio.gather(*(client.run_rollout({}, model=model) for _ in range(4)))
    assert [trace.reward for trace in traces] == [1] * 4


@pytest.mark.parametrize(("urls", "words"), [([], "no base_url"), (["http://127.0.0.1:1/v1", "b:8000"], "http://")])
async def test_a_bad_list_of_engines_is_refused(client, urls, words):
    with pytest.raises(BadRequest, match=words):
        await client.run_rollout({}, model=Model("m", urls))
