"""The tests that every runtime passes. They need pytest and pytest-asyncio, and `sh`, coreutils and `tar` inside.

Subclass RuntimeConformance as TestSomething, and set `runtime` to the name that `--runtime` takes.
"""

import asyncio
import hashlib
import random
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import pytest
import pytest_asyncio

from .errors import PreparationFailed, SandboxGone, SandboxUnsupported
from .manager import Sandboxes, check_spec
from .owner import Owner
from .sandbox import MAX_FILE, RunResult, Sandbox
from .settings import RuntimeSettings
from .spec import MIB, SandboxSpec
from .sweep import sweep

__all__ = ["RuntimeConformance"]

# A child, an orphan, and an orphan that has left the session and dropped its variables. Then `ready` appears.
FAMILY = """
note='echo $$ > "$0"; exec sleep 600'
sh -c "$note" child.pid &
(sh -c "$note" orphan.pid &)
(env -i setsid sh -c "$note" setsid.pid > /dev/null 2>&1 &)
until [ -s child.pid ] && [ -s orphan.pid ] && [ -s setsid.pid ]; do sleep 0.02; done
echo started; touch ready
"""
LIVING = 'for f in *.pid; do grep -qs "^State:.[^ZX]" /proc/$(cat $f)/status && echo $f; done; true'


async def until(box: Sandbox, condition: str) -> None:
    result = await box.run(f"until {condition}; do sleep 0.02; done", timeout=60)
    assert result.exit_code == 0, f"never true: {condition}"


async def living(box: Sandbox) -> list[str]:
    return (await box.run(LIVING)).stdout.split()


