"""Arrays beside the tokens stay aligned: on every route, across turns, aborts and replays."""

import base64
import itertools
import subprocess
import sys

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from rolloutd.inference.completion import Sampled
from rolloutd.inference.tokens import sampling
from rolloutd.inference.tokens.rows import Earlier, Rows
from rolloutd.protocol.arrays import TokenArray
from rolloutd.protocol.codec import from_json, pack, to_json, unpack
from rolloutd.protocol.errors import Failure
from rolloutd.protocol.tokens import expand_rows, pack_ids, unpack_ids
from rolloutd.protocol.trace import Trace
from tests.inference.engines import VLLM, SGLang, logprob_of, mask_of, routing_of
from tests.inference.families import encode
from tests.inference.sessions import rollout, user
from tests.inference.test_engines import TOKEN_ROUTES, model_on
from tests.inference.test_tokens import assert_exact, converse

ROUTING = {"return_routed_experts": True}
MASKS = {"return_sampling_mask": True, "top_k": 20, "top_p": 0.9}
ROUTES = [*TOKEN_ROUTES, (VLLM, "chat ids"), (SGLang, "chat ids")]
NATIVE_ROUTES = [(VLLM, "vllm-native"), (SGLang, "sglang-native")]


@pytest.fixture
def tokenizer(tokenizers):
    return tokenizers["chatml"]


@pytest.fixture
def hello(tokenizer):
    return encode(tokenizer, "hello world<|im_end|>")


def moe(kind, tokenizer, script, masks=False, **options):
    engine = kind(tokenizer, script, **options)
    engine.routing, engine.masks = routing_of, masks
    return engine


def routing_in(row):
    return row.arrays["routed_experts"].reshape(len(row.token_ids), 3, 2).tolist()  # SGLang's entries are flat.


def assert_routing(trace):
    assert trace.token_rows
    for row in trace.sequences():
        expected = routing_of(row.token_ids[:-1]).tolist()
        assert routing_in(row) == [*expected, expected[-1]]


def assert_masks(trace):
    assert trace.token_rows
    for row in trace.sequences():
        masks = [mask_of(token) if sampled else [] for token, sampled in zip(row.token_ids, row.mask, strict=True)]
        assert row.arrays["sampling_mask_counts"].tolist() == list(map(len, masks))
        assert row.arrays["sampling_mask"].tolist() == list(itertools.chain(*masks))


@pytest.mark.parametrize(("kind", "route"), ROUTES)
async def test_routing_is_stitched_across_turns_and_each_position_travels_once(tokenizer, hello, kind, route):
    logged = []
    log = {"logs_calls": True, "on_call": lambda member, entry, version: logged.append(unpack(entry)[-1])}
    with moe(kind, tokenizer, [hello] * 3) as engine:
        async with rollout(model_on(engine, route), sampling=ROUTING, **log) as (session, trace):
            await converse(session, 3)
            session.close()
    assert_exact(trace, engine.sampled)
    assert_routing(from_json(to_json(trace), Trace))
    (row,) = trace.sequences()
    assert row.arrays["routed_experts"].shape[1:] == ((3, 2) if kind is VLLM else (6,))
    size = (len(row.token_ids) - 1) * 6  # One byte for each expert, also of SGLang's 32-bit ones.
    assert sum(len(piece.data) for piece in trace.token_rows[0].arrays["routed_experts"]) == size
    assert sum(len(piece["data"]) for arrays in logged for piece in arrays["routed_experts"]) == size
    if route != "chat ids":
        assert sum(engine.routings_sent) == len(row.token_ids) - 1


async def test_routing_is_kept_unasked_also_in_prime_rls_form(tokenizer, hello):
    def as_prime_rl_sends(reply):
        start = engine.requests[-1]["sampling_params"].get("routed_experts_prompt_start", 0)
        routing = routing_of([*itertools.chain(*engine.sampled[-1])][:-1])[start:].astype("<u2")
        sent = {"data": base64.b64encode(routing).decode(), "shape": routing.shape, "start": start, "dtype": "uint16"}
        reply["choices"][0]["routed_experts"] = sent

    with VLLM(tokenizer, [hello] * 2, tamper=as_prime_rl_sends) as engine:
        async with rollout(model_on(engine, "vllm-native")) as (session, trace):
            await converse(session, 2)
    assert_routing(trace)


