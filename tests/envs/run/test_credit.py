"""Rewards that go to one chat or one turn, or that do not apply."""

import pytest

from rolloutd.envs import NOT_APPLICABLE, group_reward, metric, reward
from rolloutd.protocol.codec import pack, unpack
from rolloutd.protocol.trace import Trace
from tests.envs.harness import Base, serve


def game(*results, weight=1.0):
    class Game(Base):
        async def rollout(self, task, r):
            white, black = r.chat(name="white"), r.chat(name="black")
            await white.send("e4")
            await black.send("e5")
            await r.chat(name="referee", trained=False).send("legal?")
            await white.send("Nf3")

    for index, result in enumerate(results):
        setattr(Game, f"r{index}", reward(weight=weight)(lambda self, task, fixed=result: fixed))
    return Game


async def play(env):
    async with serve(env) as served:
        return await served.one()


def by_chat(trace):
    return {name: chat.reward for name, chat in trace.chats.items()}


async def test_each_chat_has_its_own_reward_and_what_went_to_all():
    trace = await play(game({"white": 1, "black": -1}, 0.25, weight=2))
    assert by_chat(trace) == {"white": 2.5, "black": -1.5, "referee": None}
    assert (trace.reward, trace.rewards) == (0.5, {"r0": 0.0, "r1": 0.25})
    assert [(turn.chat, turn.reward) for turn in trace.turns] == [
        (c, None) for c in ("white", "black", "referee", "white")
    ]
    last = {name: trace.conversations()[chat.conversation][-1]["content"] for name, chat in trace.chats.items()}
    assert last == {"white": "Nf3", "black": "e5", "referee": "legal?"}


async def test_a_turn_has_its_own_reward_and_not_its_neighbours():
    trace = await play(game({0: 0.5, -1: -2}, {"white": 1}))
    assert [turn.reward for turn in trace.turns] == [1.5, None, None, -1.0]
    assert (by_chat(trace), trace.reward) == ({"white": -0.5, "black": 0.0, "referee": None}, -0.25)


async def test_an_untrained_players_score_is_kept_and_is_not_in_the_mean():
    trace = await play(game({"white": 1, "black": 0, "referee": 9}))
    assert (trace.reward, trace.chats["referee"].reward) == (0.5, 9)


async def test_turns_have_rewards_without_any_name():
    class Steps(Base):
        async def rollout(self, task, r):
            chat = r.chat()
            for word in ("a", "bbb"):
                await chat.send(word)

        @reward
        def length(self, trace):
            return {index: len(trace.messages[turn.message]["content"]) for index, turn in enumerate(trace.turns)}

    trace = await play(Steps)
    assert (trace.reward, [turn.reward for turn in trace.turns], trace.chats) == (4, [1, 3], {})


async def test_chats_without_a_name_are_one_more_player():
    class Mixed(Base):
        async def rollout(self, task, r):
            await r.chat().send("plan")
            await r.chat(name="solver").send("solve")

        @reward
        def solved(self, task):
            return {"solver": 1}

    trace = await play(Mixed)
    assert (trace.reward, trace.reward_of("solver"), trace.reward_of(None)) == (0.5, 1, 0)


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ({"white": 1, "blak": -1}, "no chat is named 'blak'. The chats are 'white', 'black'"),
        ({"white": float("nan")}, "nan, not a finite number"),
        ({"white": None}, "None, not a finite number"),
        ({2: 1}, "not a trained turn"),
        ({4: 1}, "not a trained turn"),
        (NOT_APPLICABLE, "no reward applies"),
    ],
)
async def test_a_reward_that_goes_nowhere_is_an_error(result, words):
    trace = await play(game(result))
    assert (trace.reward, trace.error.code, set(by_chat(trace).values())) == (None, "bad_reward", {None})
    assert words in trace.error.cause


async def test_a_game_that_ends_before_a_chat_is_opened_is_scored():
    class Forfeit(Base):
        async def rollout(self, task, r):
            await r.chat(name="white").send("an illegal move")

        @reward
        def outcome(self, task):
            return {"white": -1, "black": 1}

    assert (await play(Forfeit)).reward == -1


async def test_a_reward_that_does_not_apply_is_absent():
    class Partly(Base):
        always = reward(lambda self, task: 0.5)
        tests = reward(lambda self, task: 1 if task.prompt == "hello" else NOT_APPLICABLE)
        ranked = group_reward(lambda self, task, traces: NOT_APPLICABLE)
        size = metric(lambda self, task: NOT_APPLICABLE)

    async with serve(Partly) as served:
        traces = [(await served.group(task, 2))[0] for task in (0, 1)]
    assert [(t.reward, t.rewards, t.metrics) for t in traces] == [
        (1.5, {"always": 0.5, "tests": 1}, {}),
        (0.5, {"always": 0.5}, {}),
    ]


async def test_a_group_reward_goes_to_chats_and_a_judge_takes_nothing_away():
    class Judged(game({0: 1})):
        @reward
        async def asked(self, r):
            return float(await r.chat(trained=False).send("0"))

        @group_reward
        def ranked(self, task, traces):
            return [{"black": place} for place, _ in enumerate(traces)]

    async with serve(Judged) as served:
        group = await served.group(0, 2)
    assert [(t.turns[0].reward, t.reward_of("white"), t.reward_of("black")) for t in group] == [(1, 1, 0), (1, 1, 1)]


async def test_scoring_again_forgets_the_old_parts():
    saved = unpack(pack(await play(game({0: 1, "black": 5}))), Trace)
    async with serve(game({"white": 2})) as served:
        [trace] = await served.score([saved])
    assert (by_chat(trace), trace.turns[0].reward) == ({"white": 2, "black": 0, "referee": None}, None)


async def test_chats_with_equal_prompts_stay_apart_and_in_the_order_of_opening():
    class Twins(Base):
        async def rollout(self, task, r):
            first, second, third = (r.chat(name=name) for name in ("first", "second", "third"))
            await second.send("same")
            await first.send("same")
            third.messages = second.messages.copy()
            await third.send("more")

    trace = await play(Twins)
    assert [(name, chat.conversation) for name, chat in trace.chats.items()] == [
        ("first", 1),
        ("second", 2),
        ("third", 0),
    ]
    assert [len(conversation) for conversation in trace.conversations()] == [4, 2, 2]


async def test_a_name_is_text_and_is_trained_or_not():
    class Muddled(Base):
        async def rollout(self, task, r):
            r.chat(name="a")
            r.chat(name="a" if task.prompt == "hello" else 0, trained=False)

    async with serve(Muddled) as served:
        assert "Give each its own name" in (await served.one(0)).error.cause
        assert "name is text" in (await served.one(1)).error.cause
