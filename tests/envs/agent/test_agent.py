"""run_agent, with real programs in real sandboxes."""

import asyncio
import json
import shutil
import sys
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from rolloutd.envs import reward
from rolloutd.envs.run.local import local_runner
from rolloutd.inference.engine import Inference
from rolloutd.inference.proxy import link as link_module
from rolloutd.inference.settings import InferenceSettings
from rolloutd.protocol.errors import Failure
from rolloutd.protocol.messages import Budgets, ModelSpec
from rolloutd.runtimes.settings import RuntimeSettings
from tests.endpoint import ScriptedEndpoint, echo
from tests.envs.harness import RUNTIME, Base, Served, eventually, load
from tests.rigs.podman import podman  # noqa: F401
from tests.rigs.prime import prime  # noqa: F401
from tests.runtimes.local import need_bubblewrap
from tests.shared_data import unavailable

PRELUDE = """
import http.client, json, os, sys, time, urllib.parse

def post(text, stream=False, headers={}):
    url = urllib.parse.urlsplit(os.environ["OPENAI_BASE_URL"])
    connection = http.client.HTTPConnection(url.netloc)
    body = json.dumps({"messages": [{"role": "user", "content": text}], "stream": stream})
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Connection": "close", **headers}
    connection.request("POST", url.path + "/chat/completions", body, headers)
    return connection.getresponse()

def ask(text):
    return json.load(post(text))["choices"][0]["message"]["content"]

def read_until(response, word):
    while word not in response.readline():
        pass
"""
FOREVER = "time.sleep(600)"


def agent(code):
    return ["python3", "-c", PRELUDE + code]


@asynccontextmanager
async def serve(attempt, reply=echo, runtime=RUNTIME, score=None, **settings):
    class Agentic(Base):
        async def rollout(self, task, r):
            r.info["result"] = await attempt(r)

        @reward
        async def scored(self, r):
            return await score(r) if score else 1.0

    with ScriptedEndpoint(reply) as endpoint:
        inference = Inference(InferenceSettings(retries=0, **settings))
        async with local_runner(load(Agentic, runtime), inference, runtime) as runner:
            yield Served(runner, endpoint)


async def run(argv, reply=echo, budgets=None, **options):
    async with serve(lambda r: r.run_agent(argv, **options), reply) as served:
        return await served.one(budgets=budgets)


@pytest.fixture(
    params=["subprocess", "bubblewrap", *(pytest.param(name, marks=pytest.mark.rig) for name in ("container", "prime"))]
)
def runtime(request):
    options = {}
    if request.param == "bubblewrap":
        need_bubblewrap()
    elif request.param == "container":
        service = request.getfixturevalue("podman")
        options = {"url": service.url, "image": service.image}
    elif request.param == "prime":
        request.getfixturevalue("prime")
        options = {"poll_interval": 0.02}
    return RuntimeSettings(runtime=request.param, options={request.param: options})


async def stalls(body):
    yield {"content": "start"}
    await asyncio.Event().wait()


async def test_agents_get_a_long_prompt_both_ways_and_never_the_real_key(runtime):
    prompt = "é'$(x)\n\0" * 30_000
    code = """
prompt = sys.stdin.buffer.read()
assert prompt == open(os.environ["ROLLOUTD_PROMPT_FILE"], "rb").read() and os.listdir() == []
open("answer", "wb").write(ask(prompt.decode()).encode())
print(json.dumps(dict(os.environ)))
"""

    async def score(r):
        return float(await r.box.read("answer") == prompt.encode())

    async with serve(lambda r: r.run_agent(agent(code)), runtime=runtime, score=score) as served:
        job = served.job({"prompt": prompt}, 3)
        job.request.model = ModelSpec("policy", served.endpoint.url, "the-real-key")
        traces = await served.runner.run(job)
    assert [(trace.error, trace.reward, len(trace.turns)) for trace in traces] == [(None, 1.0, 1)] * 3
    assert {headers["Authorization"] for headers in served.endpoint.headers} == {"Bearer the-real-key"}
    seen = [json.loads(trace.info["result"].stdout) for trace in traces]
    assert "the-real-key" not in str(seen)
    assert len({variables["OPENAI_API_KEY"] for variables in seen}) == 3
    if runtime.runtime == "prime":
        assert len({variables["OPENAI_BASE_URL"] for variables in seen}) == 1
    assert all(variables["ANTHROPIC_API_KEY"] == variables["OPENAI_API_KEY"] for variables in seen)


