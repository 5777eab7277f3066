"""The adapter under TRL's own GRPOTrainer. test_trl.py runs these in .peers/trl."""

import asyncio
import statistics
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from rolloutd.clients import BadRequest, Model, RolloutdError
from rolloutd.clients.trl import Rollouts
from rolloutd.clients.trl_policy import TrainerPolicy
from tests.clients.tiny import WINDOW, tiny_model
from tests.daemon import Daemon
from tests.inference.engines import VLLM, logprob_of
from tests.inference.families import encode


@pytest.fixture(scope="module")
def daemon():
    with Daemon(Path(__file__).with_name("drill.py"), "guess", "--workers", "1:1") as running:
        yield running


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def make(daemon, tokenizer, tmp_path):
    def make(tasks=None, rollouts=None, **config):
        rollouts = Rollouts(daemon.address, **{"env": "drill"} | (rollouts or {}))
        dataset = Dataset.from_dict({"prompt": tasks}) if tasks else rollouts.dataset()
        config = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 6} | config
        config = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "report_to": "none"} | config
        return GRPOTrainer(
            tokenizer.name_or_path,
            args=GRPOConfig(tmp_path, use_cpu=True, bf16=False, **config),
            train_dataset=dataset,
            eval_dataset=dataset,
            rollout_func=rollouts.rollout_func,
            reward_funcs=rollouts.reward_func,
        )

    return make


def batch_of(trainer, task, rows=4):
    """What TRL would take a step on."""
    trainer.model.train()
    return trainer._generate_and_score_completions([{"prompt": task} for _ in range(rows)])


def assert_logprobs_are_the_models(trainer, batch):
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    attended = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
    with torch.no_grad():
        logprobs = trainer._get_per_token_logps_and_entropies(trainer.model, ids, attended, batch["tool_mask"].size(1))
    trained = (batch["tool_mask"] * batch["completion_mask"]).bool()
    assert trained.any(dim=1).all()
    torch.testing.assert_close(batch["sampling_per_token_logps"][trained], logprobs[0][trained], atol=1e-3, rtol=0)


def test_it_trains_and_evaluates_on_the_environments_tasks(make):
    trainer = make(max_steps=2, learning_rate=0.01, log_completions=True, num_generations_eval=2)
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    assert list(trainer.train_dataset["prompt"]) == [0, 1, 2, 3]
    assert not torch.equal(before, trainer.model.lm_head.weight)
    for step in trainer.state.log_history[:2]:
        assert step["reward"] == step["rolloutd/rewards/score"] > 0
        assert (step["rolloutd/failed"], step["rolloutd/untrained_tokens"]) == (0, 0)
    assert trainer.evaluate()["eval_reward"] > 0


def test_turns_make_one_row_whose_logprobs_trl_reproduces(make, tokenizer):
    trainer = make(temperature=0.7)
    trainer.model.train()
    tasks = [{"prompt": "hello", "turns": 3}] * 4 + [{"prompt": "a longer prompt, so that the others are padded"}] * 4
    batch = trainer._generate_and_score_completions([{"prompt": task} for task in tasks])
    assert_logprobs_are_the_models(trainer, batch)
    between = tokenizer.decode(batch["completion_ids"][0][batch["tool_mask"][0] == 0])
    assert "turn 1" in between and "turn 2" in between


def test_a_failed_rollout_stays_out_of_the_baseline_and_the_loss(make):
    trainer = make()
    batch = batch_of(trainer, {"prompt": "hello", "rewards": [4, 5, 9, -1]})
    rewards = list(trainer._logs["rewards"]["reward_func"])
    (failed,) = [row for row, reward in enumerate(rewards) if reward not in (4, 5, 9)]
    spread = statistics.stdev([4, 5, 9])
    expected = [0 if row == failed else (reward - 6) / spread for row, reward in enumerate(rewards)]
    assert batch["advantages"].tolist() == pytest.approx(expected, abs=1e-3)
    assert (batch["tool_mask"] * batch["completion_mask"])[failed].sum() == 0
    assert trainer._metrics["train"]["rolloutd/failed"] == [0.25]


def test_training_survives_failed_batches_until_the_third_in_a_row(make):
    trainer = make([{"prompt": "hello", "rewards": [-1]}], max_steps=5)
    before = trainer.model.lm_head.weight.clone()
    with pytest.raises(RolloutdError, match=r"last 3 batches failed.*dealt a failure"):
        trainer.train()
    assert trainer.state.global_step == 2
    assert torch.equal(before, trainer.model.lm_head.weight)


