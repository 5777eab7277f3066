"""Sandboxes under a real daemon: its limits, its sweeps, and what is left afterwards."""
# ruff: noqa: F401, F811

import asyncio
import collections
import itertools
import json
import os
import random
import signal
import time
from contextlib import suppress

import psutil
import pytest

from rolloutd.clients import AsyncClient, Model
from tests.daemon import Daemon, alive, eventually, rolloutd
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.runtimes.local import need_bubblewrap, runtime
from tests.runtimes.recording import NAME, recorded
from tests.runtimes.served import HUMANEVAL, SAMPLE, TOY, WHOLE, check_humaneval, end, hold, rewards
from tests.shared_data import ROOT, shared

pytestmark = pytest.mark.lengthy

KINDS = ("create", "delete")
QUICK = {"prompt": "-", "check": "true"}
HOLD = {"prompt": "-", "check": "sleep 600"}


def recording_daemon(folder, limits="", delay=0, workers=2, **options):
    config = folder / "rolloutd.toml"
    config.write_text(
        f'[sandbox]\nruntime = "{NAME}"\n{limits}\n[sandbox.options."{NAME}"]\nfolder = "{folder}"\ndelay = {delay}\n'
    )
    return Daemon("shell", "-c", config, "--workers", f"{workers}:{workers}", env={"PYTHONPATH": str(ROOT)}, **options)


async def test_limits_on_concurrency_and_rate_hold_across_workers(tmp_path):
    async def calls(limits, delay):
        """When each kind of call was made, in seconds from the first request."""
        with recording_daemon(tmp_path, limits, delay) as daemon:
            async with AsyncClient(daemon.address) as client:
                await asyncio.gather(*(client.run_rollout(QUICK, model=TOY) for _ in range(2)))  # Warms both workers.
                await eventually(lambda: not daemon.status()["running"])  # A reply comes before its teardown.
                for kind in KINDS:
                    (tmp_path / kind).unlink()
                start = time.monotonic()
                traces = await asyncio.gather(*(client.run_rollout(QUICK, model=TOY) for _ in range(12)))
                await eventually(lambda: not daemon.status()["running"])
        assert [trace.reward for trace in traces] == [1] * 12
        spans = {}
        for kind in KINDS:
            logged = [json.loads(line) for line in (tmp_path / kind).read_text().splitlines()]
            assert len(logged) == 12 and len({worker for worker, _, _ in logged}) == 2
            spans[kind] = sorted((began - start, ended - start) for _, began, ended in logged)
        return spans

    # Deletes are given the longer time, or the limit on creates alone would keep them apart.
    for spans in (await calls("create_concurrency = 1\ndelete_concurrency = 1", 0.04)).values():
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
    paced = await calls("create_rate = 10\ndelete_rate = 5", 0)
    for kind, gap in (("create", 0.099), ("delete", 0.199)):  # A busy machine can only make a call later.
        assert all(began >= index * gap for index, (began, _) in enumerate(paced[kind]))


async def test_a_workers_death_sweeps_its_sandboxes_and_a_start_those_of_a_dead_daemon(tmp_path):
    with (
        recording_daemon(tmp_path, workers=1) as neighbour,
        recording_daemon(tmp_path, state_dir=neighbour.state_dir) as daemon,
    ):
        async with AsyncClient(neighbour.address) as theirs:
            running, spared = await hold(theirs, HOLD, 1, lambda: recorded(tmp_path))
            async with AsyncClient(daemon.address) as ours:
                lost, held = await hold(ours, HOLD, 4, lambda: recorded(tmp_path))
                await eventually(lambda: daemon.status()["sandboxes"] == 4)
                victim = daemon.workers()[0]
                doomed = {path for path in held if recorded(tmp_path)[path]["rolloutd.worker"] == victim["id"]}
                assert len(doomed) == 2
                os.kill(victim["pid"], signal.SIGKILL)
                await eventually(lambda: "swept sandboxes" in daemon.log())
                assert set(recorded(tmp_path)) & (held | spared) == (held | spared) - doomed

                processes = daemon.descendants()
                daemon.kill()
                await end(lost)
            await eventually(lambda: not any(map(alive, processes)))
            assert set(recorded(tmp_path)) > spared
            daemon.start()
            await eventually(lambda: set(recorded(tmp_path)) == spared)
            await eventually(lambda: len(list(daemon.state_dir.iterdir())) == 2)
            assert not running[0].done()
            await end(running)
    assert recorded(tmp_path) == {}


