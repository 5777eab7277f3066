"""Token-exact traces, against stand-ins for vLLM and SGLang."""

import asyncio
import itertools
import json
import random
import shutil
import threading

import pytest
from aiohttp import web

from rolloutd.inference.completion import Sampled
from rolloutd.inference.tokens import preloading
from rolloutd.inference.tokens.rows import Rows
from rolloutd.protocol.codec import pack
from rolloutd.protocol.errors import Failure
from rolloutd.protocol.messages import Generated, ModelSpec
from rolloutd.protocol.tokens import expand_rows, pack_ids, pack_logprobs, unpack_ids
from tests.endpoint import ScriptedEndpoint
from tests.inference.engines import VLLM, SGLang, logprob_of
from tests.inference.families import encode
from tests.inference.sessions import drain, open_session, rollout, user, worker

CLOSE = {"chatml": "<|im_end|>", "headers": "<|eot_id|>"}
# Each family by its `renderers` code, and by its Jinja template alone.
TEMPLATES = [("chatml", "qwen3"), ("chatml", None), ("headers", "llama-3"), ("headers", None)]
ENGINES = [(VLLM, None), (VLLM, "vllm-native"), (SGLang, None), (SGLang, "sglang-native")]
PATHS = {None: "/v1/completions", "vllm-native": "/inference/v1/generate", "sglang-native": "/generate"}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": {"type": "object"}}}]


def token_in(engine, /, **options):
    return ModelSpec("policy", engine.url, tokens=True, tokenizer=engine.tokenizer.name_or_path, **options)


async def converse(session, turns, messages=()):
    messages = list(messages)
    for turn in range(turns):
        messages.append(user(f"question {turn}"))
        messages.append((await session.complete(messages)).message)
    return messages


def assert_exact(trace, sampled):
    """The rows hold each call's own prompt and sampled ids, and train those ids once and nothing else."""
    rows = trace.sequences()
    turns = [turn for turn in trace.turns if turn.trained]
    for turn, (prompt, ids) in zip(turns, sampled, strict=True):
        row = rows[turn.row]
        assert (row.token_ids[: turn.start], row.token_ids[turn.start : turn.end]) == (prompt, ids)
        assert row.mask[turn.start : turn.end] == [1] * len(ids)
        assert row.logprobs[turn.start : turn.end] == list(map(logprob_of, ids))
    assert sum(sum(row.mask) for row in rows) == sum(len(ids) for _, ids in sampled) == trace.usage.output_tokens
    assert all(len(row.token_ids) == len(row.mask) == len(row.logprobs) for row in rows)


@pytest.mark.parametrize(("family", "renderer"), TEMPLATES)
@pytest.mark.parametrize(("kind", "route"), ENGINES)
async def test_a_word_split_oddly_stays_split(tokenizers, family, renderer, kind, route):
    tokenizer = tokenizers[family]
    odd = encode(tokenizer, "he", "l", "lo", CLOSE[family])
    assert odd != encode(tokenizer, "hello", CLOSE[family])
    with kind(tokenizer, [odd] * 3) as engine:
        async with rollout(token_in(engine, renderer=renderer, engine=route)) as (session, trace):
            messages = await converse(session, 3)
    assert_exact(trace, engine.sampled)
    assert (len(trace.sequences()), trace.token_breaks, trace.completion) == (1, 0, "hello")
    assert set(engine.paths) == {PATHS[route]}
    # As text, the last prompt is just what the template gives. The renderer for Llama adds a system prompt.
    whole = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(engine.sampled[-1][0]).partition("question 0")[2] == whole.partition("question 0")[2]


@pytest.mark.parametrize(("family", "renderer"), TEMPLATES)
async def test_a_turn_cut_by_length_is_closed_with_an_untrained_token(tokenizers, family, renderer):
    tokenizer = tokenizers[family]
    with VLLM(tokenizer, [encode(tokenizer, "hello world, the answer", CLOSE[family])] * 2) as engine:
        async with rollout(token_in(engine, renderer=renderer), sampling={"max_tokens": 2}) as (session, trace):
            await converse(session, 2)
    assert_exact(trace, engine.sampled)
    (row,), end = trace.sequences(), trace.turns[0].end
    assert (tokenizer.decode(row.token_ids[end]), row.mask[end]) == (CLOSE[family], 0)
    assert (trace.truncated, trace.completion) == (True, "hello world")


