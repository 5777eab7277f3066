# ruff: noqa: F811
import pytest

from rolloutd.runtimes.conformance import RuntimeConformance
from rolloutd.runtimes.settings import RuntimeSettings
from tests.rigs.podman import podman  # noqa: F401

pytestmark = pytest.mark.rig


@pytest.fixture
def settings(podman):
    return RuntimeSettings(runtime="container", options={"container": {"url": podman.url, "image": podman.image}})


class TestConformance(RuntimeConformance):
    pass
