"""`rolloutd worker` against a real daemon, over TCP with keys."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from rolloutd.clients import AsyncClient, Forbidden, Model, load_traces
from rolloutd.protocol.keys import ClientKey
from rolloutd.protocol.messages import Budgets
from rolloutd.server.access.keys import make_keys, new_pair
from rolloutd.server.access.zap import Role
from rolloutd.server.cluster.joining import ask_for_terms
from rolloutd.server.cluster.terms import difference, terms_of, under_terms
from rolloutd.server.config_sources import load_config
from tests.daemon import CLI, Daemon, alive, eventually, free_port, rolloutd, until
from tests.endpoint import ScriptedEndpoint
from tests.envs.tools import desk
from tests.envs.tools.test_tools_daemon import call_by_name
from tests.server.stage import PUPPET, TOY
from tests.server.training.conftest import PLAYER
from tests.server.training.peers import Held

pytestmark = pytest.mark.lengthy

HOLDERS = {"client": Role.CLIENT, "operator": Role.OPERATOR, "worker": Role.WORKER}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("joined")
    make_keys(folder, HOLDERS)
    return folder


@contextlib.contextmanager
def broker(keys, *args):
    """A daemon with no workers of its own."""
    address = f"tcp://127.0.0.1:{free_port()}"
    with Daemon(*args, "--workers", "0:0", "--keys", keys, address=address, key=keys / "client.key", wait=False) as d:
        yield d


@pytest.fixture(scope="module")
def pool(keys):
    limits = "--allow-url", "http://127.0.0.1:9/v1", "--max-turns", "2", "--record", keys / "recording"
    with broker(keys, PUPPET, "guess", *limits) as running:
        yield running


class Machine:
    def __init__(self, daemon, keys, *args):
        self._args = [*map(str, (*args, "--connect", daemon.address, "--key", keys / "worker.key"))]
        self.state = Path(tempfile.mkdtemp(prefix="rd-", dir="/tmp"))

    def __enter__(self):
        return self.start()

    def start(self):
        with (self.state / "log").open("ab") as log:
            self.process = subprocess.Popen([*CLI, "worker", *self._args, "--state-dir", self.state], stderr=log)
        return self

    def __exit__(self, failed, *_):
        if failed:
            print(self.log())
        below = self.descendants() if self.process.poll() is None else []
        self.process.kill()
        self.process.wait()
        until(lambda: not any(map(alive, below)))
        shutil.rmtree(self.state)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def log(self):
        return (self.state / "log").read_text()

    async def exit_status(self):
        await eventually(lambda: self.process.poll() is not None)
        return self.process.returncode


def connected(daemon, keys):
    return AsyncClient(daemon.address, key=keys / "operator.key")


async def test_a_dead_worker_is_replaced_and_its_descendants_and_work_are_seen_to(pool, keys, stage):
    with Machine(pool, keys, PUPPET, "--workers", "2") as machine:
        async with connected(pool, keys) as client:
            running = stage.start(client, then="daemonize", options={"env": "puppet"})
            [victim] = await stage.started(1)
            [orphan] = [process for process in machine.descendants() if process.name() == "sleep"][:1]
            os.kill(victim, signal.SIGKILL)
            await stage.started(2)
            stage.open()
            trace = await running
        assert (trace.reward, trace.attempts) == (1.0, 2)
        assert not alive(orphan)
        until(lambda: len({worker["pid"] for worker in pool.workers()} - {victim}) == 2)
    until(lambda: not pool.workers(), timeout=30)  # Well before stall_timeout.


async def test_the_daemons_limits_hold_whatever_the_machines_flags(pool, keys):
    with Machine(pool, keys, "guess", "--workers", "1", "--max-turns", "50") as machine:
        async with connected(pool, keys) as client:
            with pytest.raises(Forbidden, match="allowed_urls"):
                await client.run_rollout(0, env="guess", model=Model("m", f"http://127.0.0.1:{free_port()}/v1"))
            traces = await client.run_group(0, 8, env="guess", model=TOY, budgets=Budgets(max_turns=40))
        assert '"ignored": ["max_turns"]' in machine.log()
    assert max(len(trace.turns) for trace in traces) == 2
    assert "max_turns_reached" in {trace.stop_condition for trace in traces}
    until(lambda: not pool.status()["recording"]["waiting"])
    kept = {trace.id: trace for trace in load_traces(keys / "recording")}
    assert all(kept[trace.id].messages == trace.messages and kept[trace.id].task["prompt"] for trace in traces)
    until(lambda: not pool.workers())


def test_a_machine_takes_the_daemons_budgets_and_can_only_narrow_its_urls():
    def config(**flags):
        return load_config(["guess"], flags, variables={})

    theirs = config(max_turns=5, max_total_tokens=100, stall_timeout=2, allowed_urls=["http://a/v1", "http://b"])
    theirs.sandbox.runtime = "prime"
    urls = ["http://a", "http://b/x", "http://c"]
    ours = config(max_turns=3, max_total_tokens=900, max_input_tokens=10**6, allowed_urls=urls)
    both = under_terms(ours, "guess", terms_of(theirs, "guess"))
    env = both.envs["guess"]
    assert (env.max_turns, env.max_total_tokens, env.stall_timeout) == (5, 100, 2)
    assert env.max_input_tokens is None  # Any number would override the environment's own, which may be lower.
    assert sorted(both.model.allowed_urls) == ["http://a/v1", "http://b/x"]
    assert both.sandbox.runtime == "prime"
    apart = under_terms(config(allowed_urls=["http://c"], runtime="container"), "guess", terms_of(theirs, "guess"))
    assert (apart.model.allowed_urls, apart.sandbox.runtime) == ([], "container")


def test_a_system_prompt_that_only_one_side_has_is_a_difference():
    without, with_one = {"code": "a"}, {"code": "a", "system_prompt": "b"}
    assert "in system_prompt" in difference("sums", with_one, without)
    assert "in system_prompt" in difference("sums", without, with_one)
    assert difference("sums", with_one, with_one) is None


async def test_sigterm_drains_and_leaves_nothing(pool, keys, stage):
    with Machine(pool, keys, PUPPET, "--workers", "1") as machine:
        async with connected(pool, keys) as client:
            running = stage.start(client, options={"env": "puppet"})
            await stage.started(1)
            below = machine.descendants()
            machine.process.terminate()
            await eventually(lambda: pool.workers("draining"))
            stage.open()
            assert (await running).attempts == 1
        assert await machine.exit_status() == 0
        assert not any(map(alive, below))
        assert [path.name for path in machine.state.iterdir()] == ["log"]
    until(lambda: not pool.status()["workers"])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("tasks", "differs from the pool's in tasks"),
        ("code", "differs from the pool's in code"),
        ("name", "serves puppet, guess, not arithmetic"),
        ("no key", "needs a key"),
        ("no file", "cannot read"),
        ("client's key", "needs worker.key"),
        ("unlisted key", "not listed"),
        ("another daemon's key", "another daemon"),
    ],
)
def test_a_refusal_ends_it_with_the_cause(pool, keys, tmp_path, fault, words):
    env, key = [PUPPET], keys / "worker.key"
    match fault:
        case "tasks":
            (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "other"}))
            env += ["--tasks", tmp_path / "tasks.jsonl"]
        case "code":
            env = [tmp_path / "puppet.py"]
            env[0].write_text(Path(PUPPET).read_text().replace("VERSION = 1.0", "VERSION = 2.0"))
        case "name":
            env = ["arithmetic"]
        case "no file" | "client's key":
            key = keys / ("client.key" if "client" in fault else "absent.key")
        case "unlisted key":
            shutil.copy(keys / "server.key", tmp_path)
            key = make_keys(tmp_path, {"stranger": Role.WORKER})[1]
        case "another daemon's key":
            key = make_keys(tmp_path, HOLDERS)[-1]
    result = rolloutd("worker", *env, "--connect", pool.address, *([] if fault == "no key" else ["--key", key]))
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_a_daemon_without_keys_is_named_as_a_cause(keys):
    with Daemon(PUPPET, "--workers", "0:0", address=f"tcp://127.0.0.1:{free_port()}", wait=False) as daemon:
        result = rolloutd("worker", PUPPET, "--connect", daemon.address, "--key", keys / "worker.key")
    assert (result.returncode, "started without --keys" in result.stderr) == (2, True), result.stderr


async def test_a_tunnel_with_no_daemon_behind_it_is_waited_for_and_not_blamed_on_the_key():
    hangups = []
    async with await asyncio.start_server(lambda _, writer: hangups.append(writer.close()), "127.0.0.1") as tunnel:
        address = f"tcp://127.0.0.1:{tunnel.sockets[0].getsockname()[1]}"
        key = new_pair() | {"server_key": new_pair()["public_key"]}
        asking = asyncio.create_task(ask_for_terms(address, ClientKey(**key), "puppet", 90))
        await eventually(lambda: asking.done() or len(hangups) >= 25)
        asking.cancel()
        with pytest.raises(asyncio.CancelledError):
            await asking


def test_it_gives_up_on_a_daemon_that_stays_away(tmp_path):
    result = rolloutd("worker", PUPPET, "--connect", f"ipc://{tempfile.mktemp(dir='/tmp')}", "--wait", "0.2")
    assert (result.returncode, "raise --wait" in result.stderr) == (1, True)


async def test_it_follows_a_restart_and_a_reload_and_leaves_when_its_files_fall_behind(keys, tmp_path):
    files = [tmp_path / place / "puppet.py" for place in ("daemon", "machine")]

    def write(file, version):
        file.parent.mkdir(exist_ok=True)
        file.write_text(Path(PUPPET).read_text().replace("VERSION = 1.0", f"VERSION = {version}"))

    async def rewards(value):
        return (await client.run_rollout(0, model=TOY, timeout=90)).reward == value

    for file in files:
        write(file, 1.0)
    with broker(keys, files[0]) as daemon, Machine(daemon, keys, files[1], "--workers", "1") as machine:
        async with connected(daemon, keys) as client:
            assert await rewards(1.0)
            daemon.kill()
            daemon.start()
            assert await rewards(1.0)
            for file in files:
                write(file, 2.0)
            assert rolloutd("reload", "--connect", daemon.address, "--key", keys / "operator.key").returncode == 0
            assert await rewards(2.0)
            write(files[0], 3.0)
            assert rolloutd("reload", "--connect", daemon.address, "--key", keys / "operator.key").returncode == 0
            assert await machine.exit_status() == 2
            assert "differs from the pool's in code" in machine.log()


@pytest.mark.parametrize("fault", ["silent daemon", "stuck event loop"])
async def test_a_worker_without_a_lease_ends_with_its_descendants(keys, stage, fault):
    with broker(keys, PUPPET, "--stall-timeout", "3") as daemon, Machine(daemon, keys, PUPPET, "--workers", "1") as m:
        async with connected(daemon, keys) as client:
            stage.start(client, then="daemonize", starts=None).add_done_callback(
                lambda t: t.cancelled() or t.exception()
            )
            [orphan] = await eventually(lambda: [p for p in m.descendants() if "sleep" in name_of(p)][:1])
            running = stage.start(client, then="stall once" if fault == "stuck event loop" else None)
            [pid] = await stage.started(1)
            if fault == "silent daemon":
                daemon.process.send_signal(signal.SIGSTOP)
            else:
                stage.open()
            await eventually(lambda: not alive(pid) and not alive(orphan))
            daemon.process.send_signal(signal.SIGCONT)
            stage.open()
            trace = await asyncio.wait_for(running, 90)
        assert (trace.reward, trace.attempts >= 2) == (1.0, True)
        assert "cut off from the daemon or stuck" in m.log()


def name_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name()
    return ""


async def test_a_worker_that_cannot_start_is_retried_with_backoff(pool, keys, tmp_path, monkeypatch):
    broken = tmp_path / "broken"
    broken.touch()
    monkeypatch.setenv("PUPPET_BROKEN", str(broken))
    with Machine(pool, keys, PUPPET, "--workers", "1") as machine:
        await eventually(lambda: '"in_a_row": 3' in machine.log())
        assert "the licence server is down" in machine.log()
        broken.unlink()
        await eventually(pool.workers)
    until(lambda: not pool.workers())


BOXED = """
from rolloutd.envs import Env, Task

