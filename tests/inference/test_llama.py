"""Token-exact traces from a real model under a real llama.cpp server."""

import json
from itertools import pairwise

import pytest

from rolloutd.protocol.errors import Failure
from rolloutd.protocol.messages import ModelSpec
from tests.daemon import rolloutd
from tests.inference.sessions import drain, rollout, user
from tests.rigs.llama import MODEL, forward_pass, llama_server
from tests.shared_data import shared

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

QUESTIONS = ["Name a colour.", "Tell me a long story about it.", "What is 2 + 3?"]


@pytest.fixture(scope="module")
def url():
    # A 32-bit cache, so that any difference from transformers is ours and not rounding.
    with llama_server("-c", "512", "-np", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off") as url:
        yield url


@pytest.mark.parametrize(("tokenizer", "temperature"), [(MODEL, 1.0), (None, 0.0)], ids=["token-in", "chat-route"])
async def test_transformers_reproduces_the_logprobs_of_three_turns(url, tokenizer, temperature):
    model = ModelSpec("smol", url, tokens=True, tokenizer=tokenizer)
    sampling = {"max_tokens": 32, "seed": 1, "temperature": temperature}
    async with rollout(model, sampling=sampling, policy_version=1) as (session, trace):
        messages = []
        for question in QUESTIONS:
            messages.append(user(question))
            messages.append((await session.complete(messages)).message)
    (row,) = trace.sequences()
    assert all(before.end < after.start == after.input_tokens for before, after in pairwise(trace.turns))
    assert "length" in {turn.finish_reason for turn in trace.turns}
    pairs = zip(row.logprobs, forward_pass(row.token_ids), row.mask, strict=True)
    gaps = [abs(recorded - computed) for recorded, computed, sampled in pairs if sampled]
    print(f"{len(gaps)} sampled tokens of {len(row.mask)}, largest difference {max(gaps):.1e}")
    assert len(gaps) == trace.usage.output_tokens
    assert max(gaps) < 1e-3


@pytest.mark.parametrize("options", [{}, {"tokens": True}, {"tokens": True, "tokenizer": MODEL}])
async def test_its_context_overflow_is_a_truncation(url, options):
    async with rollout(ModelSpec("smol", url, **options), sampling={"max_tokens": 4, "seed": 1}) as (session, trace):
        await drain(session, [user("Hello.")])
        await drain(session, [user("word " * 600)])
    assert (trace.stop_condition, len(trace.turns), session.failure) == ("context_overflow", 1, None)
    assert trace.usage.output_tokens > 0


@pytest.mark.parametrize("tokenizer", [MODEL, None])
async def test_logprobs_that_it_leaves_out_are_an_error(url, tokenizer):
    model = ModelSpec("smol", url, tokens=True, tokenizer=tokenizer)
    async with rollout(model, sampling={"grammar": 'root ::= "a 🦜"'}) as (session, _):
        with pytest.raises(Failure, match="inside a character"):
            await session.complete([user("Hello.")])


def test_it_answers_twenty_gsm8k_problems_through_the_daemon(tmp_path):
    with llama_server("-c", "4096", "-np", "4") as url:
        task_flags = ["--tasks", str(shared("data/gsm8k-test.jsonl")), "-n", "20", "-o", str(tmp_path / "run")]
        model_flags = ["--model", "smol", "--base-url", url, "--sampling", '{"temperature": 0, "max_tokens": 256}']
        done = rolloutd("eval", "math", *task_flags, *model_flags, timeout=3000)
    print(done.stdout)
    traces = [json.loads(line) for line in (tmp_path / "run/results.jsonl").read_text().splitlines()]
    assert len(traces) == 20
    assert all(trace["reward"] in (0, 1) and trace["completion"] for trace in traces)
