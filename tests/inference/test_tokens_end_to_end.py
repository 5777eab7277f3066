"""Token data stays exact through a daemon."""

import os
import shutil
import signal

import pytest

from rolloutd.clients import AsyncClient, Model
from rolloutd.protocol.messages import ModelSpec
from tests.daemon import Daemon, until
from tests.envs.harness import Base, serve
from tests.envs.tools.desk import Tools
from tests.inference.engines import VLLM, logprob_of
from tests.inference.families import encode
from tests.inference.test_tokens import assert_exact

CALL = '<think>hm</think><tool_call>\n{"name":"guess",  "arguments":{"number":  0}}\n</tool_call><|im_end|>'


@pytest.fixture(scope="module")
def daemon():
    with Daemon("guess", "--workers", "1:1", "--option", "guesses=1") as daemon:
        yield daemon


async def test_a_trainer_gets_exact_rows_from_an_engine(tokenizers, daemon):
    tokenizer = tokenizers["chatml"]
    with VLLM(tokenizer, [encode(tokenizer, CALL), encode(tokenizer, "h", "ello<|im_end|>")]) as engine:
        model = Model("policy", engine.url, tokens=True, tokenizer=tokenizer.name_or_path)
        async with AsyncClient(daemon.address) as client:
            (trace,) = await client.run_group(0, n=1, model=model, policy_version=3)
    assert_exact(trace, engine.sampled)
    assert (trace.error, trace.token_breaks, trace.info["guesses"]) == (None, 0, [0])
    assert [body["cache_salt"] for body in engine.requests] == ["3", "3"]


async def test_a_trainer_gets_exact_rows_from_its_own_function(tokenizers, daemon):
    tokenizer, sampled = tokenizers["chatml"], []
    script = iter([encode(tokenizer, CALL), encode(tokenizer, "h", "ello<|im_end|>")])

    def generate(prompts, sampling):
        sampled.append((*prompts, ids := next(script)))
        return [(ids, list(map(logprob_of, ids)))]

    async with AsyncClient(daemon.address) as client:
        (trace,) = await client.run_group(0, n=1, model=Model(tokenizer.name_or_path, generate=generate))
    assert_exact(trace, sampled)
    assert (trace.error, trace.token_breaks, trace.completion) == (None, 0, "hello")


async def test_a_tools_image_is_an_error_on_a_token_in_route(tokenizers):
    tokenizer = tokenizers["chatml"]
    call = '<tool_call>\n{"name":"draw","arguments":{}}\n</tool_call><|im_end|>'
    async with serve(type("Drawing", (Base,), {"tools": [Tools().draw]})) as served:
        with VLLM(tokenizer, [encode(tokenizer, call)]) as engine:
            job = served.job()
            job.request.model = ModelSpec("policy", engine.url, tokens=True, tokenizer=tokenizer.name_or_path)
            (trace,) = await served.runner.run(job)
    assert trace.reward is None and "token-in prompts hold only text" in trace.error.cause


async def test_a_new_worker_has_the_tokenizer_that_an_earlier_one_loaded(tokenizers, daemon, tmp_path):
    tokenizer = tokenizers["chatml"]
    folder = shutil.copytree(tokenizer.name_or_path, tmp_path / "tokenizer")
    with VLLM(tokenizer, [encode(tokenizer, "hello<|im_end|>")] * 8) as engine:
        model = Model("policy", engine.url, tokens=True, tokenizer=str(folder))
        async with AsyncClient(daemon.address) as client:
            await client.run_group(0, n=1, model=model)
            [first] = (await client.status()).workers
            os.kill(first.pid, signal.SIGKILL)
            until(
                lambda: any(each["state"] == "ready" and each["id"] != first.id for each in daemon.status()["workers"])
            )
            shutil.rmtree(folder)
            [trace] = await client.run_group(0, n=1, model=model)
    assert_exact(trace, engine.sampled[-len(trace.turns) :])
