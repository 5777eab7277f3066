# ruff: noqa: F401, F811
"""The prime runtime, through the real SDK, against a stand-in on a loopback-only network."""

import asyncio
import dataclasses
import traceback
from contextlib import AsyncExitStack

import prime_sandboxes
import pytest
from structlog.testing import capture_logs

from rolloutd.protocol.errors import SetupError
from rolloutd.runtimes import Owner, RunResult, SandboxError, SandboxGone, SandboxSpec
from rolloutd.runtimes.errors import SandboxStartError
from rolloutd.runtimes.manager import Sandboxes, check_spec
from rolloutd.runtimes.prime import client, sandbox
from rolloutd.runtimes.settings import RuntimeSettings
from rolloutd.runtimes.sweep import sweep
from tests.daemon import eventually
from tests.rigs.prime import KEY, prime
from tests.rigs.prime_machine import Machine
from tests.runtimes.remote import GuestShellConformance, owner, sandboxes

pytestmark = pytest.mark.rig


@pytest.fixture
def options():
    return {}


@pytest.fixture
def clients(prime, monkeypatch):
    """Each SDK client that was made."""
    made = []

    def make():
        made.append(prime_sandboxes.AsyncSandboxClient())
        assert made[-1].client.base_url == prime.url
        return made[-1]

    monkeypatch.setattr(client, "AsyncSandboxClient", make)
    return made


@pytest.fixture
def settings(prime, clients, options, monkeypatch, tmp_path):
    # The SDK would sleep for 10 s and then 30 s after each 429.
    monkeypatch.setattr(prime_sandboxes.core.client._PLATFORM_RETRY_WAIT, "_rate_limit_delays", (0.01,))
    yield RuntimeSettings(
        runtime="prime", options={"prime": {"poll_interval": 0.02, **options}}, cache_dir=str(tmp_path / "cache")
    )
    assert prime.live == []
    assert all(each.client.client.is_closed for each in clients)


short_deadline = pytest.mark.parametrize("options", [{"call_timeout": 2}], ids=[""])


async def use(sandboxes, spec=None):
    async with sandboxes.open(spec) as box:
        return await box.run("echo hi")


class TestConformance(GuestShellConformance):
    pass


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"gpu": 2}, '"A100:2"'),
        ({"mounts": ["/usr"]}, "cannot enforce mounts"),
        ({"processes": 9}, "cannot enforce processes"),
        ({"network": ["http://example.test"]}, "network_allowlist.*http://example.test"),
    ],
)
def test_a_spec_that_it_cannot_enforce_is_refused_at_start(settings, field, message):
    with pytest.raises(SetupError, match=message):
        check_spec(settings, SandboxSpec(**field))


@pytest.mark.parametrize("options", [{"region": "no-key"}])
def test_a_missing_key_fails_the_start(settings, monkeypatch):
    monkeypatch.delenv("PRIME_API_KEY")
    with pytest.raises(SetupError, match="PRIME_API_KEY"):
        check_spec(settings, SandboxSpec())


@pytest.mark.parametrize("options", [{"region": "eu"}])
async def test_the_spec_reaches_the_service(sandboxes, prime, owner):
    sizes = {"cpu": 2, "memory": "512MiB", "disk": "20GiB", "gpu": "A100:2"}
    spec = SandboxSpec(image="app:1", network=["*.example.test"], labels={"a": "b"}, idle_timeout=61, **sizes)
    async with sandboxes.open(spec) as box:
        assert prime.live[0].request == {
            "name": box.name,
            "idempotency_key": box.name,
            "vm": True,
            "region": "eu",
            "docker_image": "app:1",
            "cpu_cores": 2,
            "memory_gb": 0.5,
            "disk_size_gb": 20,
            "gpu_count": 2,
            "gpu_type": "A100",
            "network_allowlist": ["*.example.test"],
            "timeout_minutes": -1,
            "idle_timeout_minutes": 2,
            "labels": ["a=b", f"rolloutd.daemon={owner.daemon}", "rolloutd.worker=w1", f"rolloutd.sandbox={box.name}"],
        }
    await use(sandboxes)
    await use(sandboxes, SandboxSpec(network="open"))
    _, closed, opened = (machine.request for machine in prime.machines.values())
    assert (closed["network_allowlist"], closed["idle_timeout_minutes"]) == ([], 60)
    assert "network_allowlist" not in opened


async def test_a_checkpoint_restores_the_disk_with_no_image_or_size(sandboxes, prime):
    async with sandboxes.open() as box:
        await box.run("echo before | tee state")
        checkpoint = await box.checkpoint()
        await box.write("state", "after")
    async with sandboxes.open(SandboxSpec(checkpoint=checkpoint)) as box:
        assert await box.run("sleep 0.1; cat state; echo new") == RunResult(0, "before\nnew\n")
        assert not {"docker_image", "disk_size_gb"} & prime.live[0].request.keys()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("options", [{"poll_interval": 1, "call_timeout": 600}])
