"""The short form of benchmarks/rough_day.py, and that its audit finds what it is there to find."""

import subprocess
import sys

import pytest

from benchmarks.programs.rough_engine import SERIALS, LedgerLine, digest
from benchmarks.rough.audit import Assignment, Delivery, audit
from rolloutd.protocol.tokens import Sequence
from tests.shared_data import ROOT

TASK, POISON = Assignment(7, turns=1), Assignment(0, turns=1, poison=True)
LEDGER = [  # One turn, aborted after two tokens.
    LedgerLine(7, True, "abort", 0, digest([5]), 1, [10, 11]),
    LedgerLine(7, True, "refused", 0, digest([5, 10, 11]), 3, []),
    LedgerLine(7, True, "stop", 1, digest([5, 10, 11]), 3, [12]),
    LedgerLine(0, False, "stop", 1, digest([6]), 4, [13]),
]


def row(ids=(5, 10, 11, 12), versions=(-1, 0, 0, 1)):
    serials = range(len(ids))
    return Sequence(list(ids), [serial > 0 for serial in serials], [-serial / SERIALS for serial in serials], versions)


@pytest.mark.parametrize(
    ("result", "counts", "broken"),
    [
        (Delivery(None, 1, [row()]), {"returned": 3, "once": 3}, 0),
        (Delivery("model_unavailable"), {"failures": {"model_unavailable": 1}, "once": 0}, 2),
        (Delivery(None, 0, [row()]), {"wrong_rewards": 1}, 1),
        (Delivery(None, 1, [row(versions=(-1, 0, 0, 0))]), {"wrong_version": 1}, 1),
        (Delivery(None, 1, [row(versions=None)]), {"no_version": 3, "wrong_version": 0}, 1),
        (Delivery(None, 1, [row(), row()]), {"once": 0, "repeated": 3}, 2),
        (Delivery(None, 1, [row(ids=(6, 10, 11, 12))]), {"once": 0, "foreign": 3}, 2),
        (Delivery(None, 1, [row(ids=(5, 10, 11))]), {"once": 2, "cut_turns": 1}, 2),
    ],
)
def test_the_audit_counts_each_kind_of_loss(result, counts, broken):
    found = audit(LEDGER, {TASK: result, POISON: Delivery("worker_died")})
    assert {name: getattr(found, name) for name in counts} == counts
    assert len(found.broken_promises()) == broken


@pytest.mark.rig
@pytest.mark.timeout(600)
def test_a_short_rough_day_breaks_no_promise():
    command = [sys.executable, "-m", "benchmarks.rough_day", "rolloutd", "--short"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "| innocent rollouts that failed | 0 of 96 |" in run.stdout
