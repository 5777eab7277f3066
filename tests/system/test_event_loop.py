import asyncio
import socket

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
