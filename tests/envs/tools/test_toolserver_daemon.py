"""Tool servers below a real daemon."""

import asyncio
import os
import re
import signal

import psutil
import pytest

from rolloutd.clients import AsyncClient, Model
from tests.daemon import Daemon, alive, eventually
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.runtimes.local import need_bubblewrap
from tests.shared_data import ROOT

AGENT = '''
class Agent(Payments):
    async def rollout(self, task, r):
        await r.run_agent(["python3", "-c", """
import json, os, urllib.request
arguments = {"source": "ann", "target": "bob", "amount": 30}
call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "transfer", "arguments": arguments}}
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
headers["Accept"] = "application/json, text/event-stream"
urllib.request.urlopen(urllib.request.Request(os.environ["ROLLOUTD_MCP_URL"], json.dumps(call).encode(), headers))
"""], tools=[bank])
'''


@pytest.fixture
def payments(tmp_path):
    """The manual's example of a tool with state."""
    file = tmp_path / "payments.py"
    file.write_text(
        re.findall(
            r"```python\n(.*?)```", (ROOT / "docs/tools.md").read_text().partition("## Tools with state")[2], re.DOTALL
        )[0]
        + AGENT
    )
    return file


async def test_a_killed_workers_servers_go_and_its_rollouts_run_again_from_the_start(payments):
    killed = False

    async def reply(body):
        if body["messages"][-1]["role"] != "tool":
            return tool_call("transfer", source="ann", target="bob", amount=30)
        await eventually(lambda: killed)
        return "Sent."

    with ScriptedEndpoint(reply) as endpoint, Daemon(f"{payments}:Payments", "--workers", "1:1") as daemon:
        async with AsyncClient(daemon.address) as client:
            group = asyncio.create_task(client.run_group(0, 16, model=Model("scripted", endpoint.url)))
            await eventually(lambda: len(endpoint.requests) == 32)
            worker = daemon.workers()[0]["pid"]
            servers = psutil.Process(worker).children(recursive=True)
            [root] = daemon.state_dir.glob("*/*/tools-*")
            assert len(servers) == 17
            os.kill(worker, signal.SIGKILL)
            killed = True
            assert [(trace.reward, trace.attempts) for trace in await group] == [(1.0, 2)] * 16
        await eventually(lambda: not any(map(alive, servers)) and not root.exists())
        await eventually(lambda: all(map(alive, daemon.descendants())))  # No zombie.


async def test_an_agent_with_no_network_reaches_its_tools(payments):
    need_bubblewrap()
    with Daemon(f"{payments}:Agent", "--workers", "1:1", "--runtime", "bubblewrap") as daemon:
        async with AsyncClient(daemon.address) as client:
            trace = await client.run_rollout(0, model=Model("toy"))
    assert (trace.error, trace.reward) == (None, 1.0)
