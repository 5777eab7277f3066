"""What the two local runtimes do beyond the conformance suite."""
# ruff: noqa: F401, F811

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import structlog

from rolloutd.runtimes import SandboxGone, SandboxSpec
from rolloutd.runtimes.conformance import FAMILY, until
from rolloutd.runtimes.manager import check_spec
from rolloutd.runtimes.settings import RuntimeSettings
from rolloutd.runtimes.subprocess import SubprocessRuntime
from tests.rigs import netns
from tests.rigs.images import small_image
from tests.rigs.podman import rootfs
from tests.runtimes.local import manager, need_bubblewrap, outlast, runtime, sandbox
from tests.shared_data import ROOT, unavailable

OWNER = """
import asyncio, pathlib, sys
from rolloutd.runtimes.conformance import FAMILY
from tests.runtimes.local import sandbox
async def main():
    async with sandbox(pathlib.Path(sys.argv[1]), sys.argv[2]) as box:
        print((await box.run(FAMILY)).stdout, flush=True)
        await asyncio.sleep(600)
asyncio.run(main())
"""


def folders(run_dir):
    return list(run_dir.glob("w1/rolloutd-*"))


def test_subprocess_warns_once_and_refuses_nothing(monkeypatch):
    monkeypatch.setattr(SubprocessRuntime, "_warned", False)
    monkeypatch.setattr(
        "rolloutd.runtimes.subprocess.log", structlog.wrap_logger(logs := structlog.testing.CapturingLogger())
    )
    for spec in (SandboxSpec(gpu=2, image="x"), SandboxSpec(network=["example.test"])):
        check_spec(RuntimeSettings(runtime="subprocess"), spec)
    assert len(logs.calls) == 1 and "no isolation" in str(logs.calls)


async def test_closing_leaves_no_process_folder_or_descriptor(tmp_path, runtime):
    me = psutil.Process()
    others, descriptors = set(me.children(recursive=True)), me.num_fds()
    async with sandbox(tmp_path, runtime) as box:
        await box.start(["sleep", "600"], stdin=bytes(1 << 20))
        await box.run(f"{FAMILY} mkdir -p closed/in; chmod 0 closed; mkdir -p $(printf 'd/%.0s' $(seq 1100))")
        started = set(me.children(recursive=True)) - others
    assert len(started) >= 6 and not any(process.is_running() for process in started)
    assert folders(tmp_path) == [] and me.num_fds() <= descriptors


def test_a_killed_owner_takes_its_sandboxes_along(tmp_path, runtime):
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path, runtime], stdout=subprocess.PIPE, cwd=ROOT) as owner:
        assert b"started\n" in iter(owner.stdout.readline, b"")
        started = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert len(started) >= 5 and outlast(started) == []
    assert folders(tmp_path) == []


async def test_a_command_that_kills_its_keeper_is_an_error_and_is_cleared_up(tmp_path):
    async with sandbox(tmp_path, "subprocess") as box:
        await box.run(FAMILY)
        started = [psutil.Process(int(await box.read(f"{name}.pid"))) for name in ("child", "orphan", "setsid")]
        with pytest.raises(SandboxGone):
            await box.run("kill -KILL $PPID")
    assert outlast(started) == [] and folders(tmp_path) == []


async def test_a_dead_launcher_costs_no_sandbox(tmp_path):
    async with manager(tmp_path, "subprocess") as sandboxes, sandboxes.open() as before:
        sandboxes.runtime._launcher.process.kill()
        sandboxes.runtime._launcher.process.wait()
        async with sandboxes.open() as after:
            assert [(await box.run("echo hi")).stdout for box in (before, after)] == ["hi\n"] * 2


async def test_long_command_lines_work_up_to_the_kernels_limit(tmp_path, runtime):
    async with sandbox(tmp_path, runtime) as box:
        assert (await box.run(["printf", "%s", *["x" * 100_000] * 5])).stdout == "x" * 500_000
        too_long = await box.run(["echo", "x" * 3_000_000])
        assert too_long.exit_code == 126 and "too long" in too_long.stderr


