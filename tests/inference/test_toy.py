import json
import random

import pytest

from rolloutd.inference.toy import answer
from rolloutd.protocol.messages import ModelSpec
from tests.inference.sessions import drain, rollout, user


def tool(name, *numbers):
    schema = {"properties": {field: {"type": "integer"} for field in numbers}, "required": list(numbers)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


@pytest.mark.parametrize(("question", "right"), [("12 + 7", "19"), ("3 - 8", "-5"), ("6*7", "42"), ("-2 * -4", "8")])
def test_it_is_right_some_of_the_time(question, right):
    dice = random.Random(0)
    answers = [answer([user(f"What is {question}?")], [], dice)["content"] for _ in range(100)]
    assert 50 < answers.count(right) < 90


async def test_it_calls_a_tool_over_a_stream_and_then_answers():
    messages, tools = [user("What is 2 + 3?")], [tool("add", "a", "b")]
    async with rollout(ModelSpec("toy")) as (session, trace):
        await drain(session, messages, tools=tools)
        session.finish()
        (call,) = trace.messages[-1]["tool_calls"]
        result = {"role": "tool", "tool_call_id": call["id"], "content": "500"}
        await session.complete([*trace.messages, result], tools=tools)
    assert json.loads(call["function"]["arguments"]) == {"a": 2, "b": 3}
    assert abs(int(trace.completion) - 500) <= 2


def test_it_follows_hints_in_a_guessing_game():
    dice, lengths = random.Random(0), set()
    for _ in range(20):
        messages = [user("Guess my number, from 1 to 50.")]
        while calls := answer(messages, [tool("guess", "number")], dice).get("tool_calls"):
            number = calls[0]["function"]["arguments"]["number"]
            calls[0]["function"]["arguments"] = json.dumps({"number": number})
            hint = "Correct!" if number == 37 else "Higher." if number < 37 else "Lower."
            messages += [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": hint}]
        assert messages[-1]["content"] == "Correct!"
        lengths.add(len(messages))
    assert len(lengths) > 1


async def test_its_tokens_are_bytes():
    async with rollout(ModelSpec("toy", tokens=True)) as (session, trace):
        await session.complete([user("What is 2 + 3?")])
    (row,) = trace.sequences()
    assert bytes(token for token, bit in zip(row.token_ids, row.mask, strict=True) if bit).decode() == trace.completion


async def test_it_stops_at_max_tokens():
    async with rollout(ModelSpec("toy"), sampling={"max_tokens": 3}) as (session, trace):
        await session.complete([user("What is 100000 + 23000?")])
    assert (trace.completion in ("122", "123"), trace.truncated, trace.usage.output_tokens) == (True, True, 3)
