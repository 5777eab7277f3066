# ruff: noqa: E402
"""The plug-in functions under slime's own rollout code. test_slime.py runs these in .peers/verl."""

import asyncio
import base64
import itertools
import json
import math
import statistics
import sys
from argparse import Namespace
from pathlib import Path
from unittest.mock import MagicMock

import numpy
import pytest
from aiohttp import web

for name in ("sglang", "sglang.srt", "sglang.srt.constants", "sglang.srt.server_args", "sglang.srt.utils"):
    sys.modules[name] = MagicMock()  # slime imports these to start its engines.
sys.modules["pybase64"] = base64  # It comes with SGLang.

from slime.ray.rollout import RolloutManager
from slime.rollout import sglang_rollout
from slime.rollout.data_source import RolloutDataSource
from slime.utils import http_utils
from slime.utils.async_utils import run
from slime.utils.misc import SingletonMeta
from slime.utils.types import Sample

from rolloutd.clients import RolloutdError
from rolloutd.clients import slime as adapter
from tests.clients.tiny import tiny_model
from tests.daemon import Daemon, until
from tests.inference.engines import SGLang, logprob_of, mask_of, routing_of
from tests.inference.families import encode

DEFAULTS = {
    **dict.fromkeys(("dump_details", "rollout_max_prompt_len", "multimodal_keys", "label_key", "tool_key"), None),
    **dict.fromkeys(("rollout_stop", "rollout_stop_token_ids", "sglang_dp_size", "reward_key"), None),
    **dict.fromkeys(("dynamic_sampling_filter_path", "rollout_sample_filter_path", "load_debug_rollout_data"), None),
    **dict.fromkeys(("rollout_all_samples_process_path", "apply_chat_template_kwargs", "custom_rm_path"), None),
    **dict.fromkeys(("apply_chat_template", "rollout_shuffle", "partial_rollout", "group_rm", "ci_test"), False),
    **dict.fromkeys(("use_distributed_post", "rollout_skip_special_tokens", "use_rollout_routing_replay"), False),
    **dict.fromkeys(("rollout_global_dataset", "rewards_normalization", "grpo_std_normalization"), True),
    "input_key": "prompt",
    "metadata_key": "metadata",
    "advantage_estimator": "grpo",
    "rollout_seed": 1,
    "rollout_temperature": 1.0,
    "rollout_top_p": 1.0,
    "rollout_top_k": -1,
    "rollout_max_response_len": 20,
    "rollout_batch_size": 1,
    "over_sampling_batch_size": 1,
    "n_samples_per_prompt": 4,
    "num_layers": 3,
    "sglang_server_concurrency": 64,
    "rollout_num_engines": 1,
    "rollout_max_context_len": 200,
    "moe_router_topk": 2,
    "custom_generate_function_path": "rolloutd.clients.slime.generate",
    "custom_reward_post_process_path": "rolloutd.clients.slime.post_process_rewards",
}


class Router(SGLang):
    """The stand-in for SGLang, with the router's routes for an abort, and the nucleus that slime's patch adds."""

    async def handle(self, request, body):
        if request.path in ("/workers", "/abort_request", "/v1/loads"):
            return web.json_response({"workers": [{"url": self.url.removesuffix("/v1")}]})
        if request.path == "/generate" and "hang" in self.tokenizer.decode(body["input_ids"]):
            await asyncio.Event().wait()
        return await super().handle(request, body)

    def generate(self, body):
        reply = super().generate(body)
        if "custom_params" in body["sampling_params"]:
            masks = list(map(mask_of, reply["output_ids"]))
            arrays = {"ids": [*itertools.chain(*masks)], "offsets": [0, *itertools.accumulate(map(len, masks))]}
            for name, values in arrays.items():
                reply["meta_info"][f"top_p_token_{name}"] = base64.b64encode(numpy.array(values, "<i4")).decode()
        return reply


@pytest.fixture(scope="module")
def daemon():
    envs = (Path(__file__).with_name(f"{name}.py") for name in ("drill", "duel", "ranked"))
    with Daemon(*envs, "--workers", "1:1") as running:
        yield running
        run(adapter._daemon(running.address, None).client.close())


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def router(tokenizer):
    with Router(tokenizer, itertools.repeat(encode(tokenizer, "h", "ello<|im_end|>"))) as running:
        running.routing = routing_of
        yield running


@pytest.fixture
def make_args(daemon, router, tokenizer, tmp_path):
    def make_args(env, *tasks, **changes):
        rows = (json.dumps({"prompt": "-", "metadata": {"task": task}}) for task in tasks)
        (file := tmp_path / "tasks.jsonl").write_text("\n".join(rows))
        args = Namespace(**DEFAULTS | changes, hf_checkpoint=tokenizer.name_or_path, prompt_data=str(file))
        args.sglang_router_ip, args.sglang_router_port = router.url.removeprefix("http://")[:-3].split(":")
        args.rolloutd = {"address": daemon.address, "options": {"env": env}}
        SingletonMeta._instances.clear()
        http_utils.init_http_client(args)
        return args

    return make_args