async def test_a_background_writer_is_neither_blocked_nor_killed(tmp_path, runtime):
    async with sandbox(tmp_path, runtime) as box:
        await box.run("(until [ -e go ]; do sleep 0.02; done; head -c 500000 /dev/zero && touch done) &")
        await box.write("go", "")
        await until(box, "[ -e done ]")
        assert await box.read("done") == b""


async def test_hundreds_of_calls_at_once(tmp_path):
    async with sandbox(tmp_path, "subprocess") as box:
        await asyncio.gather(*(box.write(f"f{n}", str(n)) for n in range(600)))
        assert await asyncio.gather(*(box.read(f"f{n}") for n in range(600))) == [b"%d" % n for n in range(600)]


@pytest.mark.rig
@pytest.mark.parametrize("runtime", ["bubblewrap", pytest.param("subprocess", marks=pytest.mark.slow)], indirect=True)
async def test_a_file_of_one_gib_goes_in_and_out(tmp_path, runtime):
    data = os.urandom(1 << 20) * 1024
    async with sandbox(tmp_path, runtime) as box:
        await box.write("big", data)
        assert (await box.run("stat -c %s big")).stdout == f"{len(data)}\n"
        same = await box.read("big") == data
        assert same
        with pytest.raises(OSError, match="1 GiB"):
            await box.write("big", bytes((1 << 30) + 1))


@pytest.mark.rig
def test_all_of_this_holds_for_a_user_without_privileges():
    tests = [f"tests/runtimes/test_{name}.py" for name in ("conformance", "bubblewrap", "local", "disks")]
    _pytest_without_privileges(*tests, "-k", "(bubblewrap and not refused_at_start) or closing_leaves or changes_stay")


@pytest.mark.slow
def test_images_work_for_a_user_without_privileges():
    small_image()
    tests = ["tests/runtimes/test_images.py", "-m", "rig", "-k", "bubblewrap and (failed or count or killed or view)"]
    with pytest.raises(AssertionError, match="set BUILDAH_ISOLATION=rootless"):  # This user has no ranges of ids.
        _pytest_without_privileges(*tests, "-x", prefix=netns.command([]))
    _pytest_without_privileges(*tests, prefix=netns.command(["env", "BUILDAH_ISOLATION=rootless"]))


@pytest.mark.rig
def test_disks_and_views_work_with_an_old_bubblewrap(tmp_path):
    old = rootfs() / "usr/bin/bwrap"
    if "--overlay" in subprocess.run([old, "--help"], capture_output=True, text=True).stdout:
        pytest.skip("this Debian's bubblewrap is a new one")
    (tmp_path / "bwrap").symlink_to(old)
    tests = ["tests/runtimes/test_disks.py", "tests/runtimes/test_conformance.py", "-k", "changes_stay or private_view"]
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests], cwd=ROOT, env=env, capture_output=True, text=True
    )
    assert "4 passed" in done.stdout, done.stdout[-6000:]


def _pytest_without_privileges(*tests, prefix=()):
    need_bubblewrap()
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        unavailable("this needs root and setpriv")
    view, opened = ["bwrap", "--dev-bind", "/", "/"], set()
    for path in map(Path, (sys.base_prefix, ROOT, sys.prefix)):  # The user must get at them, wherever they are.
        if closed := [folder for folder in reversed(path.parents) if not folder.stat().st_mode & 0o001]:
            view += ["--tmpfs", closed[0]] * (closed[0] not in opened)
            view += [word for folder in reversed(path.parents[:-1]) for word in ("--dir", folder)]
            view += ["--ro-bind", path, path]
            opened.add(closed[0])
    user = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups", "--no-new-privs", "--bounding-set=-all"]
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, 54321, 54321)
        Path(home, "passwd").write_text(f"{Path('/etc/passwd').read_text()}user:x:54321:54321::{home}:/bin/sh\n")
        view += ["--ro-bind", f"{home}/passwd", "/etc/passwd"]  # buildah refuses a user who has no name.
        pytest_ = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={home}/t", *tests]
        env = {"PATH": os.defpath, "HOME": home, "TMPDIR": home, "CI": "1"}
        done = subprocess.run([*prefix, *view, *user, *pytest_], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
