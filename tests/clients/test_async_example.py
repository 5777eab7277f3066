"""The asynchronous trainer of examples/, with a real model. It takes minutes."""

import json
import os
import signal
import subprocess
from statistics import fmean

import pytest

from tests.clients.peers import python_of
from tests.daemon import Daemon
from tests.shared_data import ROOT

EXAMPLE = ROOT / "examples/async_grpo"


def test_it_is_short():
    assert len((EXAMPLE / "train.py").read_text().splitlines()) < 100


@pytest.mark.slow
@pytest.mark.timeout(3000)
def test_it_learns_and_goes_on_after_a_kill(tmp_path):
    reports = []
    with Daemon("--config", EXAMPLE / "rolloutd.toml") as daemon:
        options = "--connect", daemon.address, "--checkpoint", tmp_path / "saved.pt"
        command, env = (
            [python_of("trl"), EXAMPLE / "train.py", *options],
            os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"},
        )
        for killed_after in (4, None):
            with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as trainer:
                for line in trainer.stdout:
                    print(line.decode(), end="")
                    reports.append(json.loads(line))
                    if reports[-1]["step"] == killed_after:
                        trainer.kill()
            assert trainer.returncode == (-signal.SIGKILL if killed_after else 0)
    assert [report["step"] for report in reports] == list(range(1, 13))
    tasks = [
        task for report in reports for task in report["tasks"] if report["epoch/sums"] <= 1 >= report["epoch/totals"]
    ]
    assert len(set(tasks)) == len(tasks) >= 15
    assert all((report["groups/sums"], report["groups/totals"]) == (2, 1) for report in reports)
    # After the restart, the first batch is all fresh: the restored weights sampled it, under the restored version.
    assert reports[4]["fresh_tokens"] and all(r["fresh_error"] <= 1e-3 * r["fresh_tokens"] for r in reports)
    assert 0 < max(report["staleness/max"] for report in reports) <= 2
    rewards = [report["reward"] for report in reports if "reward" in report]
    assert fmean(rewards[-3:]) > fmean(rewards[:2]) + 0.3
