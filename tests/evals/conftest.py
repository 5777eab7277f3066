from contextlib import closing
from pathlib import Path

import pytest

from tests.daemon import Daemon
from tests.endpoint import ScriptedEndpoint
from tests.evals.browser import browser  # noqa: F401
from tests.evals.commands import Forker, Project, right_if_even


@pytest.fixture(scope="package")
def forker():
    with closing(Forker()) as forker:
        yield forker


@pytest.fixture
def project(tmp_path, forker):
    with ScriptedEndpoint(right_if_even) as endpoint:
        yield Project(tmp_path, endpoint, forker)


@pytest.fixture(scope="package")
def daemon():
    quiz = Path(__file__).with_name("quiz.py")
    with Daemon(f"{quiz}:Quiz", f"{quiz}:Contest", f"{quiz}:Boxed") as daemon:
        yield daemon


@pytest.fixture
def connected(project, daemon):
    """Saves the start of a daemon, for tests that are not about that."""
    project.address = daemon.address
    return project
