"""An aborted call goes on from its tokens, and each token names the weights that sampled it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rolloutd.clients import AsyncClient, Client, Model, Unreachable
from tests.daemon import Daemon, eventually
from tests.inference.engines import logprob_of
from tests.inference.families import encode
from tests.server.training.conftest import PLAYER, env_status, kill_busy_workers, start
from tests.server.training.peers import Aborting


@pytest.fixture(scope="module")
def daemon():
    with Daemon(f"{PLAYER}:Player", "--workers", "1") as running:  # Each worker takes seconds to load a tokenizer.
        yield running


@pytest.fixture
async def client(daemon):
    async with AsyncClient(daemon.address) as connected:
        yield connected


@pytest.fixture
def tokenizer(tokenizers):
    return tokenizers["chatml"]


def model_of(engine, by_ids=True):
    return Model("policy", engine.url, tokens=True, tokenizer=engine.tokenizer.name_or_path if by_ids else None)


def sampled(trace, arrays=False):
    """The id and version of each trained token. Every other token must have no version."""
    (row,) = trace.sequences(arrays=arrays)
    tokens = list(zip(row.token_ids, row.mask, row.logprobs, row.versions, strict=True))
    assert all(logprob == logprob_of(int(token)) if mask else version == -1 for token, mask, logprob, version in tokens)
    return [(token, version) for token, mask, _, version in tokens if mask]


def labelled(*parts):
    return [(token, version) for ids, version in parts for token in ids]


async def test_a_turn_goes_on_through_a_weight_update(client, tokenizer):
    first, rest = encode(tokenizer, "a", "b"), encode(tokenizer, "c", "<|im_end|>")
    with Aborting(tokenizer, [[*first, None], [None], rest]) as engine:
        engine.holds_from = 0
        await client.resume(policy_version=4)
        rollout = start(client.run_rollout({}, model=model_of(engine), sampling={"max_tokens": 10, "seed": 1}))
        await eventually(lambda: engine.requests)
        await client.pause()
        engine.holds_from = None
        await client.pause(wait=True)
        await client.resume(policy_version=5)
        trace = await rollout
    assert (trace.error, trace.completion, [turn.policy_version for turn in trace.turns]) == (None, "abc", [4])
    assert sampled(trace) == sampled(trace, arrays=True) == labelled((first, 4), (rest, 5))
    assert (trace.usage.output_tokens, trace.usage.discarded_tokens) == (4, 0)
    opening, _, last = engine.requests
    assert (last["prompt"], last["max_tokens"]) == (opening["prompt"] + first, 8)
    assert (opening["cache_salt"], last["cache_salt"], last["seed"] != opening["seed"]) == ("4", "5", True)


@pytest.mark.parametrize("by_ids", [True, False])
async def test_the_engines_own_versions_win(client, tokenizer, by_ids):
    ids = encode(tokenizer, "a", "b", "c", "<|im_end|>")
    spans = [{"version": "11", "start": 0, "end": 1}, {"version": "default", "start": 1, "end": 2}]
    spans.append({"version": "12", "start": 2, "end": 4})
    with Aborting(tokenizer, [ids], [spans]) as engine:
        await client.resume(policy_version=13)
        trace = await client.run_rollout({}, model=model_of(engine, by_ids))
    assert sampled(trace) == list(zip(ids, [11, 13, 12, 12], strict=True))
    assert (trace.policy_version, trace.turns[0].policy_version) == (11, 11)


@pytest.mark.parametrize(
    ("by_ids", "sampling"),
    [(False, {}), (True, {"presence_penalty": 0.5}), (True, {"structured_outputs": {"json": {}}})],
)
async def test_a_turn_that_cannot_go_on_exactly_starts_again_and_counts_the_loss(
    daemon, client, tokenizer, by_ids, sampling
):
    before, whole = env_status(daemon)["discarded_tokens"], encode(tokenizer, "c", "<|im_end|>")
    with Aborting(tokenizer, [[*encode(tokenizer, "a", "b", "a"), None], whole]) as engine:
        trace = await client.run_rollout({}, model=model_of(engine, by_ids), sampling=sampling, policy_version=2)
    assert (sampled(trace), trace.usage.discarded_tokens) == (labelled((whole, 2)), 3)
    assert engine.sampled[0][0] == engine.sampled[1][0]
    await eventually(lambda: env_status(daemon)["discarded_tokens"] == before + 3)


@pytest.mark.parametrize(
    ("parts", "sampling", "kept", "text", "reason"),
    [
        ([["a", "b", None]], {"max_tokens": 2}, 2, "ab", "length"),
        ([["a", "<|im_end|>", None]], {}, 2, "a", "stop"),
        ([["a", "E", None], ["N", "D", "b", "c", "<|im_end|>"]], {"stop": "END"}, 4, "a", "stop"),
    ],
)
async def test_a_turn_ends_where_one_call_would_have(client, tokenizer, parts, sampling, kept, text, reason):
    script = [[piece and encode(tokenizer, piece)[0] for piece in part] for part in parts]
    with Aborting(tokenizer, script) as engine:
        trace = await client.run_rollout({}, model=model_of(engine), sampling=sampling)
    assert (len(sampled(trace)), trace.completion, trace.turns[0].finish_reason) == (kept, text, reason)
    assert len(engine.requests) == len(parts)


async def test_a_callback_goes_on_after_an_abort_under_the_version_that_ran_it(client, tokenizer):
    first, rest, prompts = encode(tokenizer, "a", "b"), encode(tokenizer, "c", "<|im_end|>"), []
    update = asyncio.Event()

    async def generate(batch, sampling):
        prompts.extend(batch)
        if len(prompts) == 1:
            await update.wait()
            return [(first, list(map(logprob_of, first)), "abort")]
        return [(rest, list(map(logprob_of, rest)))]

    await client.resume(policy_version=1)
    rollout = start(client.run_rollout({}, model=Model(tokenizer.name_or_path, generate=generate)))
    await eventually(lambda: prompts)
    await client.pause()
    update.set()
    await client.pause(wait=True)
    await client.resume(policy_version=2)
    assert sampled(await rollout) == labelled((first, 1), (rest, 2))
    assert prompts[1:] == [prompts[0] + first]


def test_a_pause_waits_for_a_plain_callback_whose_request_was_cancelled(daemon, tokenizer):
    began, may_end, ended = threading.Event(), threading.Event(), threading.Event()

    def generate(batch, sampling):
        began.set()
        may_end.wait(30)
        ended.set()
        return [([], [], "abort")]

    with Client(daemon.address) as client, ThreadPoolExecutor() as threads:
        threads.submit(client.run_rollout, {}, model=Model(tokenizer.name_or_path, generate=generate), tags=["old"])
        assert began.wait(30) and client.cancel(tag="old") == 1
        with pytest.raises(Unreachable, match="still in flight"):
            client.pause(wait=True, timeout=0.5)
        may_end.set()
        client.pause(wait=True)
        assert ended.is_set()


async def test_a_workers_death_loses_neither_whole_turns_nor_the_start_of_an_aborted_one(daemon, client, tokenizer):
    turn, first, rest = (encode(tokenizer, *pieces) for pieces in (["h", "i<|im_end|>"], ["a", "b"], ["c<|im_end|>"]))
    with Aborting(tokenizer, [turn, turn, [*first, None], rest]) as engine:
        engine.holds_from = 3
        await client.resume(policy_version=1)
        rollout = start(client.run_rollout({"turns": 3}, model=model_of(engine)))
        await eventually(lambda: len(engine.requests) == 4)
        await client.pause()  # Its answer also shows that the broker has all that the worker sent before.
        kill_busy_workers(daemon)
        await eventually(lambda: engine.disconnects)
        engine.holds_from = None
        await client.resume(policy_version=2)
        trace = await rollout
    assert sampled(trace) == labelled((turn, 1), (turn, 1), (first, 1), (rest, 2))
    assert (trace.attempts, trace.usage.replayed_tokens) == (2, 2 * len(turn) + len(first))
    assert trace.sequences()[0].token_ids == engine.sampled[-1][0] + rest