def test_of_several_sequences_the_last_is_trained_and_the_rest_counted(make, tokenizer):
    trainer = make(max_completion_length=1)
    batch = batch_of(trainer, {"prompt": "hello", "turns": 3, "fresh": True})
    assert all("turn 2" in text for text in tokenizer.batch_decode(batch["prompt_ids"]))
    assert trainer._metrics["train"]["rolloutd/untrained_tokens"] == [2]
    assert_logprobs_are_the_models(trainer, batch)


def test_an_engine_by_url_and_a_group_reward(make, tokenizer):
    def guess(number):
        call = f'<tool_call>\n{{"name": "guess", "arguments": {{"number": {number}}}}}\n</tool_call><|im_end|>'
        return encode(tokenizer, call)

    class Engine(VLLM):
        """In each pair of rollouts, one is right at once and the other at its second guess."""

        def sample(self, prompt, max_tokens):
            text = tokenizer.decode(prompt)
            self.script = iter([done if "\ncorrect" in text else guess(7) if "\nhigher" in text else next(firsts)])
            return super().sample(prompt, max_tokens)

    done, firsts = encode(tokenizer, "h", "ello<|im_end|>"), iter([guess(7), guess(1)])
    with Engine(tokenizer, []) as engine:
        model = Model("policy", engine.url, tokenizer=tokenizer.name_or_path)
        trainer = make(rollouts={"env": "guess", "model": model}, num_generations=2, max_completion_length=99)
        trainer.state.global_step = 5
        batch = batch_of(trainer, {"prompt": "go", "answer": 7}, rows=2)
    assert sorted(trainer._logs["rewards"]["reward_func"]) == [1, 1.5]
    assert {(body["cache_salt"], body["max_tokens"], body["top_k"]) for body in engine.requests} == {("5", 99, -1)}
    trained = (batch["tool_mask"] * batch["completion_mask"]).bool()
    ids = batch["completion_ids"][trained].tolist()
    assert sorted(ids) == sorted(token for _, sampled in engine.sampled for token in sampled)
    assert batch["sampling_per_token_logps"][trained].tolist() == list(map(logprob_of, ids))


def test_groups_go_by_position_and_a_scored_group_is_never_split(make, monkeypatch):
    plain, scored = make(), make(rollouts={"env": "guess"})
    plain.model.train()
    scored.model.train()
    groups = plain.rollout_func.__self__._groups
    assert groups([3] * 8, plain) == [(3, 4), (3, 4)]
    monkeypatch.setattr(type(plain.accelerator), "process_index", 1)
    assert groups([3] * 6, plain) == [(3, 2), (3, 4)]
    with pytest.raises(RolloutdError, match="splits groups of 4"):
        scored.rollout_func([3] * 6, scored)


def test_replies_end_at_a_stop_token_a_stop_string_or_the_window(make, tokenizer):
    trainer = make()
    generate = TrainerPolicy(trainer, tokenizer).generate
    greedy = {"temperature": 0, "max_tokens": 8, "stop_token_ids": [tokenizer.eos_token_id]}
    prompts = [encode(tokenizer, "hello"), [9] * (WINDOW - 2), [9] * WINDOW]
    whole, cut, refused = asyncio.run(generate(prompts, greedy))
    assert [(len(ids), len(logprobs), why) for ids, logprobs, why in (whole, cut, refused)] == [
        (8, 8, "length"),
        (2, 2, "length"),
        (0, 0, "context_overflow"),
    ]
    ids = whole[0]
    stopper = next(token for token in ids[1:] if token != ids[0] and tokenizer.decode(token).isalnum())
    for stop in {"stop_token_ids": [stopper]}, {"stop": [tokenizer.decode(stopper)]}:
        (stopped, _, why), _ = asyncio.run(generate([prompts[0], [9, 9]], greedy | stop))
        assert (stopped, why) == (ids[: ids.index(stopper) + 1], "stop")


def test_the_trainers_own_error_and_a_refusal_stop_training(make, monkeypatch):
    def generate(**_):
        raise torch.OutOfMemoryError("out of memory")

    trainer = make()
    with pytest.raises(BadRequest, match="99"):
        batch_of(trainer, 99)
    monkeypatch.setattr(trainer.model, "generate", generate)
    with pytest.raises(torch.OutOfMemoryError):
        batch_of(trainer, 0)


async def test_it_works_in_a_notebook_and_on_plain_prompts(make, tokenizer):
    for prompt in "hello world", [{"role": "user", "content": "hello world"}]:
        assert "hello world" in tokenizer.decode(batch_of(make(), prompt)["prompt_ids"][0])
