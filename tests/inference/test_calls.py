"""Calls to a chat endpoint: what is sent, what is retried, and what a fault says."""

import asyncio
import socket
import time
from email.utils import formatdate

import pytest
from aiohttp import web

from rolloutd.inference.faults import _seconds
from rolloutd.protocol.errors import Failure
from rolloutd.protocol.messages import ModelSpec
from tests.daemon import eventually
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.inference.sessions import assistant, drain, open_session, rollout, user, worker

KEY = "sk-0123456789abcdef"


def error(status, body="no", **headers):
    return web.json_response(body, status=status, headers=headers)


def in_turn(*replies):
    replies = iter(replies)
    return lambda body: next(replies)


async def failure_of(model, **options):
    async with rollout(model, **options) as (session, trace):
        with pytest.raises(Failure) as caught:
            await session.complete([user("hi")])
    assert session.failure is caught.value
    assert (caught.value.phase, trace.turns) == ("model", [])
    return caught.value


async def test_sampling_passes_through_and_nothing_else_is_added():
    sampling = {"temperature": 0.5, "odd": [1], "top_p": None, "n": 4, "extra_body": {"min_p": 0.1, "model": "other"}}
    with ScriptedEndpoint() as endpoint:
        model = ModelSpec("policy", endpoint.url + "/", f"{KEY}\n", {"X-Team": "a"})
        async with rollout(model, sampling=sampling) as (session, trace):
            await session.complete([user("one two")])
    body = {"model": "policy", "messages": [user("one two")], "temperature": 0.5, "odd": [1], "min_p": 0.1}
    assert endpoint.requests == [body]
    headers = endpoint.headers[0]
    assert (headers["authorization"], headers["x-team"], headers["x-session-id"]) == (f"Bearer {KEY}", "a", "job")
    assert (trace.completion, trace.usage.input_tokens, trace.usage.output_tokens) == ("one two", 2, 2)
    assert trace.timings.model > 0
    assert "tokens=True" in trace.no_tokens


async def test_the_trainers_settings_win_over_an_agents():
    extra = {"temperature": 0, "max_completion_tokens": 9, "stop": ["x"], "model": "gpt", "cache_salt": "mine"}
    with ScriptedEndpoint() as endpoint:
        async with rollout(endpoint, sampling={"temperature": 1, "max_tokens": 5}, policy_version=0) as (session, _):
            await session.complete([user("hi")], extra=extra)
    sent = {"temperature": 1, "max_tokens": 5, "stop": ["x"], "cache_salt": "0"}
    assert endpoint.requests == [{"model": "policy", "messages": [user("hi")], **sent}]


async def test_any_request_id_makes_a_plain_session_header():
    with ScriptedEndpoint() as endpoint:
        async with rollout(endpoint, id="a\r\nb: \0é\ud800") as (session, _):
            await session.complete([user("hi")])
    assert endpoint.headers[0]["x-session-id"] == "a%0D%0Ab%3A%20%00%C3%A9%3F"


async def test_a_judge_gets_nothing_of_the_policys_and_needs_no_permission():
    with ScriptedEndpoint() as policy, ScriptedEndpoint() as judge:
        model = ModelSpec("policy", policy.url, KEY, {"x-team": "a"})
        options = {"sampling": {"odd": 1}, "policy_version": 3, "settings": {"allowed_urls": [policy.url]}}
        async with rollout(model, **options) as (session, trace):
            await session.complete([user("hi")], model=ModelSpec("judge", judge.url), sampling={"temperature": 0})
    assert judge.requests == [{"model": "judge", "messages": [user("hi")], "temperature": 0}]
    assert not {"authorization", "x-team", "x-session-id"} & {name.lower() for name in judge.headers[0]}
    assert [turn.trained for turn in trace.turns] == [False]


@pytest.mark.parametrize("text", ["", None, "lone \ud83d and \0", "x" * 3_000_000], ids=["empty", "null", "odd", "big"])
@pytest.mark.parametrize("streamed", [False, True])
async def test_any_text_is_an_answer(text, streamed):
    with ScriptedEndpoint(lambda body: {"content": text}) as endpoint:
        async with rollout(endpoint) as (session, trace):
            await (drain(session, [user("\udc00")]) if streamed else session.complete([user("\udc00")]))
    assert trace.messages == [user("\udc00"), assistant(text or "")]
    assert endpoint.requests[0]["messages"] == [user("\udc00")]


