"""deploy/rolloutd.service, installed as the docs say, under a real systemd, and driven from another network."""

import asyncio
import shutil
import subprocess

import pytest

from rolloutd.clients import AsyncClient, Draining, Forbidden
from tests.daemon import eventually
from tests.deploy.helpers import ADDRESS, DEPLOY, HELD, TOY, assert_none_lost, cable_to, documented, hold, status_where
from tests.rigs.netns import loopback_only
from tests.rigs.systemd import booted
from tests.rigs.wheels import wheels
from tests.shared_data import ROOT

pytestmark = [pytest.mark.rig, pytest.mark.timeout(900)]

GATE = "/etc/rolloutd/gate"
CODE = "/etc/rolloutd/held.py"
KEYS = "/etc/rolloutd/keys"
LOAD = 12


@pytest.fixture(scope="module")
def installed():
    with booted(f"--bind-ro={wheels()}:/wheels") as machine, loopback_only(), cable_to(machine.pid):
        listed = subprocess.check_output(["git", "ls-files", "-z", "-c", "-o", "--exclude-standard"], cwd=ROOT)
        archive = subprocess.check_output(
            ["tar", "-c", "--ignore-failed-read", "--null", "-T-"], input=listed, cwd=ROOT
        )
        subprocess.run(machine.command("mkdir /source; tar -xC /source"), input=archive, check=True)
        machine.run(f"cd /source; export PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels\n{documented('systemctl enable')}")
        assert machine.run(documented("journalctl")).startswith("ready\n")
        machine.run(f"cp -a {KEYS} /root/keys")
        yield machine


@pytest.fixture
def machine(installed):
    """With the service running the first version of the `held` environment, on the first keys."""
    shutil.copy(HELD, installed.path(CODE))
    config = (DEPLOY / "rolloutd.toml").read_text().replace("[envs.arithmetic]", '[envs.held]\nenv = "held.py"')
    installed.path("/etc/rolloutd/rolloutd.toml").write_text(config)
    installed.run(f"rm -rf {GATE} {KEYS} /etc/rolloutd/environment; cp -a /root/keys {KEYS}")
    try:
        installed.run("systemctl reset-failed rolloutd; systemctl restart rolloutd")
        yield installed
    finally:
        print(journal(installed)[-5000:])


@pytest.fixture
async def client(machine):
    async with AsyncClient(ADDRESS, key=machine.path(f"{KEYS}/client.key")) as connected:
        yield connected


def show(machine, name):
    return machine.run(f"systemctl show rolloutd --value --property {name}")


def journal(machine):
    return machine.run("journalctl --sync; journalctl --unit rolloutd --output cat")


def processes(machine):
    return machine.attempt("find /proc -maxdepth 1 -user rolloutd").stdout.split()


async def hold_sandboxes(client):
    traces = await hold(client, LOAD, GATE)
    await status_where(client, lambda status: status.sandboxes == LOAD)
    return traces


def test_the_unit_is_valid_and_its_exposure_is_at_most_3(installed):
    installed.run("systemd-analyze verify --recursive-errors=no /etc/systemd/system/rolloutd.service")
    installed.run("systemd-analyze security --threshold=30 rolloutd")


async def test_a_start_returns_when_ready_and_sandboxes_work(machine, client):
    assert (await client.health(timeout=60)).ready
    looks = "python -c 'import socket; print(socket.if_nameindex())'; ls -d /etc/rolloutd /run/credentials 2>/dev/null"
    trace = await client.run_rollout({"command": looks}, model=TOY)
    assert (trace.error, trace.info["output"]) == (None, "[(1, 'lo')]\n")
    assert machine.run(f"stat -c %U /proc/{show(machine, 'MainPID')} {KEYS}/server.key").split() == ["rolloutd", "root"]