@pytest.mark.asyncio
class RuntimeConformance:
    runtime: str

    @pytest.fixture
    def options(self) -> dict[str, Any]:
        """Override this to give the runtime's `[sandbox.options.NAME]` table."""
        return {}

    @pytest.fixture
    def settings(self, options: dict[str, Any], tmp_path: Path) -> RuntimeSettings:
        return RuntimeSettings(runtime=self.runtime, options={self.runtime: options}, cache_dir=str(tmp_path / "cache"))

    @pytest.fixture
    def spec(self) -> SandboxSpec:
        """Override this if the runtime needs an image."""
        return SandboxSpec()

    @pytest.fixture
    def owner(self, tmp_path: Path) -> Owner:
        return Owner(f"conformance-{random.SystemRandom().getrandbits(48):x}", "w1", tmp_path)

    @pytest_asyncio.fixture
    async def sandboxes(self, settings: RuntimeSettings, owner: Owner) -> AsyncIterator[Sandboxes]:
        sandboxes = Sandboxes(settings, owner)
        yield sandboxes
        await sandboxes.aclose()

    @pytest_asyncio.fixture
    async def box(self, sandboxes: Sandboxes, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        async with sandboxes.open(spec) as box:
            yield box

    async def test_accepts_the_plain_spec(self, settings: RuntimeSettings, spec: SandboxSpec) -> None:
        await asyncio.to_thread(check_spec, settings, spec)

    async def test_exit_code_and_both_streams_are_a_result(self, box: Sandbox) -> None:
        assert await box.run("echo out; echo err >&2; exit 3") == RunResult(3, "out\n", "err\n")

    async def test_no_exit_code_is_taken_for_a_timeout(self, box: Sandbox) -> None:
        for code in (124, 137, 255):
            assert await box.run(f"exit {code}", timeout=60) == RunResult(code)

    async def test_a_signal_and_a_missing_program_read_as_in_a_shell(self, box: Sandbox) -> None:
        assert (await box.run("kill -TERM $$")).exit_code == 143
        missing = await box.run(["no-such-program"])
        assert missing.exit_code == 127 and "no-such-program" in missing.stderr
        await box.write("plain", "text")
        assert (await box.run(["./plain"])).exit_code == 126

    async def test_arguments_and_variables_arrive_untouched(self, box: Sandbox) -> None:
        words = ["a b", "", "$HOME `id` 'x' \"y\" \\ *", "two\nlines", "é✓", "-n"]
        assert (await box.run(["printf", "%s|", *words])).stdout == "".join(f"{word}|" for word in words)
        assert (await box.run('printf %s "$V"', env={"V": words[2]})).stdout == words[2]
        assert (await box.run('printf %s "$V"')).stdout == ""

    async def test_model_text_cannot_break_a_call(self, box: Sandbox) -> None:
        assert (await box.run(["printf", "%s", "a\ud800b"])).stdout == "a?b"
        assert (await box.run("echo a\0b")).exit_code == 126
        assert (await box.run(r"printf 'a\377\000b'")).stdout == "a\ufffd\0b"

    async def test_the_daemons_variables_stay_outside(
        self, sandboxes: Sandboxes, spec: SandboxSpec, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setenv("CONFORMANCE_SECRET", "hunter2")
        async with sandboxes.open(spec) as box:
            variables = (await box.run(["env"])).stdout
        assert "PATH=" in variables and "hunter2" not in variables

    async def test_relative_paths_start_at_the_working_folder(self, box: Sandbox) -> None:
        await box.write("a b/c/f.txt", "hi")
        assert (await box.run(["pwd"])).stdout == f"{box.workdir}\n"
        assert (await box.run(["cat", "f.txt"], cwd="a b/c")).stdout == "hi"
        assert await box.read(f"{box.workdir}/a b/c/f.txt") == b"hi"
        assert (await box.run(["true"], cwd="missing")).exit_code != 0

    async def test_commands_can_change_what_was_written(self, box: Sandbox) -> None:
        await box.write("d/f", "a long first text")
        await box.write("d/f", "1")
        assert (await box.run("printf 2 >> d/f && touch d/new")).exit_code == 0
        assert await box.read("d/f") == b"12"

    async def test_stdin_is_binary_and_ends(self, box: Sandbox) -> None:
        data = random.Random(0).randbytes(MIB)
        assert (await box.run(["sha256sum"], stdin=data, timeout=60)).stdout[:64] == hashlib.sha256(data).hexdigest()
        assert await box.run(["cat"], timeout=60) == RunResult(0)
        assert await box.run(["true"], stdin=data, timeout=60) == RunResult(0)

    async def test_files_are_binary_safe(self, box: Sandbox) -> None:
        for data in (b"", bytes(range(256)), random.Random(0).randbytes(8 * MIB)):
            await box.write("-odd $name'é", data)
            assert (await box.run(["cp", "--", "-odd $name'é", "copy"])).exit_code == 0
            assert await box.read("copy") == data

    async def test_a_path_that_is_no_regular_file_is_an_oserror_and_does_not_hang(self, box: Sandbox) -> None:
        await box.run("mkdir folder; mkfifo fifo; ln -s /dev/zero zero; ln -s loop loop; touch file")
        async with asyncio.timeout(60):
            with pytest.raises(FileNotFoundError):
                await box.read("missing")
            for path in ("folder", "fifo", "zero", "loop", "file/below"):
                with pytest.raises(OSError):
                    await box.read(path)
            for path in ("folder", "file/below"):
                with pytest.raises(OSError):
                    await box.write(path, b"x")

    async def test_a_file_over_the_limit_is_refused(self, box: Sandbox) -> None:
        assert (await box.run(["truncate", "-s", str(MAX_FILE + 1), "huge"])).exit_code == 0
        with pytest.raises(OSError, match="1 GiB"):
            await box.read("huge")

    async def test_output_is_capped_and_the_command_still_finishes(self, box: Sandbox) -> None:
        box.max_output = 1000
        assert await box.run("yes | head -c 1000") == RunResult(0, "y\n" * 500)
        flood = await box.run("yes | head -c 3000000; echo end >&2; exit 4", timeout=60)
        assert flood == RunResult(4, "y\n" * 500, "end\n", truncated=True)
        assert await box.run("yes | head -c 1001 >&2") == RunResult(0, "", "y\n" * 500, truncated=True)

    async def test_a_timeout_ends_all_descendants_and_keeps_the_output(self, box: Sandbox) -> None:
        for timeout in (0.5, 4, 30):  # A busy machine may not have started the family in time.
            result = await box.run(f"trap '' TERM; rm -f *.pid; {FAMILY} sleep 600", timeout=timeout)
            if result.stdout:
                break
        assert (result.timed_out, result.exit_code, result.stdout) == (True, 137, "started\n")
        assert await living(box) == []

    async def test_a_cancel_ends_all_descendants_and_no_other_command(self, box: Sandbox) -> None:
        await box.start("echo $$ > bystander.pid; exec sleep 600")
        running = asyncio.create_task(box.run(f"{FAMILY} sleep 600"))
        await until(box, "[ -e ready ] && [ -s bystander.pid ]")
        assert len(await living(box)) == 4
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert await living(box) == ["bystander.pid"]

    async def test_background_processes_outlive_their_command_until_kill_all(self, box: Sandbox) -> None:
        assert await box.run(FAMILY, timeout=60) == RunResult(0, "started\n")
        assert len(await living(box)) == 3
        await box.kill_all()
        assert await living(box) == []
        assert await box.read("ready") == b""

    async def test_a_started_process_runs_beside_other_commands(self, box: Sandbox) -> None:
        process = await box.start("until [ -e go ]; do sleep 0.02; done; cat; exit 5", stdin="given")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(process.wait(), 0.05)
        await box.write("go", "")
        assert await process.wait() == await process.wait() == RunResult(5, "given")

    async def test_killing_a_started_process_ends_its_descendants(self, box: Sandbox) -> None:
        process = await box.start(f"{FAMILY} sleep 600")
        await until(box, "[ -e ready ]")
        await process.kill()
        await process.kill()
        result = await process.wait()
        assert (result.exit_code, result.stdout) == (137, "started\n")
        assert await living(box) == []

    async def test_a_streamed_process_answers_while_it_runs(self, box: Sandbox) -> None:
        process = await box.stream('while read -r line; do echo "<$line>"; done; echo over >&2; exit 3')
        async with asyncio.timeout(120):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(process.receive(), 0.05)
            for word in (b"one", b"two"):
                await process.send(word + b"\n")
                assert await process.receive() == b"<%s>\n" % word
            await process.end_input()
            assert await process.receive() == b""
            await process.send("dropped\n")
            assert await process.wait() == RunResult(3, "", "over\n")

    async def test_a_stream_is_binary_and_passes_the_cap_on_output(self, box: Sandbox) -> None:
        box.max_output, data = 1000, random.Random(0).randbytes(300_000)
        process = await box.stream(["cat"])

        async def send() -> None:
            await process.send(data)
            await process.end_input()

        async with asyncio.timeout(120), asyncio.TaskGroup() as tasks:
            tasks.create_task(send())
            assert b"".join([chunk async for chunk in process]) == data

    async def test_a_stream_that_no_one_receives_can_be_killed(self, box: Sandbox) -> None:
        process = await box.stream(["yes"])
        async with asyncio.timeout(120):
            assert (await process.receive()).startswith(b"y\n")
            await process.kill()
            assert (await process.wait()).exit_code == 137

    async def test_a_folder_goes_in_and_comes_out(self, box: Sandbox, tmp_path: Path) -> None:
        (source := tmp_path / "in").joinpath("a b", "empty").mkdir(parents=True)
        (source / "a b" / "é.sh").write_text("#!/bin/sh\necho ran")
        (source / "a b" / "é.sh").chmod(0o755)
        (source / "link").symlink_to("a b/é.sh")
        await box.upload(source, "deep/copy")
        ran = await box.run("./link; mkfifo fifo; ln -s /etc/passwd outside; ln -s ../../x up", cwd="deep/copy")
        assert ran == RunResult(0, "ran\n")
        await box.run("ln outside second; ln up third", cwd="deep/copy")  # tar stores these as hard links.
        await box.download("deep/copy", target := tmp_path / "out")
        came = sorted(str(path.relative_to(target)) for path in target.rglob("*"))
        assert came == ["a b", "a b/empty", "a b/é.sh", "link"]
        assert (target / "link").read_text() == "#!/bin/sh\necho ran"
        with pytest.raises(FileNotFoundError):
            await box.download("missing", target)

    async def test_a_private_view_is_refused_or_keeps_its_folders_and_processes(self, box: Sandbox) -> None:
        await box.run("echo shared > file")
        async with AsyncExitStack() as stack:
            try:
                view = await stack.enter_async_context(box.private("/tests", "/logs/verifier"))
            except SandboxUnsupported:
                assert box.failure is None
                return
            await view.write("/logs/verifier/reward", "0")
            hidden = await view.start(["sleep", "613"])
            assert await view.run("cat file; ls -A /tests; echo back > answer") == RunResult(0, "shared\n")
            forge = "mv /logs /moved; mv /logs/verifier /logs/moved; mkdir -p /logs/verifier; cd /logs/verifier"
            seen = await box.run(f"cat answer; grep -as 'sleep.61[3]' /proc/*/cmdline; {forge} && ls; echo 1 > reward")
            assert seen.stdout == "back\n"
            await box.kill_all()
            assert await view.read("/logs/verifier/reward") == b"0"
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(hidden.wait(), 0.05)
        assert await box.run(["true"]) == RunResult(0)

    async def test_each_sandbox_has_its_own_copy_of_what_was_set_up(
        self, sandboxes: Sandboxes, spec: SandboxSpec, tmp_path: Path
    ) -> None:
        (tmp_path / "given").write_text("copied\n")
        setup = ['echo "$WORD" >> repo/file', "sleep 600 & echo $! > left"]
        spec = spec.refine({"copy": {tmp_path / "given": "repo/file"}, "setup": setup, "env": {"WORD": "$set"}})
        async with sandboxes.open(spec) as first, sandboxes.open(spec) as second:
            changed = await first.run('echo "$WORD again" >> repo/file; cat repo/file')
            assert changed == RunResult(0, "copied\n$set\n$set again\n")
            assert await second.read("repo/file") == b"copied\n$set\n"
            assert (await second.run("grep -qs sleep /proc/$(cat left)/comm")).exit_code != 0

    async def test_a_setup_that_fails_shows_its_output(self, sandboxes: Sandboxes, spec: SandboxSpec) -> None:
        with pytest.raises(PreparationFailed, match=r"(?s)status 7.*no 42 here"):
            async with sandboxes.open(spec.refine({"setup": "echo no $((6 * 7)) here >&2; exit 7"})):
                pass

    async def test_commands_share_a_temporary_folder(self, box: Sandbox) -> None:
        await box.run('echo shared > "${TMPDIR:-/tmp}/note"')
        assert (await box.run('cat "${TMPDIR:-/tmp}/note"')).stdout == "shared\n"

    async def test_commands_run_at_once_without_mixing(self, box: Sandbox) -> None:
        results = await asyncio.gather(*(box.run(f"echo {n}; exit {n}") for n in range(8)))
        assert results == [RunResult(n, f"{n}\n") for n in range(8)]

    async def test_sandboxes_do_not_share_files(self, sandboxes: Sandboxes, spec: SandboxSpec, box: Sandbox) -> None:
        await box.write("mine", "x")
        async with sandboxes.open(spec) as other:
            assert sandboxes.count == 2
            with pytest.raises(FileNotFoundError):
                await other.read("mine")

    async def test_closing_is_final_and_repeatable(self, sandboxes: Sandboxes, spec: SandboxSpec) -> None:
        async with sandboxes.open(spec) as box:
            running = asyncio.create_task(box.run("touch ready; sleep 600"))
            await until(box, "[ -e ready ]")
        for call in (running, box.run(["true"]), box.read("ready"), box.write("f", "")):
            with pytest.raises(SandboxGone):
                await asyncio.wait_for(call, 60)
        await sandboxes.runtime.destroy(box.name)
        await sandboxes.runtime.destroy("rolloutd-never-made")
        assert sandboxes.count == 0

    async def test_a_sandbox_that_vanished_is_an_error_and_no_result(self, sandboxes: Sandboxes, box: Sandbox) -> None:
        await sandboxes.runtime.destroy(box.name)
        with pytest.raises(SandboxGone) as raised:
            await box.run(["true"])
        assert box.failure is raised.value

    async def test_cancels_at_any_moment_leave_nothing(
        self, sandboxes: Sandboxes, spec: SandboxSpec, owner: Owner
    ) -> None:
        async def use() -> None:
            async with sandboxes.open(spec) as box:
                await box.run(["sleep", "600"])

        for delay in (0, 0.001, 0.005, 0.02, 0.1, 0.4):
            task = asyncio.create_task(use())
            await asyncio.sleep(delay)
            while task.cancel():
                await asyncio.sleep(0)
            assert task.cancelled()
        await sandboxes.aclose()
        assert sandboxes.count == 0
        assert await sweep(owner.run_dir) == 0