@pytest.mark.parametrize(
    ("family", "renderer", "call"),
    [
        ("chatml", "qwen3", '<think>hm</think><tool_call>\n{"name":"add",  "arguments":{"a":  2}}\n</tool_call>'),
        ("chatml", None, '<think>hm</think><tool_call>\n{"name":"add",  "arguments":{"a":  2}}\n</tool_call>'),
        ("headers", "llama-3", '{"name":"add",  "parameters":{"a":  2}}'),
    ],
)
async def test_a_tool_result_extends_the_call_as_it_was_spelt(tokenizers, family, renderer, call):
    tokenizer = tokenizers[family]
    script = [encode(tokenizer, text, CLOSE[family]) for text in (call, "hello")]
    with SGLang(tokenizer, script) as engine:
        async with rollout(token_in(engine, renderer=renderer)) as (session, trace):
            first = await session.complete([user("add")], tools=TOOLS)
            (sampled,) = first.message["tool_calls"]
            assert (first.finish_reason, json.loads(sampled["function"]["arguments"])) == ("tool_calls", {"a": 2})
            # As an agent would send it back: streamed, without the reasoning, and with arguments written anew.
            echo = {**sampled, "function": {"name": "add", "arguments": '{ "a": 2 }'}}
            result = {"role": "tool", "tool_call_id": sampled["id"], "content": "four \ud800"}
            await drain(session, [user("add"), {"role": "assistant", "tool_calls": [echo]}, result], tools=TOOLS)
    assert_exact(trace, engine.sampled)
    (row,) = trace.sequences()
    assert "four \ufffd" in tokenizer.decode(row.token_ids[trace.turns[0].end : trace.turns[1].start])


@pytest.mark.parametrize(
    ("renderer", "breaks"), [("qwen3", 2), (None, 2), ({"name": "qwen3", "thinking_retention": "all"}, 0)]
)
async def test_a_template_that_drops_reasoning_starts_a_new_row(tokenizers, renderer, breaks):
    tokenizer = tokenizers["chatml"]
    with VLLM(tokenizer, [encode(tokenizer, "<think>ponder</think>hello<|im_end|>")] * 3) as engine:
        async with rollout(token_in(engine, renderer=renderer)) as (session, trace):
            await converse(session, 3)
    assert_exact(trace, engine.sampled)
    assert (trace.token_breaks, len(trace.sequences()), trace.branches) == (breaks, breaks + 1, [])
    assert ("ponder" in tokenizer.decode(engine.sampled[-1][0])) == (breaks == 0)
    assert (trace.completion, trace.messages[-1]["reasoning_content"]) == ("hello", "ponder")


async def test_a_template_that_moves_the_system_prompt_is_not_appended_to(tokenizers):
    tokenizer = tokenizers["moving"]
    with VLLM(tokenizer, [encode(tokenizer, "hello</s>")] * 2) as engine:
        async with rollout(token_in(engine)) as (session, trace):
            await converse(session, 2, [{"role": "system", "content": "Rules."}])
    assert_exact(trace, engine.sampled)
    assert tokenizer.decode(engine.sampled[1][0]) == "[INST]question 0[/INST]hello</s>[INST]Rules.question 1[/INST]"
    assert trace.token_breaks == 1


async def test_rewrites_new_tools_and_forks_break_but_hidden_calls_do_not(tokenizers):
    tokenizer = tokenizers["chatml"]
    with VLLM(tokenizer, [encode(tokenizer, "h", "ello<|im_end|>")] * 6) as engine:
        async with rollout(token_in(engine)) as (session, trace):
            history = await converse(session, 1)
            await session.complete([*history, user("judge this")], trained=False)
            del engine.sampled[-1]
            await session.complete([*history, user("left")])
            await session.complete([*history, user("right")])
            await session.complete([*history, user("left")], tools=TOOLS)
            await session.complete([user("summary")])
    assert_exact(trace, engine.sampled)
    assert [turn.row for turn in trace.turns] == [0, None, 0, 1, 2, 3]
    prompt, ids = engine.sampled[0]
    assert trace.sequences()[1].token_ids[: len(prompt + ids)] == prompt + ids
    assert "Add." in tokenizer.decode(trace.sequences()[2].token_ids)


