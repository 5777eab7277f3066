"""The agent loop under verl's own workers, on Ray. test_verl.py runs these in .peers/verl, off the network."""

import tempfile
from pathlib import Path

import numpy
import pytest
import ray
import transfer_queue
import verl
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from ray._private import node, ray_constants
from verl.experimental.agent_loop import AgentLoopWorker
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils import tensordict_utils
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import get_router_handle

from rolloutd.clients import RolloutdError
from rolloutd.clients import verl as adapter
from tests.clients.tiny import tiny_model
from tests.daemon import Daemon, until
from tests.inference.families import encode
from tests.rigs.netns import is_isolated

PROMPT_LENGTH, RESPONSE_LENGTH = 600, 300
ADD = '<tool_call>\n{"name": "add",   "arguments": {"a": 20, "b": 22}}\n</tool_call>'


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def daemon():
    with Daemon(*(Path(__file__).with_name(name) for name in ("drill.py", "ranked.py")), "--workers", "1:1") as running:
        yield running


@pytest.fixture(scope="module")
def server():
    assert is_isolated() and not ray_constants.ENABLE_RAY_CLUSTER, "Ray calls outside hosts: run test_verl.py"

    @ray.remote(num_cpus=0)
    class Server:
        """A stand-in for verl's vLLM server, which needs a GPU. None in the script is an aborted request."""

        def play(self, script):
            self.script, self.calls = script, []

        def seen(self):
            return self.calls

        def generate(self, prompt_ids, sampling_params, request_id, image_data=None, video_data=None):
            self.calls.append((prompt_ids, sampling_params))
            ids = self.script.pop(0)
            reason, ids = "completed" if ids else "aborted", (ids or [])[: sampling_params["max_tokens"]]
            logprobs = [-token / 1024 for token in ids] if sampling_params["logprobs"] else None
            return TokenOutput(token_ids=ids, log_probs=logprobs, stop_reason=reason, extra_fields={"global_steps": 6})

    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(node.Node, "start_api_server", lambda *_, **__: None)  # tests/rigs/ray_start.py says why.
        ray.init(num_cpus=4, include_dashboard=False, object_store_memory=10**8, _temp_dir=folder)
        try:
            yield Server.remote()
        finally:
            ray.shutdown()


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
        f"{rollout}.agent.num_workers=1",
        f"{rollout}.agent.agent_loop_config_path={loops}",
        f"{rollout}.agent.default_agent_loop=drill",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    ]
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return compose("ppo_trainer", overrides)


@pytest.fixture(scope="module")
def servers(config, server):
    return LLMServerClient(config, get_router_handle({"stand-in": server}))


@pytest.fixture
def play(server, tokenizer):
    def play(*replies):
        script = [reply and encode(tokenizer, *reply.split("~"), "<|im_end|>") for reply in replies]
        ray.get(server.play.remote(script))
        return script

    return play


@pytest.fixture
async def generate(config, servers, daemon):
    """As the legacy trainer does."""

    async def generate(*tasks, **columns):
        columns |= {"extra_info": [{"task": task} for task in tasks], "raw_prompt": [""] * len(tasks)}
        batch = verl.DataProto(non_tensor_batch={name: numpy.array(each, object) for name, each in columns.items()})
        return await AgentLoopWorker(config, servers).generate_sequences(batch)

    yield generate
    await adapter._shared_client(daemon.address, None).close()
    adapter._shared_client.cache_clear()


async def test_turns_with_tools_reach_verl_as_they_were_sampled(generate, play, server, tokenizer):
    script = play(ADD, "h~ello")
    batch = (await generate({"prompt": "go", "tools": True})).batch[0]
    (first, sampling), (second, _) = ray.get(server.seen.remote())
    assert batch["input_ids"][batch["attention_mask"].bool()].tolist() == second + script[1]
    assert batch["prompts"][-len(first) :].tolist() == first
    trained = batch["response_mask"].bool()
    assert batch["responses"][trained].tolist() == script[0] + script[1]
    assert batch["rollout_log_probs"][trained].tolist() == [-token / 1024 for token in script[0] + script[1]]
    assert "42" in tokenizer.decode(batch["responses"][~trained])
    assert batch["rm_scores"].sum() == len("hello")
    plain = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1, "logprobs": True}
    assert sampling == plain | {"max_tokens": RESPONSE_LENGTH, "stop_token_ids": [tokenizer.eos_token_id]}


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


async def test_a_failure_is_raised_and_never_scored(generate, play):
    play(None)
    with pytest.raises(RolloutdError, match="abort"):
        await generate(0)
    with pytest.raises(RolloutdError, match="needs extra_info"):
        await generate(None)


@pytest.fixture(scope="module")
def step(config, servers):
    """As the V1 trainer does: a worker in an actor of its own, which writes to the TransferQueue."""
    transfer_queue.init(config.transfer_queue)
    manager = AgentLoopManagerTQ.create(config=config, llm_client=servers)

    def step(uid, task, agent="drill"):
        row = {"uid": uid, "extra_info": {"task": task}, "raw_prompt": "", "index": 0, "agent_name": agent}
        batch = tensordict_utils.get_tensordict({name: [value] for name, value in row.items()}, {"global_steps": 7})
        manager.generate_sequences(batch)

        def tags():
            return transfer_queue.kv_list("train").get("train", {})

        until(lambda: tags().get(uid, {}).get("status") in ("finished", "failure"), timeout=300)
        rows = {key: tag for key, tag in sorted(tags().items()) if key.startswith(f"{uid}_")}
        fields = transfer_queue.kv_batch_get(list(rows), "train", ["rm_scores", "response_mask"])
        return rows, fields.to_padded_tensor()

    yield step
    transfer_queue.close()


def test_v1_trains_every_sequence_and_leaves_a_failure_out_of_the_baseline(step, play):
    play(*["ok"] * 8)
    rows, fields = step("one", {"prompt": "go", "turns": 2, "fresh": True, "rewards": [4, 5, 9, -1]})
    assert {(tag["min_global_steps"], tag["max_global_steps"]) for tag in rows.values()} == {(6, 6)}
    rewards = fields["rm_scores"].sum(dim=1)
    assert sorted(rewards.tolist()) == [4, 4, 5, 5, 9, 9]
    tensors = {"token_level_rewards": fields["rm_scores"], "response_mask": fields["response_mask"]}
    data = verl.DataProto.from_dict(tensors, {"uid": ["one"] * len(rows)})
    data = compute_advantage_for_multi_trajectories(data, list(rows), "grpo", norm_adv_by_std_in_grpo=False)
    assert data.batch["advantages"][:, 0].tolist() == (rewards - 6).tolist()


def test_v1_scores_a_prompts_rollouts_as_a_group(step, play):
    play(*"abcd")
    _, fields = step("two", 0, agent="ranked")
    assert fields["rm_scores"].sum(dim=1).tolist() == [0, 1, 2, 3]
