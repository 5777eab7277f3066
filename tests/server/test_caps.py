"""Which limits are caps, and how refusals are counted."""

import asyncio
import os
import re
import signal
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rolloutd.clients import AsyncClient, BadRequest, Client, Forbidden, Model
from tests.daemon import Daemon, eventually, free_port, rolloutd
from tests.endpoint import ScriptedEndpoint
from tests.server.stage import PUPPET, TOY

BOXED = Path(__file__).with_name("boxed.py")
PATIENCE = 30


@pytest.fixture(scope="module")
def daemon():
    with Daemon(BOXED, "--workers", "2", "--runtime", "subprocess", "--max-sandboxes", "3") as running:
        yield running


def start(client, folder, n=1, **fields):
    return asyncio.create_task(client.run_group({"folder": str(folder)} | fields, n, model=TOY, timeout=PATIENCE))


def files(folder, kind):
    return list(folder.glob(f"*.{kind}"))


async def expect_a_cap(daemon, folder, work, rollouts, cap):
    await eventually(lambda: len(files(folder, "asked")) == rollouts and len(files(folder, "inside")) >= cap)
    await eventually(lambda: daemon.status()["sandboxes"] >= cap)
    (folder / "go").touch()
    traces = [trace for group in await asyncio.gather(*work) for trace in group]
    assert [trace.reward for trace in traces] == [1] * rollouts
    assert max(trace.info["open"] for trace in traces) == cap
    await eventually(lambda: not daemon.status()["running"])
    return traces


async def test_max_sandboxes_caps_those_open_across_all_workers(daemon, client, tmp_path):
    traces = await expect_a_cap(daemon, tmp_path, [start(client, tmp_path) for _ in range(10)], rollouts=10, cap=3)
    assert len({trace.info["pid"] for trace in traces}) == 2


async def test_a_group_larger_than_max_sandboxes_takes_turns_even_if_it_keeps_them(daemon, client, tmp_path):
    await expect_a_cap(daemon, tmp_path, [start(client, tmp_path, 8, keep=True)], rollouts=8, cap=3)


async def test_cancelled_rollouts_and_dead_workers_give_their_places_back(daemon, client, tmp_path_factory):
    cancelled, killed = tmp_path_factory.mktemp("cancelled"), tmp_path_factory.mktemp("killed")
    work = start(client, cancelled, 6)
    await eventually(lambda: len(files(cancelled, "inside")) == 3)
    work.cancel()

    work = start(client, killed, 3)
    await eventually(lambda: len(files(killed, "inside")) == 3, PATIENCE)
    os.kill(int(files(killed, "inside")[0].name.partition(".")[0]), signal.SIGKILL)
    await eventually(lambda: len(files(killed, "inside")) == 6, PATIENCE)
    (killed / "go").touch()
    assert [trace.reward for trace in await work] == [1] * 3
    await eventually(lambda: len(daemon.workers()) == 2 and not daemon.status()["running"])


async def test_the_cap_on_sandboxes_is_also_a_setting(tmp_path):
    (config := tmp_path / "rolloutd.toml").write_text("[sandbox]\nruntime = 'subprocess'\nmax_open = 1\n")
    with Daemon(BOXED, "--workers", "1", "-c", config) as daemon:
        async with AsyncClient(daemon.address) as client:
            await expect_a_cap(daemon, tmp_path, [start(client, tmp_path, 3)], rollouts=3, cap=1)


async def test_a_kept_sandbox_counts_as_held_whichever_task_opened_it(tmp_path):
    with Daemon(BOXED, "--workers", "1", "--runtime", "subprocess", "--max-sandboxes", "2") as daemon:
        async with AsyncClient(daemon.address) as client:
            work = start(client, tmp_path, 4, keep=True, second=True)
            await eventually(lambda: len(files(tmp_path, "inside")) == 2)
            (tmp_path / "go").touch()
            traces = await work
    [error] = [trace.error for trace in traces if trace.error]
    assert (error.code, error.retryable) == ("sandbox_start", True)
    assert "Raise --max-sandboxes" in error.cause


def test_help_says_which_limits_are_no_caps():
    entries = re.split(r"\n  (?=-)", rolloutd("serve", "--help").stdout)
    helps = {entry.split()[0]: " ".join(entry.split()) for entry in entries}
    assert re.search(r"group.*whole", helps["--max-slots"])
    assert re.search(r"\b(no|not a) cap\b", helps["--slots"])
    assert "--max-sandboxes" in helps


def test_a_workers_refusals_are_counted_under_their_own_codes():
    http = f"127.0.0.1:{free_port()}"
    with (
        ScriptedEndpoint() as allowed,
        ScriptedEndpoint() as other,
        Daemon(PUPPET, "--workers", "1", "--allow-url", allowed.url, "--http", http) as daemon,
        Client(daemon.address) as client,
    ):
        with pytest.raises(Forbidden):
            client.run_group(0, 2, model=Model("m", other.url))
        with pytest.raises(BadRequest):
            client.run_rollout({"size": "no number"}, model=Model("m", allowed.url))
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{http}/metrics") as reply:
            samples = [s for family in text_string_to_metric_families(reply.read().decode()) for s in family.samples]
    counted = {s.labels["cause"]: s.value for s in samples if s.name == "rolloutd_refusals_total" and s.value}
    assert counted == {"forbidden": 2, "bad_request": 1}
