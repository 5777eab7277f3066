"""What the container runtime asks of an engine that the Podman rig cannot play: a stand-in that only records."""

import asyncio

import pytest
from aiohttp import web

from rolloutd.protocol.errors import SetupError
from rolloutd.runtimes import Owner, SandboxError, SandboxSpec
from rolloutd.runtimes.errors import SandboxStartError
from rolloutd.runtimes.manager import Sandboxes, check_spec
from rolloutd.runtimes.settings import RuntimeSettings
from rolloutd.runtimes.sweep import sweep

ABLE = {"CpuCfsQuota": True, "MemoryLimit": True, "SwapLimit": True, "PidsLimit": True, "Driver": "zfs", "NCPU": 8}


def settings_for(url, **options):
    return RuntimeSettings(runtime="container", options={"container": {"url": url, **options}})


class Engine:
    def __init__(self, url):
        self.url = url
        self.info = ABLE
        self.created, self.pulled, self.deleted = [], [], []
        self.has_image = True
        self.stalls = False

    async def handle(self, request):
        match request.method, request.path.rsplit("/", 2)[-2:]:
            case "GET", [_, "version"]:
                return web.json_response({"ApiVersion": "1.41"})
            case "GET", [_, "info"]:
                return web.json_response(self.info)
            case "POST", ["images", "create"]:
                self.pulled.append(request.query["fromImage"])
                await asyncio.sleep(0.2)
                self.has_image = True
                return web.json_response({})
            case "POST", ["containers", "create"] if not self.has_image:
                return web.Response(status=404)
            case "POST", ["containers", "create"]:
                self.created.append(await request.json())
                await asyncio.sleep(600 if self.stalls else 0)
            case "DELETE", ["containers", name]:
                self.deleted.append(name)
                return web.Response(status=404)
        return web.Response(status=500, text="out of order")


@pytest.fixture
async def engine(tmp_path_factory):
    path = tmp_path_factory.mktemp("engine") / "s"
    engine = Engine(f"unix://{path}")
    runner = web.ServerRunner(web.Server(engine.handle, handler_cancellation=True))
    await runner.setup()
    await web.UnixSite(runner, path).start()
    yield engine
    await runner.cleanup()


async def fail_to_open(engine, tmp_path, spec, match, count=1, **options):
    async def attempt():
        with pytest.raises(SandboxStartError, match=match):
            async with sandboxes.open(spec):
                pass

    settings = settings_for(engine.url, **options)
    await asyncio.to_thread(check_spec, settings, spec)
    sandboxes = Sandboxes(settings, Owner("d", "w", tmp_path))
    await asyncio.gather(*(attempt() for _ in range(count)))
    await sandboxes.aclose()


async def test_limits_are_asked_for_in_the_apis_units(engine, tmp_path):
    spec = SandboxSpec(memory="1GiB", disk="2GiB", gpu=2, network="open")
    await fail_to_open(engine, tmp_path, spec, "out of order")
    host = engine.created[0]["HostConfig"]
    assert (host["Memory"], host["MemorySwap"], host["StorageOpt"]) == (2**30, 2**30, {"size": str(2**31)})
    assert host["DeviceRequests"] == [{"Count": 2, "Capabilities": [["gpu"]]}]
    assert host["NetworkMode"] == "bridge"


@pytest.mark.parametrize("field", [{"cpu": 1}, {"processes": 9}, {"disk": "1GiB"}])
async def test_a_limit_that_the_engine_would_drop_is_refused(engine, field):
    engine.info = {"NCPU": 8, "Driver": "overlay2", "DriverStatus": [["Backing Filesystem", "extfs"]]}
    with pytest.raises(SetupError, match=f"cannot enforce {next(iter(field))}="):
        await asyncio.to_thread(check_spec, settings_for(engine.url), SandboxSpec(**field))


async def test_sandboxes_share_one_pull_of_one_tag(engine, tmp_path):
    engine.has_image = False
    await fail_to_open(engine, tmp_path, SandboxSpec(image="localhost:1/app"), "out of order", count=5)
    assert (engine.pulled, len(engine.created)) == (["localhost:1/app:latest"], 5)


async def test_a_stalled_create_meets_its_deadline_and_is_deleted_by_name(engine, tmp_path):
    engine.stalls = True
    await fail_to_open(engine, tmp_path, SandboxSpec(), "did not create a container within 1 s", call_timeout=1)
    assert [name[:9] for name in engine.deleted] == ["rolloutd-"]


async def test_a_sweep_that_fails_keeps_its_note(engine, tmp_path):
    await fail_to_open(engine, tmp_path, SandboxSpec(), "out of order")
    for _ in range(2):
        with pytest.raises(SandboxError, match="may remain"):
            await sweep(tmp_path)


def test_an_engine_that_is_not_there_fails_the_start_with_the_fix(tmp_path):
    with pytest.raises(SetupError, match=r"none\.sock.*DOCKER_HOST"):
        check_spec(settings_for(f"unix://{tmp_path}/none.sock"), SandboxSpec())
    with pytest.raises(SetupError, match="must start with unix://"):
        check_spec(settings_for(f"{tmp_path}/none.sock"), SandboxSpec())


def test_a_mount_that_cannot_work_is_refused(tmp_path):
    with pytest.raises(SetupError, match="comma"):
        check_spec(
            settings_for(f"unix://{tmp_path}/none.sock"), SandboxSpec(mounts=[{"source": "/", "target": "/a,b"}])
        )
    with pytest.raises(SetupError, match="does not exist"):
        check_spec(settings_for(f"unix://{tmp_path}/none.sock"), SandboxSpec(mounts=[tmp_path / "none"]))