async def test_a_reload_under_load_loses_nothing_and_reports_broken_code(machine, client):
    held = await hold_sandboxes(client)
    seen = []

    async def keep_busy():
        async for group in client.stream(iter(dict, None), n=2, model=TOY, max_slots=4):
            seen.extend(trace.error or trace.reward for trace in group)
            if seen[-1] == 2.0:
                return

    busy = asyncio.create_task(keep_busy())
    machine.path(CODE).write_text("raise ValueError('a slip of the pen')")
    assert (await asyncio.to_thread(machine.attempt, "systemctl reload rolloutd")).returncode == 1
    assert "a slip of the pen" in journal(machine)
    machine.path(CODE).write_text(HELD.read_text().replace("VERSION = 1.0", "VERSION = 2.0"))
    await asyncio.to_thread(machine.run, "systemctl reload rolloutd")
    await busy
    assert set(seen) == {1.0, 2.0}
    machine.path(GATE).touch()
    assert_none_lost(await held)
    assert {trace.attempts for trace in await held} == {1}


async def test_a_revoked_key_fails_a_reload_until_the_daemon_reads_the_file_itself(machine, client):
    machine.run(f"rolloutd keygen {KEYS} --add guest")
    assert machine.attempt("systemctl reload rolloutd").returncode == 1
    assert "changed keys need: systemctl restart" in journal(machine)

    machine.run(documented("chown rolloutd") + "systemctl restart rolloutd")
    async with AsyncClient(ADDRESS, key=machine.path(f"{KEYS}/guest.key")) as guest:
        assert (await guest.run_rollout({}, model=TOY)).reward == 1.0
        machine.run(f"sed -i /^guest/d {KEYS}/server.key; systemctl reload rolloutd")
        with pytest.raises(Forbidden):
            await guest.run_rollout({}, model=TOY)


async def test_the_watchdog_replaces_a_stuck_broker_and_nothing_is_lost(machine, client):
    quick = "/run/systemd/system/rolloutd.service.d"
    machine.run(f"mkdir {quick}; printf '[Service]\\nWatchdogSec=6\\n' >{quick}/quick.conf")
    machine.run("systemctl daemon-reload; systemctl restart rolloutd")
    await client.wait_ready()
    held = await hold_sandboxes(client)
    first_ping = int(show(machine, "WatchdogTimestampMonotonic"))
    await eventually(lambda: int(show(machine, "WatchdogTimestampMonotonic")) > first_ping)
    before, old = await client.status(), set(processes(machine))

    machine.run(f"rm -r {quick}; kill -STOP {before.pid}")
    await eventually(lambda: show(machine, "NRestarts") == "1" and show(machine, "SubState") == "running")
    machine.run(f"systemctl daemon-reload; touch {GATE}")
    assert_none_lost(await held)
    assert {trace.attempts for trace in await held} == {2}
    assert "Watchdog timeout" in journal(machine) and "most recent call first" in journal(machine)
    assert old.isdisjoint(processes(machine))
    await eventually(lambda: not machine.path(f"/var/lib/rolloutd/{before.boot}").exists())
    machine.run("rolloutd status --timeout 60 --connect ipc:///var/lib/rolloutd/control")


async def test_a_stop_drains(machine, client):
    held = await hold_sandboxes(client)
    stop = asyncio.create_task(asyncio.to_thread(machine.run, "systemctl stop rolloutd"))
    await status_where(client, lambda status: status.draining)
    with pytest.raises(Draining):
        await client.run_rollout({}, model=TOY)
    machine.path(GATE).touch()
    assert_none_lost(await held)
    assert {trace.attempts for trace in await held} == {1}
    await stop
    assert (show(machine, "Result"), processes(machine)) == ("success", [])
    assert list(machine.path("/var/lib/rolloutd").iterdir()) == []


def test_code_that_cannot_load_fails_the_start_for_good(machine):
    machine.path(CODE).write_text("raise ValueError('no data')")
    assert machine.attempt("systemctl restart rolloutd").returncode == 1
    assert (show(machine, "ActiveState"), show(machine, "ExecMainStatus")) == ("failed", "2")
    assert "ValueError: no data" in journal(machine)
