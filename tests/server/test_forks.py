"""What a worker inherits from the loading of its environment: open files, threads and code."""

import asyncio
import os
import shutil
import signal
from pathlib import Path

import pytest

from rolloutd.clients import AsyncClient, NotReady
from tests.daemon import Daemon, eventually, rolloutd
from tests.server.stage import TOY

pytestmark = pytest.mark.lengthy

ARCHIVE = Path(__file__).with_name("archive.py")
THREADED = Path(__file__).with_name("threaded.py")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("forks")


@pytest.fixture(scope="module")
def daemon(folder):
    envs = f"archive={ARCHIVE}:Archive", f"brief={ARCHIVE}:BriefThread"
    with Daemon(*envs, "--workers", "2", env={"ARCHIVE": str(folder)}) as running:
        yield running


@pytest.fixture
def on_both_workers(daemon, client, tmp_path):
    async def run(*tasks):
        await eventually(lambda: not daemon.status()["running"])
        tasks = [task | {"meeting": str(tmp_path)} for task in tasks]
        traces = await asyncio.gather(*(client.run_rollout(task, model=TOY, env="archive") for task in tasks))
        assert [trace.error for trace in traces] == [None, None]
        return traces

    return run


@pytest.mark.parametrize("file", ["binary", "text", "unbuffered", "updatable", "deleted"])
async def test_two_workers_that_seek_in_a_file_opened_at_load_each_read_their_own_record(on_both_workers, file):
    traces = await on_both_workers({"read": file, "record": 2}, {"read": file, "record": 7})
    assert [trace.info["digits"] for trace in traces] == ["2", "7"]


async def test_each_worker_reads_on_from_where_loading_stopped(on_both_workers):
    traces = await on_both_workers({"read": "begun"}, {"read": "begun"})
    assert [trace.info["digits"] for trace in traces] == ["1", "1"]


@pytest.mark.parametrize("mode", ["a", "w"])
async def test_a_log_opened_at_load_and_written_by_two_workers_loses_no_line(on_both_workers, folder, mode):
    await on_both_workers({"write": mode, "prompt": "left"}, {"write": mode, "prompt": "right"})
    wanted = ["loaded", *(f"{side} {line}" for side in ("left", "right") for line in range(100))]
    assert sorted((folder / f"{mode}.log").read_text().splitlines()) == sorted(wanted)


async def test_workers_are_still_forked_if_a_thread_from_loading_soon_ends(client):
    traces = await asyncio.gather(*(client.run_rollout(0, model=TOY, env="brief") for _ in range(2)))
    assert [trace.info["forked"] for trace in traces] == [True, True]


@pytest.fixture(scope="module")
def threaded(folder):
    """Two copies of an environment that cannot be forked, each in the folder of its name."""
    for name in ("code", "tasks"):
        (folder / name).mkdir()
        shutil.copy(THREADED, folder / name)
        (folder / name / "tasks.jsonl").write_text('{"prompt": "hello", "price": 1}\n')
    envs = [f"{name}={folder / name / THREADED.name}" for name in ("code", "tasks")]
    with Daemon(*envs, "--workers", "1", "--recycle-after", "1") as running:
        yield running


async def expect_the_old_reward_or_advice_to_reload(daemon, client, env, logged):
    """`logged` is the length of the log at the edit."""

    def advised():
        [status] = [each for each in daemon.status()["envs"] if each["name"] == env]
        return "reload" in f"{daemon.log()[logged:]} {status['problem']}"

    work = asyncio.create_task(client.run_rollout(0, model=TOY, env=env))
    await eventually(lambda: work.done() or advised())
    if work.cancel():
        return
    try:
        trace = work.result()
    except NotReady as refusal:
        assert "reload" in str(refusal) or advised()
    else:
        assert trace.reward == 1 or (trace.error and ("reload" in trace.error.cause or advised()))


async def test_edited_tasks_are_not_served_by_a_dead_workers_replacement(threaded, folder):
    async with AsyncClient(threaded.address) as client:
        [worker] = [worker for worker in threaded.workers() if worker["env"] == "tasks"]
        logged = len(threaded.log())
        (folder / "tasks" / "tasks.jsonl").write_text('{"prompt": "hello", "price": 20}\n')
        os.kill(worker["pid"], signal.SIGKILL)
        await expect_the_old_reward_or_advice_to_reload(threaded, client, "tasks", logged)


async def test_edited_code_is_not_served_by_a_recycled_workers_replacement_until_a_reload(threaded, folder):
    async with AsyncClient(threaded.address) as client:
        before, logged = (await client.info("code")).fingerprint, len(threaded.log())
        (folder / "code" / THREADED.name).write_text(THREADED.read_text().replace("VERSION = 1", "VERSION = 20"))
        assert (await client.run_rollout(0, model=TOY, env="code")).reward == 1  # Its worker's last.
        await expect_the_old_reward_or_advice_to_reload(threaded, client, "code", logged)
        assert (await client.info("code")).fingerprint == before

        reloaded = await asyncio.to_thread(rolloutd, "reload", "--connect", threaded.address)
        assert reloaded.returncode == 0, reloaded.stderr
        assert (await client.info("code")).fingerprint != before
        assert (await client.run_rollout(0, model=TOY, env="code")).reward == 20
