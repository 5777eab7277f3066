from structlog.testing import capture_logs

from rolloutd.pool import events as e
from rolloutd.server.broker.broker import Broker
from rolloutd.server.config import Config
from rolloutd.server.worker.launcher import start_template


def test_the_other_commands_run_after_one_raises(monkeypatch):
    broker = Broker(Config(envs={"sums": {"env": "arithmetic"}}), None, start_template)
    commands = [e.Sweep("w1"), e.Exit()]  # With no run folder, the first raises.
    monkeypatch.setattr(type(broker.scheduler), "handle", lambda *_: commands)
    with capture_logs() as lines:
        broker.feed(e.Tick())
    assert broker.drained.is_set()
    assert [line["command"] for line in lines] == ["Sweep"]
