"""Refusals, broken replies and dialects of chat endpoints."""

import socket

import pytest
from aiohttp import web

from rolloutd.inference.endpoint import ModelEndpoint
from rolloutd.protocol.messages import ModelSpec
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.inference.proxied import ChatAgent, proxied
from tests.inference.sessions import assistant, drain, rollout, user
from tests.inference.test_calls import error, failure_of, in_turn
from tests.inference.test_streams import deltas

# What an endpoint says to a limit of 900, and the limit to ask with next. None leaves it to the engine.
REFUSALS = {
    "This model's maximum context length is 1000 tokens. However, you requested 1200 tokens (300 in the messages, "
    "900 in the completion).": 700,
    "'max_tokens' or 'max_completion_tokens' is too large: 900. This model's maximum context length is 1000 tokens "
    "and your request has 300 input tokens (900 > 1000 - 300).": 700,
    "You passed 101 input tokens and requested 900 output tokens. However, the model's context length is only 1000 "
    "tokens, resulting in a maximum input length of 100 tokens.": None,
    "This model's maximum context length is 1000 tokens. However, you requested 900 output tokens and your prompt "
    "contains at least 101 input tokens, for a total of at least 1001 tokens.": None,
    "max_tokens=900 cannot be greater than max_model_len=max_total_tokens=800.": None,
    "max_tokens is too large: 900. This model supports at most 512 completion tokens, whereas you provided 900.": 512,
    "input length and `max_tokens` exceed context limit: 300 + 900 > 1000, decrease input length": 700,
    "max_tokens: 900 > 512, which is the maximum allowed number of output tokens": 512,
}
OVERFLOWS = [
    "You passed 9 input tokens and requested 0 output tokens. However, the model's context length is only 8 tokens",
    "max_tokens must be at least 1, got -35.",
    "Prompt length 9 fills or exceeds max_model_len 8",
    "The input token count (9) exceeds the maximum number of tokens allowed (8).",
    "Request 1f exceeds the maximum number of tokens: 9 > 8",
]


def refusal(message, status=400):
    return error(status, {"error": {"message": message}})


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize(("said", "limit"), REFUSALS.items())
async def test_a_refused_limit_is_lowered_under_its_own_name(said, limit, name):
    with ScriptedEndpoint(in_turn(refusal(said), "fine")) as endpoint:
        async with rollout(endpoint, sampling={name: 900}) as (session, trace):
            await session.complete([user("hi")])
    assert endpoint.requests[1] == {"model": "policy", "messages": [user("hi")], **({name: limit} if limit else {})}
    assert (trace.completion, trace.truncated) == ("fine", False)


@pytest.mark.parametrize("said", OVERFLOWS)
async def test_each_wording_of_an_overflow_truncates(said):
    with ScriptedEndpoint(lambda body: refusal(said) if body["messages"][1:] else "first") as endpoint:
        async with rollout(endpoint, sampling={"max_tokens": 5}) as (session, trace):
            await session.complete([user("a")])
            await session.complete([user("a"), assistant("first"), user("b")])
    assert (trace.stop_condition, trace.completion, session.failure) == ("context_overflow", "first", None)


@pytest.mark.parametrize("limit", [0, -1])
async def test_the_trainers_own_bad_limit_is_no_overflow(limit):
    with ScriptedEndpoint(lambda body: refusal(f"max_tokens must be at least 1, got {limit}.")) as endpoint:
        failure = await failure_of(endpoint, sampling={"max_tokens": limit})
    assert failure.code == "model_rejected"


async def test_an_endpoint_that_wants_the_limits_other_name_gets_it():
    said = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    with ScriptedEndpoint(in_turn(refusal(said), "fine")) as endpoint:
        async with rollout(endpoint) as (session, _):
            await session.complete([user("hi")], extra={"max_tokens": 7})
    assert endpoint.requests[1] == {"model": "policy", "messages": [user("hi")], "max_completion_tokens": 7}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("body", [b"", b" \n", b'{"choices": [{"message": {"content": "ha'])
async def test_a_reply_that_is_empty_or_cut_short_is_asked_for_again(body, streamed):
    with ScriptedEndpoint(in_turn(web.Response(body=body, content_type="application/json"), "whole")) as endpoint:
        async with rollout(endpoint) as (session, trace):
            await (drain(session, [user("hi")]) if streamed else session.complete([user("hi")]))
    assert (trace.completion, session.failure) == ("whole", None)


@pytest.mark.parametrize("reason", ["aborted", "insufficient_system_resource"])
async def test_half_an_answer_is_never_scored(reason):
    with ScriptedEndpoint(in_turn({"content": "ha", "finish_reason": reason}, "whole")) as endpoint:
        async with rollout(endpoint) as (session, trace):
            await session.complete([user("hi")])
    assert trace.completion == "whole"


