import pytest

from tests.endpoint import ScriptedEndpoint
from tests.evals.commands import Project, right_if_even


@pytest.fixture
def project(tmp_path):
    with ScriptedEndpoint(right_if_even) as endpoint:
        yield Project(tmp_path, endpoint)
