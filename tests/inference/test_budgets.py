import asyncio

import pytest
from aiohttp import web

from rolloutd.protocol.errors import Failure
from rolloutd.protocol.messages import Budgets
from tests.daemon import eventually
from tests.endpoint import ScriptedEndpoint
from tests.inference.sessions import assistant, drain, rollout, user


@pytest.mark.parametrize("retry", [False, None])
async def test_twelve_calls_at_once_under_three_turns_reach_the_model_three_times(retry):
    with ScriptedEndpoint() as endpoint:
        async with rollout(endpoint, budgets=Budgets(max_turns=3)) as (session, trace):
            answers = await asyncio.gather(*(session.complete([user("hi")], retry=retry) for _ in range(12)))
    assert [answer.refused for answer in answers] == [None] * 3 + ["max_turns_reached"] * 9
    assert answers[-1].message == assistant("")
    assert (len(endpoint.requests), len(trace.turns)) == (3, 3)
    assert (trace.stop_condition, trace.truncated) == ("max_turns_reached", True)


async def test_using_every_turn_is_no_truncation():
    with ScriptedEndpoint() as endpoint:
        async with rollout(endpoint, budgets=Budgets(max_turns=1, max_total_tokens=1)) as (session, trace):
            await session.complete([user("hi")])
    assert (trace.stop_condition, trace.truncated) == ("completed", False)


async def test_a_call_that_fails_or_is_cancelled_gives_its_turn_back():
    replies = iter([lambda: web.Response(status=400), lambda: asyncio.Event().wait(), lambda: "fine"])
    with ScriptedEndpoint(lambda body: next(replies)()) as endpoint:
        async with rollout(endpoint, budgets=Budgets(max_turns=1)) as (session, trace):
            with pytest.raises(Failure):
                await session.complete([user("hi")])
            call = asyncio.create_task(session.complete([user("hi")]))
            await eventually(lambda: len(endpoint.requests) == 2)
            call.cancel()
            await asyncio.wait([call])
            await session.complete([user("hi")])
    assert (trace.completion, session.stop_condition, session.failure) == ("fine", None, None)


@pytest.mark.parametrize(
    ("name", "limit"), [("max_input_tokens", 6), ("max_output_tokens", 4), ("max_total_tokens", 6)]
)
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_spent_token_budget_refuses_the_next_call(name, limit, streamed):
    with ScriptedEndpoint(lambda body: "two words") as endpoint:
        async with rollout(endpoint, budgets=Budgets(**{name: limit})) as (session, trace):
            for _ in range(4):
                await (drain(session, [user("a b c")]) if streamed else session.complete([user("a b c")]))
    assert (len(endpoint.requests), trace.stop_condition) == (2, name)


async def test_token_budgets_hold_for_an_endpoint_that_reports_no_usage():
    with ScriptedEndpoint(lambda body: {"content": "word " * 100, "usage": None}) as endpoint:
        async with rollout(endpoint, budgets=Budgets(max_output_tokens=100)) as (session, trace):
            await session.complete([user("a")])
            assert (await session.complete([user("b")])).refused == "max_output_tokens"
    assert trace.usage.output_tokens == 0


async def test_hidden_calls_use_no_turn_and_only_an_agents_use_tokens():
    with ScriptedEndpoint() as endpoint:
        async with rollout(endpoint, budgets=Budgets(max_turns=1, max_output_tokens=3)) as (session, trace):
            calls = [
                await session.complete([user("a b c d")], trained=False),
                await session.complete([user("a")]),
                await session.complete([user("a b")], trained=False, counted=True),
                await session.complete([user("a")], trained=False, counted=True),
                await session.complete([user("judge")], trained=False),
            ]
    assert [call.refused for call in calls] == [None, None, None, "max_output_tokens", None]
    assert [turn.trained for turn in trace.turns] == [False, True, False, False]
    assert (trace.completion, trace.usage.output_tokens) == ("a", 1)


async def test_an_agent_that_repeats_one_call_forever_runs_out_of_turns():
    with ScriptedEndpoint() as endpoint:
        async with rollout(endpoint, budgets=Budgets(max_turns=2)) as (session, _):
            answers = [await session.complete([user("hi")], retry=None) for _ in range(10)]
    assert [answer.refused for answer in answers] == [None] * 3 + ["max_turns_reached"] * 7  # One is taken for a retry.
    assert len(endpoint.requests) == 2


@pytest.mark.parametrize("max_turns", [1, None])
async def test_a_late_one_of_calls_sent_together_is_not_taken_for_a_retry(max_turns):
    replies = iter([lambda: "first", lambda: asyncio.Event().wait(), lambda: "late"])
    with ScriptedEndpoint(lambda body: next(replies)()) as endpoint:
        async with rollout(endpoint, budgets=Budgets(max_turns=max_turns)) as (session, _):
            together = [asyncio.create_task(session.complete([user("hi")], retry=None)) for _ in range(2)]
            await eventually(lambda: sum(call.done() for call in together) == len(together) - (not max_turns))
            await eventually(lambda: len(endpoint.requests) == (max_turns or 2))
            for call in together:
                call.cancel()
            await asyncio.wait(together)
            late = await session.complete([user("hi")], retry=None)
    assert late.message == assistant("" if max_turns else "late")
