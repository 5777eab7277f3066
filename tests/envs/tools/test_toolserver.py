import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import uvloop
from structlog.testing import capture_logs

from rolloutd.envs import Env, Task, ToolError, ToolServer, group_reward
from rolloutd.envs.testing import run_group, tool_call
from rolloutd.envs.tools.served import MAX_MESSAGE_BYTES
from rolloutd.protocol.errors import BadRequest, Failure, SetupError
from tests.daemon import alive, eventually
from tests.envs.tools import toolserver_samples as samples
from tests.envs.tools.toolserver_samples import Notes
from tests.envs.tools.toolserver_worker import model_calls, tool_worker
from tests.shared_data import ROOT

pytestmark = pytest.mark.lengthy

notes = ToolServer(Notes)


@pytest.fixture
async def worker(tmp_path):
    async with tool_worker(tmp_path) as worker:
        yield worker
    assert list(worker.folder.glob("tools-*")) == []


async def facts(r, server=notes):
    return await (await server.open(r)).call("_facts")


async def test_public_methods_are_the_tools_and_their_errors_go_to_the_model(worker):
    hard = "a\ud800\0\n" + "é" * 300_000
    told = await worker.told(
        [notes],
        ("divide", {"by": "2"}),
        ("divide", {"by": 0}),
        ("add", {"times": "many"}),
        ("refuse", {}),
        ("_facts", {}),
        ("meet", {}),
        ("meet", {}),
    )
    assert told[0] == "3"
    assert told[1].startswith("Error: ZeroDivisionError")
    assert told[2].startswith("Error: bad arguments for add: text")
    assert told[3] == "Error: not now"
    assert "no tool named '_facts'" in told[4]
    assert told[5:] == ["met", "met"]
    offered = [tool["function"] for tool in worker.endpoint.requests[0]["tools"]]
    assert [tool["name"] for tool in offered] == ["add", "refuse", "divide", "meet", "spin", "doze", "crash"]
    assert (offered[0]["description"], offered[0]["parameters"]["required"]) == ("Add a note.", ["text"])

    async def step(r):
        tools = await notes.open(r)
        with pytest.raises(ToolError, match=f"the limit is {MAX_MESSAGE_BYTES}"):
            await tools.call("_sized", size=MAX_MESSAGE_BYTES)
        return await tools.call("add", text=hard)

    assert await worker.value(step) == ["loaded", hard]


async def test_rewards_see_the_state_and_folder_that_the_model_left(worker):
    async def step(r):
        await model_calls(r, [notes], ("add", {"text": "a"}))
        await model_calls(r, await notes.open(r), ("add", {"text": "b"}))

    async def score(r):
        assert ((await notes.open(r)).folder / "notes.txt").read_text() == "['loaded', 'a', 'b']"
        return len((await facts(r))["notes"])

    trace = await worker.run(step, score)
    assert (trace.error, trace.reward) == (None, 3)
    with pytest.raises(BadRequest, match="live tool server"):
        await worker.runner.score(worker.job(score=score, traces=[trace]))


def test_256_rollouts_share_nothing_and_leave_nothing_however_they_end(tmp_path):
    async def main():
        async with tool_worker(tmp_path) as worker:
            server = ToolServer(Notes, options={"numpy": True})
            template = psutil.Process((await worker.value(lambda r: facts(r, server)))["template"])
            descriptors = template.num_fds()
            together, seen, spinning = asyncio.Barrier(256), {}, {}

            async def step(i, r):
                tools = await server.open(r)
                assert (await tools.call("add", text=str(i))) == ["loaded", str(i)]
                await together.wait()
                seen[i] = await tools.call("_facts")
                assert seen[i]["cwd"] == seen[i]["tmp"] == str(tools.folder)
                assert (tools.folder / "notes.txt").read_text() == f"['loaded', '{i}']"
                if i % 8 == 1:
                    await tools.call("crash", how="signal")
                if i % 8 == 2:
                    spinning[i] = tools.folder / "spinning"
                    await tools.call("spin")

            runs = [asyncio.create_task(worker.run(lambda r, i=i: step(i, r))) for i in range(256)]
            await eventually(lambda: len(spinning) == 32 and all(map(Path.exists, spinning.values())))
            for i in spinning:
                runs[i].cancel()
            await asyncio.wait(runs)

            assert all(run.cancelled() for run in runs[2::8])
            assert {run.result().error.code for run in runs[1::8]} == {"tool_server"}
            assert [run.result().reward for i, run in enumerate(runs) if i % 8 not in (1, 2)] == [1.0] * 192
            assert all(seen[i]["notes"] == ["loaded", str(i)] for i in range(256))
            for own in ("pid", "cwd", "random", "numpy"):
                assert len({fact[own] for fact in seen.values()}) == 256
            assert {(fact["loaded_by"], fact["head"]) for fact in seen.values()} == {(template.pid, '"""Plain')}
            assert len({fact["descriptors"] for fact in seen.values()}) == 1  # None holds an earlier one's socket.
            await eventually(lambda: not template.children() and template.num_fds() == descriptors)
            assert worker.rollout_folders() == []
            assert template.num_threads() == 1
        assert not template.is_running()

    uvloop.run(main())


