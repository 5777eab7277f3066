"""What the container and prime tests share."""

import hashlib
import os
import random
import uuid

import pytest

from rolloutd.envs.run.local import local_sandboxes
from rolloutd.runtimes import Owner, RunResult, SandboxSpec
from rolloutd.runtimes.conformance import RuntimeConformance, until
from rolloutd.runtimes.manager import Sandboxes
from rolloutd.runtimes.settings import RuntimeSettings
from rolloutd.system.tasks import run_blocking


@pytest.fixture
def owner(tmp_path):
    return Owner(uuid.uuid4().hex, "w1", tmp_path)


@pytest.fixture
async def sandboxes(settings, owner):
    sandboxes = Sandboxes(settings, owner)
    yield sandboxes
    await sandboxes.aclose()


def container_settings(engine, folder, **settings):
    options = {"container": {"url": engine.url, "image": engine.image, "network": "host"}}  # The rig's: only loopback.
    return RuntimeSettings(runtime="container", options=options, cache_dir=str(folder / "cache"), **settings)


def clear_cache(settings):
    """Remove the prepared disks, whose images would stay in the engine's store."""

    async def clear():
        async with local_sandboxes(settings) as (sandboxes, _):
            await (await sandboxes.preparer.cache()).trim(-1)

    if os.path.exists(settings.cache_dir):
        run_blocking(clear())


class GuestShellConformance(RuntimeConformance):
    """The suite, and the cases that a runtime made of shell text could get wrong."""

    @pytest.fixture
    def settings(self, settings):
        return settings  # the module's

    async def test_long_arguments_pass_and_one_past_the_kernels_limit_is_a_result(self, box):
        word = "'\n\\" * 20_000
        assert (await box.run(["printf", "%s", word])).stdout == word
        refused = await box.run(["echo", "x" * 200_000])
        assert refused.exit_code == 126 and "too long" in refused.stderr

    async def test_odd_names_are_not_taken_for_shell_syntax(self, box):
        await box.write("a=b\n{x}", "#!/usr/bin/python3\nimport os; print(os.environ['a.b'])")
        await box.run(["chmod", "+x", "a=b\n{x}"])
        assert await box.run(["./a=b\n{x}"], env={"a.b": "{c}"}) == RunResult(0, "{c}\n")
        assert await box.run(["/bin/cat"], env={"PATH": "/nowhere"}, stdin="in") == RunResult(0, "in")

    async def test_a_command_that_kills_all_around_it_is_a_result(self, box):
        assert (await box.run("kill -TERM 0", timeout=30)).exit_code == 143
        assert not (await box.run("rm -rf /tmp/* /tmp/.[!.]*", timeout=30)).timed_out
        await box.run("kill -KILL -1; kill -INT 1; kill -KILL 1", timeout=30)
        assert await box.run(["cat"], stdin="well") == RunResult(0, "well")

    async def test_reopening_a_stream_keeps_what_was_written(self, box):
        assert await box.run("echo 1 >&2; echo 2 > /dev/stderr") == RunResult(0, "", "1\n2\n")

    async def test_a_background_process_may_write_after_its_command_ended(self, box):
        await box.run("(until [ -e go ]; do sleep 0.02; done; seq 99999 && seq 99999 >&2 && touch survived) &")
        await box.write("go", "")
        await until(box, "[ -e survived ]")

    async def test_a_background_process_may_write_after_its_streamed_command_ended(self, box):
        process = await box.stream("(until [ -e go ]; do sleep 0.02; done; seq 99999 >&2 && touch survived) &")
        assert (await process.receive(), await process.wait()) == (b"", RunResult(0))
        await box.write("go", "")
        await until(box, "[ -e survived ]")

    async def test_a_command_runs_as_the_user_that_it_names(self, box):
        await box.run(
            "echo agent:x:1234:1234::/home/agent:/bin/sh >> /etc/passwd; echo team:x:77:agent >> /etc/group; "
            "echo secret > closed; chmod 600 closed"
        )
        asked = "id -u; id -G; echo $HOME > /dev/stdout; grep CapEff /proc/self/status; cat; cat closed"
        result = await box.run(asked, user="agent", stdin="in")
        assert (result.exit_code, result.stdout) == (1, f"1234\n1234 77\n/home/agent\nCapEff:\t{0:016}\nin")
        assert (await box.run("id -u; id -G", user="4000:team")).stdout == "4000\n77\n"
        assert (await box.run(["true"], user="no-one")).exit_code == 126
        assert (await box.run(["sleep", "600"], user="agent", timeout=0.5)).timed_out

    async def test_the_specs_user_owns_its_folder_and_has_no_more_rights(self, sandboxes):
        async with sandboxes.open(SandboxSpec(user="1234:1234")) as box:
            await box.write("f", "text")
            assert await box.run("pwd; stat -c %u . f; echo > f") == RunResult(0, "/workspace\n1234\n1234\n")
            assert await box.run("echo > /etc/closed; chmod 600 /etc/closed", user="root") == RunResult(0)
            for call in (box.read("/etc/closed"), box.write("/etc/closed", "x")):
                with pytest.raises(PermissionError):
                    await call

    async def test_an_endless_flood_is_cut_and_timed_out(self, box):
        box.max_output = 1000
        result = await box.run(["yes"], timeout=1.5)
        assert result == RunResult(137, "y\n" * 500, timed_out=True, truncated=True)

    async def test_a_timeout_shorter_than_the_start_leaves_nothing_running(self, box):
        assert (await box.run(["sleep", "607"], timeout=0.001)).timed_out
        assert (await box.run("cat /proc/[0-9]*/cmdline | grep -ac 'sleep.60[7]'")).stdout == "0\n"

    async def test_a_file_error_names_its_kind(self, box):
        await box.run("mkdir folder; touch file; mkfifo fifo")
        for call, kind in [
            (box.read("folder"), IsADirectoryError),
            (box.read("file/below"), NotADirectoryError),
            (box.write("folder", bytes(3_000_000)), IsADirectoryError),
            (box.write("fifo", b"x"), OSError),
            (box.write("x" * 300, b"x"), OSError),
        ]:
            with pytest.raises(kind):
                await call

    @pytest.mark.slow
    @pytest.mark.timeout(600)
    async def test_a_file_of_one_gibibyte_goes_in_and_comes_out(self, box):
        data = random.Random(0).randbytes(1 << 20) * 1024
        await box.write("big", data)
        assert hashlib.md5(await box.read("big")).digest() == hashlib.md5(data).digest()
