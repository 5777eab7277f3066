import json
import subprocess
import sys

import pytest

from tests.shared_data import ROOT


@pytest.mark.rig
@pytest.mark.timeout(600)
def test_a_short_chaos_run_loses_nothing():
    flags = ["--rollouts", "6000", "--worker-faults", "15", "--broker-kills", "2", "--reloads", "2"]
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.chaos", *flags], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert report["scored"] + report["cancelled"] + report["failed_as_planned"] == report["sent"] >= 6000
    assert min(report["ran_again"], report["endpoint_faults"], report["worker_stops"]) > 0
