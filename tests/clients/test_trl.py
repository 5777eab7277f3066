"""The adapter for TRL, and examples/grpo. Most cases are in trl_cases.py, since they need TRL's environment."""

import json
import subprocess

import pytest

from rolloutd.clients import Model, RolloutdError
from rolloutd.clients.trl import Rollouts
from rolloutd.envs.testing import run_rollout
from tests.clients.peers import python_of, run_cases, run_offline
from tests.daemon import Daemon
from tests.rigs import netns
from tests.rigs.llama import MODEL
from tests.shared_data import ROOT

SUMS = ROOT / "examples/grpo/sums.py"
FILES = ["config.json", "generation_config.json", "model.safetensors", "*token*.json"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_under_trls_own_trainer():
    run_cases("trl")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_under_trls_asynchronous_trainer():
    run_cases("trl", cases="trl_async")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_example_takes_two_steps(tmp_path):
    python = python_of("trl")
    fetch = f"import huggingface_hub as hub; hub.snapshot_download({MODEL!r}, allow_patterns={FILES})"
    subprocess.run([python, "-c", fetch], check=True)
    with Daemon(SUMS, "--workers", "1:1", env={"HF_HUB_OFFLINE": "1"}, prefix=netns.command([])) as daemon:
        run_offline(python, "examples/grpo/train.py", "--connect", daemon.address, "--steps", 2, "--output", tmp_path)
    steps = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"][:-1]
    assert [(step["step"], step["rolloutd/failed"]) for step in steps] == [(1, 0), (2, 0)]
    assert any(0 < step["reward"] < 1 and step["grad_norm"] > 0 for step in steps)


@pytest.mark.parametrize(("reply", "reward"), [("2 + 3 = 5.", 1), ("5 + 1 = 6", 0), ("15", 0), ("five", 0)])
def test_the_examples_reward(reply, reward):
    assert run_rollout(str(SUMS), {"prompt": "What is 2 + 3?", "answer": 5}, replies=[reply]).reward == reward


def test_misuse_names_the_fix():
    with pytest.raises(RolloutdError, match="give GRPOTrainer rollout_func="):
        Rollouts().reward_func(prompts=["a"], completions=["b"])
    with pytest.raises(RolloutdError, match="to that Model"):
        Rollouts(model=Model("toy"), tokenizer="gpt2")