async def test_tool_calls_get_an_id_and_text_arguments():
    message = {"content": None, "refusal": None, "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    with ScriptedEndpoint(lambda body: message) as endpoint:
        async with rollout(endpoint) as (session, _):
            reply = (await session.complete([user("hi")])).message
    expected = tool_call("f", reply["tool_calls"][0]["id"])
    expected["tool_calls"][0]["function"]["arguments"] = '{"a":1}'
    assert reply == expected
    assert reply["tool_calls"][0]["id"]


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503])
async def test_passing_faults_are_retried(status):
    with ScriptedEndpoint(in_turn(error(status), error(status), "fine")) as endpoint:
        async with rollout(endpoint) as (session, trace):
            await session.complete([user("hi")])
    assert (trace.completion, len(trace.turns), len(endpoint.requests), session.failure) == ("fine", 1, 3, None)


async def test_an_aborted_answer_is_asked_for_again():
    with ScriptedEndpoint(in_turn({"content": "ha", "finish_reason": "abort"}, "whole")) as endpoint:
        async with rollout(endpoint) as (session, trace):
            await session.complete([user("hi")])
    assert trace.messages == [user("hi"), assistant("whole")]


async def test_retries_end():
    with ScriptedEndpoint(lambda body: error(503, {"error": {"message": "loading"}})) as endpoint:
        failure = await failure_of(endpoint, settings={"retries": 2})
    assert (failure.code, failure.retryable, len(endpoint.requests)) == ("model_unavailable", True, 3)
    assert "503: loading" in str(failure)


async def test_retry_after_is_waited_for():
    times = []

    def reply(body):
        times.append(time.monotonic())
        return error(429, **{"Retry-After": "0.2"}) if len(times) == 1 else "fine"

    with ScriptedEndpoint(reply) as endpoint:
        async with rollout(endpoint) as (session, _):
            await session.complete([user("hi")])
    assert times[1] - times[0] >= 0.19


async def test_a_retry_after_past_the_deadline_fails_at_once():
    with ScriptedEndpoint(lambda body: error(429, **{"Retry-After": "7200"})) as endpoint:
        failure = await failure_of(endpoint, deadline=asyncio.get_running_loop().time() + 3600)
    assert "deadline" in str(failure)
    assert (failure.retryable, len(endpoint.requests)) == (True, 1)


def test_retry_after_may_be_a_date_or_nonsense():
    assert 500 < _seconds(formatdate(time.time() + 600, usegmt=True)) <= 600
    assert [_seconds(text) for text in ("soon", "nan", "inf", "-3")] == [0] * 4


@pytest.mark.parametrize(
    ("status", "body", "code", "fix"),
    [
        (401, {"error": "Unauthorized"}, "model_key", "API key"),
        (403, "", "model_key", "API key"),
        (404, {"error": {"message": "The model `Qwen/Qwen2.5` does not exist."}}, "model_name", "model's name"),
        (400, {"error": {"message": "no", "code": "model_not_found"}}, "model_name", "model's name"),
        (404, {"detail": "Not Found"}, "model_url", "/v1"),
        (400, {"object": "error", "message": "top_p must be in (0, 1]"}, "model_rejected", "top_p"),
        (200, {"choices": []}, "model_reply", "no choices"),
        (200, {"choices": [{"message": {"tool_calls": [3]}}]}, "model_reply", "tool call"),
        (200, {"error": {"message": "bad key", "code": 401}}, "model_key", "bad key"),
    ],
)
async def test_lasting_faults_are_named_and_not_retried(status, body, code, fix):
    with ScriptedEndpoint(lambda _: error(status, body)) as endpoint:
        failure = await failure_of(endpoint)
    assert (failure.code, failure.retryable, len(endpoint.requests)) == (code, False, 1)
    assert fix in str(failure)
    assert endpoint.url in str(failure)


async def test_a_web_page_is_a_wrong_url():
    with ScriptedEndpoint(lambda _: web.Response(text="<html>\x1b[2J</html>", content_type="text/html")) as endpoint:
        failure = await failure_of(endpoint)
    assert failure.code == "model_url"
    assert "\x1b" not in str(failure)


async def test_a_dead_endpoint_is_a_failure():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        failure = await failure_of(ModelSpec("policy", url))
    assert (failure.code, failure.retryable) == ("model_unreachable", True)
    assert url in str(failure)


async def test_an_address_that_never_connects_is_tried_only_twice():
    # With its backlog full, a listener drops connections as a firewall does.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        model = ModelSpec("policy", f"http://127.0.0.1:{full.getsockname()[1]}/firewalled")
        failure = await failure_of(model, settings={"connect_timeout": 0.05})
    assert failure.code == "model_unreachable"
    assert "attempt 2;" in str(failure)


async def test_silence_ends_at_the_read_timeout():
    with ScriptedEndpoint(lambda body: asyncio.Event().wait()) as endpoint:
        failure = await failure_of(endpoint, settings={"read_timeout": 0.05, "retries": 0})
    assert failure.code == "model_timeout"


