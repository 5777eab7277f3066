# ruff: noqa: F401, F811
"""The container runtime, against a real Podman service."""

import asyncio
import dataclasses
import inspect
import json

import pytest

from rolloutd.protocol.errors import SetupError
from rolloutd.runtimes import Owner, RunResult, SandboxError, SandboxGone, SandboxSpec
from rolloutd.runtimes.conformance import until
from rolloutd.runtimes.errors import SandboxStartError
from rolloutd.runtimes.manager import Sandboxes, check_spec
from rolloutd.runtimes.settings import RuntimeSettings
from rolloutd.runtimes.sweep import sweep
from tests.daemon import eventually
from tests.rigs.podman import podman
from tests.runtimes.remote import GuestShellConformance, clear_cache, container_settings, owner, sandboxes

pytestmark = pytest.mark.rig


@pytest.fixture
def settings(podman, tmp_path):
    settings = container_settings(podman, tmp_path)
    yield settings
    clear_cache(settings)
    assert podman.containers() == []


FILL = "import os, time\nwhile True:\n  try: os.fork()\n  except OSError: os.write(1, b'.'); time.sleep(0.2)"


async def fill(box):
    """Start a command, and return it once it has used up the sandbox's processes."""
    process = await box.start(["python3", "-c", FILL])
    await eventually(lambda: process._process.stdout.data)
    return process


# A container costs more to make than most tests do to run, so those that need only a `box` take turns in one.
SHARING = {
    name: test
    for name, test in inspect.getmembers(GuestShellConformance, inspect.iscoroutinefunction)
    if list(inspect.signature(test).parameters) == ["self", "box"] and not hasattr(test, "pytestmark")
}


class TestConformance(GuestShellConformance):
    @pytest.mark.timeout(600)
    async def test_all_that_can_share_a_sandbox(self, box):
        assert len(SHARING) > 20
        max_output = box.max_output
        for test in SHARING.values():
            await test(self, box)
            box.max_output = max_output
            await box.kill_all()
            assert await box.run("rm -rf ./*") == RunResult(0)


for name in SHARING:
    setattr(TestConformance, name, None)


@pytest.mark.parametrize(
    "field",
    [{"network": ["example.test"]}, {"checkpoint": "c"}, {"gpu": "A100"}, {"gpu": 1}, {"cpu": 4096}, {"cpu": 0.001}],
)
def test_a_spec_that_it_cannot_enforce_is_refused_at_start(settings, field):
    with pytest.raises(SetupError, match=f"cannot enforce {next(iter(field))}="):
        check_spec(settings, SandboxSpec(**field))


async def test_the_spec_reaches_the_engine(sandboxes, podman, owner, tmp_path):
    (tmp_path / "a:b c").write_text("mounted")
    mount = {"source": tmp_path / "a:b c", "target": "/data/file"}
    async with sandboxes.open(SandboxSpec(cpu=0.5, processes=40, labels={"team": "x"}, mounts=[mount])) as box:
        [state] = json.loads(podman.run("inspect", box.name))
        assert state["Config"]["Labels"].items() >= ({"team": "x"} | owner.labels).items()
        assert [state["HostConfig"][key] for key in ("CpuQuota", "CpuPeriod", "PidsLimit")] == [50_000, 100_000, 40]
        assert await box.read("/data/file") == b"mounted"
        with pytest.raises(OSError, match="Read-only"):
            await box.write("/data/file", "changed")
        assert (await box.run("ls /sys/class/net")).stdout == "lo\n"
        status = (await box.read("/proc/self/status")).decode()
        assert "NoNewPrivs:\t1" in status and "CapBnd:\t00000000000004fb" in status


async def test_a_memory_hog_fails_and_the_sandbox_lives(sandboxes):
    async with sandboxes.open(SandboxSpec(memory="128MiB")) as box:
        assert (await box.run(["python3", "-c", "b'x' * (32 << 20)"])).exit_code == 0
        assert (await box.run(["python3", "-c", "b'x' * (512 << 20)"])).exit_code in (1, 137)
        assert await box.run("true") == RunResult(0)


async def test_a_command_that_uses_up_the_processes_can_still_be_killed(sandboxes):
    async with sandboxes.open(SandboxSpec(processes=16)) as box:
        await (await fill(box)).kill()
        await until(box, "! grep -qs '^Name:.python' /proc/[0-9]*/status")  # Not even as zombies.


async def test_it_reaches_the_workers_socket_and_cannot_replace_it(sandboxes):
    def greet(reader, writer):
        writer.write(b"hello")
        writer.close()

    call = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); print(s.recv(9))"
    async with sandboxes.open() as box, await asyncio.start_unix_server(greet, sandboxes.sockets / "s"):
        assert box.host.route == "socket"
        assert (await box.run(["python3", "-c", call, f"{box.host.sockets}/s"])).stdout == "b'hello'\n"
        assert (await box.run(["rm", f"{box.host.sockets}/s"])).exit_code == 1


async def test_a_container_killed_from_outside_is_an_error_and_no_result(sandboxes, podman):
    async with sandboxes.open() as box:
        process = await box.start(["sleep", "600"])
        await asyncio.to_thread(podman.run, "kill", box.name)
        for call in (process.wait(), box.run("true"), box.read("/etc/passwd"), box.kill_all()):
            with pytest.raises(SandboxGone):
                await call


async def test_a_missing_image_is_named(sandboxes):
    with pytest.raises(SandboxStartError, match="pull localhost/missing"):
        async with sandboxes.open(SandboxSpec(image="localhost/missing")):
            pass


async def test_an_image_with_no_shell_fails_its_start(sandboxes, podman):
    podman.run("import", "--quiet", "-", "localhost/empty", input="\0" * 1024)
    try:
        with pytest.raises(SandboxStartError, match=r"localhost/empty.*sh"):
            async with sandboxes.open(SandboxSpec(image="localhost/empty")):
                pass
    finally:
        podman.run("rmi", "localhost/empty")


async def test_a_sweep_takes_one_workers_containers_and_no_others(settings, sandboxes, podman, owner, tmp_path):
    (tmp_path / "neighbour").mkdir()
    sibling = Sandboxes(settings, dataclasses.replace(owner, worker="w10"))
    neighbour = Sandboxes(settings, Owner(f"{owner.daemon}0", "w1", tmp_path / "neighbour"))
    async with sandboxes.open(), sandboxes.open(), sibling.open() as second, neighbour.open() as third:
        assert await sweep(owner.run_dir, "w1") == 2
        assert {each["Names"][0] for each in podman.containers()} == {second.name, third.name}
        assert await sweep(owner.run_dir) == 1
        assert await third.run("true") == RunResult(0)
    await sibling.aclose()
    await neighbour.aclose()


async def test_a_sandbox_that_the_model_filled_or_wrecked_is_no_fault(sandboxes):

    async def unusable():
        assert (await box.run("true")).exit_code != 0
        for call in (box.read("/etc/passwd"), box.write("f", "x")):
            with pytest.raises(OSError):
                await call

    async with sandboxes.open(SandboxSpec(processes=16)) as box:
        await fill(box)
        await unusable()
        await box.kill_all()
        assert await box.run("rm $(command -v sh)") == RunResult(0)
        await unusable()
        assert box.failure is None
