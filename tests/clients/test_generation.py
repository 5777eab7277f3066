"""Generation by callback, through a real daemon."""

import asyncio
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy
import pytest

from rolloutd.clients import Cancelled, Client, Model, generation
from tests.daemon import Daemon, eventually
from tests.inference.conftest import tokenizers
from tests.inference.families import encode

__all__ = ["tokenizers"]

DRILL = Path(__file__).with_name("drill.py")


@pytest.fixture(scope="module")
def daemon():
    with Daemon(DRILL, "--workers", "1:1") as running:
        yield running


@pytest.fixture
def tokenizer(tokenizers):
    return tokenizers["chatml"]


@pytest.fixture
def model(tokenizer):
    return lambda generate: Model(tokenizer.name_or_path, generate=generate)


@pytest.fixture
def say(tokenizer):
    def result(*pieces):
        ids = encode(tokenizer, *pieces, "<|im_end|>")
        return ids, [-token / 1024 for token in ids]

    return result


@pytest.fixture
def echo(tokenizer, say):
    """Answers each prompt with its user's last words."""

    def generate(prompts, sampling):
        return [say(tokenizer.decode(prompt).split("user\n")[-1].partition("<|im_end|>")[0]) for prompt in prompts]

    return generate


@pytest.fixture
def patient(monkeypatch):
    """So that a busy machine cannot split a batch."""
    monkeypatch.setattr(generation, "QUIET_SECONDS", 0.5)


async def run_all(client, model, prompts, **options):
    return await asyncio.gather(*(client.run_rollout({"prompt": text}, model=model, **options) for text in prompts))


async def test_calls_are_batched_by_sampling_and_each_gets_its_own_answer(client, model, echo, tokenizer, patient):
    batches = []

    def generate(prompts, sampling):
        batches.append((len(prompts), sampling))
        return echo(prompts, sampling)

    hot, cold = {"temperature": 1.0, "max_tokens": 9}, {"temperature": 0.5}
    groups = await asyncio.gather(
        run_all(client, model(generate), "abc", sampling=hot, policy_version=3),
        run_all(client, model(generate), "de", sampling=dict(reversed(hot.items()))),
        run_all(client, model(generate), "fg", sampling=cold),
    )
    assert [trace.completion for group in groups for trace in group] == list("abcdefg")
    stop = {"stop_token_ids": tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])}
    assert sorted(batches, key=lambda batch: batch[0]) == [(2, cold | stop), (5, hot | stop)]


async def test_a_plain_function_runs_off_the_loop_one_batch_at_a_time(client, model, echo):
    release, events = threading.Event(), []

    class Engine:
        def generate(self, prompts, sampling):
            events.append("start")
            assert release.wait(90)
            events.append("end")
            yield from echo(prompts, sampling)

    engine = Engine()
    first = asyncio.create_task(run_all(client, model(engine.generate), "a"))
    await eventually(lambda: events)
    later = asyncio.create_task(run_all(client, model(engine.generate), "bcd"))
    await eventually(lambda: waiting(client) == 3)
    release.set()
    assert [trace.completion for trace in await first + await later] == list("abcd")
    assert events == ["start", "end"] * 2


def waiting(client):
    return sum(map(len, client._open[1]._waiting.values()))


