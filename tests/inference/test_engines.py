"""Length limits, adapters and sampling on every route of the stand-ins for vLLM and SGLang."""

import pytest
from structlog.testing import capture_logs

from rolloutd.inference.tokens import sampling
from rolloutd.protocol.errors import Failure
from rolloutd.protocol.messages import ModelSpec
from tests.inference.engines import VLLM, SGLang
from tests.inference.families import encode
from tests.inference.sessions import drain, open_session, rollout, user, worker
from tests.inference.test_tokens import TOOLS, assert_exact, converse

CHAT_ROUTES = [(kind, route) for kind in (VLLM, SGLang) for route in ("text", "stream", "chat ids")]
TOKEN_ROUTES = [(VLLM, "vllm"), (VLLM, "vllm-native"), (SGLang, "sglang"), (SGLang, "sglang-native")]
ROUTES = CHAT_ROUTES + TOKEN_ROUTES
SGLANG_ROUTES = [route for kind, route in ROUTES if kind is SGLang]


@pytest.fixture
def tokenizer(tokenizers):
    return tokenizers["chatml"]


@pytest.fixture
def hello(tokenizer):
    return encode(tokenizer, "hello<|im_end|>")


def model_on(engine, route, name="policy"):
    if route in ("text", "stream", "chat ids"):
        return ModelSpec(name, engine.url, tokens=route == "chat ids")
    return ModelSpec(name, engine.url, tokens=True, tokenizer=engine.tokenizer.name_or_path, engine=route)


def ask(session, route, messages, **options):
    return drain(session, messages, **options) if route == "stream" else session.complete(messages, **options)


@pytest.mark.parametrize("gateway", [False, True])
@pytest.mark.parametrize("limit", [195, 128_000])
@pytest.mark.parametrize(("kind", "route"), ROUTES)
async def test_a_length_limit_is_lowered_to_exactly_what_fits(tokenizer, hello, kind, route, limit, gateway):
    with kind(tokenizer, [hello], window=200) as engine:
        engine.behind_gateway = gateway
        async with rollout(model_on(engine, route)) as (session, trace):
            await ask(session, route, [user("hello world")], extra={"max_tokens": limit})
    assert (trace.completion, trace.truncated, session.failure) == ("hello", False, None)
    assert engine.limits == [200 - len(engine.sampled[0][0])]


@pytest.mark.parametrize("route", SGLANG_ROUTES)
async def test_a_kv_pool_under_the_window_and_reserved_tokens_lower_the_limit(tokenizer, hello, route):
    with SGLang(tokenizer, [hello] * 2, window=1000) as engine:
        engine.kv_pool, engine.reserved = 300, 8
        async with rollout(model_on(engine, route), sampling={"max_tokens": 900}) as (session, trace):
            await ask(session, route, [user("one")])
            await ask(session, route, [user("two")])
    assert [limit + len(prompt) for limit, (prompt, _) in zip(engine.limits, engine.sampled, strict=True)] == [292] * 2
    assert len(engine.requests) == (3 if route.startswith("sglang") else 4)  # Token-in, the first refusal is the last.
    assert not trace.truncated


@pytest.mark.parametrize(("kind", "route"), TOKEN_ROUTES)
async def test_behind_a_gateway_a_reply_with_no_limit_may_fill_the_window(tokenizer, kind, route):
    long = encode(tokenizer, " hello" * 5000, "<|im_end|>")
    with kind(tokenizer, [long], window=9000) as engine:
        engine.behind_gateway = True
        async with rollout(model_on(engine, route)) as (session, trace):
            await converse(session, 1)
    assert (trace.usage.output_tokens, trace.truncated) == (len(long), False)


@pytest.mark.parametrize("gateway", [False, True])
@pytest.mark.parametrize(("kind", "route"), ROUTES)
async def test_an_overflow_is_a_failure_only_if_the_policy_never_has_a_turn(tokenizer, hello, kind, route, gateway):
    with kind(tokenizer, [hello], window=200) as engine:
        engine.behind_gateway = gateway
        async with rollout(model_on(engine, route), sampling={"max_tokens": 50}) as (session, trace):
            await ask(session, route, [user("z" * 300)])
            assert (session.failure.code, session.failure.retryable) == ("prompt_too_long", False)
            assert "200" in str(session.failure) or "194" in str(session.failure)
            assert len(engine.requests) <= 1
            await ask(session, route, [user("shorter")])
            await ask(session, route, [user("z" * 300)])
    assert (session.failure, trace.completion, trace.stop_condition) == (None, "hello", "context_overflow")


@pytest.mark.parametrize(("name", "adapter"), [("policy", None), ("step-5", "step-5"), ("policy:step-5", "step-5")])
@pytest.mark.parametrize("route", SGLANG_ROUTES)
async def test_sglang_samples_the_adapter_that_is_named(tokenizer, hello, route, name, adapter):
    with SGLang(tokenizer, [hello], adapters=["step-4", "step-5"]) as engine:
        async with rollout(model_on(engine, route, name)) as (session, _):
            await ask(session, route, [user("hi")])
    assert engine.adapters_used == [adapter]


@pytest.mark.parametrize("route", [route for kind, route in ROUTES if kind is VLLM])
async def test_vllm_takes_an_adapters_own_name(tokenizer, hello, route):
    with VLLM(tokenizer, [hello], adapters=["step-5"]) as engine:
        async with rollout(model_on(engine, route, "step-5")) as (session, _):
            await ask(session, route, [user("hi")])
    assert engine.adapters_used == ["step-5"]


