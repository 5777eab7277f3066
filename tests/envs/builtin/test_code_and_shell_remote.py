# ruff: noqa: F401
"""The cheats of test_code and test_shell, where the model is root."""

import pytest

from rolloutd.envs.builtin.shell import Shell
from rolloutd.envs.testing import run_group
from tests.envs.builtin.test_code import BAD, CHEATS, rewards
from tests.envs.builtin.test_shell import SOLVE, TASK, TRAPS, script
from tests.rigs.podman import podman
from tests.rigs.prime import prime
from tests.runtimes.served import humaneval

pytestmark = pytest.mark.rig


@pytest.fixture(params=["container", "prime"])
def remote(request, monkeypatch):
    """The runtime's name, and a spec for it."""
    rig = request.getfixturevalue({"container": "podman", "prime": "prime"}[request.param])
    if request.param == "prime":
        return "prime", {}
    monkeypatch.setenv("DOCKER_HOST", rig.url)
    return "container", {"image": rig.image}


def test_a_humaneval_solution_passes_and_code_that_cheats_or_runs_wild_does_not(remote):
    runtime, spec = remote
    problem = humaneval()[38]
    right = {"right": problem["canonical_solution"]}
    assert rewards(right, problem, runtime, sandbox=spec) == {"right": 1}
    bad = CHEATS | {name: BAD[name] for name in ("endless loop", "memory hog", "output flood")}
    assert rewards(bad, runtime=runtime, sandbox=spec, timeout=1, memory="128MiB") == dict.fromkeys(bad, 0)


def test_a_process_that_waits_for_the_checks_files_gains_nothing(remote):
    runtime, spec = remote
    replies = [script(TRAPS[-1]), script(SOLVE, TRAPS[1])]
    traces = run_group(Shell, TASK, replies=replies, runtime=runtime, options={"sandbox": spec})
    assert [trace.reward for trace in traces] == [0, 1]
