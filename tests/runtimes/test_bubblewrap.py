import asyncio
import errno
import os
import socket
import sys
from pathlib import Path

import psutil
import pytest

from rolloutd.protocol.errors import SetupError
from rolloutd.runtimes import SandboxGone, SandboxSpec
from rolloutd.runtimes.conformance import until
from rolloutd.runtimes.errors import SandboxStartError
from rolloutd.runtimes.manager import check_spec
from rolloutd.runtimes.settings import RuntimeSettings
from tests.runtimes.local import manager, need_bubblewrap, outlast, sandbox

FORK_UNTIL_REFUSED = """
import os, time
made = 0
try:
    while made < 100:
        if os.fork() == 0:
            time.sleep(600)
        made += 1
except BlockingIOError:
    pass
print(made)
"""


async def python(box, code, **options):
    return await box.run(["python", "-I", "-S", "-c", code], **options)


async def test_it_shows_a_read_only_system_and_python_and_nothing_else(tmp_path):
    (tmp_path / "secret").write_text("x")
    async with sandbox(tmp_path) as box:
        version = await box.run(["python", "-c", "import sys, pydantic; print(sys.version)"])
        assert version.stdout.strip() == sys.version
        for folder in ("/", "/usr", "/etc", "/dev", "/run/host", f"{sys.prefix}/lib", f"{sys.base_prefix}/bin"):
            assert "Read-only" in (await box.run(["touch", f"{folder}/probe"])).stderr, folder
        for path in (tmp_path / "secret", __file__, "/etc/shadow", "/sys"):
            assert (await box.run(["test", "-e", path])).exit_code == 1, path
        for path in (await box.run("find /root /home -mindepth 1 -maxdepth 2")).stdout.splitlines():
            prefixes = map(Path, (sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)))
            assert any(prefix.is_relative_to(path) or Path(path).is_relative_to(prefix) for prefix in prefixes)


async def test_the_daemons_packages_can_be_hidden(tmp_path):
    async with manager(tmp_path, venv=False) as sandboxes, sandboxes.open() as box:
        assert (await box.run(["python", "-c", "print(6 * 7)"])).stdout == "42\n"
        assert (await box.run(["test", "-e", pytest.__file__])).exit_code == (sys.prefix != sys.base_prefix)


async def test_commands_have_no_privilege_and_no_stray_descriptor(tmp_path):
    async with sandbox(tmp_path) as box:
        status = (await box.run(["cat", "/proc/self/status"])).stdout
        assert "CapEff:\t0000000000000000" in status and "NoNewPrivs:\t1" in status
        assert (await box.run("yes | head -1")).stderr == ""  # SIGPIPE is not ignored, as it is in Python.
        assert (await box.run("cat /proc/self/uid_map")).stdout.split()[1] != "0" or os.geteuid() != 0
        assert (await box.run("ls /proc/$$/fd")).stdout.split() == ["0", "1", "2"]
        assert (await box.run(["unshare", "-U", "true"])).exit_code == 1
        assert (await box.run("whoami > /dev/stderr")).stderr == "sandbox\n"


@pytest.mark.parametrize("network", ["none", "open"])
async def test_a_server_of_the_hosts_is_reached_only_on_an_open_network(tmp_path, network):
    with socket.create_server(("127.0.0.1", 0)) as server:
        async with sandbox(tmp_path, network=network) as box:
            result = await python(box, f"import socket; socket.create_connection({server.getsockname()})")
            assert box.host.route == {"none": "socket", "open": "loopback"}[network]
    assert ("ConnectionRefusedError" in result.stderr) if network == "none" else result.exit_code == 0


async def test_commands_share_a_loopback_and_reach_the_hosts_sockets(tmp_path):
    async with manager(tmp_path) as sandboxes, sandboxes.open() as box:
        with socket.socket(socket.AF_UNIX) as host:
            host.bind(str(sandboxes.sockets / "s"))
            (sandboxes.sockets / "s").chmod(0o666)
            host.listen()
            relay = await box.start(
                ["python", "-c", "import socket as s; l = s.create_server(('localhost', 8000)); open('up', 'w')\n"
                 f"u = s.socket(s.AF_UNIX); u.connect('{box.host.sockets}/s'); u.send(l.accept()[0].recv(9))"]
            )  # fmt: skip
            await until(box, "[ -e up ]")
            await python(box, "import socket; socket.create_connection(('localhost', 8000)).send(b'hi')")
            assert (await relay.wait()).exit_code == 0
            with host.accept()[0] as connection:
                assert connection.recv(9) == b"hi"


async def test_mounts_are_read_only_also_from_below_a_closed_folder(tmp_path):
    data = tmp_path / "closed" / "data"
    data.mkdir(parents=True)
    (data / "f").write_text("shown")
    (data / "f").chmod(0o666)
    data.parent.chmod(0o700)
    async with sandbox(tmp_path, mounts=[data, {"source": data / "f", "target": "/workspace/in/f"}]) as box:
        assert (await box.run(["cat", data / "f", "in/f"])).stdout == "shownshown"
        assert (await box.run("touch in/beside /tmp/beside")).exit_code == 0
        for path in (data / "f", "in/f"):
            with pytest.raises(OSError, match="Read-only"):
                await box.write(path, "changed")


