import asyncio
import socket
from contextlib import closing

import pytest

from rolloutd.system.event_loop import EventLoop


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_socket_connects_by_number_and_by_name(host):
    async def connect():
        with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
            client.setblocking(False)
            await asyncio.get_running_loop().sock_connect(client, (host, server.getsockname()[1]))
            return client.getpeername() == server.getsockname()

    with asyncio.Runner(loop_factory=EventLoop) as runner:
        assert runner.run(connect())


def test_a_numeric_address_is_resolved_without_a_wait():
    with closing(EventLoop()) as loop, pytest.raises(StopIteration) as ended:
        loop.getaddrinfo("127.0.0.1", 80, family=socket.AF_INET).send(None)
    assert [found[4] for found in ended.value.value] == [("127.0.0.1", 80)]
