import asyncio
import json

import pytest
from aiohttp import web

from rolloutd.inference.assembler import Assembler
from rolloutd.protocol.errors import Failure
from rolloutd.protocol.messages import Budgets
from tests.daemon import eventually
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.inference.sessions import assistant, drain, rollout, user


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


async def deltas(*items):
    for item in items:
        if isinstance(item, Exception):
            raise item
        yield await item() if callable(item) else item


async def leave_at_first_text(session):
    async def leave(reasoning, text):
        call.cancel()

    call = asyncio.create_task(session.complete([user("hi")], emit=leave))
    await asyncio.wait([call])
    assert call.cancelled()


async def test_a_stream_is_recorded_as_the_plain_call_would_be():
    message = {**tool_call("f", a=1), "content": "Two calls.", "reasoning": "Let me see."}
    message["tool_calls"] += tool_call("g", "call_2", b="é")["tool_calls"]
    with ScriptedEndpoint(lambda body: message) as endpoint:
        async with rollout(endpoint) as (session, streamed):
            await drain(session, [user("hi")])
        async with rollout(endpoint) as (session, plain):
            await session.complete([user("hi")])
    assert streamed.messages == plain.messages == [user("hi"), message]
    assert streamed.turns == plain.turns


@pytest.mark.parametrize(
    "ending",
    [[OSError()], [], [event(error={"message": "out of memory"})], [{"finish_reason": "abort"}], [b"data: {no\n\n"]],
    ids=["connection", "no-finish", "error", "abort", "garbage"],
)
async def test_a_stream_cut_midway_is_a_failure_until_its_retry_succeeds(ending):
    replies = iter([deltas({"content": "ha"}, *ending), "whole"])
    with ScriptedEndpoint(lambda body: next(replies)) as endpoint:
        async with rollout(endpoint, budgets=Budgets(max_turns=1)) as (session, trace):
            with pytest.raises(Failure):
                await drain(session, [user("hi")])
            assert (session.failure.code, len(endpoint.requests)) == ("model_stream_cut", 1)
            await drain(session, [user("hi")], retry=True)
    assert (session.failure, trace.messages, trace.branches) == (None, [user("hi"), assistant("whole")], [])


async def test_a_fault_before_the_first_chunk_is_retried_unseen():
    replies = iter([web.Response(status=503), deltas(OSError()), "whole"])
    with ScriptedEndpoint(lambda body: next(replies)) as endpoint:
        async with rollout(endpoint) as (session, trace):
            await drain(session, [user("hi")])
    assert (session.failure, trace.completion) == (None, "whole")


async def test_the_text_of_a_first_chunk_that_fails_is_not_shown():
    replies = iter(
        [deltas({"content": "bad", "finish_reason": "abort"}), deltas({"content": "good", "finish_reason": "stop"})]
    )
    with ScriptedEndpoint(lambda body: next(replies)) as endpoint:
        async with rollout(endpoint) as (session, trace):
            assert await drain(session, [user("hi")]) == [("", "good")]
    assert trace.completion == "good"


def test_empty_values_in_a_chunk_change_nothing():
    assembler = Assembler()
    assembler.add(b'{"choices": [{"delta": {"content": "a"}}], "usage": {"completion_tokens": 7}}')
    assembler.add(b'{"choices": [{"delta": [], "finish_reason": "stop"}], "usage": {}}')
    assert (assembler.completion().text, assembler.completion().output_tokens) == ("a", 7)


async def test_an_overflow_reported_inside_a_stream_is_a_refusal():
    error = event(error={"message": "The input is longer than the model's context length", "code": 400})
    with ScriptedEndpoint(lambda body: deltas(error)) as endpoint:
        async with rollout(endpoint) as (session, trace):
            assert await drain(session, [user("hi")]) == []
    assert session.stop_condition == "context_overflow"
    assert (session.failure.code, trace.turns) == ("prompt_too_long", [])


async def test_leaving_early_closes_the_connection_and_still_costs_tokens():
    with ScriptedEndpoint(lambda body: deltas({"content": "word " * 50}, asyncio.Event().wait)) as endpoint:
        async with rollout(endpoint, budgets=Budgets(max_turns=1, max_output_tokens=20)) as (session, trace):
            await leave_at_first_text(session)
            await eventually(lambda: endpoint.disconnects == 1)
            assert (await session.complete([user("hi")])).refused == "max_output_tokens"
    assert (session.failure, trace.turns) == (None, [])


async def test_a_reader_that_leaves_at_the_finish_reason_has_had_its_turn():
    last = {"content": "all", "finish_reason": "length"}
    with ScriptedEndpoint(lambda body: deltas(last, asyncio.Event().wait)) as endpoint:
        async with rollout(endpoint) as (session, trace):
            await leave_at_first_text(session)
    assert (trace.completion, trace.truncated) == ("all", True)


async def test_events_may_have_comments_carriage_returns_and_any_framing():
    raw = b': ping\r\n\r\nevent: x\r\ndata:{"choices": [{"delta":\r\ndata: {"content": "\xc3\xa9"}}]}\r\n\r\n'

    async def bytewise():
        for byte in raw:
            yield bytes([byte])
            await asyncio.sleep(0.001)
        yield {"finish_reason": "stop"}

    with ScriptedEndpoint(lambda body: bytewise()) as endpoint:
        async with rollout(endpoint) as (session, trace):
            await drain(session, [user("hi")])
    assert trace.completion == "é"


async def test_an_endpoint_that_does_not_stream_still_gives_chunks():
    reply = {"choices": [{"message": assistant("plain")}]}
    with ScriptedEndpoint(lambda body: web.json_response(reply)) as endpoint:
        async with rollout(endpoint) as (session, trace):
            assert await drain(session, [user("hi")]) == [("", "plain")]
    assert trace.completion == "plain"


def in_one_write(*parts):
    return b"".join(event(choices=[{"delta": part}]) for part in parts)


async def test_chunks_that_come_together_are_joined():
    parts = [{"reasoning": "a"}, {"reasoning": "b", "content": "c"}, {"content": "d"}, {"reasoning": "e"}]
    reply = [in_one_write(*parts, {"content": "f"}), {"finish_reason": "stop"}]
    with ScriptedEndpoint(lambda body: deltas(*reply)) as endpoint:
        async with rollout(endpoint) as (session, trace):
            assert await drain(session, [user("hi")]) == [("abe", "cdf")]
    assert trace.messages[-1] == assistant("cdf") | {"reasoning": "abe"}


async def test_content_that_comes_as_parts_and_as_text_is_all_kept():
    thinking, a, b = {"type": "thinking", "thinking": "hm"}, *({"type": "text", "text": text} for text in "ab")
    reply = [{"content": ""}, {"content": [thinking, a]}, {"content": "b", "finish_reason": "stop"}]
    with ScriptedEndpoint(lambda body: deltas(*reply)) as endpoint:
        async with rollout(endpoint) as (session, trace):
            pieces = await drain(session, [user("hi")])
    assert "".join(text for _, text in pieces) == trace.completion == "ab"
    assert trace.messages[-1]["content"] == [thinking, a, b]


async def test_the_reader_gets_the_text_that_came_together_with_a_bad_event():
    seen = []

    async def emit(reasoning, text):
        seen.append(text)

    with ScriptedEndpoint(lambda body: deltas(in_one_write({"content": "ha"}) + b"data: [1]\n\n")) as endpoint:
        async with rollout(endpoint) as (session, _):
            with pytest.raises(Failure, match="cut midway"):
                await session.complete([user("hi")], emit=emit)
    assert (seen, len(endpoint.requests)) == (["ha"], 1)
