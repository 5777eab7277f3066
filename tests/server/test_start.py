import asyncio
import signal
import socket
from pathlib import Path

import pytest

from rolloutd.clients import AsyncClient, NotReady
from tests.daemon import Daemon, alive, eventually, rolloutd
from tests.server.stage import PUPPET, TOY, dealer, receive, request

pytestmark = pytest.mark.lengthy


def failed_start(tmp_path, *args, **variables):
    bind = [] if "--bind" in args else ["--bind", "ipc://daemon.sock"]
    result = rolloutd("serve", *args, *bind, cwd=tmp_path, env=variables)
    assert result.returncode == 2, result.stderr
    assert not (tmp_path / "daemon.sock").exists()
    return result.stderr


def test_a_misspelt_environment_fails_the_start_of_all(tmp_path):
    assert "arithmetic" in failed_start(tmp_path, PUPPET, "arithmetik")


@pytest.mark.parametrize(
    ("code", "causes"),
    [
        ("x = 1\nraise ValueError('no data')", ['broken.py", line 2', "ValueError: no data"]),
        ("import os\nos._exit(3)", ["exited with status 3"]),
    ],
)
def test_an_environment_that_cannot_load_fails_the_start_with_its_cause(tmp_path, code, causes):
    (tmp_path / "broken.py").write_text(code)
    said = failed_start(tmp_path, "broken.py")
    assert all(cause in said for cause in causes), said


def test_a_setup_that_raises_fails_the_start(tmp_path):
    assert "RuntimeError: the licence server is down" in failed_start(tmp_path, PUPPET, PUPPET_BROKEN=PUPPET)


def test_a_port_in_use_fails_the_start(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        assert f"{address}: the address is already in use" in failed_start(tmp_path, PUPPET, "--bind", address)


def test_a_live_socket_and_a_plain_file_are_not_replaced(tmp_path, daemon):
    assert "already in use" in failed_start(tmp_path, PUPPET, "--bind", daemon.address)
    (tmp_path / "notes").write_text("mine")
    assert "not a socket" in failed_start(tmp_path, PUPPET, "--bind", "ipc://notes")
    assert (tmp_path / "notes").read_text() == "mine"


async def test_while_loading_health_says_so_and_requests_wait(tmp_path):
    file, gate = slow_to_load(tmp_path)
    with Daemon(file, wait=False) as daemon:
        async with AsyncClient(daemon.address) as client:
            early = asyncio.create_task(client.run_rollout(0, model=TOY))
            assert not (await client.health(timeout=60)).ready
            with pytest.raises(NotReady, match="slow is loading"):
                await client.wait_ready(timeout=2)
            gate.touch()
            assert (await early).reward == 1.0


async def test_a_daemon_killed_while_loading_leaves_no_process(tmp_path):
    (tmp_path / "endless.py").write_text(f"import time\nopen('{tmp_path}/loading', 'w')\ntime.sleep(1000)")
    with Daemon(tmp_path / "endless.py", wait=False) as daemon:
        await eventually((tmp_path / "loading").exists)
        [template] = daemon.descendants()
        daemon.kill()
        await eventually(lambda: not alive(template))


def slow_to_load(tmp_path):
    gate, file = tmp_path / "loaded", tmp_path / "slow.py"
    file.write_text(Path(PUPPET).read_text() + f"while not os.path.exists('{gate}'):\n    time.sleep(0.02)\n")
    return file, gate


async def test_a_client_that_goes_while_the_daemon_loads_leaves_no_work(tmp_path, stage):
    file, gate = slow_to_load(tmp_path)
    with Daemon(file, wait=False) as daemon:
        with dealer(daemon.address) as leaving:
            leaving.send_multipart(request("work", fields=stage.task()))
            leaving.send_multipart(request("health", "health"))
            assert receive(leaving)[0] == "health"
        await eventually(lambda: "a client has gone" in daemon.log())
        gate.touch()
        await eventually(lambda: daemon.status()["ready"])
        assert (daemon.status()["running"], daemon.status()["queued"]) == (0, 0)


async def test_a_reload_while_one_of_two_environments_loads_waits_for_the_start(tmp_path):
    file, gate = slow_to_load(tmp_path)
    with Daemon(PUPPET, file, "--workers", "1", wait=False) as daemon:
        await eventually(lambda: '"worker ready"' in daemon.log())
        daemon.process.send_signal(signal.SIGHUP)
        assert not daemon.status()["ready"]
        gate.touch()
        await eventually(lambda: daemon.log().count('"reloaded"') == 2)
        assert daemon.status()["ready"]


async def test_an_environments_print_reaches_a_log_file_at_once():
    with Daemon(PUPPET, "--workers", "1", env={"PYTHONUNBUFFERED": ""}) as daemon:
        async with AsyncClient(daemon.address) as client:
            await client.run_rollout({"then": "print"}, model=TOY)
        assert "a line from the environment\n" in daemon.log()
