import asyncio
import shutil
import subprocess

import pytest

from rolloutd.clients import Model
from tests.daemon import CLI, eventually, rolloutd
from tests.endpoint import ScriptedEndpoint
from tests.shared_data import unavailable


def test_off_a_terminal_it_prints_once(daemon):
    assert "puppet: 0 of 256 slots" in rolloutd("top", "--connect", daemon.address).stdout


@pytest.mark.rig
async def test_in_tmux_it_follows_the_oldest_rollouts_phase_and_q_quits(daemon, client, stage, tmp_path):
    if not shutil.which("tmux"):
        unavailable("tmux is not installed")

    def tmux(*args):
        return subprocess.run(["tmux", "-S", str(daemon.folder / "tmux"), *args], capture_output=True, text=True)

    def oldest_phase():
        rows = tmux("capture-pane", "-p").stdout.partition("OLDEST")[2].splitlines()[1:]
        return rows[0].split()[1] if rows and rows[0] else None

    tmux("new-session", "-d", "-x", "80", "-y", "24", *CLI, "top", "--connect", daemon.address, "--interval", "0.1")
    try:
        with ScriptedEndpoint(lambda _: asyncio.Future()) as silent:
            work = stage.start(client, then="chat", options={"model": Model("m", silent.url)})
            await eventually(lambda: oldest_phase() == "rollout")
            stage.open()
            await eventually(lambda: oldest_phase() == "model")
            work.cancel()
        tmux("send-keys", "q")
        await eventually(lambda: tmux("has-session").returncode)
    finally:
        tmux("kill-server")
