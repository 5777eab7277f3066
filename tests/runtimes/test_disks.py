"""Prepared disks on bubblewrap, with no image."""

import asyncio
import os
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import pytest

from rolloutd.protocol.errors import SetupError
from rolloutd.runtimes import Owner, RunResult, SandboxSpec, SandboxUnsupported
from rolloutd.runtimes.errors import PreparationFailed
from rolloutd.runtimes.manager import Sandboxes, check_spec
from rolloutd.runtimes.settings import RuntimeSettings
from tests.runtimes.local import need_bubblewrap

STAMP = "cat /proc/sys/kernel/random/uuid > stamp"  # It differs from one preparation to the next.


@asynccontextmanager
async def worker(folder, **settings):
    need_bubblewrap()
    settings = RuntimeSettings(cache_dir=str(folder / "cache"), **settings)
    async with aclosing(Sandboxes(settings, Owner("d1", "w1", folder))) as sandboxes:
        yield sandboxes


async def stamp(sandboxes, spec):
    async with sandboxes.open(spec) as box:
        return await box.read("stamp")


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "repo/folder").mkdir(parents=True)
    (tmp_path / "repo/folder/file").write_text("first")
    return tmp_path / "repo"


@pytest.mark.parametrize("overlay", [True, False])
async def test_changes_stay_in_their_sandbox_and_only_they_count_against_its_disk(tmp_path, repo, overlay):
    (repo / "large").write_bytes(bytes(6 << 20))
    spec = SandboxSpec(copy={repo: "."}, disk="4MiB")
    async with worker(tmp_path, options={"bubblewrap": {"overlay": overlay}}) as sandboxes:
        async with sandboxes.open(spec) as box:
            assert (b" / overlay " in (await box.run("cat /proc/mounts")).stdout.encode()) == overlay
            changed = await box.run("mv folder moved && echo more >> moved/file && mkdir folder && ls folder")
            assert changed == RunResult(0)
            await box.write("fits", bytes(3 << 20))
            with pytest.raises(OSError, match="No space"):
                await box.write("too much", bytes(3 << 20))
            assert (await box.run("ls /run/cache /run/draft /.old-root")).stdout == ""
        async with sandboxes.open(spec) as box:
            assert await box.run("ls; cat folder/file") == RunResult(0, "folder\nlarge\nfirst")


async def test_a_disk_is_known_by_its_content_and_not_by_its_place_or_limits(tmp_path, repo):
    def spec(source, **fields):
        return SandboxSpec(copy={source: "."}, setup=STAMP, **fields)

    async with worker(tmp_path) as sandboxes:
        first = await stamp(sandboxes, spec(repo))
        moved = repo.rename(tmp_path / "moved")
        os.utime(moved / "folder/file", (0, 0))
        assert await stamp(sandboxes, spec(moved, memory="1GiB", labels={"a": "b"})) == first
        assert await stamp(sandboxes, spec(moved, env={"A": "1"})) != first
    (moved / "folder/file").write_text("other")
    async with worker(tmp_path) as sandboxes:
        assert await stamp(sandboxes, spec(moved)) != first


async def test_setup_has_the_network_and_the_operators_variables_and_the_rollout_has_neither(tmp_path):
    def greet(reader, writer):
        writer.write(b"fetched\n")
        writer.close()

    fetch = "bash -c 'cat < /dev/tcp/$SOURCE' > stamp"
    async with await asyncio.start_server(greet, "127.0.0.1") as server:
        variables = {"SOURCE": f"127.0.0.1/{server.sockets[0].getsockname()[1]}"}
        async with worker(tmp_path, setup_env=variables) as sandboxes:
            async with sandboxes.open(SandboxSpec(setup=fetch)) as box:
                assert await box.run("cat stamp; echo $SOURCE") == RunResult(0, "fetched\n\n")
                assert "refused" in (await box.run(fetch, env=variables)).stderr
            with pytest.raises(PreparationFailed, match=r"/dev/tcp/\$SOURCE: Connection refused"):
                await stamp(sandboxes, SandboxSpec(setup=fetch, setup_network="none"))
    [log] = tmp_path.glob("cache/*/*.log")
    assert "/dev/tcp/$SOURCE: Connection refused" in log.read_text()


async def test_a_setup_that_timed_out_is_tried_again_only_with_more_time(tmp_path):
    spec = SandboxSpec(setup=f"sleep 0.3; {STAMP}", setup_timeout=0.2)
    async with worker(tmp_path) as sandboxes:
        with pytest.raises(PreparationFailed, match="Raise `setup_timeout`"):
            await stamp(sandboxes, spec)
        assert not list(tmp_path.glob("cache/*/*.draft"))
        assert await stamp(sandboxes, spec.refine({"setup_timeout": 600}))


async def test_the_cache_keeps_to_its_size_but_keeps_a_disk_that_is_in_use(tmp_path):
    (tmp_path / "large").write_bytes(os.urandom(2 << 20))
    specs = {name: SandboxSpec(copy={tmp_path / "large": name}) for name in "abcd"}
    async with worker(tmp_path, cache_size="5MiB") as sandboxes, AsyncExitStack() as stack:
        oldest = await stack.enter_async_context(sandboxes.open(specs["a"]))
        for name in "bcd":
            await sandboxes.prepare(specs[name])
        await sandboxes.preparer.tidy()
        assert sorted(path.name for path in tmp_path.glob("cache/*/*/root/workspace/*")) == ["a", "d"]
        assert await oldest.read("a") == (tmp_path / "large").read_bytes()


async def test_a_disk_that_a_power_cut_may_have_emptied_is_prepared_again(tmp_path):
    async with worker(tmp_path) as sandboxes:
        [disk] = await sandboxes.prepare(spec := SandboxSpec(setup=STAMP))
        await sandboxes.preparer.tidy()
    (disk.folder / "root/workspace/stamp").write_text("")
    (disk.folder / "unflushed").write_text("an earlier boot")
    async with worker(tmp_path) as sandboxes:
        assert await stamp(sandboxes, spec)


async def test_what_cannot_be_prepared_is_refused_with_its_cause(tmp_path, repo):
    with pytest.raises(SetupError, match="missing does not exist"):
        check_spec(RuntimeSettings(), SandboxSpec(copy={tmp_path / "missing": "."}))
    with pytest.raises(SetupError, match="only into the working folder"):
        check_spec(RuntimeSettings(runtime="subprocess"), SandboxSpec(copy={repo: "/opt"}))
    async with worker(tmp_path) as sandboxes:
        with pytest.raises(PreparationFailed, match=r"copied to /usr/repo.*Read-only"):
            await sandboxes.prepare(SandboxSpec(copy={repo: "/usr/repo"}))
        async with sandboxes.open() as box:
            with pytest.raises(SandboxUnsupported, match="one user"):
                await box.run("true", user="root")
    (tmp_path / "cache").chmod(0o777)
    async with worker(tmp_path) as sandboxes:
        with pytest.raises(PreparationFailed, match=r"another user can write.*cache_dir"):
            await sandboxes.prepare(SandboxSpec(setup="true"))
