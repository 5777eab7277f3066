import asyncio
import itertools
import random

import msgspec
import pytest
from aiohttp import web

from rolloutd.protocol.errors import Failure
from rolloutd.protocol.messages import Budgets
from rolloutd.protocol.trace import Branch
from tests.daemon import eventually
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.inference.sessions import assistant, rollout, user


@pytest.fixture
def counting():
    numbers = itertools.count(1)
    with ScriptedEndpoint(lambda body: str(next(numbers))) as endpoint:
        yield endpoint


async def test_a_sub_agent_and_a_rewritten_history_are_branches(counting):
    system = {"role": "system", "content": "s"}
    async with rollout(counting) as (session, trace):
        await session.complete([system, user("task")])
        await session.complete([user("sub-task")])
        await session.complete([system, user("task"), assistant("1"), user("go on")])
        await session.complete([system, user("summary")])
    assert trace.messages == [system, user("summary"), assistant("4")]
    assert trace.branches == [
        Branch([user("sub-task"), assistant("2")]),
        Branch([user("task"), assistant("1"), user("go on"), assistant("3")], 0, 1),
    ]
    assert [(turn.conversation, turn.message) for turn in trace.turns] == [(2, 2), (1, 1), (2, 4), (0, 2)]


async def test_every_call_can_be_read_back_whatever_the_shape(counting):
    dice, histories = random.Random(0), []
    async with rollout(counting) as (session, trace):
        for _ in range(80):
            history = dice.choice(histories or [[]])
            prompt = [*history[: dice.choice([len(history), dice.randint(0, len(history))])], user(dice.choice("ab"))]
            answer = await session.complete(prompt, trained=dice.random() < 0.7)
            histories.append([*prompt, answer.message])
    assert [trace.conversations()[turn.conversation][: turn.message + 1] for turn in trace.turns] == histories


async def test_editing_a_history_in_place_does_not_change_the_record(counting):
    history = [{"role": "user", "content": [{"type": "text", "text": "long"}]}]
    async with rollout(counting) as (session, trace):
        history.append((await session.complete(history)).message)
        history[0]["content"][0]["text"] = history[1]["content"] = "short"
        await session.complete([*history, user("go on")])
    assert trace.conversations()[1] == [{"role": "user", "content": [{"type": "text", "text": "long"}]}, assistant("1")]


def respelt(arguments, call_id="call_1"):
    return [{"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}]


@pytest.mark.parametrize(
    ("change", "branches"),
    [
        ({"reasoning_content": None, "refusal": None}, 0),
        ({"reasoning_content": None, "reasoning": "hm"}, 0),
        ({"content": [{"type": "text", "text": "Calling."}]}, 0),
        ({"tool_calls": respelt('{"b":2,"a":1}', "toolu_9")}, 0),
        ({"tool_calls": respelt({"a": 1, "b": 2})}, 0),
        ({"tool_calls": respelt('{"a": 1, "b": 3}')}, 1),
        ({"tool_calls": None}, 1),
        ({"content": "Other words."}, 1),
        ({"reasoning_content": "other thoughts"}, 1),
    ],
)
async def test_an_echo_continues_the_conversation_and_a_rewrite_does_not(change, branches):
    sampled = {**tool_call("f", a=1, b=2), "content": "Calling.\n", "reasoning_content": "hm"}
    with ScriptedEndpoint(lambda body: sampled) as endpoint:
        async with rollout(endpoint) as (session, trace):
            await session.complete([user("hi")])
            await session.complete([user("hi"), sampled | change, {"role": "tool", "content": "3"}])
    assert len(trace.branches) == branches
    assert trace.messages[1] == (sampled | change if branches else sampled)


async def test_sampling_a_prompt_twice_is_two_turns_even_if_the_answers_are_equal():
    with ScriptedEndpoint() as endpoint:
        async with rollout(endpoint) as (session, trace):
            await session.complete([user("a")])
            await session.complete([user("a")])
    assert (len(trace.turns), trace.branches) == (2, [Branch([assistant("a")], 0, 1)])


@pytest.mark.parametrize("retry", [True, None])
async def test_a_retry_of_an_answered_call_is_the_same_turn(counting, retry):
    async with rollout(counting, budgets=Budgets(max_turns=1)) as (session, trace):
        first = await session.complete([user("a")], retry=None)
        again = await session.complete([user("a")], retry=retry)
    assert (again.message, again.refused, len(counting.requests), len(trace.turns)) == (first.message, None, 1, 1)


async def test_a_prompt_asked_again_after_its_answer_was_used_is_a_new_turn(counting):
    async with rollout(counting) as (session, _):
        await session.complete([user("a")], retry=None)
        await session.complete([user("a"), assistant("1"), user("b")], retry=None)
        assert (await session.complete([user("a")], retry=None)).message == assistant("3")


async def test_a_retry_that_overtakes_its_disconnect_is_not_refused():
    replies = iter([lambda: asyncio.Event().wait(), lambda: "fine"])
    with ScriptedEndpoint(lambda body: next(replies)()) as endpoint:
        async with rollout(endpoint, budgets=Budgets(max_turns=1)) as (session, trace):
            first = asyncio.create_task(session.complete([user("a")]))
            await eventually(lambda: endpoint.open)
            second = asyncio.create_task(session.complete([user("a")], retry=True))
            await asyncio.sleep(0)
            first.cancel()
            await second
    assert (trace.completion, trace.stop_condition) == ("fine", "completed")


async def test_only_the_same_call_mends_a_failure():
    replies = iter([web.Response(status=400), "other", "mended"])
    with ScriptedEndpoint(lambda body: next(replies)) as endpoint:
        async with rollout(endpoint) as (session, _):
            with pytest.raises(Failure):
                await session.complete([user("a")])
            await session.complete([user("b")])
            assert session.failure is not None
            await session.complete([user("a")])
            assert session.failure is None


async def test_a_judge_in_scoring_adds_a_branch_and_so_does_one_on_a_saved_trace(counting):
    async with rollout(counting) as (session, trace):
        await session.complete([user("task")], tools=[{"type": "function"}])
        session.finish()
        await session.complete([user("grade")], trained=False)
    saved = msgspec.structs.replace(trace)
    async with rollout(counting, trace=saved) as (session, _):
        await session.complete([user("grade anew")], trained=False)
    assert (saved.completion, saved.tools, saved.usage) == ("1", [{"type": "function"}], trace.usage)
    assert [conversation[-1]["content"] for conversation in saved.conversations()] == ["1", "2", "3"]
    assert [(turn.conversation, turn.trained) for turn in saved.turns] == [(0, True), (1, False), (2, False)]