@pytest.mark.parametrize("runtime", ["bubblewrap", "subprocess"])
async def test_planted_links_and_fifos_reach_no_host_file_and_do_not_hang(tmp_path, runtime):
    host = tmp_path / "host"
    host.mkdir()
    (host / "f").write_text("the host's")
    async with sandbox(tmp_path, runtime) as box, asyncio.timeout(60):
        await box.run(f"ln -s {host}/f file; ln -s {host} folder; ln -s /proc/self/status proc; mkfifo fifo")
        for path in ("file", "folder/f", "proc", "fifo"):
            with pytest.raises(OSError):
                await box.read(path)
        for path in ("file", "folder/f", "folder/new/f", "proc", "fifo"):
            with pytest.raises(OSError):
                await box.write(path, "changed")
        await box.run("echo own > own; ln -s own alias")
        assert await box.read("alias") == b"own\n"
    assert [(path.name, path.read_text()) for path in host.iterdir()] == [("f", "the host's")]


async def test_each_sandbox_has_its_own_limit_on_processes(tmp_path):
    spec = SandboxSpec(processes=10)
    async with manager(tmp_path) as sandboxes, sandboxes.open(spec) as first, sandboxes.open(spec) as second:
        assert [(await python(box, FORK_UNTIL_REFUSED)).stdout for box in (first, second)] == ["9\n", "9\n"]
        await first.start(["sleep", "600"])
        assert (await first.run(["true"])).exit_code == 126  # A full sandbox is the model's doing.
        await first.kill_all()
        assert (await first.run(["true"])).exit_code == 0


async def test_a_timeout_ends_processes_that_keep_forking(tmp_path):
    code = "import os\nwhile True:\n    try: os.fork() or os.setsid()\n    except OSError: pass"
    async with sandbox(tmp_path, processes=8) as box:
        await box.start(["sleep", "600"])
        assert (await python(box, code, timeout=0.3)).timed_out
        assert sorted((await box.run("exec cat /proc/[0-9]*/comm")).stdout.split()) == ["cat", "cat", "sleep"]


async def test_memory_is_limited_for_a_process_and_for_all_together(tmp_path):
    def hold(mib):
        return [
            "python",
            "-I",
            "-S",
            "-c",
            f"import time; x = b'x' * ({mib} << 20); open('held', 'w'); time.sleep(600)",
        ]

    async with sandbox(tmp_path, memory="100MiB") as box, asyncio.timeout(60):
        assert "MemoryError" in (await box.run(hold(120))).stderr
        larger = await box.start(hold(70))
        await until(box, "[ -e held ]")
        await box.start(hold(45))
        assert (await larger.wait()).exit_code == 137
        shared = "import mmap, time; m = mmap.mmap(-1, 200 << 20)\nfor _ in range(200): m.write(bytes(1 << 20))"
        assert (await python(box, f"{shared}\ntime.sleep(600)")).exit_code == 137


async def test_one_disk_limit_covers_every_writable_folder(tmp_path):
    async with sandbox(tmp_path, disk="10MiB") as box:
        for folder in (box.workdir, "/tmp", "/dev/shm"):
            await box.write(f"{folder}/f", bytes(3 << 20))
        with pytest.raises(OSError) as raised:
            await box.write("more", bytes(3 << 20))
        assert raised.value.errno == errno.ENOSPC
        assert "No space left" in (await box.run("echo x | cat > /var/tmp/more")).stderr


async def test_killing_every_process_inside_does_not_break_it(tmp_path):
    async with sandbox(tmp_path) as box:
        assert (await box.run("echo $PPID; cat /proc/1/comm")).stdout == "0\ncat\n"  # Only then is the next safe.
        await box.run("kill -KILL 1 -1")
        assert (await box.run("echo well")).stdout == "well\n"


@pytest.mark.parametrize("victim", ["keeper", "bwrap", "process 1"])
async def test_a_sandbox_killed_from_outside_is_an_error_and_leaves_nothing(tmp_path, victim):
    async with manager(tmp_path) as sandboxes, sandboxes.open() as box:
        running = asyncio.create_task(box.run("touch ready; exec sleep 600"))
        await until(box, "[ -e ready ]")
        keeper = psutil.Process(sandboxes.runtime._keepers[box.name])
        everything = keeper.children(recursive=True)
        (bwrap,) = (child for child in keeper.children() if child.name() == "bwrap")
        {"keeper": keeper, "bwrap": bwrap, "process 1": bwrap.children()[0]}[victim].kill()
        with pytest.raises(SandboxGone, match="died"):
            await running
    assert outlast(everything) == []


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"image": "oci:/etc"}, "not an image's name"),
        ({"cpu": 1}, "cpu"),
        ({"gpu": "A100:2"}, "gpu"),
        ({"checkpoint": "c"}, "--runtime prime"),
        ({"network": ["example.test"]}, "allow-list"),
        ({"memory": "1MiB"}, "32MiB"),
        ({"mounts": ["/no/such"]}, "does not exist"),
        ({"mounts": ["/tmp"]}, "sandbox's own"),
    ],
)
def test_what_it_cannot_enforce_is_refused_at_start(spec, message):
    with pytest.raises(SetupError, match=message):
        check_spec(RuntimeSettings(), SandboxSpec(**spec))


async def test_a_missing_or_failing_bwrap_is_explained(tmp_path, monkeypatch):
    need_bubblewrap()
    monkeypatch.setattr("rolloutd.runtimes.manager._checked_hosts", set())
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"apt-get install bubblewrap.*--runtime container.*--runtime subprocess"):
        check_spec(RuntimeSettings(), SandboxSpec())
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(SetupError, match=r"(?s)No permissions.*user namespaces.*--runtime container"):
        check_spec(RuntimeSettings(), SandboxSpec())
    monkeypatch.setattr("tests.runtimes.local.need_bubblewrap", lambda: None)
    with pytest.raises(SandboxStartError, match="No permissions"):
        async with sandbox(tmp_path):
            pass