@pytest.mark.parametrize(("kind", "route"), [*NATIVE_ROUTES, (SGLang, "chat ids")])
async def test_masks_come_with_their_own_logprobs_and_no_warning(tokenizer, hello, kind, route):
    sampling._log_once.cache_clear()
    asked = MASKS | ROUTING if kind is SGLang else {"top_k": 20, "top_p": 0.9, "temperature": 0.7}
    with moe(kind, tokenizer, [hello] * 3, masks=True) as engine, capture_logs() as logs:
        async with rollout(model_on(engine, route), sampling=asked) as (session, trace):
            await converse(session, 2)
            assert not logs
            await session.complete([user("a title")], trained=False)
    assert_masks(trace)
    assert_routing(trace)
    (row,) = trace.sequences()
    assert row.logprobs[-1] == logprob_of(hello[-1]) / (2 if kind is SGLang else 1)
    assert not engine.requests[-1].keys() & {*ROUTING, "return_sampling_mask"}


@pytest.mark.parametrize(
    ("kind", "route", "asked", "fix"),
    [(*route, ROUTING, "--enable-return-routed-experts") for route in ROUTES]
    + [(*route, MASKS, "sglang-native") for route in [(VLLM, "vllm"), (VLLM, "chat ids"), (SGLang, "sglang")]],
)
async def test_an_array_that_is_asked_for_and_missing_names_the_fix(tokenizer, hello, kind, route, asked, fix):
    with kind(tokenizer, [hello]) as engine:
        async with rollout(model_on(engine, route), sampling=asked) as (session, _):
            with pytest.raises(Failure, match=fix) as caught:
                await converse(session, 1)
    assert caught.value.code == "model_tokens"


@pytest.mark.parametrize(("kind", "route"), NATIVE_ROUTES)
async def test_aborted_parts_keep_the_routing_of_the_weights_that_sampled_them(tokenizer, hello, kind, route):
    parts = [[*encode(tokenizer, "a", "b"), None], [None], [*encode(tokenizer, "c"), None], hello]
    with moe(kind, tokenizer, [hello, *parts], masks=True) as engine:
        engine.routing = lambda ids: routing_of(ids, weights=len(engine.sampled))
        async with rollout(model_on(engine, route), sampling=MASKS | ROUTING) as (session, trace):
            await converse(session, 2)
    expected = []
    for weights, (prompt, ids) in enumerate(engine.sampled, 1):
        expected += routing_of([*prompt, *ids][:-1], weights)[len(expected) :].tolist() if ids else []
    assert (trace.completion, trace.usage.discarded_tokens) == ("abchello world", 0)
    assert routing_in(trace.sequences()[0])[:-1] == expected
    assert_masks(trace)


async def test_a_cut_at_a_stop_string_cuts_the_arrays(tokenizer, hello):
    script = [[*encode(tokenizer, "a", "E"), None], encode(tokenizer, "N", "D", "x", "y", "<|im_end|>"), hello]
    with moe(VLLM, tokenizer, script, masks=True) as engine:
        async with rollout(model_on(engine, "vllm-native"), sampling=MASKS | {"stop": "END"}) as (session, trace):
            await converse(session, 2)
    assert trace.usage.discarded_tokens == 3
    assert_routing(trace)
    assert_masks(trace)


async def test_rows_that_break_share_their_routing(tokenizer):
    thought = encode(tokenizer, "<think>hm</think>hello<|im_end|>")  # The template drops it at the next question.
    with moe(VLLM, tokenizer, itertools.repeat(thought), masks=True) as engine:
        async with rollout(model_on(engine, "vllm-native"), sampling=MASKS) as (session, trace):
            await converse(session, 6)
    assert trace.token_breaks == 5
    assert_routing(trace)
    assert_masks(trace)
    for row in trace.token_rows:
        assert sum(len(piece.data) for piece in row.arrays["routed_experts"]) == 6 * (len(row.mask) - 1)


