# ruff: noqa: F401, F811
"""The route from a Prime sandbox to its worker, through the real prime_tunnel, with stand-ins for its API and frpc."""

import asyncio
import os
from pathlib import Path

import psutil
import pytest

from rolloutd.runtimes import SandboxError
from rolloutd.runtimes.prime import tunnel
from rolloutd.runtimes.settings import RuntimeSettings
from rolloutd.runtimes.sweep import sweep
from tests.daemon import eventually
from tests.rigs.prime import prime
from tests.runtimes.remote import owner, sandboxes

pytestmark = pytest.mark.rig


@pytest.fixture
def settings(prime):
    yield RuntimeSettings(runtime="prime", options={"prime": {"poll_interval": 0.02}})
    assert prime.tunnels == {} and frpcs() == [] and list(Path.home().glob(".prime/tunnels/*")) == []


@pytest.fixture
async def port(prime):
    async def greet(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nhello")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1") as server:
        yield server.sockets[0].getsockname()[1]


def frpcs():
    return [child for child in psutil.Process().children() if child.name() == "frpc" and child.status() != "zombie"]


async def fetch(box, url):
    program = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode(), end='')"
    return (await box.run(["python3", "-c", program, url])).stdout


async def test_sandboxes_share_one_tunnel_and_only_those_that_ask_reach_it(sandboxes, prime, port):
    async with sandboxes.open() as first, sandboxes.open() as second, sandboxes.open() as third:
        [url] = set(await asyncio.gather(first.tunnel(port), first.tunnel(port), second.tunnel(port)))
        assert [await fetch(box, url) for box in (first, second, third)] == ["hello", "hello", ""]
        host = url.removeprefix("http://")
        assert [machine.allowlist for machine in prime.live] == [[host], [host], []]
    async with sandboxes.open() as later:
        assert await later.tunnel(port) == url
    assert (prime.calls["create_tunnel"], prime.calls["set_egress"], len(frpcs())) == (1, 3, 1)


async def test_the_address_is_given_only_once_the_policy_holds(sandboxes, prime, port):
    async with sandboxes.open() as box:
        prime.applies_egress = False
        before = prime.calls["get_egress"]
        asking = asyncio.create_task(box.tunnel(port))
        await eventually(lambda: prime.calls["get_egress"] > before + 1)
        assert not asking.done()
        prime.applies_egress = True
        assert await fetch(box, await asking) == "hello"


async def test_the_stop_leaves_the_loop_free_and_finishes_under_cancellation(sandboxes, prime, port):
    async with sandboxes.open() as box:
        await box.tunnel(port)
    prime.inject("delete_tunnel", "stall")
    closing = asyncio.create_task(sandboxes.aclose())
    await eventually(lambda: prime.calls["delete_tunnel"])  # Seen only if the loop runs while the stop blocks.
    for _ in range(3):
        assert closing.cancel()
        await asyncio.sleep(0.01)
    prime.resume()
    with pytest.raises(asyncio.CancelledError):
        await closing
    assert prime.tunnels == {} and frpcs() == []


async def test_one_callers_cancel_does_not_undo_the_start_for_another(sandboxes, prime, port):
    async with sandboxes.open() as first, sandboxes.open() as second:
        prime.inject("create_tunnel", "late")
        cancelled, waiting = (asyncio.create_task(box.tunnel(port)) for box in (first, second))
        await eventually(lambda: prime.tunnels)
        cancelled.cancel()
        prime.resume()
        assert await fetch(second, await waiting) == "hello"


async def test_a_failed_start_is_an_error_and_the_next_call_tries_again(sandboxes, prime, port):
    async with sandboxes.open() as box:
        prime.inject("create_tunnel", 500)
        with pytest.raises(SandboxError, match="open a tunnel"):
            await box.tunnel(port)
        assert await fetch(box, await box.tunnel(port)) == "hello"


async def test_a_dead_frpc_is_restarted_and_an_expired_tunnel_replaced(sandboxes, prime, port, monkeypatch):
    async with sandboxes.open() as box:
        url = await box.tunnel(port)
        frpcs()[0].kill()
        await eventually(lambda: not frpcs())
        assert await box.tunnel(port) == url and await fetch(box, url) == "hello"

        monkeypatch.setattr(tunnel, "RECHECK", 0)
        prime.tunnels.clear()
        renewed = await box.tunnel(port)
        assert renewed != url and await fetch(box, renewed) == "hello" and len(frpcs()) == 1


async def test_a_sweep_unregisters_the_workers_tunnel_and_no_other(sandboxes, prime, owner, port):
    async with sandboxes.open() as box:
        await box.tunnel(port)
    [ours] = prime.tunnels.values()
    prime.tunnels["t-0"] = {**ours, "tunnel_id": "t-0", "labels": [ours["labels"][0], "rolloutd.worker=w2"]}
    await sweep(owner.run_dir, "w1")
    assert prime.tunnels.pop("t-0") and prime.tunnels == {} and list(Path.home().glob(".prime/tunnels/*")) == []
