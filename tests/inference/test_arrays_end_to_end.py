"""Arrays from a generate function, and from an engine across a worker's death, through a daemon."""

import os
import signal

import numpy
import pytest

from rolloutd.clients import Client, Model
from rolloutd.clients.batches.batch import Batch
from rolloutd.protocol.errors import SetupError
from tests.clients.peers import run_cases
from tests.daemon import Daemon
from tests.inference.engines import VLLM, mask_of, routing_of
from tests.inference.families import encode
from tests.inference.test_arrays import MASKS, assert_masks, assert_routing, moe
from tests.shared_data import ROOT

TASK = {"prompt": "go", "turns": 3}


@pytest.fixture(scope="module")
def daemon():
    with Daemon(ROOT / "tests/clients/drill.py", "--workers", "1:1") as running:
        yield running


@pytest.fixture
def play(daemon, tokenizers):
    ids = encode(tokenizers["chatml"], "h", "ello<|im_end|>")

    def play(arrays_of, **options):
        def generate(prompts, sampling):
            return [(ids, [-1.0] * len(ids), None, arrays_of(prompt, ids)) for prompt in prompts]

        with Client(daemon.address) as client:
            return client.run_rollout(
                TASK, model=Model(tokenizers["chatml"].name_or_path, generate=generate), **options
            )

    return play


@pytest.mark.parametrize("packed", [False, True])
def test_a_batch_has_the_arrays_of_its_rows(daemon, tokenizers, packed):
    ids = encode(tokenizers["chatml"], "h", "ello<|im_end|>")

    def generate(prompts, sampling):
        masks = list(map(mask_of, ids))
        beside = [{"routed_experts": routing_of(prompt + ids), "sampling_mask": masks} for prompt in prompts]
        return [(ids, [-1.0] * len(ids), None, arrays) for arrays in beside]

    model = Model(tokenizers["chatml"].name_or_path, generate=generate)
    with Client(daemon.address) as client:
        tasks = [TASK, TASK | {"turns": 1}]
        [batch] = client.batches(groups=2, n=2, model=model, tasks=tasks, epochs=1, need_signal=False)
    arrays = batch.arrays(packed=packed)
    real = slice(None) if packed else arrays["attention_mask"] == 1
    assert len(set(arrays["lengths"])) == 2
    rows = numpy.split(arrays["token_ids"][real], arrays["lengths"].cumsum()[:-1])
    routing = numpy.concatenate([routing_of(row.tolist()) for row in rows])
    assert arrays["routed_experts"][real].tolist() == routing.tolist()
    masks = [mask_of(token) for token in arrays["token_ids"][arrays["mask"]].tolist()]
    assert arrays["sampling_mask_counts"][arrays["mask"]].tolist() == list(map(len, masks))
    assert not arrays["sampling_mask_counts"][~arrays["mask"]].any()
    assert arrays["sampling_mask"].tolist() == [token for mask in masks for token in mask]


@pytest.mark.parametrize(("names", "words"), [(["mask"] * 2, "its own 'mask'"), (["a", "b"], "missing in some")])
def test_arrays_that_do_not_fit_a_batch_are_refused(play, names, words):
    group = [play(lambda prompt, ids, name=name: {name: numpy.array(ids)}) for name in names]
    with pytest.raises(SetupError, match=words):
        Batch([group], {}, {}).arrays()


def test_a_functions_arrays_are_aligned_to_the_row(play):
    def arrays_of(prompt, ids):
        return {
            "routed_experts": routing_of((prompt + ids)[:-1]).astype("i8"),
            "sampling_mask": list(map(mask_of, ids)),
            "value": numpy.array(ids, "f2") / 2,
            "echo": numpy.array(prompt + ids, ">i4"),
            "pairs": numpy.repeat(ids, 4).reshape(-1, 2),
            "pairs_counts": [2] * len(ids),
            "absent": None,
        }

    trace = play(arrays_of)
    assert_routing(trace)
    assert_masks(trace)
    (row,) = trace.sequences(arrays=True)
    assert (row.arrays["routed_experts"].dtype, row.arrays["value"].dtype) == ("i8", "f2")
    assert row.arrays["value"].tolist() == (row.token_ids * row.mask / 2).tolist()
    assert row.arrays["echo"].tolist() == row.token_ids.tolist()
    assert row.arrays["pairs"][::2, 0].tolist() == row.token_ids[row.mask == 1].tolist()
    assert row.arrays["pairs_counts"].tolist() == (2 * row.mask).tolist()


@pytest.mark.parametrize(
    ("arrays", "code", "words"),
    [
        ({"value": [1.0] * 5}, "model_tokens", "the array value covers positions"),
        ({"routed_experts": [[[1]]] * 5}, "model_tokens", "the array routed_experts covers positions 0 to 5"),
        ({"top": [1, 2], "top_counts": [1] * 4}, "model_tokens", "do not make whole entries"),
        ({"value": ["a"]}, "model_callback", "must hold numbers"),
        ([1], "model_callback", "must be a dict of arrays"),
        ({}, "model_tokens", "gives it in its result's fourth item"),
    ],
)
def test_a_bad_array_fails_the_rollout_with_the_cause(play, arrays, code, words):
    trace = play(lambda prompt, ids: arrays, sampling={"return_routed_experts": not arrays})
    assert (trace.reward, trace.error.code) == (None, code)
    assert words in trace.error.cause


def test_arrays_survive_a_workers_death(daemon, tokenizers):
    hello = encode(tokenizers["chatml"], "hello<|im_end|>")
    (pid,) = (worker["pid"] for worker in daemon.status()["workers"])
    with moe(VLLM, tokenizers["chatml"], [hello, [hello[0], None], hello[1:], hello, hello], True) as engine:
        engine.tamper = lambda reply: len(engine.sampled) == 4 and os.kill(pid, signal.SIGKILL)
        model = Model("policy", engine.url, tokenizer=tokenizers["chatml"].name_or_path, engine="vllm-native")
        with Client(daemon.address) as client:
            trace = client.run_rollout(TASK, model=model, sampling=MASKS)
    assert (trace.error, trace.attempts, trace.usage.replayed_tokens) == (None, 2, 2 * len(hello))
    assert_routing(trace)
    assert_masks(trace)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_tiny_moes_routing():
    run_cases("trl", cases="moe")