@pytest.mark.parametrize(("kind", "route"), NATIVE_ROUTES)
@pytest.mark.parametrize("lost", [None, 0])
async def test_a_rerun_replays_arrays_and_samples_anew_rather_than_leave_a_gap(tokenizer, hello, kind, route, lost):
    entries, asked = [], MASKS | ROUTING
    log = {"logs_calls": True, "on_call": lambda member, entry, version: entries.append(entry)}
    with moe(kind, tokenizer, [hello, hello, [*hello[:1], None], hello[1:]], masks=True) as engine:
        async with rollout(model_on(engine, route), sampling=asked, **log) as (session, first):
            messages = await converse(session, 3)
        engine.script, saved = iter([hello[1:]] if lost is None else [hello]), {0: entries[:3]}
        async with rollout(model_on(engine, route), sampling=asked, saved_calls=saved) as (session, again):
            # Without the first turn, the second's saved arrays have nothing to go on from.
            await (converse(session, 3) if lost is None else session.complete(messages[:3]))
    assert_routing(again)
    assert_masks(again)
    if lost is None:
        assert (again.sequences(), again.usage.replayed_tokens) == (first.sequences(), 2 * len(hello) + 1)
    else:
        assert again.usage.replayed_tokens == 0


@pytest.mark.parametrize(("kind", "route"), NATIVE_ROUTES)
@pytest.mark.parametrize("turn", [1, 2])
@pytest.mark.parametrize(
    "spoil", [lambda routing: routing[:-1], lambda routing: numpy.concatenate([routing, routing[:2]])]
)
async def test_routing_of_a_wrong_length_is_an_error(tokenizer, hello, kind, route, turn, spoil):
    with moe(kind, tokenizer, [hello] * 2) as engine:
        engine.routing = lambda ids: spoil(routing_of(ids)) if len(engine.sampled) == turn else routing_of(ids)
        async with rollout(model_on(engine, route), sampling=ROUTING) as (session, _):
            with pytest.raises(Failure, match="the array routed_experts") as caught:
                await converse(session, turn)
    assert caught.value.code == "model_tokens"


@pytest.mark.parametrize(
    ("turn", "change", "words"),
    [
        (1, {"routed_experts": None}, "not with others"),
        (2, {"routed_experts": None}, "not with others"),
        (2, {"sampling_mask": None}, "not with others"),
        (2, {"sampling_mask": [[1]]}, "should cover"),
        (2, {"sampling_mask": [None] * 3}, "not a list of ids"),
        (1, {"routed_experts": {"data": "AAAA"}}, "cannot be read"),
    ],
)
async def test_an_array_that_fails_in_one_turn_is_an_error(tokenizer, hello, turn, change, words):
    with moe(VLLM, tokenizer, [hello] * 2, masks=True) as engine:
        engine.tamper = lambda reply: reply["choices"][0].update(change if len(engine.sampled) == turn else {})
        async with rollout(model_on(engine, "vllm-native"), sampling={"top_k": 5}) as (session, _):
            with pytest.raises(Failure, match=words):
                await converse(session, 2)
    assert session.failure.code == "model_tokens"


few_ids = st.lists(st.integers(0, 1), min_size=1, max_size=3)


@settings(max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3), few_ids, few_ids | st.just([])), max_size=8))
def test_any_tree_of_turns_gives_each_row_its_own_routing(calls):
    rows, spans = Rows(), []
    for parent, dropped, context, ids in calls:
        earlier = Earlier(0, {}, *rows.read(spans[parent])) if parent < len(spans) else None
        before = unpack_ids(earlier.prompt_ids + earlier.token_ids) if earlier else []
        prompt = before[: max(len(before) - dropped, 0)] + context
        start = earlier.covered(pack_ids(prompt)) if earlier else 0
        piece = TokenArray("|u1", (3, 2), routing_of((prompt + ids)[:-1])[start:].tobytes(), start, covers_prompt=True)
        turn = Sampled(pack_ids(prompt), pack_ids(ids), bytes(4 * len(ids)), {"routed_experts": [piece]} if ids else {})
        rows.check(turn)
        spans.append(rows.add(turn, []))
    for row in expand_rows(rows.packed(), arrays=False):
        if 1 in row.mask:
            last = len(row.mask) - 1 - row.mask[::-1].index(1)
            assert routing_in(row)[:last] == routing_of(row.token_ids[:last]).tolist()


async def test_rows_without_arrays_carry_nothing_and_need_no_numpy(tokenizer, hello):
    with VLLM(tokenizer, [hello] * 2) as engine:
        async with rollout(model_on(engine, "vllm")) as (session, trace):
            await converse(session, 2)
    assert b"arrays" not in pack(trace) and "routed" not in str(engine.requests)
    code = "import sys; from rolloutd.clients import Trace; from rolloutd.protocol.codec import unpack\n"
    code += "(row,) = unpack(sys.stdin.buffer.read(), Trace).sequences(); print(row.arrays, 'numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], input=pack(trace)) == b"{} False\n"
