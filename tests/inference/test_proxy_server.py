"""Secrets, limits, streams, retries and budgets."""

import asyncio
import io
import json
import socket
import time
from contextlib import asynccontextmanager

import aiohttp
import openai
import pytest
from aiohttp import web

from rolloutd.inference.proxy import link as link_module
from rolloutd.inference.proxy import streaming
from rolloutd.inference.proxy.link import Link
from rolloutd.protocol.messages import Budgets, ModelSpec
from tests.daemon import eventually
from tests.endpoint import ScriptedEndpoint
from tests.inference.proxied import API_ERRORS, ChatAgent, Reply, both_ways, every_api, proxied, script
from tests.inference.sessions import assistant, rollout, user

PATH = "/v1/chat/completions"
HIDDEN = {"extra_headers": {"X-Rolloutd-Hidden": "1"}}


@asynccontextmanager
async def raw(rig, head, body=b"", receive_buffer=None):
    """A connection on which `head`, a dict of headers, and then `body` have been sent."""
    sock = socket.socket()
    if receive_buffer:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    sock.connect(("127.0.0.1", rig.port))
    reader, writer = await asyncio.open_connection(sock=sock)
    lines = [f"POST {PATH} HTTP/1.1", "Host: proxy", *(f"{name}: {value}" for name, value in head.items())]
    writer.write("\r\n".join(lines).encode() + b"\r\n\r\n" + body)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def call(rig, streamed=True, **options):
    body = json.dumps({"messages": [user("hi")], "stream": streamed}).encode()
    return raw(rig, rig.auth | {"Content-Length": len(body)}, body, **options)


async def never(body):
    await asyncio.Event().wait()


async def stalls(body):
    yield {"content": "start"}
    await asyncio.Event().wait()


async def cut():
    yield {"content": "start"}
    raise OSError


@pytest.mark.parametrize("extra", [{}, {"Authorization": "Bearer wrong"}, {"Expect": "100-continue"}])
async def test_the_secret_is_checked_before_the_body_comes(extra):
    async with proxied() as rig, raw(rig, {"Content-Length": 1 << 20, **extra}) as (reader, _):
        assert await reader.readline() == b"HTTP/1.1 401 Unauthorized\r\n"


async def test_a_client_that_waits_for_leave_to_send_gets_it():
    async with proxied() as rig, aiohttp.ClientSession(headers=rig.auth) as http:
        response = await http.post(rig.url + PATH, json={"messages": [user("hi")]}, expect100=True)
        assert (await response.json())["choices"][0]["message"] == assistant("hi")


@every_api
async def test_a_secret_leads_to_its_own_rollout_and_dies_with_it(api):
    async with proxied() as rig, rollout(rig.endpoint) as (session, trace):
        agent, link = api(rig, False), Link(session)
        agent.openai.api_key = agent.anthropic.api_key = link.secret
        async with rig.proxy.admit(link):
            await agent.say("mine")
        with pytest.raises(API_ERRORS) as raised:
            await agent.say("late")
    assert raised.value.status_code == 401
    assert (trace.completion, rig.trace.turns) == ("mine", [])


async def test_the_engine_gets_the_real_key_and_none_of_the_agents_headers():
    with ScriptedEndpoint() as endpoint:
        async with proxied(model=ModelSpec("policy", endpoint.url, "real-key-123")) as rig:
            await ChatAgent(rig, False).say("hi", extra_headers={"X-Mine": "1"})
    assert endpoint.headers[0]["Authorization"] == "Bearer real-key-123"
    assert "X-Mine" not in endpoint.headers[0]


async def test_the_mcp_route_needs_the_secret_and_offered_tools():
    async def handler(request):
        return web.Response(text=request.method)

    async with proxied() as rig, aiohttp.ClientSession() as http:
        assert (await http.post(f"{rig.url}/mcp", headers=rig.auth)).status == 404
        rig.link.mcp = handler
        assert (await http.post(f"{rig.url}/mcp")).status == 401
        assert await (await http.delete(f"{rig.url}/mcp", headers=rig.auth)).text() == "DELETE"


async def test_a_body_past_the_cap_is_refused():
    async def chunked():
        yield b" " * 2000

    async with proxied(max_body=1000) as rig, aiohttp.ClientSession(headers=rig.auth) as http:
        async with raw(rig, rig.auth | {"Content-Length": 1001}) as (reader, _):
            assert b" 413 " in await reader.readline()
        for options in ({"data": chunked()}, {"data": b" " * 100_000, "compress": "gzip"}):
            response = await http.post(rig.url + PATH, **options)
            assert response.status == 413
            assert "max_agent_body_bytes" in await response.text()
        assert (await http.post(rig.url + PATH, data=json.dumps({"messages": [user("hi")]}).ljust(1000))).status == 200


async def test_a_body_of_megabytes_passes():
    async with proxied() as rig:
        assert len((await ChatAgent(rig, True).say("x" * 5_000_000)).text) == 5_000_000