def test_a_spec_that_cannot_be_enforced_fails_the_start(tmp_path):
    need_bubblewrap()
    (tmp_path / "tasks.jsonl").write_text(json.dumps(QUICK | {"sandbox": {"gpu": "A100"}}))
    done = rolloutd("serve", "shell", "--tasks", tmp_path / "tasks.jsonl", "--bind", f"ipc://{tmp_path}/s")
    assert done.returncode != 0 and "cannot enforce gpu='A100'" in done.stderr


@pytest.mark.rig
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("runtime", "solved", "empty"),
    [
        pytest.param("bubblewrap", WHOLE, SAMPLE, id="bubblewrap"),
        pytest.param("bubblewrap", WHOLE, WHOLE, id="bubblewrap-whole", marks=pytest.mark.slow),
        pytest.param("subprocess", WHOLE, WHOLE, id="subprocess-whole", marks=pytest.mark.slow),
    ],
    indirect=["runtime"],
)
async def test_humaneval_canonical_solutions_all_pass_and_empty_bodies_none(runtime, solved, empty):
    wild = ["while True: pass", "hog = []\nwhile True: hog.append(b'x' * 2**25)", "while True: print('x' * 9999)"]
    options = ["--option", "timeout=2", "--option", "memory=256MiB", "--workers", "1:1"]
    with Daemon("code", "--tasks", shared(HUMANEVAL), "--runtime", runtime, *options) as daemon:
        workers = [worker["pid"] for worker in daemon.workers()]
        assert await rewards(daemon, [0] * 3, lambda prompt: wild.pop()) == [0] * 3
        await check_humaneval(daemon, solved, empty)
        assert [worker["pid"] for worker in daemon.workers()] == workers


@pytest.mark.rig
@pytest.mark.timeout(600)
@pytest.mark.parametrize("runtime", ["bubblewrap", pytest.param("subprocess", marks=pytest.mark.slow)], indirect=True)
async def test_a_thousand_rollouts_with_cancels_and_worker_kills_leave_nothing(runtime):
    chance = random.Random(0)
    turns = asyncio.Semaphore(16)
    seconds = f"900.{os.getpid()}"  # Tells our sleepers from anyone else's.
    work = tool_call(
        "shell", command=f"mkdir d; echo x > d/f; sleep {seconds} & (setsid sleep {seconds} &); sleep 0.05"
    )
    task = {"prompt": "-", "check": "test -s d/f", "keep_processes": True}
    outcomes = collections.Counter()
    seen = set()

    async def one(number, patience):
        async with turns:
            if number % 50 == 25:
                victim = chance.choice(await eventually(daemon.workers))
                seen.update(daemon.descendants())
                with suppress(ProcessLookupError):
                    os.kill(victim["pid"], signal.SIGKILL)
                    outcomes["kills"] += 1
            try:
                trace = await asyncio.wait_for(
                    client.run_rollout(task, model=Model("scripted", endpoint.url)), patience
                )
                outcomes[trace.error.code if trace.error else f"reward {trace.reward:g}"] += 1
                outcomes["retried"] += trace.attempts > 1
            except TimeoutError:
                outcomes["cancelled"] += 1

    def left():
        """Below a worker there may be a launcher and its one spare keeper, and nothing else."""
        found = [process for process in psutil.process_iter(["cmdline"]) if seconds in (process.info["cmdline"] or ())]
        expected = {daemon.pid}
        for worker in (psutil.Process(worker["pid"]) for worker in daemon.workers()):
            launchers = worker.children()[:1]
            spares = [spare for launcher in launchers for spare in launcher.children()[:1]]
            expected |= {process.pid for process in (worker, worker.parent(), *launchers, *spares)}
        found += [process for process in {*seen, *daemon.descendants()} if process.pid not in expected]
        return [*filter(alive, found), *daemon.state_dir.glob("*/*/rolloutd-*")]

    with (
        ScriptedEndpoint(lambda body: "Done." if body["messages"][-1]["role"] == "tool" else work) as endpoint,
        Daemon("shell", "--runtime", runtime, "--workers", "3:3") as daemon,
    ):
        async with AsyncClient(daemon.address) as client:
            await asyncio.gather(*(one(n, chance.choice([None, None, chance.uniform(0, 0.4)])) for n in range(1000)))
            print(dict(outcomes))
            await eventually(lambda: len(daemon.workers()) == 3 and not daemon.status()["running"])
            await eventually(lambda: daemon.status()["sandboxes"] == 0 and not left())
        seen.update(daemon.descendants())
        daemon.stop()
        assert list(daemon.state_dir.iterdir()) == [] and not any(map(alive, seen))
    assert outcomes["reward 1"] > 600 and outcomes["reward 0"] == 0
    assert outcomes["cancelled"] > 20 and outcomes["retried"] > 5 and outcomes["kills"] > 10