async def test_agents_run_one_after_another_in_an_ordinary_sandbox(runtime):
    async def attempt(r):
        async with r.sandbox() as box:
            await box.write("sub/note", "from the file")
            await r.run_agent(agent("ask(open('note').read())"), sandbox=box, cwd="sub")
            await r.run_agent(agent("ask(input() + os.environ['MORE'])"), sandbox=box, prompt="a", env={"MORE": "b"})

    async with serve(attempt, runtime=runtime) as served:
        trace = await served.one()
    assert trace.error is None
    assert [each[-1]["content"] for each in trace.conversations()] == ["ab", "from the file"]


async def test_an_agent_that_leaves_a_stream_closes_the_engines_call(runtime):
    code = """
response = post("a", stream=True)
read_until(response, b"start")
response.close()
ask("b")
"""

    async def reply(body):
        if body.get("stream"):
            return stalls(body)
        await eventually(lambda: served.endpoint.disconnects == 1)
        return "next"

    async with serve(lambda r: r.run_agent(agent(code)), reply, runtime) as served:
        trace = await served.one()
    assert trace.completion == "next"
    if runtime.runtime == "prime":  # The tunnel may have cut it.
        assert (trace.reward, trace.error.code) == (None, "agent_stream_cut")
    else:
        assert (trace.reward, trace.metrics) == (1.0, {"agent_dropped_streams": 1})


async def test_an_agent_that_keeps_calling_is_stopped_and_scored(runtime):
    code = "for turn in range(10**9): ask(str(turn))"
    async with serve(lambda r: r.run_agent(agent(code)), runtime=runtime) as served:
        trace = await served.one(budgets=Budgets(max_turns=2))
    assert (trace.error, trace.reward, trace.stop_condition) == (None, 1.0, "max_turns_reached")
    assert len(served.endpoint.requests) == 2
    assert trace.info["result"].exit_code in (137, 1)  # Its secret is revoked first, and it may die of that.


async def test_a_missing_program_is_an_error(runtime):
    async with serve(lambda r: r.run_agent(["no-such-agent"], check=False), runtime=runtime) as served:
        trace = await served.one()
    assert (trace.reward, trace.error.code, trace.error.retryable) == (None, "agent_start", False)
    assert "no-such-agent exited with status 127" in trace.error.cause


async def test_the_relay_carries_many_large_calls_at_once_with_no_other_network():
    need_bubblewrap()
    code = """
import concurrent.futures, socket
assert [name for _, name in socket.if_nameindex()] == ["lo"]
texts = [str(number) * 500_000 for number in range(12)]
assert list(concurrent.futures.ThreadPoolExecutor(12).map(ask, texts)) == texts
"""
    async with serve(lambda r: r.run_agent(agent(code)), runtime=RuntimeSettings(runtime="bubblewrap")) as served:
        trace = await served.one()
    assert (trace.error, len(trace.turns)) == (None, 12)


@pytest.mark.parametrize("has_socat", [True, False])
async def test_an_image_without_python_needs_socat(has_socat, monkeypatch):
    need_bubblewrap()
    if not shutil.which("socat", path="/usr/bin"):
        unavailable("socat is not installed")

    async def attempt(r):
        async with r.sandbox() as box:
            await box.run(f"mkdir bin; ln -s /bin/sh /bin/cat {'/usr/bin/socat' * has_socat} bin")
            start = box.start
            bare = {"PATH": f"{box.workdir}/bin"}
            monkeypatch.setattr(box, "start", lambda argv, env=(), **more: start(argv, env=dict(env) | bare, **more))
            await r.run_agent([sys.executable, *agent("ask('hi')")[1:]], sandbox=box)

    async with serve(attempt, runtime=RuntimeSettings(runtime="bubblewrap")) as served:
        trace = await served.one()
    if has_socat:
        assert (trace.error, trace.completion) == (None, "hi")
    else:
        assert "neither python3 nor socat" in trace.error.cause


