import pytest

from rolloutd.runtimes.conformance import RuntimeConformance
from rolloutd.runtimes.settings import RuntimeSettings
from tests.runtimes.local import need_bubblewrap


class TestSubprocess(RuntimeConformance):
    @pytest.fixture
    def settings(self):
        return RuntimeSettings(runtime="subprocess")


class TestBubblewrap(RuntimeConformance):
    @pytest.fixture
    def settings(self):
        need_bubblewrap()
        return RuntimeSettings(runtime="bubblewrap")