async def test_a_reply_past_the_limit_is_not_read():
    with ScriptedEndpoint(lambda body: "x" * 1_000_000) as endpoint:
        failure = await failure_of(endpoint, settings={"max_reply_bytes": 1000})
    assert "max_reply_bytes" in str(failure)


async def test_redirects_cookies_and_proxy_variables_are_ignored(monkeypatch):
    with ScriptedEndpoint() as elsewhere:
        monkeypatch.setenv("http_proxy", elsewhere.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        moved = error(307, Location=f"{elsewhere.url}/chat/completions")
        with ScriptedEndpoint(in_turn(error(500, **{"Set-Cookie": "a=b"}), moved)) as endpoint:
            failure = await failure_of(ModelSpec("policy", endpoint.url.replace("127.0.0.1", "localhost")))
    assert (failure.code, elsewhere.requests) == ("model_url", [])
    assert "cookie" not in endpoint.headers[1]


@pytest.mark.parametrize("padding", [0, 590])
async def test_keys_that_an_endpoint_echoes_are_redacted(padding):
    said = {"error": {"message": "." * padding + f"{KEY} or hunter22 or sesame99 is wrong"}}
    with ScriptedEndpoint(lambda body: error(401, said)) as endpoint:
        failure = await failure_of(ModelSpec("policy", f"{endpoint.url}?key=sesame99", KEY, {"X-Api-Key": "hunter22"}))
    assert "[redacted]" in str(failure)
    assert not any(secret in str(failure) for secret in ("sk-01", "hunter22", "sesame99"))


@pytest.mark.parametrize(("key", "kept"), [(KEY, "a [redacted] b"), ("EMPTY", "a EMPTY b")])
async def test_a_key_in_an_answer_is_redacted_unless_it_is_a_placeholder(key, kept):
    with ScriptedEndpoint(lambda body: f"a {key} b") as endpoint:
        async with rollout(ModelSpec("policy", endpoint.url, key)) as (session, trace):
            await session.complete([user("hi")])
            await drain(session, [user("again")])
    assert [conversation[-1]["content"] for conversation in trace.conversations()] == [kept, kept]


OVERFLOWS = {
    "vllm": {"error": {"message": "This model's maximum context length is 8 tokens.", "param": "input_tokens"}},
    "vllm-ids": {"error": {"message": "The decoder prompt (length 9) is longer than the maximum model length of 8."}},
    "sglang": {"object": "error", "message": "The input (9 tokens) is longer than the model's context length (8)."},
    "sglang-pool": {"object": "error", "message": "Input length (9 tokens) exceeds the maximum allowed length (8)."},
    "llama.cpp": {"error": {"code": 400, "message": "too long", "type": "exceed_context_size_error"}},
    "openai": {"error": {"message": "Input tokens exceed the limit.", "code": "context_length_exceeded"}},
}


@pytest.mark.parametrize("engine", OVERFLOWS)
async def test_context_overflow_truncates_and_keeps_earlier_turns(engine):
    with ScriptedEndpoint(in_turn("first", error(400, OVERFLOWS[engine]))) as endpoint:
        async with rollout(endpoint) as (session, trace):
            await session.complete([user("a")])
            second = await session.complete([user("a"), assistant("first"), user("b")])
    assert (second.refused, second.message, session.failure) == ("context_overflow", assistant(""), None)
    assert (trace.stop_condition, trace.truncated) == ("context_overflow", True)
    assert trace.messages == [user("a"), assistant("first")]


async def test_a_judges_overflow_is_a_failure_and_not_an_empty_verdict():
    with ScriptedEndpoint(in_turn("first", error(400, OVERFLOWS["vllm"]))) as endpoint:
        async with rollout(endpoint) as (session, trace):
            await session.complete([user("a")])
            session.finish()
            with pytest.raises(Failure, match="judge"):
                await session.complete([user("grade it")], trained=False)
    assert session.failure is not None
    assert not trace.truncated


async def test_calls_in_flight_are_not_capped_and_cancelling_closes_them():
    with ScriptedEndpoint(lambda body: asyncio.Event().wait()) as endpoint:
        async with worker() as inference:
            sessions = [open_session(inference, endpoint)[0] for _ in range(150)]  # aiohttp's default cap is 100.
            calls = asyncio.gather(*(session.complete([user("hi")]) for session in sessions), return_exceptions=True)
            await eventually(lambda: endpoint.open == 150)
            calls.cancel()
            with pytest.raises(asyncio.CancelledError):
                await calls
            await eventually(lambda: endpoint.disconnects == 150)
    assert not any(session.failure for session in sessions)
