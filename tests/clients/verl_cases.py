"""The agent loop under verl's own workers, all in one process. test_verl.py runs these in .peers/verl."""

import asyncio
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy
import pytest
import transfer_queue
import verl
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from torch.nn.utils.rnn import pad_sequence
from verl.experimental.agent_loop import AgentLoopWorker
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import GlobalRequestLoadBalancer

from rolloutd.clients import RolloutdError
from rolloutd.clients import verl as adapter
from tests.clients.tiny import tiny_model
from tests.daemon import Daemon
from tests.inference.engines import routing_of
from tests.inference.families import encode
from tests.shared_data import ROOT

PROMPT_LENGTH, RESPONSE_LENGTH = 600, 300
ADD = '<tool_call>\n{"name": "add",   "arguments": {"a": 20, "b": 22}}\n</tool_call>'


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def daemon():
    with Daemon(*(Path(__file__).with_name(name) for name in ("drill.py", "ranked.py")), "--workers", "1:1") as running:
        yield running


class Server:
    """A stand-in for verl's vLLM server, which needs a GPU. None in the script is an aborted request."""

    def __init__(self):
        self.script, self.calls, self.is_moe = [], [], False

    def generate(self, prompt_ids, sampling_params, request_id, image_data=None, video_data=None):
        self.calls.append((prompt_ids, sampling_params))
        ids = self.script.pop(0)
        reason, ids = "completed" if ids else "aborted", (ids or [])[: sampling_params["max_tokens"]]
        logprobs = [-token / 1024 for token in ids] if sampling_params["logprobs"] else None
        more = {"routed_experts": routing_of((prompt_ids + ids)[:-1])} if self.is_moe and ids else {}
        return TokenOutput(
            token_ids=ids, log_probs=logprobs, stop_reason=reason, extra_fields={"global_steps": 6}, **more
        )


class Handle:
    """A stand-in for a Ray actor's handle."""

    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            return getattr(self._actor, name)(*args, **kwargs)

        return SimpleNamespace(remote=lambda *args, **kwargs: asyncio.create_task(call(*args, **kwargs)))


@pytest.fixture
def server():
    return Server()


@pytest.fixture(scope="module")
def config(daemon, tokenizer, tmp_path_factory):
    loops = tmp_path_factory.mktemp("verl") / "loops.yaml"
    loop = {"_target_": "rolloutd.clients.verl.RolloutdAgentLoop", "address": daemon.address}
    OmegaConf.save([loop | {"name": env, "options": {"env": env}} for env in ("drill", "ranked")], loops)
    rollout = "actor_rollout_ref.rollout"
    overrides = [
        f"actor_rollout_ref.model.path={tokenizer.name_or_path}",
        f"data.max_prompt_length={PROMPT_LENGTH}",
        f"data.max_response_length={RESPONSE_LENGTH}",
        f"{rollout}.name=vllm",
        f"{rollout}.n=4",
        f"{rollout}.agent.agent_loop_config_path={loops}",
        f"{rollout}.agent.default_agent_loop=drill",
    ]
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return compose("ppo_trainer", overrides)


@pytest.fixture
async def servers(config, server, daemon):
    yield LLMServerClient(config, Handle(GlobalRequestLoadBalancer({"stand-in": Handle(server)})))
    await adapter._shared_client(daemon.address, None).close()
    adapter._shared_client.cache_clear()


@pytest.fixture
def play(server, tokenizer):
    def play(*replies):
        script = [reply and encode(tokenizer, *reply.split("~"), "<|im_end|>") for reply in replies]
        server.script = list(script)
        return script

    return play


@pytest.fixture
def generate(config, servers):
    """As the legacy trainer does."""

    async def generate(*tasks, **columns):
        columns |= {"extra_info": [{"task": task} for task in tasks], "raw_prompt": [""] * len(tasks)}
        batch = verl.DataProto(non_tensor_batch={name: numpy.array(each, object) for name, each in columns.items()})
        return await AgentLoopWorker(config, servers).generate_sequences(batch)

    return generate


async def test_turns_with_tools_reach_verl_as_they_were_sampled(generate, play, server, tokenizer):
    script = play(ADD, "h~ello")
    batch = (await generate({"prompt": "go", "tools": True})).batch[0]
    (first, sampling), (second, _) = server.calls
    assert batch["input_ids"][batch["attention_mask"].bool()].tolist() == second + script[1]
    assert batch["prompts"][-len(first) :].tolist() == first
    trained = batch["response_mask"].bool()
    assert batch["responses"][trained].tolist() == script[0] + script[1]
    assert batch["rollout_log_probs"][trained].tolist() == [-token / 1024 for token in script[0] + script[1]]
    assert "42" in tokenizer.decode(batch["responses"][~trained])
    assert batch["rm_scores"].sum() == len("hello")
    plain = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1, "logprobs": True}
    ends = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    assert sampling == plain | {"max_tokens": RESPONSE_LENGTH, "stop_token_ids": ends}


async def test_routing_reaches_verl_at_its_tokens_positions(generate, play, server):
    server.is_moe = True
    play(ADD, None, "h~ello")
    batch = (await generate({"prompt": "go", "tools": True})).batch[0]
    attended = batch["attention_mask"].bool()
    expected = routing_of(batch["input_ids"][attended].tolist())
    assert batch["routed_experts"][attended][:-1].tolist() == expected[:-1].tolist()


