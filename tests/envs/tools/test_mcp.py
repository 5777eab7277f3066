import asyncio
import io
import json
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import aiohttp
import psutil
import pytest
from aiohttp import web
from mcp import Client

from rolloutd.envs import MCPTools, ToolServer
from rolloutd.envs.agent.offer import MAX_REQUEST_BYTES, offer_tools
from rolloutd.protocol.errors import SetupError
from tests.daemon import alive, eventually
from tests.envs.tools import mcp_samples
from tests.envs.tools.toolserver_samples import Notes
from tests.envs.tools.toolserver_worker import model_calls, tool_worker

pytestmark = pytest.mark.lengthy

COMMAND = [sys.executable, mcp_samples.__file__]
KEY = {"Authorization": "Bearer right\n"}


@pytest.fixture
async def worker(tmp_path):
    async with tool_worker(tmp_path) as worker:
        yield worker


@contextmanager
def http_server(outage):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", listener.fileno()
        env = os.environ | {"OUTAGE": str(outage)}
        process = subprocess.Popen([*COMMAND, str(descriptor)], pass_fds=[descriptor], env=env)
    with process:
        try:
            yield url
        finally:
            process.kill()


# All three read a result with the same code, and other tests have a stdio server and an HTTP one fail.
@pytest.fixture(params=[pytest.param("stdio", marks=pytest.mark.slow), "http", "forked"])
def server(request, tmp_path):
    if request.param == "http":
        with http_server(tmp_path / "outage") as url:
            yield MCPTools(url, headers=KEY)
    else:
        yield MCPTools(COMMAND) if request.param == "stdio" else ToolServer(mcp_samples.server)


async def facts(r, server):
    return await (await server.open(r)).call("facts")


async def test_a_tools_error_goes_to_the_model_and_a_broken_server_fails_the_rollout(worker, server):
    told, deep = [], json.loads("[" * 300 + "]" * 300)

    async def step(r):
        calls = [("add", {"text": "\ud800"}), ("add", {"text": deep}), ("add", {}), ("add", {"text": "a\0\n\u2028"})]
        calls += [("refuse", {"how": how}) for how in ("tool", "rpc", "bug")]
        told.extend(await model_calls(r, [server], *calls, ("picture", {})))
        told.append(await (await server.open(r)).call("add", text="b"))
        await model_calls(r, [server], ("crash", {}))

    trace = await worker.run(step)
    assert (trace.reward, trace.error.phase, trace.error.code) == (None, "tool", "tool_server"), trace.error
    surrogate, nested, missing, added, *rest = told
    assert surrogate.startswith("Error: The arguments cannot be sent")
    assert nested.startswith("Error: The arguments cannot be sent")
    assert missing.startswith("Error: ") and "Field required" in missing
    assert added == "1"
    assert rest == [
        "Error: Error executing tool refuse: not now",
        "Error: no credit",
        "Error: Error executing tool refuse",
        "a dot\n[image]",
        2,
    ]
    assert worker.endpoint.requests[1]["messages"][-1]["content"][0]["image_url"]["url"] == "data:image/png;base64,Lg=="
    # Only a forked server can tell bad arguments from an error of the tool.
    assert trace.metrics["tool_errors"] == (3 if isinstance(server, ToolServer) else 4)
    offered = worker.endpoint.requests[0]["tools"][0]["function"]
    assert (offered["name"], offered["description"], offered["parameters"]["required"]) == (
        "add",
        "Add a note.",
        ["text"],
    )


async def test_a_forked_sdk_server_has_its_own_state_and_lifespan_in_each_rollout(worker, tmp_path):
    server = ToolServer("mcp_samples.py:server", env={"FAREWELL": str(tmp_path / "farewell")})
    assert await asyncio.gather(*(worker.told([server], ("add", {"text": "a"})) for _ in range(8))) == [["1"]] * 8

    async def step(r):
        fact = await facts(r, server)
        return fact, psutil.Process(fact["pid"]).parent()

    fact, template = await worker.value(step)
    assert (tmp_path / "farewell").read_text() == str(fact["pid"])
    assert template.num_threads() == 1
    assert (template.children(), worker.rollout_folders()) == ([], [])


async def test_a_stdio_server_that_refuses_the_old_handshake_and_is_slow_to_start(worker, monkeypatch):
    monkeypatch.setattr("mcp.client.session.DISCOVER_TIMEOUT_SECONDS", 0.001)
    gate = """
import json, subprocess, sys
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.PIPE, bufsize=0)
for line in sys.stdin.buffer:
    if (request := json.loads(line))["method"] == "initialize":
        error = {"code": -32601, "message": "Method not found"}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "error": error}), flush=True)
    else:
        server.stdin.write(line)
server.communicate()
"""
    assert await worker.told([MCPTools([sys.executable, "-c", gate, *COMMAND])], ("add", {"text": "a"})) == ["1"]


