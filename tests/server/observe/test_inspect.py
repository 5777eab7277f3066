"""`inspect`, an operator's cancel, and time by tool and by reward, on a real daemon."""

import asyncio
import json
import os
import signal
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rolloutd.cli.inspect import describe
from rolloutd.cli.top import render
from rolloutd.clients import AsyncClient, BadRequest, Forbidden, Model
from rolloutd.protocol.codec import pack
from rolloutd.protocol.inspection import InspectRequest
from rolloutd.protocol.link import Totals
from rolloutd.protocol.trace import Timings, Trace
from rolloutd.server.access.keys import make_keys
from rolloutd.server.observe.totals import MAX_LABELS, Tally, add_totals
from tests.daemon import Daemon, eventually, free_port, rolloutd
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.server.cluster.test_joined import HOLDERS, Machine, broker

STUCK = str(Path(__file__).with_name("stuck.py"))
SECRET = "stuck-secret-0123456789"
QUERY = "cats \x1b[2J"


def search_once(body):
    last = body["messages"][-1]
    if last["content"] == "never":
        return asyncio.Future()
    if last["role"] == "tool":
        return {"content": "found", "finish_reason": "length" if body["messages"][0]["content"] == "long" else "stop"}
    return tool_call("search", query=f"{QUERY} {SECRET}") | {"content": "Looking \x1b]0;owned\x07"}


@pytest.fixture(scope="module")
def model():
    with ScriptedEndpoint(search_once) as endpoint:
        yield Model("m", endpoint.url)


@pytest.fixture(scope="module")
def daemon():
    http, address = f"127.0.0.1:{free_port()}", f"tcp://127.0.0.1:{free_port()}"
    flags = "--workers", "1", "--max-slots", "3", "--runtime", "subprocess", "--http", http
    with Daemon(STUCK, *flags, address=address, env={"STUCK_TOKEN": SECRET}) as running:
        running.http = http
        yield running


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


@pytest.fixture
async def client(daemon, gate):
    async with AsyncClient(daemon.address) as connected:
        yield connected
        gate.touch()
    await eventually(lambda: not daemon.status()["running"])


async def started(client, model, gate, n=1, **task):
    before = {request.id for request in (await client.status()).oldest}
    work = asyncio.create_task(client.run_group({"gate": str(gate), **task}, n, model=model))

    async def new_id():
        return next((each.id for each in (await client.status()).oldest if each.id not in before), None)

    return work, await eventually(new_id)


async def seen(client, request_id, condition):
    async def look():
        inspection = await client.inspect(request_id)
        return condition(inspection) and inspection

    return await eventually(look)


def waits(inspection):
    return [(wait.phase, wait.name) for member in inspection.members for wait in member.waits]


async def command(daemon, *args):
    return await asyncio.to_thread(rolloutd, "inspect", *args, "--connect", daemon.address)


async def test_a_hung_tool_is_shown_and_a_cancel_keeps_the_finished_members(daemon, client, model, gate):
    work, request = await started(client, model, gate, 3, where="tool", member=1)
    inspection = await seen(client, request, lambda each: each.finished == [0, 2] and len(each.members) == 1)
    [member] = inspection.members
    [wait] = member.waits
    assert (member.member, member.phase, member.turns, wait.name) == (1, "tool", 1, "search")
    assert json.loads(wait.detail) == {"query": f"{QUERY} [redacted]"} and 0.05 < wait.seconds < inspection.age
    assert [message["role"] for message in member.messages] == ["user", "assistant"]
    assert "in rollout" in member.stack and "in search" in member.stack
    assert SECRET.encode() not in pack(inspection)
    assert (await client.inspect(f"{request}-0")).members == []

    result = await command(daemon, f"{request}-1", "--cancel")
    assert (result.returncode, result.stderr) == (0, f"Cancelled {request}.\n")
    assert "2 of 3 members finished" in result.stdout and 'waiting for tool search({"query"' in result.stdout
    assert "Looking \\x1b]0;owned\\x07" in result.stdout and "\x1b" not in result.stdout
    traces = await work
    assert [trace.reward for trace in traces] == [1.25, None, 1.25]
    assert (traces[1].error.code, traces[1].error.retryable) == ("cancelled", False)
    with pytest.raises(BadRequest, match="no request"):
        await client.inspect(request)