@pytest.mark.parametrize("route", ["text", "sglang"])
async def test_an_adapter_that_is_not_loaded_never_gives_way_to_the_base_model(tokenizer, hello, route, monkeypatch):
    monkeypatch.setattr("rolloutd.inference.discovery._PROBE_SECONDS", 0)
    with SGLang(tokenizer, [hello] * 9, adapters=["step-4"]) as engine:
        async with worker() as inference:

            def call():
                return open_session(inference, model_on(engine, route, "step-5"))[0].complete([user("hi")])

            with pytest.raises(Failure, match=r"no model or adapter 'step-5'.*'step-4'"):
                await call()
            engine.adapters = ["step-5"]
            await call()
            engine.adapters, probes = [], engine.probes
            while engine.probes < probes + 3:
                with pytest.raises(Failure, match="never been loaded"):
                    await call()
    assert engine.adapters_used == ["step-5"]


async def test_a_name_that_sglang_does_not_list_gets_a_warning(tokenizer, hello):
    with SGLang(tokenizer, [hello] * 2) as engine, capture_logs() as logs:
        async with rollout(model_on(engine, "text", "step-5")) as (session, _):
            await converse(session, 2)
    assert ["'BASE:step-5'" in line["cause"] for line in logs] == [True]


@pytest.mark.parametrize(("kind", "route"), [(VLLM, "chat ids"), (SGLang, "chat ids"), *TOKEN_ROUTES])
async def test_neither_the_models_files_nor_an_agent_bend_the_distribution(tokenizer, hello, kind, route):
    files = {"top_k": 20, "temperature": 0.6, "presence_penalty": 1.5, "frequency_penalty": 1, "repetition_penalty": 2}
    agents = {"top_p": 0.5, "tool_choice": "required", "response_format": {"type": "json_object"}}
    with kind(tokenizer, [hello], generation_config=files) as engine:
        async with rollout(model_on(engine, route)) as (session, _):
            await session.complete([user("hi")], tools=TOOLS, extra=agents)
    assert engine.distributions == [{}]


@pytest.mark.parametrize("route", ["chat ids", "vllm"])
async def test_the_trainers_own_narrowed_sampling_is_sent_with_one_warning(tokenizer, hello, route):
    sampling._log_once.cache_clear()
    with VLLM(tokenizer, [hello] * 2) as engine, capture_logs() as logs:
        async with rollout(model_on(engine, route), sampling={"top_p": 0.9, "top_k": 0}) as (session, _):
            await converse(session, 2)
    assert engine.distributions[0]["top_p"] == 0.9
    assert [line["cause"].partition(",")[0] for line in logs] == ["with top_p"]


async def test_sglangs_generate_goes_on_after_an_abort_with_the_engines_versions(tokenizer):
    first, rest = encode(tokenizer, "a", "b"), encode(tokenizer, "c", "d", "<|im_end|>")
    spans = [{"version": "5", "start": 0, "end": 1}, {"version": "6", "start": 1, "end": 3}]
    labels = iter([{"weight_version": "4"}, {"weight_version": "4"}, {"weight_version": "6", "weight_versions": spans}])
    script = [[*first, None], [None], rest]
    with SGLang(tokenizer, script, tamper=lambda reply: reply["meta_info"].update(next(labels))) as engine:
        options = {"sampling": {"max_tokens": 10, "min_tokens": 3, "seed": 1}, "policy_version": 9}
        async with rollout(model_on(engine, "sglang-native"), **options) as (session, trace):
            await converse(session, 1)
    prompt = engine.sampled[0][0]
    assert_exact(trace, [(prompt, first + rest)])
    assert (trace.sequences()[0].versions[len(prompt) :], trace.usage.discarded_tokens) == ([4, 4, 5, 6, 6], 0)
    last = engine.requests[-1]
    assert (last["input_ids"], last["cache_salt"], last["extra_key"]) == (prompt + first, "9", "9")
    assert (last["sampling_params"]["max_new_tokens"], last["sampling_params"]["min_new_tokens"]) == (8, 1)


@pytest.mark.parametrize(
    "tamper",
    [
        lambda meta: meta.pop("output_token_logprobs"),
        lambda meta: meta["output_token_logprobs"].pop(),
        lambda meta: meta["output_token_logprobs"][0].__setitem__(0, None),
        lambda meta: meta.update(prompt_tokens=1),  # As after --allow-auto-truncate.
    ],
)
async def test_sglangs_generate_is_checked_as_the_other_routes_are(tokenizer, hello, tamper):
    with SGLang(tokenizer, [hello], tamper=lambda reply: tamper(reply["meta_info"])) as engine:
        async with rollout(model_on(engine, "sglang-native")) as (session, _):
            with pytest.raises(Failure):
                await converse(session, 1)
    assert session.failure.code == "model_tokens"


@pytest.mark.parametrize("route", ["text", "stream", "chat ids", "vllm", "vllm-native"])
async def test_a_reply_that_vllm_ends_for_repetition_is_truncated(tokenizer, hello, route):
    with VLLM(
        tokenizer, [hello], tamper=lambda reply: reply["choices"][0].update(finish_reason="repetition")
    ) as engine:
        async with rollout(model_on(engine, route)) as (session, trace):
            await ask(session, route, [user("hi")])
    assert (trace.truncated, trace.turns[0].finish_reason, session.failure) == (True, "length", None)


@pytest.mark.parametrize("arguments", ['{"a": ', "[1]", ""])
@pytest.mark.parametrize("route", ["text", "stream", "chat ids"])
async def test_a_malformed_tool_call_in_the_history_is_no_failure(tokenizer, hello, route, arguments):
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": arguments}}
    history = [user("add"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "c", "content": "Error: the arguments must be a JSON object."})
    with SGLang(tokenizer, [hello]) as engine:
        async with rollout(model_on(engine, route)) as (session, trace):
            await ask(session, route, history, tools=TOOLS)
    assert (session.failure, trace.completion, trace.messages[:3]) == (None, "hello", history)
