"""Our request bodies, as vLLM's and SGLang's own request models read them. tests/rigs/engines.sh installs those."""

import json
import subprocess

import pytest

from tests.inference.engines import VLLM, SGLang
from tests.inference.families import encode
from tests.inference.sessions import rollout, user
from tests.inference.test_arrays import MASKS, ROUTING, moe
from tests.inference.test_engines import ROUTES, TOKEN_ROUTES, ask, model_on
from tests.inference.test_tokens import TOOLS, converse
from tests.rigs import netns
from tests.shared_data import ROOT, unavailable

pytestmark = pytest.mark.slow
PYTHON = ROOT / ".peers/engines/bin/python"
# Fields that are sent before the engine is known, or for a router, and that the engine may ignore.
SPARE = {(SGLang, "chat ids"): ["return_weight_versions"], (SGLang, "sglang-native"): ["model"]}


def read(*requests):
    if not PYTHON.exists():
        unavailable("run tests/rigs/engines.sh")
    command = netns.command([PYTHON, "-P", ROOT / "tests/rigs/request_models.py"])
    return json.loads(subprocess.check_output(command, input=json.dumps(requests), text=True))


@pytest.mark.parametrize(("kind", "route"), ROUTES)
async def test_an_engine_reads_every_field_and_samples_plainly(tokenizers, kind, route):
    tokenizer = tokenizers["chatml"]
    call = encode(tokenizer, '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call><|im_end|>')
    options = {"sampling": {"seed": 3, "max_tokens": 90, "min_tokens": 1, "stop": "END"}, "policy_version": 2}
    with kind(tokenizer, [call] * 2, adapters=["step-5"]) as engine:
        async with rollout(model_on(engine, route, "step-5"), **options) as (session, _):
            reply = (await session.complete([user("add")], tools=TOOLS)).message
            result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "1"}
            await ask(session, route, [user("add"), reply, result], tools=TOOLS)
    seen = read(*([kind.owner, path, body] for path, body in zip(engine.paths, engine.requests, strict=True)))
    assert [request.get("error") for request in seen] == [None, None]
    for request in seen:
        assert request["ignored"] == SPARE.get((kind, route), [])
        assert request.get("max_tokens", request.get("max_new_tokens")) == 90
        assert request.get("seed", request.get("sampling_seed")) == 3
        if route not in ("text", "stream"):
            assert (request["temperature"], request["presence_penalty"]) == (1, 0)
            assert request["top_k"] in (-1, 1 << 30)


@pytest.mark.parametrize(("kind", "route"), [*TOKEN_ROUTES, (SGLang, "chat ids")])
async def test_an_engine_reads_the_fields_that_ask_for_arrays(tokenizers, kind, route):
    asked = ROUTING | (MASKS if "native" in route or route == "chat ids" else {})
    with moe(kind, tokenizers["chatml"], [encode(tokenizers["chatml"], "a<|im_end|>")] * 2, masks=True) as engine:
        async with rollout(model_on(engine, route), sampling=asked) as (session, _):
            await converse(session, 2)
    (request,) = read([kind.owner, engine.paths[-1], engine.requests[-1]])
    # This model is only the first check on SGLang's /generate. The route's own `GenerateReqInput` has the flag.
    unchecked = ["return_routed_experts"] if route == "sglang-native" else []
    assert request.get("error", request.get("ignored")) == SPARE.get((kind, route), []) + unchecked


def test_the_stand_ins_defaults_and_refusals_are_the_engines():
    null, default, unknown, known = read(
        ["vllm", "/v1/completions", {"model": "policy", "prompt": [1], "max_tokens": None}],
        ["sglang", "/generate", {"input_ids": [1], "sampling_params": {}}],
        ["sglang", "/generate", {"input_ids": [1], "sampling_params": {"max_tokens": 1}}],
        ["sglang", "/generate", {"input_ids": [1], "sampling_params": dict.fromkeys(SGLang.sampling_params)}],
    )
    assert null["max_tokens"] == VLLM(None, []).completion_limit({"max_tokens": None})
    assert (null["presence_penalty"], default["max_new_tokens"]) == (1.5, 128)
    assert "unknown field `max_tokens`" in unknown["error"]
    assert "unknown field" not in known.get("error", "")
