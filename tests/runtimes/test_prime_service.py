"""The prime runtime against the hosted service. It rents a few dozen small sandboxes, briefly, on your account:

ROLLOUTD_TEST_PRIME_SERVICE=1 PRIME_API_KEY=... pytest -m slow tests/runtimes/test_prime_service.py
"""

import asyncio
import os

import pytest

from rolloutd.runtimes import SandboxSpec
from rolloutd.runtimes.conformance import RuntimeConformance

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(
        os.environ.get("ROLLOUTD_TEST_PRIME_SERVICE") != "1",
        reason="this costs money: set ROLLOUTD_TEST_PRIME_SERVICE=1 and PRIME_API_KEY to run it",
    ),
]

FETCH = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1], timeout=20).read().decode(), end='')"


class TestHostedService(RuntimeConformance):
    runtime = "prime"

    @pytest.fixture
    def options(self):
        return {"idle_timeout": 300}

    async def test_a_checkpoint_restores_the_disk(self, sandboxes, box):
        await box.write("state", "kept")
        async with sandboxes.open(SandboxSpec(checkpoint=await box.checkpoint())) as restored:
            assert await restored.read("state") == b"kept"

    async def test_only_a_sandbox_that_asks_reaches_the_tunnel(self, sandboxes, box):
        async def greet(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\nConnection: close\r\n\r\nhello")
            writer.close()

        async with await asyncio.start_server(greet, "127.0.0.1") as server, sandboxes.open() as other:
            url = await box.tunnel(server.sockets[0].getsockname()[1])
            assert (await box.run(["python3", "-c", FETCH, url])).stdout == "hello"
            assert (await other.run(["python3", "-c", FETCH, url])).exit_code != 0