@pytest.mark.parametrize("kind", ["function", "unhashable object"])
async def test_batches_for_an_async_function_overlap(client, model, echo, kind):
    both = asyncio.Barrier(2)

    async def function(prompts, sampling):
        await both.wait()
        return echo(prompts, sampling)

    @dataclass
    class Engine:
        async def __call__(self, prompts, sampling):
            return await function(prompts, sampling)

    policy = model(function if kind == "function" else Engine())
    first = asyncio.create_task(run_all(client, policy, "a"))
    await eventually(lambda: both.n_waiting)
    assert [trace.completion for trace in await run_all(client, policy, "b") + await first] == ["b", "a"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("error", [MemoryError, StopIteration, SystemExit, asyncio.CancelledError])
async def test_a_function_that_raises_fails_its_batch_and_is_asked_again(client, model, echo, error, is_async):
    def plain(prompts, sampling):
        if sampling["seed"]:
            raise error("no luck \udc80")
        return echo(prompts, sampling)

    async def coroutine(prompts, sampling):
        return plain(prompts, sampling)

    policy = model(coroutine if is_async else plain)
    for trace in await client.run_group(0, 2, model=policy, sampling={"seed": 1}):
        assert (trace.reward, trace.error.code) == (None, "model_callback")
        assert f"{error.__name__}: no luck" in trace.error.cause
    assert (await client.run_rollout(0, model=policy, sampling={"seed": 0})).completion == "hello 0"


@pytest.mark.parametrize(
    ("results", "code", "words"),
    [
        (None, "model_callback", "NoneType"),
        ([], "model_callback", "given 1 prompts, and returned 0"),
        (["hello"], "model_callback", "must be (token_ids, logprobs)"),
        ([([-1], [0.0])], "model_callback", "must be (token_ids, logprobs)"),
        ([([5], None)], "model_callback", "must be (token_ids, logprobs)"),
        ([([5, 6], [0.0])], "model_tokens", "logprobs"),
        ([([5], [float("nan")])], "model_tokens", "logprob"),
        ([([5], [0.0], "error")], "model_unavailable", "error"),
    ],
)
async def test_an_unusable_result_is_an_error(client, model, results, code, words):
    trace = await client.run_rollout(0, model=model(lambda prompts, sampling: results))
    assert (trace.reward, trace.error.code) == (None, code)
    assert words in trace.error.cause


async def test_one_bad_result_spares_the_rest_of_its_batch(client, model, echo, say, patient):
    def generate(prompts, sampling):
        return [None if result == say("b") else tuple(map(numpy.array, result)) for result in echo(prompts, sampling)]

    assert [trace.reward for trace in await run_all(client, model(generate), "abc")] == [1, None, 1]


async def test_no_room_is_a_scored_truncation(client, model, say):
    script = iter([say("abc"), ([], [], "context_overflow")])
    trace = await client.run_rollout({"prompt": "go", "turns": 2}, model=model(lambda *_: [next(script)]))
    assert (trace.reward, trace.truncated, trace.stop_condition) == (3, True, "context_overflow")


async def test_an_async_batch_is_cancelled_with_the_last_of_its_rollouts(client, model, daemon, patient):
    sizes, stopped = [], asyncio.Event()

    async def generate(prompts, sampling):
        sizes.append(len(prompts))
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    first, second = (asyncio.create_task(client.run_rollout(0, model=model(generate), tags=[tag])) for tag in "ab")
    await eventually(lambda: sizes == [2])
    first.cancel()
    await eventually(lambda: daemon.status()["running"] == 1)
    assert not stopped.is_set()
    await client.cancel(tag="b")
    with pytest.raises(Cancelled):
        await second
    await eventually(lambda: stopped.is_set() and daemon.status()["running"] == 0)


async def test_a_cancelled_rollouts_waiting_call_is_not_generated(client, model, echo, tokenizer):
    release, seen = threading.Event(), []

    def generate(prompts, sampling):
        results = echo(prompts, sampling)
        seen.extend(tokenizer.decode(ids[:-1]) for ids, _ in results)
        assert release.wait(90)
        return results

    running = asyncio.create_task(run_all(client, model(generate), "a"))
    await eventually(lambda: seen)
    dropped, kept = (asyncio.create_task(run_all(client, model(generate), text)) for text in "bc")
    await eventually(lambda: waiting(client) == 2)
    running.cancel()
    dropped.cancel()
    await asyncio.wait([running, dropped])
    release.set()
    assert ((await kept)[0].completion, seen) == ("c", ["a", "c"])


async def test_a_function_that_never_answers_meets_the_deadline(client, model):
    async def generate(prompts, sampling):
        await asyncio.Future()

    trace = await client.run_rollout(0, model=model(generate), timeout=1)
    assert (trace.reward, trace.error.code) == (None, "deadline")


def test_turns_with_tools_make_one_exact_row_for_the_blocking_client(daemon, model, say, tokenizer):
    call = '<tool_call>\n{"name": "add",   "arguments": {"a": 20, "b": 22}}\n</tool_call>'
    replies, prompts = [say(call), say("h", "ello"), say("bye")], []

    def generate(batch, sampling):
        prompts.extend(batch)
        return [replies[len(prompts) - 1]]

    with Client(daemon.address) as client:
        trace = client.run_rollout({"prompt": "go", "tools": True, "turns": 2}, model=model(generate))
    (row,) = trace.sequences()
    assert [message["content"] for message in trace.messages[2:]] == ["42", "hello", "turn 1", "bye"]
    assert "42" in tokenizer.decode(prompts[1][len(prompts[0]) + len(replies[0][0]) :])
    for prompt, (ids, logprobs) in zip(prompts, replies, strict=True):
        span = slice(len(prompt), len(prompt) + len(ids))
        assert (row.token_ids[: span.stop], row.logprobs[span]) == (prompt + ids, logprobs)
        assert all(row.mask[span])
    assert sum(row.mask) == sum(len(ids) for ids, _ in replies)


async def test_after_a_worker_is_killed_its_late_answer_is_not_taken_for_the_retrys(client, daemon, model, say):
    calls, retried, late = [], asyncio.Event(), asyncio.Event()

    async def generate(prompts, sampling):
        calls.append(prompts)
        if len(calls) == 1:
            os.kill(daemon.workers()[0]["pid"], signal.SIGKILL)
            await retried.wait()
            late.set()
            return [say("stale")]
        retried.set()
        await late.wait()
        return [say("fresh")]

    trace = await client.run_rollout(0, model=model(generate))
    assert (trace.completion, trace.attempts, calls[0]) == ("fresh", 2, calls[1])


async def test_importing_the_clients_loads_no_adapter():
    code = "import sys, rolloutd.clients; print(*sys.modules)"
    process = await asyncio.create_subprocess_exec(sys.executable, "-P", "-c", code, stdout=asyncio.subprocess.PIPE)
    loaded = {name.rpartition(".")[2] for name in (await process.communicate())[0].decode().split()}
    assert "generation" in loaded
    assert not loaded & {"trl", "trl_policy", "verl", "torch", "datasets", "transformers"}