async def test_the_dataset_of_the_docs_reaches_the_loop(generate, play, config, daemon, tokenizer, tmp_path, server):
    (code,) = re.findall(r"```python\n(from datasets.*?)```", (ROOT / "docs/trainers.md").read_text(), re.DOTALL)
    file = str(tmp_path / "train.parquet")
    code = code.replace("tcp://127.0.0.1:5000", daemon.address).replace("train.parquet", file)
    exec(code.replace("info()", "info('drill')"), {})
    row = RLHFDataset(file, tokenizer, config.data)[2]
    play("ok")
    await generate(row["extra_info"]["task"])
    assert "hello 2" in tokenizer.decode(server.calls[0][0])


async def test_rollouts_share_one_client(generate, play):
    play(*"abc")
    assert len(await generate(0, numpy.int64(1), 2)) == 3
    assert adapter._shared_client.cache_info().currsize == 1


async def test_a_rollout_is_kept_within_verls_lengths(generate, play):
    play("x" * 200, "y" * 200)
    batch = (await generate({"prompt": "go", "turns": 3})).batch[0]
    assert batch["attention_mask"][PROMPT_LENGTH:].tolist() == [1] * RESPONSE_LENGTH
    assert batch["response_mask"][-1] == 1 and 0 < batch["rm_scores"][-1] < 100

    (reply,) = play("ok")
    batch = (await generate({"prompt": "z" * PROMPT_LENGTH})).batch[0]
    assert batch["responses"][batch["response_mask"].bool()].tolist() == reply
    with pytest.raises(RolloutdError, match="left no room"):
        await generate({"prompt": "z" * (PROMPT_LENGTH + RESPONSE_LENGTH)})


async def test_a_prompts_rollouts_are_scored_as_a_group(generate, play):
    play(*"abcde")
    task = {"prompt": "go", "field_of_another_row": None}
    output = await generate(*[task] * 5, uid=list("uuuvv"), agent_name=["ranked"] * 5)
    assert output.batch["rm_scores"].sum(dim=1).tolist() == [0, 1, 2, 0, 1]


async def test_an_aborted_call_goes_on(generate, play):
    _, reply = play(None, "ok")
    batch = (await generate(0)).batch[0]
    assert batch["responses"][batch["response_mask"].bool()].tolist() == reply


async def test_a_failure_is_raised_and_never_scored(generate, play):
    play()
    with pytest.raises(RolloutdError, match="model_callback"):
        await generate(0)
    with pytest.raises(RolloutdError, match="needs extra_info"):
        await generate(None)


@pytest.fixture
def step(config, servers, monkeypatch):
    """As the V1 trainer does. A dict stands in for the TransferQueue."""
    queue = {}

    async def put_rows(keys, fields, tags, partition_id):
        for index, key in enumerate(keys):
            queue[key] = tags[index], fields["rm_scores"][index], fields["response_mask"][index]

    monkeypatch.setattr(transfer_queue, "init", lambda: None)
    monkeypatch.setattr(transfer_queue, "async_kv_put", AsyncMock())
    monkeypatch.setattr(transfer_queue, "async_kv_batch_put", put_rows)

    async def step(uid, task, agent="drill"):
        row = {"uid": uid, "extra_info": {"task": task}, "raw_prompt": "", "index": 0, "agent_name": agent}
        batch = tensordict_utils.get_tensordict({name: [value] for name, value in row.items()}, {"global_steps": 7})
        worker = AgentLoopWorkerTQ.__ray_actor_class__(config, servers)
        await worker.generate_sequences(batch)
        await asyncio.gather(*worker.background_tasks)
        keys = sorted(queue)
        tags, scores, masks = zip(*map(queue.get, keys), strict=True)
        fields = {"rm_scores": pad_sequence(scores, True), "response_mask": pad_sequence(masks, True)}
        return dict(zip(keys, tags, strict=True)), fields

    return step


async def test_v1_trains_every_sequence_and_leaves_a_failure_out_of_the_baseline(step, play):
    play(*["ok"] * 8)
    rows, fields = await step("one", {"prompt": "go", "turns": 2, "fresh": True, "rewards": [4, 5, 9, -1]})
    assert {(tag["min_global_steps"], tag["max_global_steps"]) for tag in rows.values()} == {(6, 6)}
    rewards = fields["rm_scores"].sum(dim=1)
    assert sorted(rewards.tolist()) == [4, 4, 5, 5, 9, 9]
    tensors = {"token_level_rewards": fields["rm_scores"], "response_mask": fields["response_mask"]}
    data = verl.DataProto.from_dict(tensors, {"uid": ["one"] * len(rows)})
    data = compute_advantage_for_multi_trajectories(data, list(rows), "grpo", norm_adv_by_std_in_grpo=False)
    assert data.batch["advantages"][:, 0].tolist() == (rewards - 6).tolist()


async def test_v1_scores_a_prompts_rollouts_as_a_group(step, play):
    play(*"abcd")
    _, fields = await step("two", 0, agent="ranked")
    assert fields["rm_scores"].sum(dim=1).tolist() == [0, 1, 2, 3]