@pytest.mark.rig
async def test_the_sdks_need_nothing_but_the_variables():
    need_bubblewrap()
    code = """
import anthropic, openai
said = openai.OpenAI().responses.create(model="gpt", input=input()).output_text
anthropic.Anthropic().messages.create(model="claude", max_tokens=9, messages=[{"role": "user", "content": said + "!"}])
"""
    async with serve(lambda r: r.run_agent(agent(code)), runtime=RuntimeSettings(runtime="bubblewrap")) as served:
        trace = await served.one()
    assert (trace.error, trace.completion, len(trace.turns)) == (None, "hello!", 2)


async def test_one_proxy_serves_the_worker_and_a_secret_dies_with_its_agent():
    async with serve(lambda r: r.run_agent('echo "$OPENAI_BASE_URL" "$OPENAI_API_KEY"')) as served:
        (url, secret), (other_url, _) = (trace.info["result"].stdout.split() for trace in await served.group(n=2))
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {secret}"}) as http:
            assert (await http.get(f"{url}/models")).status == 401
    assert url == other_url


async def test_a_prompt_of_messages_comes_as_json():
    messages = [{"role": "user", "content": "hi"}]
    assert json.loads((await run(["cat"], prompt=messages)).info["result"].stdout) == messages


async def test_a_cut_stream_is_an_error_though_the_agent_exits_0():
    async def cut(body):
        yield {"content": "start"}
        raise OSError

    trace = await run(agent("post('a', stream=True).read()"), cut)
    assert (trace.reward, trace.error.code, trace.error.retryable) == (None, "model_stream_cut", True)


async def test_an_agent_that_keeps_calling_a_dead_engine_is_stopped_with_the_engines_error():
    trace = await run(agent("while True: post('a').read()"), lambda body: web.Response(status=503))
    assert (trace.reward, trace.error.phase, trace.error.code) == (None, "model", "model_unavailable")


async def test_a_crash_is_an_error_that_quotes_the_agent_but_not_its_secret():
    trace = await run(agent("ask('a'); sys.exit('broke with ' + os.environ['OPENAI_API_KEY'])"))
    assert (trace.reward, trace.error.code, trace.completion) == (None, "agent_exit", "a")
    assert trace.error.cause.endswith("broke with [redacted]")


async def test_a_crash_is_scored_if_the_environment_says_so():
    trace = await run(agent("ask('a'); sys.exit(3)"), check=False)
    assert (trace.reward, trace.info["result"].exit_code) == (1.0, 3)


@pytest.mark.parametrize(("calls", "reward"), [("ask('cut')", 1.0), ("ask('cut'); ask('whole')", None)])
async def test_a_crash_is_scored_as_truncated_only_right_after_a_reply_cut_by_length(calls, reward):
    def reply(body):
        return {"content": "a", "finish_reason": "length" if echo(body) == "cut" else "stop"}

    trace = await run(agent(calls + "; sys.exit(1)"), reply)
    assert (trace.reward, trace.truncated) == (reward, True)


async def test_a_crash_on_a_refusal_is_scored():
    trace = await run(agent("ask('a'); ask('b')[0]"), budgets=Budgets(max_turns=1))
    assert (trace.reward, trace.stop_condition, trace.info["result"].exit_code) == (1.0, "max_turns_reached", 1)


async def test_catching_the_failure_does_not_make_it_a_score():
    async def attempt(r):
        with pytest.raises(Failure):
            await r.run_agent(["false"])

    async with serve(attempt) as served:
        trace = await served.one()
    assert (trace.reward, trace.error.code) == (None, "agent_start")


async def test_the_body_cap_is_settable_and_named_in_the_error():
    async with serve(lambda r: r.run_agent(agent("ask('a' * 200)")), max_agent_body_bytes=200) as served:
        trace = await served.one()
    assert "got 413: the body is larger than 200 bytes" in trace.error.cause


@pytest.mark.parametrize("answered", [True, False])
async def test_a_timeout_is_scored_once_the_model_has_had_a_turn(answered):
    for timeout in (0.5, 5, 50):  # A loaded machine may not get to the call in time.
        trace = await run(agent("ask('a');" * answered + FOREVER), timeout=timeout)
        if bool(trace.turns) == answered:
            break
    if answered:
        assert (trace.reward, trace.stop_condition, trace.truncated) == (1.0, "agent_timeout", True)
        assert trace.info["result"].timed_out
    else:
        assert (trace.reward, trace.error.code) == (None, "agent_start")


