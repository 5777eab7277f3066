"""GSM8K's published model solutions, replayed through a real daemon, get the verdicts published with them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.endpoint import ScriptedEndpoint
from tests.shared_data import shared


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.rig
@pytest.mark.parametrize(("model", "correct"), [("6b_finetuning", 286), ("175b_verification", 742)])
def test_replayed_solutions_score_as_published(model, correct, tmp_path):
    published = rows(shared("data/gsm8k-model-solutions.jsonl"))
    solutions = {row["question"]: row[model]["solution"] for row in published}
    with ScriptedEndpoint(lambda body: solutions[body["messages"][-1]["content"]]) as endpoint:
        command = [
            Path(sys.executable).with_name("rolloutd"),
            "eval",
            "math",
            "--tasks",
            shared("data/gsm8k-test.jsonl"),
        ]
        subprocess.run([*command, "--model", model, "--base-url", endpoint.url, "-o", tmp_path / "run"], check=True)
    results = sorted(rows(tmp_path / "run/results.jsonl"), key=lambda trace: trace["task_idx"])
    assert [trace["reward"] for trace in results] == [float(row[model]["is_correct"]) for row in published]
    assert (len(results), sum(trace["reward"] for trace in results)) == (1319, correct)