async def test_250_sandboxes_share_one_client_and_their_polls(sandboxes, prime, clients, monkeypatch):
    finished = False

    async def run(machine, argv, **options):  # Only the polls matter here, and 250 real machines swamp a small host.
        return 0, b"0 4 0\ndone" if finished else b"", b""

    monkeypatch.setattr(Machine, "run", run)
    monkeypatch.setattr(Machine, "job_exit_code", lambda machine, job: 0 if finished else None)
    monkeypatch.setattr(sandbox, "LOOK_INTERVAL", 900)
    prime.provisioning = True
    async with AsyncExitStack() as stack:
        opening = asyncio.gather(*(stack.enter_async_context(sandboxes.open()) for _ in range(250)))
        await eventually(lambda: sorted(prime.batches["statuses"][-3:]) == [50, 100, 100], 600)
        before = prime.calls["statuses"]
        prime.provisioning = False
        boxes = await opening
        assert len(clients) == 1
        assert prime.calls["statuses"] - before <= 12 and prime.calls["get"] == 0

        processes = await asyncio.gather(*(box.start("work") for box in boxes))
        waiting = asyncio.gather(*(process.wait() for process in processes))
        await eventually(lambda: sorted(prime.batches["job_statuses"][-3:]) == [50, 100, 100], 600)
        before = prime.calls["job_statuses"]
        executed = prime.calls["execute"]
        finished = True
        assert set(await waiting) == {RunResult(0, "done")}
        assert prime.calls["job_statuses"] - before <= 6
        assert prime.calls["execute"] - executed == 250  # one each, for the result
        await sandboxes.aclose()


@short_deadline
async def test_nothing_of_ours_runs_until_the_egress_policy_is_applied(sandboxes, prime):
    prime.applies_egress = False
    with pytest.raises(SandboxStartError, match="did not apply the egress policy"):
        await use(sandboxes)
    assert [argv[-1] for argv in prime.machines["sb-1"].commands] == ["echo 'sandbox ready'"]  # the SDK's probe


async def test_a_policy_wider_than_was_asked_for_fails_the_start(sandboxes, prime):
    prime.provisioning = True
    starting = asyncio.create_task(use(sandboxes))
    await eventually(lambda: prime.live)
    prime.live[0].allowlist = None
    prime.provisioning = False
    with pytest.raises(SandboxStartError, match="in place of"):
        await starting


async def test_429s_and_brief_faults_on_every_route_are_ridden_out(sandboxes, prime, monkeypatch):
    monkeypatch.setattr(sandbox, "FIRST_LOOK", 0)
    for name in ("create", "statuses", "auth", "get_egress", "delete"):
        prime.inject(name, 429, 503)
    async with sandboxes.open() as box:
        prime.inject("execute", 429, None, 429, 503)
        prime.inject("job_statuses", 429, 429, 429)
        running = asyncio.create_task(box.run("echo once >> f; until [ -e go ]; do sleep 0.05; done; cat f"))
        await eventually(lambda: prime.calls["job_statuses"] > 3)
        await box.write("go", "")
        assert await running == RunResult(0, "once\n")
        prime.inject("upload", 503)
        prime.inject("download", 503)
        await box.write("f", "data")
        assert await box.read("f") == b"data"
    assert len(prime.machines) == 1 and prime.unused_faults == []


@pytest.mark.parametrize(("status", "retryable"), [(401, False), (402, False), (422, False), (429, True), (500, True)])
async def test_a_refused_create_says_whether_to_try_again(sandboxes, prime, status, retryable):
    prime.inject("create", *[status] * 3)
    with pytest.raises(SandboxStartError) as raised:
        await use(sandboxes)
    assert raised.value.retryable == retryable and KEY not in str(raised.value)


async def test_a_machine_that_fails_to_start_gives_the_reason_and_is_deleted(sandboxes, prime):
    prime.provisioning = True
    starting = asyncio.create_task(use(sandboxes))
    await eventually(lambda: prime.live)
    prime.live[0].error = {"error_type": "IMAGE_PULL_FAILED", "error_message": "no such image"}
    prime.live[0].status = "ERROR"
    with pytest.raises(SandboxStartError, match="no such image") as raised:
        await starting
    assert not raised.value.retryable