def train_data(args):
    """What slime's RolloutManager would send to its trainers."""
    manager = object.__new__(RolloutManager.__ray_actor_class__)
    manager.args, manager.data_source = args, RolloutDataSource(args)
    manager.generate_rollout, manager.custom_convert_samples_to_train_data_func = sglang_rollout.generate_rollout, None
    manager.custom_reward_post_process_func = adapter.post_process_rewards
    return manager._convert_samples_to_train_data(manager._get_rollout_data(0)[0])


def test_turns_reach_slime_with_their_routing_and_nucleus(make_args, router):
    task = {"prompt": "go", "turns": 3, "rewards": [4, 5, 9, -1]}
    data = train_data(make_args("drill", task, use_rollout_routing_replay=True, rollout_top_p=0.9))
    scored = [index for index, mask in enumerate(data["loss_masks"]) if any(mask)]
    assert (len(data["tokens"]), len(scored), statistics.fmean(data["raw_reward"])) == (4, 3, 6)
    spread = statistics.stdev([4, 5, 9])
    assert sorted(data["rewards"]) == pytest.approx([-2 / spread, -1 / spread, 0, 3 / spread], abs=1e-5)
    for index in scored:
        tokens, mask = data["tokens"][index], data["loss_masks"][index]
        assert tokens in [prompt + ids for prompt, ids in router.sampled]
        response = list(zip(tokens[-len(mask) :], mask, strict=True))
        assert sum(mask) == 3 * len(router.sampled[0][1])
        assert data["rollout_log_probs"][index] == [logprob_of(token) * bit for token, bit in response]
        assert data["rollout_routed_experts"][index].tolist() == routing_of(tokens[:-1]).tolist()
        ids, offsets = (data[f"rollout_top_p_token_{name}"][index].tolist() for name in ("ids", "offsets"))
        assert [ids[a:b] for a, b in itertools.pairwise(offsets)] == [mask_of(token) * bit for token, bit in response]


def test_players_are_compared_seat_by_seat(make_args, tokenizer):
    data = train_data(make_args("duel", {"prompt": "go", "stakes": [1, 2, 6, -1]}, grpo_std_normalization=False))
    rows = zip(map(tokenizer.decode, data["tokens"]), data["raw_reward"], data["rewards"], strict=True)
    seen = sorted(("first:" in text, reward, advantage) for text, reward, advantage in rows if "assistant" in text)
    assert seen == [(False, -6, -3), (False, -2, 1), (False, -1, 2), (True, 1, -2), (True, 2, -1), (True, 6, 3)]
    assert len(set(data["rollout_ids"])) == 4


def test_each_prompt_has_its_own_baseline_whatever_its_number_of_rows(make_args):
    tasks = [{"prompt": "go", "turns": n, "fresh": True, "rewards": [n, n + 2]} for n in (1, 2)]
    sizes = {"rollout_batch_size": 2, "over_sampling_batch_size": 2, "sglang_server_concurrency": 1}
    data = train_data(make_args("drill", *tasks, grpo_std_normalization=False, **sizes))
    assert sorted(zip(data["raw_reward"], data["rewards"], strict=True)) == sorted(
        [(1, -1), (3, 1)] * 2 + [(2, -1), (4, 1)] * 4
    )


def test_a_group_is_scored_together(make_args):
    assert train_data(make_args("ranked", 0, sglang_server_concurrency=2))["raw_reward"] == [0, 1, 2, 3]


def test_the_filter_drops_a_level_group_and_surplus_rollouts_are_cancelled(make_args, daemon):
    tasks = {"prompt": "go", "rewards": [7]}, {"prompt": "hang"}, {"prompt": "go", "turns": 3, "rewards": [1, 2]}
    args = make_args("drill", *tasks, over_sampling_batch_size=3)
    args.dynamic_sampling_filter_path = "rolloutd.clients.slime.has_signal"
    assert set(train_data(args)["raw_reward"]) == {1, 2}
    until(lambda: daemon.status()["running"] == 0)


def test_a_full_window_is_scored_as_truncated(make_args):
    data = train_data(make_args("drill", {"prompt": "go", "turns": 9}, rollout_max_context_len=50))
    assert data["truncated"] == [1] * 4 and max(map(len, data["tokens"])) <= 50 and all(map(any, data["loss_masks"]))


@pytest.mark.parametrize("reward", [3, -1])
def test_an_evaluated_rollout_is_one_sample(make_args, reward):
    args = make_args("drill", 0)
    sample = Sample(index=0, metadata={"task": {"prompt": "go", "turns": 2, "fresh": True, "rewards": [reward]}})
    params = sglang_rollout.GenerateState(args).sampling_params
    result = run(sglang_rollout.generate_and_rm(args, sample, params, evaluation=True))
    assert result.reward == 3 if reward == 3 else math.isnan(result.reward)


@pytest.mark.parametrize(
    ("task", "changes", "words"),
    [
        (0, {"custom_reward_post_process_path": None}, "Add --custom-reward-post-process-path rolloutd.clients.slime"),
        (0, {"partial_rollout": True, "mask_offpolicy_in_partial_rollout": False}, "--partial-rollout"),
        (None, {}, "needs .metadata"),
    ],
)
def test_misuse_names_the_fix(make_args, task, changes, words):
    with pytest.raises(RolloutdError, match=words):
        train_data(make_args("drill", task, **changes))
