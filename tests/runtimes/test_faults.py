"""The line between what the model did, which is scored, and what the infrastructure did, which is not."""

import asyncio
import errno
import time

import psutil
import pytest

from rolloutd.envs import Env, Task, reward
from rolloutd.envs.testing import run_rollout
from rolloutd.runtimes import RunResult, SandboxError
from rolloutd.runtimes.conformance import until
from tests.runtimes.local import manager, outlast, sandbox


def scored(use):
    """The trace of a rollout whose reward hides whatever `use` raises."""

    class Careless(Env[Task]):
        @reward
        async def zero(self, r):
            try:
                async with r.sandbox() as box:
                    await use(box)
            except Exception:
                return 0
            return 1

    return run_rollout(Careless, {"prompt": "-"}, replies="-", runtime="subprocess", allow_errors=True)


def raising(error):
    async def method(*arguments):
        raise error

    return method


@pytest.mark.parametrize("call", ["run", "wait", "kill", "kill_all", "checkpoint", "tunnel"])
def test_a_fault_that_the_environment_catches_still_fails_the_rollout(call):
    async def use(box):
        process = await box.start("sleep 600")
        box.link.hang_up()
        box._checkpoint = box._tunnel = raising(SandboxError("the service is down"))
        arguments = {"run": ["true"], "tunnel": [1]}.get(call, [])
        await getattr(process if call in ("wait", "kill") else box, call)(*arguments)

    trace = scored(use)
    assert (trace.reward, trace.error.phase) == (None, "sandbox")


@pytest.mark.parametrize("error", [ConnectionResetError(), TimeoutError(), OSError(errno.EMFILE, "-"), KeyError()])
def test_a_runtimes_stray_error_does_not_pass_for_a_missing_file(error):
    async def use(box):
        box._read = raising(error)
        await box.read("answer")

    trace = scored(use)
    assert (trace.reward, trace.error.code) == (None, "sandbox_failed")


def test_a_missing_file_a_probe_and_a_call_cut_off_by_closing_are_no_faults():
    async def leave_running(box):
        waiting = asyncio.ensure_future((await box.start("sleep 600")).wait())
        waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
        await box.run("true")

    uses = (lambda box: box.read("missing"), lambda box: box.checkpoint(), leave_running)
    assert [scored(use).reward for use in uses] == [0, 0, 1]


async def test_a_command_that_finished_while_the_worker_was_busy_has_not_timed_out(tmp_path):
    async with manager(tmp_path, "subprocess") as sandboxes, sandboxes.open() as box:
        keeper = psutil.Process(sandboxes.runtime._keepers[box.name])
        running = asyncio.create_task(box.run("touch ready; echo done", timeout=0.01))
        await asyncio.sleep(0)
        while not list(tmp_path.glob("w1/*/work/ready")) or outlast(keeper.children()):
            time.sleep(0.01)
        time.sleep(0.02)
        assert await running == RunResult(0, "done\n")


async def test_a_host_with_no_room_for_a_process_is_a_fault(tmp_path):
    async with manager(tmp_path, "subprocess") as sandboxes, sandboxes.open() as box:
        await box.run(["true"])
        keeper = psutil.Process(sandboxes.runtime._keepers[box.name])
        _, hard = keeper.rlimit(psutil.RLIMIT_NOFILE)
        keeper.rlimit(psutil.RLIMIT_NOFILE, (keeper.num_fds() + 4, hard))  # Room for the streams, and for no pipe.
        with pytest.raises(SandboxError, match="host could not start"):
            await box.run(["true"])
        keeper.rlimit(psutil.RLIMIT_NOFILE, (hard, hard))


async def test_a_command_that_failed_while_the_host_ran_out_of_memory_is_a_fault(tmp_path, monkeypatch):
    events = tmp_path / "memory.events"  # Stands in for the kernel's count.
    events.write_text("oom 7\noom_kill 7\n")
    monkeypatch.setattr("rolloutd.runtimes.bubblewrap.plan._memory_events", lambda: str(events))
    async with sandbox(tmp_path) as box:
        killed, spared = [await box.start(f"until [ -e go ]; do sleep 0.02; done; exit {code}") for code in (137, 0)]
        await until(box, "true")
        events.write_text("oom 8\noom_kill 8\n")
        await box.write("go", "")
        with pytest.raises(SandboxError, match="ran out of memory"):
            await killed.wait()
        assert (await spared.wait(), await box.run("exit 137")) == (RunResult(0), RunResult(137))