async def test_a_low_level_server_with_pages_of_tools(worker):
    structured, bug = await worker.told([ToolServer(mcp_samples.paged)], ("t1", {}), ("t2", {}))
    assert structured == '{"called":"t1"}'
    assert bug.startswith("Error: ")


async def test_a_stdio_server_lacks_the_daemons_secrets_and_ends_with_a_cancelled_rollout(
    worker, monkeypatch, tmp_path
):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    server, fact = MCPTools(COMMAND, env={"GIVEN": "yes"}, cwd=tmp_path), {}

    async def step(r):
        fact.update(await facts(r, server))
        await model_calls(r, [server], ("doze", {}))

    run = asyncio.create_task(worker.run(step))
    await eventually(lambda: worker.endpoint.requests)
    while run.cancel():
        await asyncio.sleep(0)
    await eventually(lambda: not psutil.pid_exists(fact["pid"]))
    assert (fact["env"]["GIVEN"], fact["cwd"]) == ("yes", str(tmp_path))
    assert "OPENAI_API_KEY" not in fact["env"]


async def test_what_a_stdio_server_started_ends_with_it_and_does_not_hide_its_crash(worker, tmp_path):
    pid = tmp_path / "pid"
    server = MCPTools(["sh", "-c", f'sleep 600 & echo $! >{pid}; exec "$@"', "sh", *COMMAND])
    trace = await worker.run(lambda r: model_calls(r, [server], ("crash", {})))
    assert "broke in a call of crash" in trace.error.cause
    await eventually(lambda: not alive(int(pid.read_text())))


async def test_a_stdio_server_that_never_answers_ends_with_its_worker(tmp_path):
    pid = tmp_path / "pid"
    async with tool_worker(tmp_path) as worker:
        run = asyncio.create_task(worker.run(MCPTools(["sh", "-c", f"echo $$ >{pid}; exec sleep 600"]).open))
        await eventually(lambda: pid.exists() and pid.read_text())
        while run.cancel():
            await asyncio.sleep(0)
    assert not psutil.pid_exists(int(pid.read_text()))


async def test_a_shared_server_is_replaced_after_a_fault_but_kept_for_those_that_hold_it(tmp_path):
    server = MCPTools(COMMAND, shared=True, timeout=2)
    async with tool_worker(tmp_path) as worker:

        async def step(r):
            first = (await facts(r, server))["pid"]
            assert (await worker.value(lambda r: facts(r, server)))["pid"] == first
            trace = await worker.run(lambda r: model_calls(r, [server], ("doze", {})))
            assert "did not answer a call of doze in 2 s" in trace.error.cause
            second = (await worker.value(lambda r: facts(r, server)))["pid"]
            assert (await facts(r, server))["pid"] == first != second
            return first, second

        first, second = await worker.value(step)
        await eventually(lambda: not psutil.pid_exists(first))
    assert not psutil.pid_exists(second)