@pytest.mark.parametrize(
    ("task", "wait", "roles"),
    [
        ({"prompt": "never"}, ("model", "m"), ["user"]),
        ({"where": "code"}, ("rollout", None), ["user", "assistant", "tool", "assistant"]),
        ({"where": "reward"}, ("scoring", "slow"), ["user", "assistant", "tool", "assistant"]),
        ({"where": "sandbox", "prompt": "sleep 100"}, ("sandbox", "run"), []),
    ],
)
async def test_each_kind_of_wait_is_named(client, model, gate, task, wait, roles):
    work, request = await started(client, model, gate, **task)
    await seen(client, request, lambda each: waits(each) == [wait] and len(each.members[0].messages) == len(roles))
    inspection = await client.inspect(request)
    assert [message["role"] for message in inspection.members[0].messages] == roles
    assert inspection.blocked is None and (wait[1] or "own code") in "\n".join(describe(inspection))
    work.cancel()


async def test_a_paused_call_says_so_and_looking_changes_no_trace(client, model, gate):
    await client.pause()
    work, request = await started(client, model, gate)
    inspection = await seen(client, request, lambda each: waits(each) == [("model", "m")])
    assert inspection.paused and inspection.members[0].waits[0].detail == "its trainer has paused"
    await client.resume()
    [trace] = await work
    assert (trace.reward, len(trace.messages), len(trace.turns)) == (1.25, 4, 2)


async def test_a_client_sees_only_its_own_and_only_an_operator_cancels(daemon, client, model, gate):
    work, request = await started(client, model, gate, 2, where="code")
    async with AsyncClient(daemon.address) as other:
        for wanted in (request, f"{request}-0", "made-up"):
            with pytest.raises(BadRequest, match="this client has no request"):
                await other.inspect(wanted)
    with pytest.raises(Forbidden, match=r"operator\.key"):
        await client._operate("abort", 10, pack(InspectRequest(request)))
    async with AsyncClient(daemon.status()["control"]) as operator:
        assert (await operator.inspect(request)).n == 2
        with pytest.raises(BadRequest, match=f"give {request}$"):  # Its sibling would go too.
            await operator._operate("abort", 10, pack(InspectRequest(f"{request}-0")))
        queued = asyncio.create_task(client.run_group(0, 2, model=model))
        await eventually(lambda: daemon.status()["queued"])
        [waiting] = client._connect()[0]._pending.keys() - {request}
        assert "waiting in the queue" in "\n".join(describe(await operator.inspect(waiting)))
        await operator._operate("abort", 10, pack(InspectRequest(waiting)))
        assert [(trace.error.phase, trace.error.code) for trace in await queued] == [("queue", "cancelled")] * 2
    gate.touch()
    assert [trace.reward for trace in await work] == [1.25, 1.25]


async def blocked_loop(address, key, operator, model, gate):
    async with AsyncClient(address, key=key) as client, AsyncClient(address, key=key) as neighbour:
        innocent, other = await started(neighbour, model, gate, where="code")
        await seen(neighbour, other, lambda each: each.members and each.members[0].turns == 2)
        work, request = await started(client, model, gate, where="loop")
        own = await seen(client, request, lambda each: each.blocked)
        assert own.blocked.by == request and "# blocks the loop" in own.blocked.stack
        assert own.members[0].messages[-1]["content"] == "found"
        assert "This request's code is executing" in "\n".join(describe(own))
        hidden = (await neighbour.inspect(other)).blocked
        assert hidden.seconds > 0.5 and (hidden.by, hidden.stack) == (None, None)
        assert (await operator.inspect(other)).blocked.by == request
        gate.touch()
        assert [trace.reward for trace in (*await work, *await innocent)] == [1.25, 1.25]


async def test_a_blocked_event_loop_names_the_request_and_the_line(daemon, model, gate):
    async with AsyncClient(daemon.status()["control"]) as operator:
        await blocked_loop(daemon.address, None, operator, model, gate)


@pytest.mark.rig
async def test_so_does_a_worker_on_another_machine(model, gate, tmp_path, monkeypatch):
    monkeypatch.setenv("STUCK_TOKEN", SECRET)
    make_keys(tmp_path, HOLDERS)
    with broker(tmp_path, STUCK) as daemon, Machine(daemon, tmp_path, STUCK, "--workers", "1"):
        async with AsyncClient(daemon.address, key=tmp_path / "operator.key") as operator:
            await operator.wait_ready(120)
            await blocked_loop(daemon.address, tmp_path / "client.key", operator, model, gate)


