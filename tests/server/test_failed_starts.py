"""A start that fails gives its cause, to the operator and to a trainer that waits."""

import asyncio
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from rolloutd.clients import AsyncClient, NotReady
from tests.daemon import Daemon
from tests.server.stage import PUPPET

DOOMED = Path(__file__).with_name("doomed.py")
PATIENCE = 15


@pytest.mark.parametrize("kind", ["AtLoad", "AtSetup"])
async def test_wait_ready_raises_the_cause_as_soon_as_the_daemon_fails_to_start(tmp_path, kind):
    gate = tmp_path / "gate"
    envs = f"healthy={PUPPET}", f"doomed={DOOMED}:{kind}"
    with Daemon(*envs, "--workers", "1", env={"DOOMED_GATE": str(gate)}, wait=False) as daemon:
        async with AsyncClient(daemon.address) as client:
            waiting = asyncio.create_task(client.wait_ready(timeout=3600))
            assert not (await client.health(timeout=90)).ready
            gate.touch()
            assert await asyncio.to_thread(daemon.process.wait, 90) == 2
            with pytest.raises(NotReady, match="the licence server is down") as raised:
                await asyncio.wait_for(waiting, PATIENCE)
            assert "doomed" in str(raised.value)
            assert "healthy" not in str(raised.value)


@pytest.fixture
def state_dir():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        trial = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", folder]
        if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
            pytest.skip("cannot mount a tmpfs in a namespace")
        yield folder


@pytest.mark.parametrize("room", ["size=4k", "nr_inodes=2", "nr_inodes=4", "nr_inodes=5"])
def test_a_start_with_a_full_state_folder_gives_the_cause_and_status_2(state_dir, room):
    fill = f'mount -t tmpfs -o mode=700,{room} tmpfs "$0" && head -c 4096 /dev/zero > "$0/filler" && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", fill, state_dir]
    with Daemon(PUPPET, "--workers", "1", state_dir=state_dir, prefix=prefix, wait=False) as daemon:
        status, said = daemon.process.wait(PATIENCE), daemon.log()
        assert "Traceback" not in said
        assert "No space left on device" in said
        assert state_dir in said
        assert status == 2