async def test_a_body_of_millions_of_values_is_refused_unparsed():
    body = io.BytesIO(b'{"messages": [' + b"{}," * 2_100_000)  # Parsing it would give a 400.
    async with proxied() as rig, aiohttp.ClientSession(headers=rig.auth) as http:
        assert (await http.post(rig.url + PATH, data=body)).status == 413


async def test_open_requests_are_bounded(monkeypatch):
    monkeypatch.setattr(link_module, "MAX_OPEN_REQUESTS", 1)
    async with proxied(never) as rig, call(rig):
        await eventually(lambda: rig.endpoint.open)
        with pytest.raises(openai.RateLimitError):
            await ChatAgent(rig, False).say("more")


async def test_open_requests_share_one_bound_on_their_bodies(monkeypatch):
    monkeypatch.setattr(link_module, "MAX_OPEN_BYTES", 0)
    async with proxied(never, max_body=1000) as rig:
        first = asyncio.create_task(ChatAgent(rig, False).say("a" * 600))
        await eventually(lambda: rig.endpoint.open)
        with pytest.raises(openai.RateLimitError, match="1000 bytes"):
            await asyncio.wait_for(ChatAgent(rig, False).say("b" * 600), 20)
        first.cancel()
        await eventually(lambda: rig.endpoint.disconnects)
        rig.endpoint.reply = script("room again")
        assert (await ChatAgent(rig, False).say("b" * 600)).text == "room again"


async def test_a_slow_reader_slows_the_engine():
    total, sent = 1000, []

    async def flood(body):
        for _ in range(total):
            sent.append(time.monotonic())
            yield {"content": "x" * 65536}
        yield {"finish_reason": "stop"}

    async with proxied(flood) as rig, call(rig, receive_buffer=65536) as (reader, _):
        await eventually(lambda: sent and time.monotonic() - sent[-1] > 0.5)
        assert len(sent) < total / 2  # The kernel's buffers hold the rest of what was sent.
        tail = b""
        while b"[DONE]" not in tail:
            tail = tail[-10:] + await reader.read(1 << 20)
    assert len(rig.trace.completion) == total * 65536


async def test_a_keepalive_follows_three_seconds_of_silence():
    async with proxied(never) as rig:
        started = time.monotonic()
        async with call(rig) as (reader, _):
            await reader.readuntil(b"\n: keepalive\n\n")
    assert time.monotonic() - started >= 2.99


@every_api
async def test_the_sdks_read_past_keepalives(api, monkeypatch):
    monkeypatch.setattr(streaming, "KEEPALIVE_SECONDS", 0.01)

    async def slow(body):
        for delta in ({"content": "a"}, {"content": "b", "finish_reason": "stop"}):
            await asyncio.sleep(0.05)
            yield delta

    async with proxied(slow) as rig:
        assert (await api(rig, True).say("hi")).text == "ab"


@pytest.mark.parametrize(("reply", "streamed"), [(never, False), (never, True), (stalls, True)])
async def test_a_disconnect_closes_the_engines_call_and_gives_back_the_turn(reply, streamed):
    async with proxied(reply, budgets=Budgets(max_turns=1)) as rig:
        async with call(rig, streamed) as (reader, _):
            await (reader.readuntil(b"start") if reply is stalls else eventually(lambda: rig.endpoint.open))
        await eventually(lambda: rig.endpoint.disconnects == 1 and len(rig.link.dropped) == (reply is stalls))
        rig.endpoint.reply = script("second")
        assert (await ChatAgent(rig, False).say("again")).text == "second"
    assert (len(rig.trace.turns), rig.session.failure) == (1, None)


async def test_the_rollouts_end_closes_calls_in_flight():
    async with proxied(stalls) as rig, call(rig) as (reader, _):
        await reader.readuntil(b"start")
        await rig.link.hang_up()
        assert b"[DONE]" not in await reader.read()
        await eventually(lambda: rig.endpoint.disconnects == 1)
    assert not rig.link.dropped


@every_api
async def test_a_cut_stream_is_an_error_until_the_same_call_succeeds(api):
    async with proxied(script(cut(), "other", "whole")) as rig:
        agent = api(rig, True)
        with pytest.raises(API_ERRORS, match="model_stream_cut"):
            await agent.say("hi")
        await api(rig, True).say("something else")
        assert rig.session.failure.code == "model_stream_cut"
        assert (await agent.ask()).text == "whole"
    assert (rig.session.failure, len(rig.trace.turns), rig.link.dropped) == (None, 2, set())


@every_api
async def test_an_sdks_retry_after_a_fault_is_one_turn(api):
    replies = script(web.Response(status=503), "ok")
    async with proxied(replies, settings={"retries": 0}, budgets=Budgets(max_turns=1)) as rig:
        assert (await api(rig, False, retries=1).say("hi")).text == "ok"
    assert (rig.session.failure, len(rig.trace.turns), rig.trace.stop_condition) == (None, 1, "completed")


@every_api
@both_ways
async def test_a_retry_after_a_lost_answer_gets_that_answer(api, streamed):
    async with proxied(script("first", "second")) as rig:
        await api(rig, streamed).say("hi")
        again = await api(rig, streamed).say("hi", extra_headers={"x-stainless-retry-count": "1"})
    assert (again.text, len(rig.endpoint.requests), len(rig.trace.turns)) == ("first", 1, 1)