@pytest.mark.parametrize("reply", ["hello world", "<think>ponder</think>hello world"], ids=["extends", "breaks"])
async def test_a_fifty_turn_trace_grows_linearly(tokenizers, reply):
    tokenizer, sizes = tokenizers["chatml"], []
    for turns in (25, 50):
        with VLLM(tokenizer, [encode(tokenizer, reply, "<|im_end|>")] * turns) as engine:
            async with rollout(token_in(engine, renderer="qwen3")) as (session, trace):
                await converse(session, turns)
        assert_exact(trace, engine.sampled)
        sizes.append(len(pack(trace)))
    assert sizes[1] < 2.1 * sizes[0]


def test_rows_train_each_sampled_token_once_whatever_the_prompts():
    dice, rows, calls, spans = random.Random(0), Rows(), [([], [])], []
    for _ in range(300):
        prompt, ids = dice.choice(calls)
        known = prompt + ids
        prompt = [*known[: dice.choice([len(known), dice.randint(0, len(known))])], dice.choice([1, 257, 1 << 24])]
        ids = dice.choices([1, 257], k=dice.randint(0, 3))
        calls.append((prompt, ids))
        spans.append(rows.add(Sampled(pack_ids(prompt), pack_ids(ids), pack_logprobs([-1] * len(ids))), []))
    whole = expand_rows(rows.packed(), False)
    assert [whole[span.row].token_ids[: span.end] for span in spans] == [prompt + ids for prompt, ids in calls[1:]]
    unmasked = [(index, at) for index, row in enumerate(whole) for at, bit in enumerate(row.mask) if bit]
    assert unmasked == sorted((span.row, at) for span in spans for at in range(span.start, span.end))


@pytest.mark.parametrize("kind", [VLLM, SGLang])
@pytest.mark.parametrize(("pieces", "breaks"), [(["hello"], 0), (["h", "ello"], 1)])
async def test_with_no_tokenizer_ids_come_from_the_chat_route(tokenizers, kind, pieces, breaks):
    tokenizer = tokenizers["chatml"]
    with kind(tokenizer, [encode(tokenizer, *pieces, "<|im_end|>")] * 2) as engine:
        async with rollout(ModelSpec("policy", engine.url, tokens=True)) as (session, trace):
            await converse(session, 2)
    assert_exact(trace, engine.sampled)
    assert (trace.token_breaks, trace.no_tokens, set(engine.paths)) == (breaks, None, {"/v1/chat/completions"})


@pytest.mark.parametrize(("strict", "why"), [(False, "no sampled token ids"), (True, "refused")])
async def test_the_trace_says_why_it_has_no_tokens(strict, why):
    def reply(body):
        refusal = web.json_response({"error": {"message": "Unrecognized argument: return_token_ids"}}, status=400)
        return refusal if strict and "return_token_ids" in body else "fine"

    with ScriptedEndpoint(reply) as endpoint:
        async with rollout(ModelSpec("policy", endpoint.url, tokens=True)) as (session, trace):
            await converse(session, 1)
    assert (trace.completion, trace.sequences(), session.failure) == ("fine", [], None)
    assert why in trace.no_tokens


def logprobs_of(reply):
    logprobs = reply["choices"][0]["logprobs"]
    return logprobs.get("content") or logprobs["token_logprobs"]


def with_logprob(value):
    def tamper(reply):
        logprobs = logprobs_of(reply)
        logprobs[0] = {"logprob": value} if isinstance(logprobs[0], dict) else value

    return tamper