async def test_http_faults_fail_the_rollout_and_show_no_key(worker, tmp_path):
    async def outage(r):
        tools = await MCPTools(f"{url}?key=secret", headers=KEY).open(r)
        (tmp_path / "outage").touch()
        await model_calls(r, tools, ("add", {"text": "a"}))

    with http_server(tmp_path / "outage") as url:
        refused = await worker.run(MCPTools(f"{url}?key=secret", headers={"Authorization": "Bearer secret"}).open)
        midway = await worker.run(outage)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        absent = await worker.run(MCPTools(f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}/secret").open)
    quit_at_once = await worker.run(MCPTools(["false", "--key=secret"]).open)
    for trace, cause in [(refused, "HTTP 401"), (midway, "HTTP 502"), (absent, "reached"), (quit_at_once, "started")]:
        assert (trace.reward, trace.error.code) == (None, "tool_server")
        assert cause in trace.error.cause
        assert "secret" not in repr(trace.error)


@pytest.mark.parametrize(
    ("server", "options", "cause"),
    [
        ("python server.py", {}, "a command as a list"),
        ("http://127.0.0.1:port/mcp", {}, "URL"),
        ([], {}, "empty"),
        (["no-such-program"], {}, "no program 'no-such-program'"),
        (COMMAND, {"headers": KEY}, "are for a URL"),
        (COMMAND, {"cwd": "no-such-folder"}, "not a folder"),
        ("http://127.0.0.1/mcp", {"env": {"A": "b"}}, "are for a command"),
        ("http://127.0.0.1/mcp", {"headers": {"Key": "a\nb"}}, "line break"),
    ],
)
def test_a_mistake_is_refused_when_the_environment_loads(server, options, cause):
    with pytest.raises(SetupError, match=cause):
        MCPTools(server, **options)


def test_only_mcp_needs_the_extra():
    script = """
import sys
sys.modules["mcp"] = None
import rolloutd.envs.agent.offer, rolloutd.envs.tools.child
from rolloutd.envs import MCPTools, ToolServer
MCPTools(["true"])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "SetupError: MCPTools needs the `mcp` extra" in result.stderr


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


async def odd_text() -> str:
    return "a\ud800\0"


@asynccontextmanager
async def offered(r, tools):
    async with offer_tools(r, tools, lambda: None) as handler:
        runner = web.ServerRunner(web.Server(handler, handler_cancellation=True))
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"
        finally:
            await runner.cleanup()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_sdks_client_uses_offered_tools(worker, mode):
    async def step(r):
        started, stopped = asyncio.Event(), asyncio.Event()

        async def wait():
            try:
                started.set()
                await asyncio.Event().wait()
            finally:
                stopped.set()

        async with offered(r, [add, odd_text, wait]) as url:
            async with Client(url, mode=mode) as client:
                listed = (await client.list_tools()).tools
                calls = [("add", {"a": 2**70, "b": 1}), ("odd_text", None), ("add", {"a": "x"}), ("absent", {})]
                results = await asyncio.gather(*(client.call_tool(*call) for call in calls))
                waiting = asyncio.create_task(client.call_tool("wait"))
                await started.wait()
                waiting.cancel()
            await stopped.wait()  # The agent's leaving stops the tool.
        return listed, [(result.is_error, result.content[0].text) for result in results]

    listed, (added, odd, bad, absent) = await worker.value(step)
    assert [tool.name for tool in listed] == ["add", "odd_text", "wait"]
    assert (listed[0].description, listed[0].input_schema["required"]) == ("Add two integers.", ["a", "b"])
    assert (added, odd) == ((False, str(2**70 + 1)), (False, "a\ufffd\0"))
    assert bad[0] and "bad arguments for add" in bad[1]
    assert absent[0] and "no tool named 'absent'" in absent[1]


async def test_bad_requests_from_an_agent_are_refused_and_the_rollout_goes_on(worker):
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}

    async def step(r):
        async with offered(r, [add]) as url, aiohttp.ClientSession(headers=headers) as http:
            statuses = []
            for method, body in [
                ("GET", b""),
                ("POST", b"{"),
                ("POST", b"[" * 10**5),
                ("POST", b" " * (MAX_REQUEST_BYTES + 1)),
            ]:
                async with http.request(method, url, data=io.BytesIO(body)) as response:
                    statuses.append(response.status)
            return statuses

    assert await worker.value(step) == [405, 400, 400, 413]


AGENT = """
import asyncio, os, httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

async def main():
    http = httpx2.AsyncClient(headers={"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}, timeout=None)
    async with http, Client(streamable_http_client(os.environ["ROLLOUTD_MCP_URL"], http_client=http)) as client:
        print((await client.call_tool("add", {"text": "by the agent"})).content[0].text)

asyncio.run(main())
"""
CRASHING_AGENT = """
import contextlib, json, os, time, urllib.request
call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "crash", "arguments": {"how": "exit"}}}
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
headers["Accept"] = "application/json, text/event-stream"
with contextlib.suppress(OSError):
    urllib.request.urlopen(urllib.request.Request(os.environ["ROLLOUTD_MCP_URL"], json.dumps(call).encode(), headers))
time.sleep(600)
"""


async def test_an_agent_uses_a_tool_server_through_the_proxy_and_is_stopped_if_it_breaks(worker):
    notes = ToolServer(Notes)

    async def step(r):
        result = await r.run_agent([sys.executable, "-c", AGENT], tools=[notes])
        return json.loads(result.stdout), (await (await notes.open(r)).call("_facts"))["notes"]

    assert await worker.value(step) == (["loaded", "by the agent"],) * 2
    trace = await worker.run(lambda r: r.run_agent([sys.executable, "-c", CRASHING_AGENT], tools=[notes]))
    assert (trace.reward, trace.error.code) == (None, "tool_server")
    assert "exited with status 3" in trace.error.cause
