"""The plug-in functions for slime. Their cases are in slime_cases.py, since they need a checkout of slime."""

import importlib
import os
import sys

import pytest

from rolloutd.clients import RolloutdError
from tests.clients.peers import run_cases


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_under_slimes_own_rollout_code():
    if not (checkout := os.environ.get("SLIME")):
        pytest.skip("set SLIME to a checkout of slime")
    run_cases("verl", "-o", f"pythonpath={checkout}", cases="slime")


def test_without_slime_the_error_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(RolloutdError, match="where slime is installed"):
        importlib.import_module("rolloutd.clients.slime")