async def test_a_cancel_at_any_step_and_a_second_one_leave_nothing(worker):
    template = psutil.Process((await worker.value(facts))["template"])
    descriptors = psutil.Process().num_fds(), template.num_fds()
    for steps in range(60):
        run = asyncio.create_task(worker.run(facts))
        for _ in range(steps):
            await asyncio.sleep(0 if steps < 30 else 0.0003)
        while run.cancel():
            await asyncio.sleep(0)
    await worker.value(facts)  # The template has now seen every earlier request.
    await eventually(lambda: not template.children() and not worker.rollout_folders())
    await eventually(lambda: psutil.Process().num_fds() <= descriptors[0] and template.num_fds() == descriptors[1])


async def test_a_pending_fork_or_load_does_not_stall_a_ready_child(worker, tmp_path):
    gate = tmp_path / "gate"

    async def step(r):
        template = (await facts(r))["template"]
        loading = asyncio.create_task(worker.value(lambda r: facts(r, slow)))
        os.kill(template, signal.SIGSTOP)
        try:
            forking = asyncio.create_task(worker.value(facts))
            await eventually(Path(f"{gate}.loading").exists)
            assert await model_calls(r, [notes], ("divide", {"by": 3})) == ["2"]
            assert not forking.done() and not loading.done()
        finally:
            os.kill(template, signal.SIGCONT)
            gate.touch()
        await asyncio.gather(forking, loading)

    slow = ToolServer(samples.load_when, options={"gate": str(gate)})
    await worker.value(step)


async def test_a_crash_fails_the_rollout_even_if_the_environment_catches_it(worker):
    for how, cause in [("exit", "exited with status 3"), ("signal", "killed by SIGKILL"), ("raise", "SystemExit: 4")]:

        async def step(r, how=how):
            with pytest.raises(Failure):
                await model_calls(r, [notes], ("crash", {"how": how}))

        trace = await worker.run(step)
        assert (trace.reward, trace.error.phase, trace.error.code) == (None, "tool", "tool_server")
        assert cause in trace.error.cause
    assert len(worker.endpoint.requests) == 3  # The model was never told.
    assert worker.rollout_folders() == []


async def test_a_death_between_calls_is_not_scored_as_an_empty_folder(worker):
    async def step(r):
        tools = await notes.open(r)
        await tools.call("add", text="a")
        os.kill((await facts(r))["pid"], signal.SIGKILL)
        await eventually(lambda: r.scope._failure)
        r.info["kept"] = (tools.folder / "notes.txt").exists()

    async def score(r):
        return ((await notes.open(r)).folder / "notes.txt").exists()

    trace = await worker.run(step, score)
    assert trace.info["kept"]
    assert (trace.reward, trace.error.code) == (None, "tool_server")


class Grouped(Env[Task]):
    tools = [notes]

    def tasks(self):
        return [Task(prompt="Take a note.")]

    @group_reward
    async def count(self, task, traces, rollouts):
        return [len((await facts(r))["notes"]) for r in rollouts]


def test_a_group_reward_is_not_given_a_fresh_copy_in_place_of_the_one_that_ended():
    [trace] = run_group(Grouped, replies=[[tool_call("add", text="a"), "done"]], allow_errors=True)
    assert trace.reward is None
    assert "Save what a group reward needs" in trace.error.cause


async def test_processes_that_a_tool_left_end_with_their_own_rollout_only(worker):
    async def leave(r):
        tools = await notes.open(r)
        (tools.folder / "locked/inner").mkdir(parents=True)
        (tools.folder / "locked").chmod(0)
        return [await tools.call("_daemonize"), await tools.call("_background")]

    async def step(r):
        mine, others = await leave(r), await worker.value(leave)
        assert not any(map(psutil.pid_exists, others))
        assert all(map(alive, mine))
        return mine

    assert not any(map(psutil.pid_exists, await worker.value(step)))
    assert worker.rollout_folders() == []


async def test_a_late_call_is_a_tool_error_under_tool_timeout_and_a_failure_under_timeout(worker):
    trace = await worker.run(lambda r: model_calls(r, [ToolServer(Notes, timeout=0.1)], ("spin", {})))
    assert "did not answer a call of spin in 0.1 s" in trace.error.cause

    async def step(r):
        told = await model_calls(r, [notes], ("spin", {}), ("doze", {}))
        return told, (await facts(r))["notes"]

    worker.env.tool_timeout = 0.1
    late = ["Error: spin did not finish in 0.1 s.", "Error: doze did not finish in 0.1 s."]
    assert await worker.value(step) == (late, ["loaded"])


