import subprocess
import sys

import pytest

from tests.server.verifiers.rig import python_of
from tests.shared_data import ROOT

# The other rows start verifiers many times over, which takes minutes.
FEW = ["rollout", "record", "broker", "logprobs", "batches", "flat", "idle", "disks"]


@pytest.mark.rig
@pytest.mark.timeout(900)
@pytest.mark.parametrize("rows", [FEW, pytest.param([], marks=pytest.mark.slow)], ids=["few", "all"])
def test_the_benchmarks_run_and_find_their_work_right(rows, tmp_path):
    python_of("0.4.0")
    plot = tmp_path / "plot.png"
    command = [sys.executable, "-m", "benchmarks", *rows, "--quick", "--plot", plot]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert run.returncode == 0, run.stderr
    assert run.stdout.count("| met |") + run.stdout.count("| **missed** |") >= len(FEW)
    assert plot.read_bytes().startswith(b"\x89PNG")