async def test_a_timeout_spent_waiting_for_the_engine_is_an_error():
    def reply(body):
        return stalls(body) if body.get("stream") else "a"

    for timeout in (1, 10, 100):
        trace = await run(agent("ask('a'); post('b', stream=True).read()"), reply, timeout=timeout)
        if trace.error and trace.error.phase == "model":
            break
    assert (trace.reward, trace.error.code, trace.completion) == (None, "model_unavailable", "a")


@pytest.mark.parametrize("before", ["", "ask('a');"])
async def test_a_last_call_that_the_proxy_rejects_is_an_error_though_the_agent_exits_0(before):
    trace = await run(agent(before + "post([{'type': 'image_url', 'image_url': 'file:///a'}]).read()"), check=False)
    assert (trace.reward, trace.error.code) == (None, "agent_rejected")
    assert "media_urls=True" in trace.error.cause


async def test_a_rejected_call_is_forgiven_if_the_agent_finds_another_way():
    trace = await run(agent("assert post(7).status == 400; ask('a')"))
    assert (trace.error, trace.reward) == (None, 1.0)


async def test_an_agent_that_keeps_sending_a_rejected_call_is_stopped():
    trace = await run(agent("ask('a')\nwhile True: post(7).read()"), timeout=20)
    assert (trace.reward, trace.error.code) == (None, "agent_rejected")


async def test_an_agent_that_left_its_only_stream_has_no_turn_to_score():
    trace = await run(agent("read_until(post('a', stream=True), b'start')"), stalls)
    assert (trace.reward, trace.error.code, trace.turns) == (None, "agent_stream_cut", [])


@pytest.mark.parametrize("own_end", [True, False], ids=["exits 0", "is timed out"])
async def test_an_agent_whose_own_time_outs_hide_a_stalled_engine_is_not_scored(own_end, monkeypatch):
    monkeypatch.setattr(link_module, "PATIENCE_SECONDS", 0.1)
    code = """
import socket
ask("a")
socket.setdefaulttimeout(%s / 5)
for _ in range(%s):
    try: ask("b")
    except OSError: pass
"""

    def reply(body):
        return "a" if body["messages"][0]["content"] == "a" else asyncio.Event().wait()

    for seconds in (1, 8):  # A loaded machine may spend half of it on the agent's start.
        trace = await run(agent(code % (seconds, 5 if own_end else 30)), reply, timeout=None if own_end else seconds)
        if trace.error and trace.error.phase == "model":
            break
    assert (trace.reward, trace.error.code, trace.error.retryable) == (None, "model_unavailable", True)


@pytest.mark.parametrize("allowed", [True, False])
async def test_the_environment_decides_whether_calls_can_be_hidden(allowed):
    trace = await run(agent("post('a', headers={'X-Rolloutd-Hidden': '1'}).read(); ask('b')"), hidden_calls=allowed)
    assert [turn.trained for turn in trace.turns] == [not allowed, True]


async def test_a_cancel_ends_the_agent_and_its_call_in_a_sandbox_that_stays():
    async def attempt(r):
        async with r.sandbox() as box:
            code = "open('pid', 'w').write(str(os.getpid())); post('a', stream=True).read();" + FOREVER
            running = asyncio.ensure_future(r.run_agent(agent(code), sandbox=box))
            await eventually(lambda: served.endpoint.open)
            running.cancel()
            await asyncio.wait([running])
            await eventually(lambda: served.endpoint.disconnects == 1)
            return await box.run("kill -0 $(cat pid)")

    async with serve(attempt, stalls) as served:
        trace = await served.one()
    assert "No such process" in trace.info["result"].stderr


async def test_named_agents_are_players_with_rewards_of_their_own():
    async def attempt(r):
        await r.run_agent(agent("ask('e4')"), name="white")
        await r.run_agent(agent("post('e4', stream=True).read()"), name="black")

    async def score(r):
        return {"white": 1, "black": -1}

    async with serve(attempt, score=score) as served:
        trace = await served.one()
    assert [(turn.chat, trace.chats[turn.chat].reward) for turn in trace.turns] == [("white", 1), ("black", -1)]
