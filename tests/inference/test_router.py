"""The real sglang-router, in front of two stand-ins for SGLang. tests/rigs/router.sh installs it."""

import asyncio
import itertools
import json
import subprocess
import urllib.request
from contextlib import suppress
from types import SimpleNamespace

import pytest

from rolloutd.clients import AsyncClient, Model
from tests.daemon import Daemon, free_port, until
from tests.inference.engines import SGLang, routing_of
from tests.inference.families import encode
from tests.inference.test_diagnosis import findings
from tests.inference.test_tokens import assert_exact
from tests.rigs.netns import loopback_only
from tests.server.training.conftest import PLAYER
from tests.shared_data import ROOT, unavailable

pytestmark = pytest.mark.rig
PYTHON = ROOT / ".peers/router/bin/python"
WINDOW = 500


def healthy_workers(port):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/readiness", timeout=5) as reply:
        return json.load(reply)["healthy_workers"]


@pytest.fixture(scope="module")
def running(tokenizers):
    if not PYTHON.exists():
        unavailable("run tests/rigs/router.sh")
    tokenizer = tokenizers["chatml"]
    with (
        loopback_only(),  # The router looks for each model's tokenizer on the Hub.
        SGLang(tokenizer, [], WINDOW, adapters=["step-5"]) as one,
        SGLang(tokenizer, [], WINDOW, adapters=["step-5"]) as two,
        Daemon(f"{PLAYER}:Player", "--workers", "1") as daemon,
    ):
        port = free_port()
        command = [PYTHON, "-m", "sglang_router.launch_router", "--policy", "manual", "--log-level", "error"]
        command += ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"]
        command += ["--prometheus-port", free_port(), "--worker-urls", *(e.url.removesuffix("/v1") for e in (one, two))]
        with subprocess.Popen(list(map(str, command))) as router:
            try:
                until(lambda: healthy_workers(port) == 2)
                url = f"http://127.0.0.1:{port}/v1"
                yield SimpleNamespace(url=url, engines=(one, two), daemon=daemon, tokenizer=tokenizer)
            finally:
                router.kill()


@pytest.fixture
def rig(running):
    for engine in running.engines:
        engine.script = itertools.repeat(encode(running.tokenizer, "h", "ello<|im_end|>"))
        for record in (engine.sampled, engine.requests, engine.headers, engine.limits, engine.adapters_used):
            record.clear()
    return running


def model_of(rig, name="policy"):
    return Model(name, rig.url, tokens=True, tokenizer=rig.tokenizer.name_or_path)


async def test_rows_are_exact_and_a_reply_may_fill_the_window(rig):
    async with AsyncClient(rig.daemon.address) as client:
        trace = await client.run_rollout({"turns": 3}, model=model_of(rig), policy_version=4)
    (engine,) = (engine for engine in rig.engines if engine.sampled)
    assert_exact(trace, engine.sampled)
    assert (trace.token_breaks, engine.limits) == (0, [WINDOW - len(prompt) for prompt, _ in engine.sampled])
    assert {body["extra_key"] for body in engine.requests} == {"4"}


async def test_it_drops_the_request_for_routing_which_is_an_error(rig):
    for engine in rig.engines:
        engine.routing = routing_of
    async with AsyncClient(rig.daemon.address) as client:
        trace = await client.run_rollout({"turns": 3}, model=model_of(rig), sampling={"return_routed_experts": True})
    assert trace.error.code == "model_tokens" and "without sglang-router" in trace.error.cause


async def test_each_group_stays_on_one_engine_and_both_are_used(rig):
    async with AsyncClient(rig.daemon.address) as client:
        groups = await asyncio.gather(*(client.run_group({"turns": 3}, n=4, model=model_of(rig)) for _ in range(32)))
    assert all(len(trace.sequences()) == 1 for group in groups for trace in group)
    one, two = ({headers["x-smg-routing-key"] for headers in engine.headers} for engine in rig.engines)
    assert (len(one) + len(two), one & two) == (32, set())
    assert one and two


async def test_an_adapters_turn_goes_on_after_an_abort(rig):
    first, rest = encode(rig.tokenizer, "a", "b"), encode(rig.tokenizer, "c<|im_end|>")
    for engine in rig.engines:
        engine.script = iter([[*first, None], rest])
    async with AsyncClient(rig.daemon.address) as client:
        trace = await client.run_rollout({}, model=model_of(rig, "policy:step-5"))
    (engine,) = (engine for engine in rig.engines if engine.sampled)
    assert_exact(trace, [(engine.sampled[0][0], first + rest)])
    assert engine.adapters_used == ["step-5"] * 2


async def test_the_chat_route_scores_and_says_how_to_get_tokens(rig):
    async with AsyncClient(rig.daemon.address) as client:
        model = Model("policy", rig.url, tokens=True)
        trace = await client.run_rollout({}, model=model, sampling={"max_tokens": 128_000})
    assert (trace.completion, trace.reward) == ("hello", 1)
    assert "Name a tokenizer" in trace.no_tokens


async def test_check_knows_the_router_and_doubts_an_adapters_bare_name(rig):
    found = await findings(rig, name="step-5", tokenizer=rig.tokenizer.name_or_path)
    assert found["engine"] == "ok: sglang behind sglang-router"
    assert "'BASE:step-5'" in found["model"]
    assert found["tokenizer"].startswith("ok") and found["token-in"].startswith("ok")