async def test_a_killed_template_fails_its_rollouts_and_the_next_one_gets_another(worker):
    left = []

    async def step(r):
        tools, fact = await notes.open(r), await facts(r)
        left.extend([fact["pid"], await tools.call("_background")])
        os.kill(fact["template"], signal.SIGKILL)
        await tools.call("doze")

    trace = await worker.run(step)
    assert (trace.error.code, trace.error.retryable) == ("tool_server", True)
    await eventually(lambda: not any(map(alive, left)) and not worker.rollout_folders())
    assert (await worker.value(facts))["notes"] == ["loaded"]


KILLED = """
import asyncio, pathlib, sys
from rolloutd.envs import ToolServer
from tests.envs.tools.toolserver_samples import Notes
from tests.envs.tools.toolserver_worker import tool_worker

async def step(r):
    tools = await ToolServer(Notes).open(r)
    await tools.call("_daemonize")
    await tools.call("spin")

async def main():
    async with tool_worker(pathlib.Path(sys.argv[1])) as worker:
        await worker.runner.run(worker.job(step, n=8))

asyncio.run(main())
"""


async def test_a_killed_worker_leaves_no_process_or_folder(tmp_path):
    with subprocess.Popen([sys.executable, "-c", KILLED, tmp_path], cwd=ROOT) as process:
        try:
            await eventually(lambda: len(list(tmp_path.glob("w1/tools-*/*/spinning"))) == 8)
            template, *below = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert len(below) == 16
    await eventually(lambda: not alive(template.pid))
    assert not any(child.is_running() for child in below)  # A zombie would count as running.
    assert list(tmp_path.glob("w1/tools-*")) == []


async def test_a_worker_stops_while_a_server_is_still_loading(tmp_path):
    loading = tmp_path / "never.loading"
    async with tool_worker(tmp_path) as worker:
        run = asyncio.create_task(worker.run(ToolServer(samples.load_when, options={"gate": f"{tmp_path}/never"}).open))
        await eventually(lambda: loading.exists() and loading.read_text())
        run.cancel()
        await asyncio.wait([run])
    assert not psutil.pid_exists(int(loading.read_text()))


async def test_a_server_that_starts_a_thread_is_loaded_afresh_for_each_rollout(worker):
    server = ToolServer(Notes, options={"threaded": True})
    with capture_logs() as logs:
        seen = await asyncio.gather(*(worker.value(lambda r: facts(r, server)) for _ in range(2)))
    assert [entry["threads"] for entry in logs if "afresh" in entry["event"]] == [2]
    assert all(fact["loaded_by"] == fact["pid"] and not psutil.pid_exists(fact["pid"]) for fact in seen)
    assert seen[0]["cwd"] != seen[1]["cwd"]


async def test_a_server_gets_its_options_and_env_but_not_the_daemons_secrets(worker, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    server = ToolServer("toolserver_samples.py:Notes", options={"first": "hello"}, env={"GIVEN": "yes"})
    fact = await worker.value(lambda r: facts(r, server))
    assert (fact["notes"], fact["env"]["GIVEN"]) == (["hello"], "yes")
    assert "OPENAI_API_KEY" not in fact["env"]


async def test_an_edit_after_the_load_does_not_reach_rollouts(worker, tmp_path):
    file = tmp_path / "my tools.py"
    file.write_bytes(b"\xef\xbb\xbfclass S:\r\n    def version(self):\r\n        return 1\r\n")
    server = ToolServer(f"{file}:S")
    file.write_text("half an edit")
    assert await worker.told([server], ("version", {})) == ["1"]


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        (samples.cannot_load, "FileNotFoundError: index.bin is missing"),
        (samples.dies_loading, "exited with status 7"),
        (samples.Nothing, "no public methods"),
    ],
)
async def test_a_server_that_cannot_load_fails_the_rollout_with_the_cause(worker, server, cause):
    trace = await worker.run(ToolServer(server).open)
    assert (trace.reward, trace.error.retryable) == (None, False)
    assert cause in trace.error.cause


@pytest.mark.parametrize(
    ("server", "options", "cause"),
    [
        (lambda: 1, {}, "top level of a file"),
        ("tools.py", {}, "names no server"),
        ("missing.py:Tools", {}, "is not a file"),
        ("no_such_module.tools:Tools", {}, "no module 'no_such_module'"),
        (Notes, {"options": {"first": object()}}, "cannot be encoded"),
        (Notes, {"env": {"KEY": None}}, "'KEY' has a value of type NoneType"),
        (Notes, {"timeout": 0}, "above 0"),
    ],
)
def test_a_mistake_is_refused_when_the_environment_loads(server, options, cause):
    with pytest.raises(SetupError, match=cause):
        ToolServer(server, **options)