class Boxed(Env):
    def tasks(self):
        return [Task(prompt="hello")]

    async def rollout(self, task, r):
        async with r.sandbox() as box:
            await box.write("left-behind", b"")
            await box.run(["sleep", "1000"], timeout=1000)
"""


async def test_a_machine_sweeps_after_its_dead_workers_and_after_its_own_death(keys, tmp_path):
    (tmp_path / "boxed.py").write_text(BOXED)

    def left():
        return [
            os.path.join(top, name) for top, _, names in os.walk(machine.state) for name in names if "left-" in name
        ]

    with broker(keys, tmp_path / "boxed.py", "--runtime", "subprocess") as daemon:
        async with connected(daemon, keys) as client:
            running = asyncio.create_task(client.run_rollout(0, model=TOY))
            with Machine(daemon, keys, tmp_path / "boxed.py", "--workers", "1") as machine:
                [first] = await eventually(left)
                os.kill(daemon.workers()[0]["pid"], signal.SIGKILL)
                [second] = await eventually(lambda: first not in left() and left())
                below = machine.descendants()
                machine.process.kill()
                await eventually(lambda: not any(map(alive, below)))
                machine.start()
                await eventually(lambda: second not in left() and left())
            running.cancel()


@pytest.mark.rig
async def test_a_machine_needs_its_own_secret_and_redacts_it(keys, monkeypatch):
    monkeypatch.setenv("DESK_KEY", "the-brokers-key")
    with broker(keys, desk.__file__) as daemon, ScriptedEndpoint(call_by_name) as endpoint:
        monkeypatch.delenv("DESK_KEY")
        with Machine(daemon, keys, desk.__file__) as machine:
            assert await machine.exit_status() == 2 and "needs the secret DESK_KEY" in machine.log()
        monkeypatch.setenv("DESK_KEY", "the-machines-key")
        with Machine(daemon, keys, desk.__file__, "--workers", "1") as machine:
            async with connected(daemon, keys) as client:
                trace = await client.run_rollout(0, model=Model("buggy", endpoint.url))
            assert "with [redacted]" in trace.messages[2]["content"] and "a tool raised" in machine.log()
            assert "machines-key" not in repr([trace, endpoint.requests, machine.log(), daemon.log()])


async def test_a_joined_worker_obeys_a_pause_and_its_successor_replays_its_calls(keys):
    env, one = f"{PLAYER}:Player", ("--workers", "1", "--runtime", "subprocess")
    with broker(keys, env, *one[2:]) as daemon, Machine(daemon, keys, env, *one), Held() as engine:
        async with connected(daemon, keys) as client:
            engine.holds = lambda prompt: "turn 1" in prompt
            await client.resume(policy_version=1)
            rollout = asyncio.create_task(client.run_rollout({"turns": 3}, model=Model("m", engine.url)))
            await eventually(lambda: len(engine.requests) == 2)
            await client.pause()
            engine.holds = lambda prompt: False
            await client.pause(wait=True)
            os.kill(daemon.workers()[0]["pid"], signal.SIGKILL)
            await eventually(lambda: daemon.status()["envs"][0]["replayed_tokens"] == 4)
            assert len(engine.requests) == 2
            await client.resume(policy_version=2)
            trace = await rollout
    assert (trace.attempts, [turn.policy_version for turn in trace.turns], len(engine.requests)) == (2, [1, 1, 2], 3)