@pytest.mark.parametrize("status", [200, 401, 429, 500, 503])
async def test_chat_needs_no_list_of_models(status):
    class Unlisted(ScriptedEndpoint):
        async def handle(self, request, body):
            return await super().handle(request, body) if body else web.Response(status=status)

    with Unlisted() as endpoint:
        async with rollout(endpoint) as (session, trace):
            await session.complete([user("hi")])
    assert (trace.completion, len(endpoint.requests)) == ("hi", 1)


def part(call_id=None, name=None, arguments="", index=0, **fields):
    return {
        "tool_calls": [{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}, **fields}]
    }


@pytest.mark.parametrize(
    "parts",
    [
        [part("a", "f", '{"x":'), part(None, None, "1}"), part("b", "f", '{"x":'), part(None, None, "2}")],
        [part("a", "f", '{"x":'), part("b", "f", '{"x":'), part("a", None, "1}"), part("b", None, "2}")],
        [part("", "f", '{"x":1}'), part("", "f", '{"x":2}')],
        [part("a", "f", '{"x":1}', None), part("b", "f", '{"x":', None), part(None, None, "2}", None)],
        [part("a", "f"), part("b", "f", "", 1), part("c", None, '{"x":1}'), part("d", None, '{"x":2}', 1)],
        [part("a", "f", '{"x":'), part("a", "f", "1}"), part("b", "f", '{"x":', 1), part(None, "f", "2}", 1)],
    ],
    ids=["one index", "interleaved", "no ids", "no index", "an id for each part", "names repeated"],
)
async def test_streamed_tool_calls_stay_apart(parts):
    with ScriptedEndpoint(lambda body: deltas(*parts, {"finish_reason": "tool_calls"})) as endpoint:
        async with rollout(endpoint) as (session, trace):
            await drain(session, [user("hi")])
    calls = [call["function"] for call in trace.messages[-1]["tool_calls"]]
    assert calls == [{"name": "f", "arguments": '{"x":1}'}, {"name": "f", "arguments": '{"x":2}'}]


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_agents_limit_keeps_its_name_and_a_tool_call_its_signature(streamed):
    signed = {"google": {"thought_signature": "c2ln"}}
    message = tool_call("read", path="a")
    message["tool_calls"][0]["extra_content"] = signed
    async with proxied(in_turn(message, "done")) as rig:
        agent = ChatAgent(rig, streamed)
        await agent.say("hi", max_completion_tokens=7)
        agent.give({"call_1": "text"})
        await agent.ask(max_tokens=8)
    first, second = rig.endpoint.requests
    assert (first["max_completion_tokens"], "max_tokens" in first, second["max_tokens"]) == (7, False, 8)
    assert second["messages"][1]["tool_calls"][0]["extra_content"] == signed


async def test_a_proxy_is_used_when_the_operator_asks(monkeypatch):
    with ScriptedEndpoint() as proxy:  # It answers for the host, whose name is reserved and is never looked up.
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1").replace("//", "//me:sesame@"))
        monkeypatch.setenv("no_proxy", "")
        async with rollout(ModelSpec("policy", "http://a.test/v1"), settings={"use_proxy": True}) as (session, trace):
            await session.complete([user("hi")])
    headers = proxy.headers[0]
    assert (trace.completion, headers["host"], headers["proxy-authorization"]) == ("hi", "a.test", "Basic bWU6c2VzYW1l")


@pytest.mark.parametrize("listening", [False, True])
async def test_a_proxys_fault_names_its_variable_and_not_its_password(monkeypatch, listening):
    with ScriptedEndpoint() as proxy, socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        port = proxy.port if listening else unheard.getsockname()[1]
        monkeypatch.setenv("https_proxy", f"http://me:sesame@127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "")
        failure = await failure_of(ModelSpec("policy", f"https://b{port}.test/v1"), settings={"use_proxy": True})
    assert ("HTTPS_PROXY" in str(failure), "sesame" in str(failure)) == (True, False)
    assert failure.code == ("model_url" if listening else "model_unreachable")


def test_loopback_and_no_proxy_hosts_have_no_proxy(monkeypatch):
    monkeypatch.setenv("https_proxy", "127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", ".inside.test")
    hosts = ("localhost", "127.0.0.2", "[::1]", "gpu.inside.test", "outside.test")
    proxies = [ModelEndpoint(f"https://{host}/v1", None, {}).proxy for host in hosts]
    assert proxies == [None] * 4 + ["http://127.0.0.1:3128"]