TAMPERS = {
    "logprobs": lambda reply: logprobs_of(reply).pop(),
    "ids": lambda reply: reply["choices"][0]["token_ids"].pop(),
    "output": lambda reply: reply["usage"].update(completion_tokens=9),
    "input": lambda reply: reply["usage"].update(prompt_tokens=1),
    "null": with_logprob(None),
    "nan": with_logprob(float("nan")),
    "floor": with_logprob(-9999.0),
}


@pytest.mark.parametrize("tamper", TAMPERS)
@pytest.mark.parametrize("by_ids", [False, True])
async def test_token_data_that_disagrees_is_an_error(tokenizers, tamper, by_ids):
    tokenizer = tokenizers["chatml"]
    with VLLM(tokenizer, [encode(tokenizer, "hello<|im_end|>")], tamper=TAMPERS[tamper]) as engine:
        async with rollout(token_in(engine) if by_ids else ModelSpec("policy", engine.url, tokens=True)) as (
            session,
            t,
        ):
            with pytest.raises(Failure):
                await converse(session, 1)
    assert (session.failure.code, t.sequences()) == ("model_tokens", [])


@pytest.mark.parametrize(("kind", "route"), ENGINES)
async def test_version_session_and_plain_sampling_reach_the_engine(tokenizers, kind, route):
    tokenizer = tokenizers["headers"]
    long = encode(tokenizer, " hello" * 40, "<|eot_id|>")
    with kind(tokenizer, [long] * 2) as engine:
        options = {"policy_version": 7, "sampling": {"top_p": 0.9, "extra_body": {"seed": 1}}}
        async with rollout(token_in(engine, engine=route), **options) as (session, trace):
            await converse(session, 2)
    body = engine.requests[-1]
    settings = body.get("sampling_params", body)
    assert (body["cache_salt"], settings["top_p"], settings["top_k"]) == ("7", 0.9, -1)
    assert settings["sampling_seed" if route == "sglang-native" else "seed"] == 1
    assert long[-1] in settings["stop_token_ids"]
    assert {headers["x-session-id"] for headers in engine.headers} == {"job"}
    assert not trace.truncated  # The route's default of 16 tokens did not apply.


@pytest.mark.parametrize(("kind", "route"), ENGINES)
async def test_only_a_prompt_that_does_not_fit_overflows(tokenizers, kind, route):
    tokenizer = tokenizers["chatml"]
    with kind(tokenizer, [encode(tokenizer, "hello<|im_end|>")], window=200) as engine:
        async with rollout(token_in(engine, engine=route), sampling={"max_tokens": 1000}) as (session, trace):
            history = await converse(session, 1)
            await session.complete([*history, user("z" * 200)])
    assert_exact(trace, engine.sampled)
    assert (trace.completion, trace.stop_condition) == ("hello", "context_overflow")


@pytest.mark.parametrize("by_ids", [True, False])
async def test_an_agent_cannot_bend_the_sampling_or_make_a_group_alike(tokenizers, by_ids):
    tokenizer = tokenizers["chatml"]
    asked = {"temperature": 0, "seed": 1, "presence_penalty": 2, "frequency_penalty": 2, "max_tokens": 9}
    with VLLM(tokenizer, [encode(tokenizer, "hi", CLOSE["chatml"])]) as engine:
        model = token_in(engine) if by_ids else ModelSpec("policy", engine.url, tokens=True)
        async with rollout(model, sampling={"frequency_penalty": 0.5}) as (session, _):
            await session.complete([user("a")], extra=asked)
    sent = {name: value for name, value in engine.requests[0].items() if name in asked}
    assert sent == {"temperature": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.5, "max_tokens": 9}


async def test_a_stop_string_is_cut_from_the_text_and_kept_in_the_ids(tokenizers):
    tokenizer = tokenizers["chatml"]
    with VLLM(tokenizer, [encode(tokenizer, "hello world")] * 2) as engine:
        async with rollout(token_in(engine), sampling={"stop": " world"}) as (session, trace):
            await converse(session, 2)
    assert_exact(trace, engine.sampled)
    assert (trace.completion, trace.token_breaks) == ("hello", 0)


