"""The adapter under TRL's own AsyncGRPOTrainer, with its rollout process. test_trl.py runs these in .peers/trl."""

import itertools
import statistics
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from aiohttp import web
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import AsyncGRPOConfig
from trl.trainer import async_grpo_trainer

from rolloutd.clients.trl_async import RolloutdAsyncGRPOTrainer
from tests.clients.tiny import WINDOW, tiny_model
from tests.daemon import Daemon
from tests.inference.engines import VLLM


@pytest.fixture(scope="module")
def daemon():
    envs = (Path(__file__).with_name(f"{name}.py") for name in ("drill", "duel", "ranked"))
    with Daemon(*envs, "--workers", "1:1") as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


class Engine(VLLM):
    """The stand-in for vLLM, which here samples from the tiny model, and has the routes that TRL asks at its start."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, [], WINDOW)
        self.model = AutoModelForCausalLM.from_pretrained(tokenizer.name_or_path)

    async def handle(self, request, body):
        config = {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}}
        about = {"vllm_config": config, "version": "0.35.0", "paths": list(self.routes())}
        if request.path in ("/health", "/metrics", "/version", "/server_info", "/openapi.json"):
            return web.json_response(about)
        return await super().handle(request, body)

    @torch.no_grad()
    def steps(self, prompt, settings):
        """Each token, with the logprobs of all that could have been drawn, the likeliest first."""
        ids, steps = [*prompt], []
        for _ in range(self.fit(prompt, settings["max_tokens"])):
            logits = self.model(torch.tensor([ids])).logits[0, -1]
            values, tokens = logits.topk(settings["top_k"] or len(logits))
            ids.append(tokens[values.softmax(0).multinomial(1)].item())
            steps.append((ids[-1], dict(zip(tokens.tolist(), values.log_softmax(0).tolist(), strict=True))))
            if ids[-1] in settings["stop_token_ids"]:
                break
        choice = {"token_ids": ids[len(prompt) :]}
        return steps, choice | {"finish_reason": "stop" if ids[-1] in settings["stop_token_ids"] else "length"}

    def completions(self, body):
        steps, choice = self.steps(body["prompt"], body)
        tops = [{f"token_id:{each}": of[each] for each in [token, *of][: body["logprobs"] + 1]} for token, of in steps]
        logprobs = {"token_logprobs": [of[token] for token, of in steps], "top_logprobs": tops}
        return {"choices": [choice | {"logprobs": logprobs}]}

    def generate(self, body):
        steps, choice = self.steps(body["token_ids"], body["sampling_params"])
        content = [
            {"logprob": of[token], "top_logprobs": [{"token_id": each, "logprob": of[each]} for each in of]}
            for token, of in steps
        ]
        return {"choices": [choice | {"logprobs": {"content": content}, "sampling_mask": [[*of] for _, of in steps]}]}


def varlen_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """A stand-in for FlashAttention, whose causal mask is aligned to the last key."""
    parts = []
    for asked, seen in zip(*(itertools.pairwise(each.tolist()) for each in (cu_seqlens_q, cu_seqlens_k)), strict=True):
        q, k, v = (each[slice(*span)].transpose(0, 1) for each, span in ((query, asked), (key, seen), (value, seen)))
        mask = torch.ones(q.size(1), k.size(1), dtype=torch.bool).tril(k.size(1) - q.size(1))
        parts.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=softmax_scale))
    return torch.cat(parts, dim=1).transpose(0, 1)


@pytest.fixture
def make(daemon, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(async_grpo_trainer, "WeightTransferClient", MagicMock())  # It needs vLLM and NCCL.
    monkeypatch.setattr(async_grpo_trainer, "get_peak_flops_per_device", lambda *_: None)  # It asks CUDA.
    kernels = SimpleNamespace(flash_attn_varlen_func=varlen_attention)
    monkeypatch.setattr(async_grpo_trainer, "_flash_attn", lambda: kernels)

    @contextmanager
    def make(env, task=None, reward_funcs=None, sampling=None, **config):
        with Engine(tokenizer) as engine:
            config = {"num_generations": 4, "max_concurrent_rollouts": 4, "max_completion_length": 5} | config
            config |= {"vllm_server_base_url": engine.url.removesuffix("/v1"), "use_cpu": True, "bf16": False}
            trainer = RolloutdAsyncGRPOTrainer(
                tokenizer.name_or_path,
                args=AsyncGRPOConfig(tmp_path, max_steps=2, save_strategy="no", report_to="none", **config),
                address=daemon.address,
                options={"env": env, "sampling": sampling},
                train_dataset=task and Dataset.from_dict({"prompt": [task] * 8}),
                reward_funcs=reward_funcs,
            )
            yield trainer, engine

    return make


def first_group(trainer, rows):
    """What the rollout process hands to the trainer."""
    trainer.rollout_worker.start()
    try:
        samples = [trainer.rollout_queue.get(timeout=120)]
        samples += [trainer.rollout_queue.get(timeout=120) for _ in range(rows)]
    finally:
        trainer.rollout_worker.stop()
    assert [sample.group_id == samples[0].group_id for sample in samples] == [True] * rows + [False]
    return samples[:-1]


@pytest.mark.parametrize(("task", "top_k"), [(None, 0), ({"prompt": "go", "turns": 3}, 6)])
def test_it_trains_and_its_own_logprobs_are_the_recorded_ones(make, task, top_k):
    with make("drill", task, top_k=top_k, log_completions=True) as (trainer, engine):
        before = trainer.model.lm_head.weight.clone()
        trainer.train()
    assert not torch.equal(before, trainer.model.lm_head.weight)
    step = trainer.state.log_history[0]
    assert step["sampling/sampling_logp_difference/max"] < 1e-3  # With top_k, only if each token has its own mask.
    assert step["rolloutd/failed"] == 0 and step["rolloutd/rewards/score"] > 0
    assert set(engine.paths) >= {"/inference/v1/generate" if top_k else "/v1/completions"}


def half(completions, **_):
    return [0.5] * len(completions)


def test_players_are_compared_seat_by_seat_and_a_failure_stays_out(make, tokenizer):
    with make("duel", {"prompt": "go", "stakes": [1, 2, 6, -1]}, half, max_concurrent_rollouts=1) as (trainer, _):
        samples = first_group(trainer, rows=6)
    seen = {"first": [], "second": []}
    for sample in samples:
        seat = "first" if "first: open" in tokenizer.decode(sample.input_ids) else "second"
        seen[seat].append((sample.metrics["reward_trained"], sample.advantage))
        trained = sample.completion_mask.astype(bool)
        assert ((sample.sampler_ids >= 0).sum(axis=1) >= 8).tolist() == trained.tolist()
        assert sample.sampler_ids[trained, 0].tolist() == sample.input_ids[trained].tolist()
    for seat, sign in (("first", 1), ("second", -1)):
        spread = statistics.pstdev([1, 2, 6])
        expected = [(sign * stake + 0.5, pytest.approx(sign * (stake - 3) / spread)) for stake in (1, 2, 6)]
        assert sorted(seen[seat], key=lambda each: sign * each[0]) == expected


def test_a_group_is_scored_together_and_a_full_window_is_scored(make):
    with make("ranked", max_concurrent_rollouts=2) as (trainer, _):
        assert sorted(sample.metrics["reward_trained"] for sample in first_group(trainer, rows=4)) == [0, 1, 2, 3]
    task = {"prompt": "z" * (WINDOW - 18), "turns": 3, "rewards": [1, 2]}
    with make("drill", task, sampling={"stop": ["never"]}) as (trainer, engine):
        assert all(len(sample.input_ids) <= WINDOW for sample in first_group(trainer, rows=4))
    bodies = [body for body in engine.requests if body and "prompt" in body]
    assert any(len(body["prompt"]) >= WINDOW for body in bodies) and bodies[0]["stop"] == ["never"]