async def test_a_plain_http_clients_repeat_is_taken_for_a_retry():
    async with proxied(script("first", "second")) as rig:
        for _ in range(2):
            async with call(rig, streamed=False) as (reader, _):
                assert b"first" in await reader.readuntil(b"usage")
    assert len(rig.trace.turns) == 1


@every_api
async def test_samples_sub_agents_and_rewritten_histories_are_branches(api):
    async with proxied(script("plan", "other plan", "found", "summary", "done")) as rig:
        main = api(rig, False)
        await main.say("task")
        await api(rig, False).say("task")
        await api(rig, True).say("search")
        await main.say("summarise")
        await api(rig, False).say("summary; go on")
    assert sorted([message["content"] for message in each] for each in rig.trace.conversations()) == [
        ["search", "found"],
        ["summary; go on", "done"],
        ["task", "other plan"],
        ["task", "plan", "summarise", "summary"],
    ]
    assert (len(rig.trace.turns), rig.trace.completion) == (5, "done")


@every_api
@both_ways
async def test_twelve_calls_at_once_under_three_turns_reach_the_model_three_times(api, streamed):
    replies = []

    async def held(body):
        await eventually(lambda: len(replies) >= 9)
        return "answer"

    async def ask():
        replies.append(await api(rig, streamed).say("hi"))

    async with proxied(held, budgets=Budgets(max_turns=3)) as rig:
        await asyncio.gather(*(ask() for _ in range(12)))
    assert replies == [Reply()] * 9 + [Reply("answer", usage=(1, 1))] * 3
    assert (len(rig.endpoint.requests), len(rig.trace.turns)) == (3, 3)
    assert rig.trace.stop_condition == "max_turns_reached"
    assert not rig.link.stop.is_set()


@pytest.mark.parametrize("budget", ["max_input_tokens", "max_output_tokens", "max_total_tokens"])
async def test_hidden_calls_use_tokens_but_no_turn(budget):
    async with proxied(hidden_calls=True, budgets=Budgets(max_turns=1, **{budget: 5})) as rig:
        assert (await ChatAgent(rig, False).say("a", **HIDDEN)).text == "a"
        assert (await ChatAgent(rig, False).say("b")).text == "b"
        assert (await ChatAgent(rig, True).say("c d e", **HIDDEN)).text == "c d e"
        assert await ChatAgent(rig, False).say("f", **HIDDEN) == Reply()
    assert [turn.trained for turn in rig.trace.turns] == [False, True, False]
    assert (rig.trace.completion, rig.trace.stop_condition) == ("b", budget)


async def test_the_hidden_header_counts_for_nothing_unless_allowed():
    async with proxied(budgets=Budgets(max_turns=1)) as rig:
        await ChatAgent(rig, False).say("a", **HIDDEN)
        assert await ChatAgent(rig, False).say("b", **HIDDEN) == Reply()
    assert [turn.trained for turn in rig.trace.turns] == [True]


@both_ways
async def test_a_context_overflow_is_a_refusal_and_with_no_turn_a_failure(streamed):
    overflow = web.json_response({"error": {"message": "maximum context length is 8"}}, status=400)
    async with proxied(script(overflow)) as rig:
        assert await ChatAgent(rig, streamed).say("long") == Reply()
    assert (rig.trace.stop_condition, rig.session.failure.code) == ("context_overflow", "prompt_too_long")


async def test_a_stop_waits_for_the_calls_that_hold_a_turn(monkeypatch):
    monkeypatch.setattr(link_module, "PATIENCE_SECONDS", 0)
    release = []

    async def held(body):
        await eventually(lambda: release)
        return "answer"

    async with proxied(held, budgets=Budgets(max_turns=1)) as rig:
        first = asyncio.create_task(ChatAgent(rig, False).say("first"))
        await eventually(lambda: rig.endpoint.open)
        for _ in range(2):
            await ChatAgent(rig, False).say("more")
        assert not rig.link.stop.is_set()
        release.append(True)
        await first
        assert rig.link.stop.is_set()
    assert rig.trace.completion == "answer"


async def test_calls_that_overlap_do_not_put_off_a_stop(monkeypatch):
    monkeypatch.setattr(link_module, "PATIENCE_CALLS", 0)
    released = set()

    async def fails(body):
        await eventually(lambda: body["messages"][0]["content"] in released)
        return web.Response(status=503)

    async with proxied(fails, settings={"retries": 0}) as rig:
        calls = {}
        for name, ending in ("a", None), ("b", "a"), ("c", "b"):
            assert not rig.link.stop.is_set()
            calls[name] = asyncio.create_task(ChatAgent(rig, False).say(name))
            await eventually(lambda: len(rig.endpoint.requests) == len(calls))
            if ending:
                released.add(ending)
                await asyncio.wait([calls[ending]])
        assert rig.link.stop.is_set()
        released.add("c")
        await asyncio.gather(*calls.values(), return_exceptions=True)