async def test_generation_by_callback(tokenizers):
    tokenizer, sampled = tokenizers["chatml"], []
    ids = encode(tokenizer, "h", "ello<|im_end|>")

    async def generate(call):
        assert call.sampling == {"max_tokens": 9, "stop_token_ids": encode(tokenizer, "<|im_end|><|endoftext|>")}
        if len(sampled) == 2:
            return Generated(call.call, error="out of memory")
        sampled.append((unpack_ids(call.prompt_ids), ids))
        return Generated(call.call, pack_ids(ids), pack_logprobs(list(map(logprob_of, ids))))

    model = ModelSpec(tokenizer.name_or_path, callback=True)
    async with rollout(model, sampling={"max_tokens": 9}, generate=generate, policy_version=1) as (session, trace):
        with pytest.raises(Failure, match="out of memory"):
            await converse(session, 3)
    assert_exact(trace, sampled)
    assert (trace.token_breaks, trace.completion, trace.turns[0].finish_reason) == (0, "hello", "stop")


async def test_a_worker_loads_a_tokenizer_and_probes_an_engine_once(tokenizers, monkeypatch):
    tokenizer, threads, load = tokenizers["chatml"], [], preloading.load_template
    monkeypatch.setattr(preloading, "load_template", lambda *a: threads.append(threading.current_thread()) or load(*a))
    with VLLM(tokenizer, [encode(tokenizer, "hello<|im_end|>")] * 8) as engine:
        async with worker() as inference:
            calls = [asyncio.create_task(converse(open_session(inference, token_in(engine))[0], 1)) for _ in range(9)]
            await asyncio.sleep(0)
            calls[0].cancel()  # The others do not depend on the rollout that began the loading.
            await asyncio.gather(*calls[1:])
    assert (len(threads), engine.probes) == (1, 1)
    assert threads[0] is not threading.current_thread()


async def test_a_probe_has_a_time_limit_and_a_late_one_holds_up_no_call(tokenizers, monkeypatch):
    class Forgetful(VLLM):
        async def handle(self, request, body):
            if request.path == "/v1/models" and next(probes) != 1:
                await asyncio.Future()
            return await super().handle(request, body)

    tokenizer, probes = tokenizers["chatml"], itertools.count()
    monkeypatch.setattr("rolloutd.inference.discovery.PROBE_TIMEOUT", 0.5)
    monkeypatch.setattr("rolloutd.inference.discovery._PROBE_SECONDS", 0)
    with Forgetful(tokenizer, [encode(tokenizer, "hello<|im_end|>")] * 2, window=500) as engine:
        async with rollout(token_in(engine)) as (session, _):
            await session.complete([user("hi")])  # Its first probe is never answered.
            monkeypatch.setattr("rolloutd.inference.discovery.PROBE_TIMEOUT", 3600)
            await session.complete([user("hi")])  # Nor is the third.
    assert [body["max_tokens"] + len(body["prompt"]) for body in engine.requests] == [500, 500]


async def cause_of(model, messages=None, **options):
    async with rollout(model) as (session, _):
        with pytest.raises(Failure) as caught:
            await session.complete(messages or [user("hi")], **options)
    assert caught.value.code == "model_tokenizer"
    return str(caught.value)


async def test_what_a_template_cannot_do_is_said(tokenizers, tmp_path):
    model = ModelSpec(tokenizers["headers"].name_or_path, callback=True)
    assert "renderer=" in await cause_of(model, tools=TOOLS)
    assert "only text" in await cause_of(model, [user([{"type": "image_url", "image_url": {"url": "data:,"}}])])
    assert "qwen33" in await cause_of(ModelSpec(model.name, callback=True, renderer="qwen33"))
    assert "cannot load" in await cause_of(ModelSpec(str(tmp_path), callback=True))


async def test_a_request_cannot_make_the_worker_run_code(tokenizers, tmp_path):
    folder = shutil.copytree(tokenizers["chatml"].name_or_path, tmp_path / "own")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    await cause_of(ModelSpec(str(folder), callback=True))
    custom = {"name": "custom", "import_path": f"{folder / 'own.py'}:Own"}
    assert "custom" in await cause_of(ModelSpec(tokenizers["chatml"].name_or_path, callback=True, renderer=custom))
    assert not (tmp_path / "ran").exists()
