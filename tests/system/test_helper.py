import signal
import sys

import pytest

from rolloutd.system.helper import Helper

SHOUT = """
import signal
from rolloutd.system.helper import connect_to_parent
signal.signal(signal.SIGTERM, signal.SIG_IGN)
parent = connect_to_parent(str)
while (text := parent.receive()) != "exit":
    parent.send(text.upper())
raise SystemExit(3)
"""


@pytest.fixture
async def helper():
    helper = Helper([sys.executable, "-P", "-c", SHOUT], str)
    yield helper
    await helper.stop()


async def test_messages_larger_than_the_socket_arrive_whole_and_in_order(helper):
    texts = ["é\n" * 1_000_000, "", "last"]
    for text in texts:
        helper.messages.post(text)
    assert [await helper.messages.listen() for _ in texts] == [text.upper() for text in texts]


async def test_an_exit_ends_the_listening_and_keeps_its_status(helper):
    helper.messages.post("exit")
    with pytest.raises(EOFError):
        await helper.messages.listen()
    assert await helper.stop(None, grace=60) == 3


async def test_one_that_ignores_the_signal_is_killed(helper):
    helper.messages.post("ready")
    assert await helper.messages.listen() == "READY"
    assert await helper.stop(signal.SIGTERM, grace=0.05) == -signal.SIGKILL
