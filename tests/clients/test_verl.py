"""The agent loop for verl. Its cases are in verl_cases.py, since they need verl's environment."""

import importlib
import sys

import pytest

from rolloutd.clients import RolloutdError
from tests.clients.peers import run_cases


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_under_verls_own_workers():
    run_cases("verl")


def test_without_verl_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "verl", None)
    with pytest.raises(RolloutdError, match="`verl` extra"):
        importlib.import_module("rolloutd.clients.verl")
