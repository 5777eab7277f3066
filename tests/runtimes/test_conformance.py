import pytest

from rolloutd.runtimes.conformance import RuntimeConformance
from tests.runtimes.local import need_bubblewrap


class TestSubprocess(RuntimeConformance):
    runtime = "subprocess"


class TestBubblewrap(RuntimeConformance):
    runtime = "bubblewrap"

    @pytest.fixture
    def options(self):
        need_bubblewrap()
        return {}