@pytest.mark.rig
async def test_a_reward_that_holds_the_interpreter_lock_is_found(client, model, gate):
    work, request = await started(client, model, gate, where="regex")
    inspection = await seen(client, request, lambda each: each.blocked)
    assert inspection.members == [] and inspection.blocked.by == request
    assert "in quick" in inspection.blocked.stack and inspection.blocked.stack.endswith("in match\n")
    work.cancel()
    await asyncio.wait([work])
    await client.status()
    os.kill(inspection.pid, signal.SIGKILL)


async def test_a_deadline_names_the_tool_the_reward_or_the_sandbox_call(client, model, gate):
    tasks = {"where": "tool"}, {"where": "reward"}, {"where": "sandbox", "prompt": "sleep 100"}
    runs = (client.run_rollout({"gate": str(gate), **task}, model=model, timeout=1.5) for task in tasks)
    tool, reward, box = await asyncio.gather(*runs)
    assert [(t.error.phase, t.error.code) for t in (tool, reward, box)] == [
        (phase, "deadline") for phase in ("tool", "scoring", "sandbox")
    ]
    assert "`search`" in tool.error.cause and "`tool_timeout`" in tool.error.cause and "`slow`" in reward.error.cause
    assert tool.timings.by_tool == {"search": pytest.approx(tool.timings.tools, abs=0.05)}
    assert reward.timings.by_reward["slow"] > 0.5 < box.timings.sandbox


async def test_time_rewards_and_truncation_reach_the_trace_top_and_the_metrics(daemon, client, model):
    def metrics():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{daemon.http}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return {
            (s.name.removeprefix("rolloutd_"), s.labels.get("tool") or s.labels.get("reward")): s.value for s in samples
        }

    uptime = daemon.status()["uptime"]
    await eventually(lambda: daemon.status()["uptime"] > uptime + 1.2)  # The last tests' rollouts are then counted.
    before, earlier = metrics(), await client.status()
    tasks = {}, {"prompt": "long"}, {"where": "sandbox", "prompt": "sleep 0.2"}
    traces = plain, _, boxed = await asyncio.gather(*(client.run_rollout(task, model=model) for task in tasks))
    assert 0.05 <= plain.timings.by_tool["search"] <= plain.timings.tools
    assert plain.timings.by_reward.keys() == {"quick", "slow"}
    assert 0.045 <= plain.timings.by_reward["slow"] < sum(plain.timings.by_reward.values()) <= plain.timings.scoring
    assert boxed.timings.sandbox >= 0.2 and boxed.timings.by_tool == {}

    await eventually(lambda: metrics()["reward_count", None] == before["reward_count", None] + 3)
    added = {key: value - before.get(key, 0) for key, value in metrics().items()}
    assert (added["reward_sum", None], added["truncated_total", None]) == (3.75, 1)
    assert (added["reward_part_sum", "slow"], added["reward_part_count", "slow"]) == (1.5, 3)
    in_tools = sum(trace.timings.by_tool.get("search", 0) for trace in traces)
    assert added["tool_seconds_total", "search"] == pytest.approx(in_tools)
    assert added["reward_seconds_total", "slow"] == pytest.approx(sum(t.timings.by_reward["slow"] for t in traces))
    screen = "\n".join(render(await client.status(), earlier, daemon.address, 50))
    assert "mean 1.250 (1.250 lately)" in screen and "tools    search 0." in screen and "scoring  slow 0." in screen


def test_labels_are_bounded_and_printable_and_no_time_is_lost():
    totals = Totals()
    for beat in range(3):
        names = [f"\ud800{beat}-{number}" + "x" * 500 for number in range(100)]
        tally = Tally()
        for name in names:
            tally.add(Trace(timings=Timings(by_tool={name: 1.0}), reward=1.0, rewards={name: 0.5, "odd": "text"}))
        add_totals(totals, tally.totals())
    for sums, total in ((totals.tool_seconds, 300), (totals.reward_sums, 150), (totals.reward_counts, 300)):
        assert len(sums) == MAX_LABELS + 1 and sum(sums.values()) == total
        assert max(len(name.encode()) for name in sums) == 64
