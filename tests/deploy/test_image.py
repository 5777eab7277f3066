"""deploy/Dockerfile, built and run by a real Podman, and driven from another network."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import urllib.request
from pathlib import Path

import psutil
import pytest

from rolloutd.clients import AsyncClient, Draining, Forbidden
from tests.daemon import eventually
from tests.deploy.helpers import (
    ADDRESS,
    DEPLOY,
    HELD,
    SERVER,
    TOY,
    TRAINER,
    assert_none_lost,
    cable_to,
    hold,
    status_where,
)
from tests.rigs.netns import loopback_only
from tests.rigs.podman import podman_service
from tests.rigs.wheels import EXTRA, wheels
from tests.server.stage import PUPPET
from tests.shared_data import ROOT

pytestmark = [pytest.mark.rig, pytest.mark.timeout(900)]

IMAGE = "localhost/rolloutd:test"
GATE = "/etc/rolloutd/gate"
UID = 10001
CONFINED = ["--read-only", "--tmpfs", "/tmp", "--cap-drop", "ALL", "--security-opt", "no-new-privileges"]


@pytest.fixture(scope="module")
def podman():
    folder = wheels()
    with podman_service() as service, loopback_only():
        arguments = {"BASE": service.image, "EXTRAS": EXTRA, "PIP_OPTIONS": "--no-index --find-links /wheels"}
        service.run(
            *("build", "--pull-never", "--isolation=chroot", "--format=docker", "--layers=false", "--force-rm"),
            *(f"--build-arg={name}={value}" for name, value in arguments.items()),
            *(f"--volume={folder}:/wheels:ro", "--file", DEPLOY / "Dockerfile", "--tag", IMAGE, ROOT),
        )
        yield service
        service.run("rmi", "--force", IMAGE)


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(prefix="rd-", dir="/tmp") as name:  # Short enough for sockets.
        yield Path(name)


@pytest.fixture
def config(folder):
    """The example config, in a folder to mount."""
    (folder / "config").mkdir()
    shutil.copy(DEPLOY / "rolloutd.toml", folder / "config")
    return folder / "config"


def mounts(config):
    state = config.with_name("state")
    state.mkdir(exist_ok=True)
    os.chown(state, UID, UID)
    return ["--volume", f"{config}:/etc/rolloutd:ro", "--volume", f"{state}:/var/lib/rolloutd"]


def add_env(config, name, file):
    shutil.copy(file, config / f"{name}.py")
    toml = config / "rolloutd.toml"
    toml.write_text(toml.read_text().replace("[envs.arithmetic]", f'[envs.{name}]\nenv = "{name}.py"'))


def make_keys(podman, config):
    podman.run("run", "--rm", "--no-healthcheck", "--user=0", f"-v={config}:/config", IMAGE, "keygen", "/config/keys")


def refusal(podman, *options):
    command = podman.command("run", "--rm", "--no-healthcheck", *options, IMAGE)
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    return done.stderr


def inspect(podman):
    return json.loads(podman.run("inspect", "daemon"))[0]["State"]


@contextlib.contextmanager
def serving(podman, *options):
    # With no systemd to time them, health checks run only when asked for.
    podman.run("run", "--detach", "--name", "daemon", *CONFINED, *options, IMAGE)
    try:
        with cable_to(inspect(podman)["Pid"]):
            yield
    finally:
        print(subprocess.run(podman.command("logs", "daemon"), capture_output=True, text=True).stderr)
        podman.run("rm", "--all", "--force", "--time", "0")


def test_with_neither_keys_nor_an_allow_list_it_names_both(podman, config):
    for options in ([], mounts(config)):
        said = refusal(podman, *options)
        assert "rolloutd keygen" in said and "allow = " in said and "--volume" in said, said


async def test_with_keys_it_serves_reloads_and_drains(podman, config):
    add_env(config, "puppet", PUPPET)
    make_keys(podman, config)
    assert f"chown {UID}" in refusal(podman, "--env", f"ROLLOUTD_ALLOW={TRAINER}", *mounts(config))
    (config / "keys").chmod(0o711)
    os.chown(config / "keys/server.key", UID, -1)

    with serving(podman, *mounts(config)):
        async with AsyncClient(ADDRESS, key=config / "keys/client.key") as client, AsyncClient(ADDRESS) as keyless:
            await client.wait_ready(timeout=300)
            with pytest.raises(Forbidden):
                await keyless.status(timeout=60)
            init = psutil.Process(inspect(podman)["Pid"])
            assert init.name() == "dumb-init"
            assert {process.uids().real for process in (init, *init.children(recursive=True))} == {UID}
            podman.run("healthcheck", "run", "daemon")
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"http://{SERVER}:9090/metrics"
            ) as page:
                assert b'rolloutd_ready{env="puppet"} 1' in page.read()

            held = await hold(client, 20, GATE, "puppet")
            await status_where(client, lambda status: status.running == 20)
            (config / "puppet.py").write_text(Path(PUPPET).read_text().replace("VERSION = 1.0", "VERSION = 2.0"))
            podman.run("exec", "daemon", "rolloutd", "reload")
            assert (await client.run_rollout(0, model=TOY)).reward == 2.0

            stop = asyncio.create_task(asyncio.to_thread(podman.run, "stop", "--time", "240", "daemon"))
            await status_where(client, lambda status: status.draining)
            with pytest.raises(Draining):
                await client.run_rollout(0, model=TOY)
            (config / "gate").touch()
            assert [(trace.reward, trace.attempts) for trace in await held] == [(1.0, 1)] * 20
            await stop
        assert inspect(podman)["ExitCode"] == 0


async def test_it_is_unhealthy_until_a_worker_is_ready(podman, config, folder):
    (folder / "slow.py").write_text("import time\ntime.sleep(1000)")
    add_env(config, "slow", folder / "slow.py")
    with serving(podman, "--env", f"ROLLOUTD_ALLOW={TRAINER}", *mounts(config)):
        async with AsyncClient(ADDRESS) as client:
            assert not (await client.health(timeout=300)).ready
        assert subprocess.run(podman.command("healthcheck", "run", "daemon"), capture_output=True).returncode == 1
        assert "slow is loading" in inspect(podman)["Health"]["Log"][-1]["Output"]


@pytest.mark.parametrize("cpus", [1, 2])
async def test_the_default_maximum_of_workers_follows_cpus(podman, config, cpus):
    add_env(config, "puppet", PUPPET)
    toml = config / "rolloutd.toml"
    toml.write_text(f'allow = ["{TRAINER}"]\nmax_slots = 1\n' + toml.read_text())
    with serving(podman, "--cpus", cpus, *mounts(config)):
        async with AsyncClient(ADDRESS) as client:
            await client.wait_ready(timeout=300)
            held = await hold(client, 6, GATE, "puppet")
            await status_where(client, lambda status: status.running >= cpus)
            (config / "gate").touch()
            assert len({trace.info["pid"] for trace in await held}) == cpus
            assert len((await client.status()).workers) == cpus


async def test_the_container_runtime_makes_siblings_on_the_engine_outside(podman, config, folder):
    add_env(config, "held", HELD)
    socket, state, group = podman.url.removeprefix("unix://"), folder / "same-path", 4242
    os.chown(socket, 0, group)
    os.chmod(socket, 0o660)
    state.mkdir(mode=0o700)
    os.chown(state, UID, UID)
    variables = {"ALLOW": TRAINER, "RUNTIME": "container", "STATE_DIR": state}
    variables["SANDBOX__OPTIONS__CONTAINER__IMAGE"] = podman.image
    options = [f"--env=ROLLOUTD_{name}={value}" for name, value in variables.items()]
    options += ["-v", f"{state}:{state}", "-v", f"{socket}:/var/run/docker.sock", "--group-add", group]
    with serving(podman, *options, *mounts(config)):
        async with AsyncClient(ADDRESS) as client:
            await client.wait_ready(timeout=300)
            held = await hold(client, 2, GATE)
            await eventually(lambda: len(podman.containers()) == 3)
            (config / "gate").touch()
            assert_none_lost(await held)