@pytest.mark.parametrize("options", [{"start_timeout": 1}])
@pytest.mark.parametrize("route", ["statuses", "auth"])
async def test_a_stalled_start_meets_our_deadline(sandboxes, prime, route):
    prime.inject(route, *["stall"] * 9)
    with pytest.raises(SandboxStartError, match="did not start"):
        await use(sandboxes)
    assert prime.live == []


@short_deadline
async def test_a_create_whose_reply_is_lost_is_found_by_its_label(sandboxes, prime):
    prime.inject("create", "late")
    with pytest.raises(SandboxStartError, match="did not create a sandbox within 2 s"):
        await use(sandboxes)
    assert len(prime.machines) == 1 and prime.live == []


async def test_a_cancel_in_mid_create_leaks_no_machine(sandboxes, prime):
    prime.inject("create", "stall")
    starting = asyncio.create_task(use(sandboxes))
    await eventually(lambda: prime.calls["create"])
    while starting.cancel():
        await asyncio.sleep(0)
    prime.resume()
    await sandboxes.aclose()
    assert len(prime.machines) == 1 and prime.live == []


async def test_a_stalled_command_is_an_error_that_quotes_no_secret(sandboxes, prime, monkeypatch):
    variables = {"TOKEN": "hunter2"}
    async with sandboxes.open() as box:
        prime.inject("execute", "stall")
        with pytest.raises(SandboxError, match="did not start a command") as raised, monkeypatch.context() as patch:
            patch.setattr(box._machine.client, "call_timeout", 0.2)
            await box.run("true", env=variables, timeout=0.1)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


async def test_slow_news_of_a_command_that_finished_in_time_is_no_timeout(sandboxes, prime):
    async with sandboxes.open() as box:
        before = prime.calls["execute"]
        prime.inject("execute", None, "late")
        running = asyncio.create_task(box.run("echo done", timeout=2))
        await eventually(lambda: prime.calls["execute"] == before + 3)  # the launch, the look, the kill
        prime.resume()
        assert await running == RunResult(0, "done\n")


async def test_a_machine_that_dies_fails_its_own_job_and_no_other_in_the_batch(sandboxes, prime, monkeypatch):
    monkeypatch.setattr(sandbox, "FIRST_LOOK", 0)
    async with sandboxes.open() as doomed, sandboxes.open() as spared:
        command = "until [ -e go ]; do sleep 0.05; done"
        failing, running = (asyncio.create_task(box.run(command)) for box in (doomed, spared))
        await eventually(lambda: 2 in prime.batches["job_statuses"])
        prime.live[0].error = {"error_type": "NODE_FAILURE"}
        prime.call(prime.live[0].stop())
        with pytest.raises(SandboxGone, match="NODE_FAILURE"):
            await failing
        await spared.write("go", "")
        assert await running == RunResult(0)


async def test_a_full_disk_is_an_oserror(sandboxes, prime):
    async with sandboxes.open() as box:
        prime.inject("upload", 507)
        with pytest.raises(OSError, match="No space"):
            await box.write("f", "x")


@pytest.mark.parametrize("fault", [500, "stall"])
async def test_a_failed_delete_is_logged_and_left_to_the_sweep(sandboxes, prime, owner, fault):
    prime.inject("delete", fault)
    with capture_logs() as logs:
        async with sandboxes.open() as box:
            box._machine.client.call_timeout = 2
    assert [log["log_level"] for log in logs if "sweep" in log["event"]] == ["warning"]
    assert len(prime.live) == 1

    prime.inject("delete", 500)
    with pytest.raises(SandboxError, match="may remain"):
        await sweep(owner.run_dir)
    assert await sweep(owner.run_dir) == 1


async def test_a_sweep_reads_every_page_and_takes_one_workers_machines(settings, sandboxes, prime, owner, tmp_path):
    (tmp_path / "neighbour").mkdir()
    sibling = Sandboxes(settings, dataclasses.replace(owner, worker="w10"))
    neighbour = Sandboxes(settings, Owner(f"{owner.daemon}0", "w1", tmp_path / "neighbour"))
    prime.provisioning = True
    starts = [asyncio.create_task(use(each)) for each in (*[sandboxes] * 120, sibling, neighbour)]
    await eventually(lambda: len(prime.live) == 122)
    assert await sweep(owner.run_dir, "w1") == 120
    assert await sweep(owner.run_dir) == 1
    prime.provisioning = False
    assert (await asyncio.gather(*starts, return_exceptions=True))[-1] == RunResult(0, "hi\n")


async def test_a_sweep_under_another_team_does_not_call_the_work_done(sandboxes, owner, monkeypatch):
    await use(sandboxes)
    monkeypatch.setenv("PRIME_TEAM_ID", "other")
    with pytest.raises(SandboxError, match="settings now differ"):
        await sweep(owner.run_dir)
