import asyncio
from contextlib import asynccontextmanager, nullcontext

import pydantic
import pytest

from rolloutd.protocol.errors import SetupError
from rolloutd.runtimes import Owner, SandboxError, SandboxGone, SandboxSpec, SandboxUnsupported
from rolloutd.runtimes.manager import Sandboxes, check_spec
from rolloutd.runtimes.runtime import find_runtime
from rolloutd.runtimes.settings import RuntimeSettings
from rolloutd.runtimes.sweep import sweep
from tests.runtimes.recording import NAME, RecordingRuntime, recorded


@pytest.fixture
async def make(tmp_path):
    made = []

    def make(worker="w1", gate=nullcontext):
        settings = RuntimeSettings(runtime=NAME, options={NAME: {"folder": tmp_path}})
        made.append(Sandboxes(settings, Owner("d1", worker, tmp_path), gate))
        return made[-1]

    yield make
    for sandboxes in made:
        await sandboxes.aclose()


async def test_a_sandbox_is_labelled_and_passes_both_gates(make, tmp_path):
    passed = []

    @asynccontextmanager
    async def gate(kind):
        before = len(recorded(tmp_path))
        yield
        passed.append((kind, before, len(recorded(tmp_path))))

    async with make(gate=gate).open(SandboxSpec(labels={"team": "a"})):
        assert list(recorded(tmp_path).values()) == [{"team": "a", "rolloutd.daemon": "d1", "rolloutd.worker": "w1"}]
    assert passed == [("create", 0, 1), ("delete", 1, 0)]


async def test_teardown_outlives_any_number_of_cancels(make, tmp_path):
    waiting, allowed = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def gate(kind):
        if kind == "delete":
            waiting.set()
            await allowed.wait()
        yield

    async def use():
        async with sandboxes.open():
            pass

    sandboxes = make(gate=gate)
    task = asyncio.create_task(use())
    await waiting.wait()
    while task.cancel():
        await asyncio.sleep(0)
    assert sandboxes.count == len(recorded(tmp_path)) == 1
    allowed.set()
    await sandboxes.aclose()
    assert sandboxes.count == len(recorded(tmp_path)) == 0


async def test_a_failed_delete_keeps_the_result_and_is_left_to_the_sweep(make, tmp_path, monkeypatch):
    destroy = RecordingRuntime.__base__.destroy

    async def fail(self, name):
        await destroy(self, name)
        raise ConnectionError

    monkeypatch.setattr(RecordingRuntime, "destroy", fail)
    async with make().open():
        pass
    assert await sweep(tmp_path) == 1 and recorded(tmp_path) == {}


async def test_only_disuse_ends_a_sandbox_with_an_idle_timeout(make, tmp_path):
    sandboxes = make()
    async with sandboxes.open(SandboxSpec(idle_timeout=0.1)) as box:
        assert (await box.run(["sleep", "0.3"])).exit_code == 0
        async with asyncio.timeout(60):
            while sandboxes.count:
                await asyncio.sleep(0.01)
        with pytest.raises(SandboxGone, match="idle_timeout"):
            await box.run(["true"])
        assert recorded(tmp_path) == {}


async def test_a_sweep_takes_one_workers_sandboxes_and_keeps_its_note_until_it_succeeds(make, tmp_path):
    async with make("w1").open(), make("w10").open():
        (tmp_path / "down").touch()
        with pytest.raises(SandboxError, match="service is down"):
            await sweep(tmp_path, "w1")
        (tmp_path / "down").unlink()
        assert await sweep(tmp_path, "w1") == 1
        assert [labels["rolloutd.worker"] for labels in recorded(tmp_path).values()] == ["w10"]
        assert await sweep(tmp_path) == 1
        assert list((tmp_path / "sandboxes").iterdir()) == []


async def test_what_a_runtime_cannot_do_is_a_failure_not_worth_retrying(make, tmp_path):
    async with make().open() as box:
        with pytest.raises(SandboxUnsupported, match="checkpoints"):
            await box.checkpoint()
    with pytest.raises(SandboxUnsupported, match="gpu") as raised:
        async with Sandboxes(RuntimeSettings(), Owner("d1", "w1", tmp_path)).open(SandboxSpec(gpu=1)):
            pass
    assert not raised.value.retryable


def test_a_runtime_registers_by_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[rolloutd.runtimes]\nmine = {NAME}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert find_runtime("mine") is RecordingRuntime
    with pytest.raises(SetupError, match="bubblewrap, container, mine, prime, subprocess"):
        find_runtime("docker")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runtime": "json:JSONDecoder"}, "must be a subclass"),
        ({"runtime": "no_such_module:X"}, "cannot be loaded"),
        ({"options": {"bubblewrap": {"usr": "x"}}}, "usr.*user, venv"),
        ({"options": {"bublewrap": {}}}, "no runtime 'bublewrap'"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(SetupError, match=message):
        check_spec(RuntimeSettings(**settings), SandboxSpec())


def test_a_task_refines_a_spec():
    base = SandboxSpec(image="a", disk="1GB", memory="1GiB", network="open", labels={"a": "1"}, mounts=["/a"])
    refined = base.refine({"network": "none", "gpu": "A100:2", "labels": {"b": "2"}, "mounts": ["/b"]})
    assert (refined.memory, refined.network, refined.labels) == (1 << 30, "none", {"a": "1", "b": "2"})
    assert [mount.target for mount in refined.mounts] == ["/a", "/b"]
    resumed = base.refine(SandboxSpec(checkpoint="c"))
    assert (resumed.image, resumed.disk, resumed.network) == (None, None, "open")
    assert resumed.refine({"image": "b"}).checkpoint is None


@pytest.mark.parametrize(
    ("gpu", "parts"), [("A100", ("A100", 1)), ("A100:2", ("A100", 2)), (2, (None, 2)), ("2", (None, 2)), (0, (None, 0))]
)
def test_gpu_forms(gpu, parts):
    assert (SandboxSpec(gpu=gpu).gpu_type, SandboxSpec(gpu=gpu).gpu_count) == parts


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"memory": 2}, "Give a unit"),
        ({"gpu": "A100:0"}, "not a GPU"),
        ({"gpu": -1}, "not a GPU"),
        ({"network": "example.test"}, "list of hosts"),
        ({"labels": {"rolloutd.worker": "x"}}, "belong to the daemon"),
        ({"checkpoint": "c", "disk": "1GB"}, "its own image and disk"),
        ({"mounts": [{"source": "/a", "target": "b"}]}, "absolute path"),
    ],
)
def test_a_bad_spec_is_explained(fields, message):
    with pytest.raises(pydantic.ValidationError, match=message):
        SandboxSpec(**fields)
