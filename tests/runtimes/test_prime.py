# ruff: noqa: F811
import pytest

from rolloutd.runtimes.conformance import RuntimeConformance
from rolloutd.runtimes.settings import RuntimeSettings
from tests.rigs.prime import prime  # noqa: F401

pytestmark = pytest.mark.rig


@pytest.fixture
def settings(prime):
    return RuntimeSettings(runtime="prime", options={"prime": {"poll_interval": 0.05}})


class TestConformance(RuntimeConformance):
    pass
