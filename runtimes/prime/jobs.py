"""A command as one of the SDK's background jobs, which needs no connection while it runs.

The SDK bounds neither a job's output nor its life, so the shell text here does both inside the sandbox.
"""

import asyncio
import shlex
from contextlib import suppress

from prime_sandboxes import BackgroundJob

from .. import guest_shell as shell
from ..errors import SandboxError
from ..sandbox import Command, Process, RunResult
from .calls import prime_call
from .machine import Machine

FOLDER = "/var/lib/rolloutd-jobs"
MAX_INLINE = 16_000  # A longer script is uploaded: quoted three times over, it could outgrow an argument.
FIRST_LOOK = 1  # seconds for which the sandbox holds the first request for a result, sparing quick commands a poll
LOOK_INTERVAL = 45  # under the shortest idle timeout, which is a minute

# keep: the file size limit cuts `cat` off past the cap, with nothing held back in a buffer, and the rest is dropped.
# `set -m` gives the command a process group of its own, so that its `kill 0` spares this wrapper.
# The command takes its mark and then looks for `killed`, and a kill does the reverse, so one always sees the other.
# What the command left in the background may hold the pipes open for ever, so their readers get only a moment more.
RUN = """
mkdir -p {folder} && cd {folder} && echo $$ > wrapper && mkfifo out.pipe err.pipe || exit
keep() {{ (trap '' XFSZ; ulimit -f {kibibytes}; exec cat > $1); : > $1.done; exec cat > /dev/null; }}
keep out < out.pipe &
keep err < err.pipe &
set -m
(
    {mark}; echo $BASHPID > pid; [ ! -e killed ] || exit 137
    {command}
) < {stdin} > out.pipe 2> err.pipe &
set +m
wait $!
status=$?
for _ in {{1..50}}; do [ -e out.done -a -e err.done ] && break; sleep 0.005; done
echo $status > status
"""

# Prints nothing if the command still runs; else its status and the sizes of its streams, and then the streams.
# A wrapper that died with no status was killed by something in the sandbox, most likely the command.
COLLECT = """
end=$((SECONDS + {wait} + ({wait} > 0)))
until [ -s {folder}/status ]; do
    if [ -s {folder}/wrapper ] && ! kill -0 $(< {folder}/wrapper) 2> /dev/null; then
        [ -s {folder}/status ] || echo 137 > {folder}/status
    elif [ -s {exit_file} -a ! -s {folder}/status ]; then
        echo 'its folder was removed, or the disk is full' >&2; exit 1
    fi
    [ $SECONDS -lt $end ] && sleep 0.01 || break
done
cd {folder} && [ -s status ] || exit 0
touch out err && echo $(< status) $(stat -c %s out err) && head -c {cap} out && head -c {cap} err >&2
"""

KILL = """
mkdir -p {folder} && : > {folder}/killed
kill_marked {mark}
[ -s {folder}/status ] || [ ! -s {folder}/pid ] || kill -KILL -- -$(< {folder}/pid)
"""


class Job(Process):
    def __init__(self, machine: Machine, mark: int, max_output: int) -> None:
        self._machine = machine
        self._mark = mark
        self._max_output = max_output
        self.folder = f"{FOLDER}/{mark}"
        self.result: RunResult | None = None
        self._job: BackgroundJob | None = None
        self._watch: asyncio.Task[RunResult] | None = None
        self._wake = asyncio.Event()
        self._killed = False

    async def launch(self, command: Command, spent: list[str]) -> None:
        """`spent` lists the folders of earlier jobs, to remove on the way."""
        machine = self._machine
        script = RUN.format(
            folder=self.folder,
            kibibytes=command.max_output // 1024 + 1,
            mark=shell.set_mark(self._mark),
            command=shell.exec_text(command),
            stdin="stdin" if command.stdin else "/dev/null",
        )
        uploads = {"stdin": command.stdin} if command.stdin else {}
        if len(script.encode()) > MAX_INLINE:
            uploads["script"] = script.encode()
            script = f". {self.folder}/script"
        if uploads:
            await machine.execute("prepare a command", f"mkdir -p {self.folder}")
            for name, data in uploads.items():
                await machine.upload(f"{self.folder}/{name}", data)
        line = f"rm -rf {' '.join(spent)}; exec /bin/bash -c {shlex.quote(script)}"
        async with prime_call("start a command", machine.client.call_timeout):
            self._job = await machine.client.sdk.start_background_job(machine.id, line, working_dir="/")

    async def wait(self) -> RunResult:
        if self._watch is None:
            self._watch = self._machine.tasks.spawn(self._await_result())
        return await self._machine.tasks.outcome(self._watch)

    async def kill(self) -> None:
        script = shell.KILL_MARKED + KILL.format(folder=self.folder, mark=self._mark)
        await self._machine.tasks.run(self._machine.execute("kill a command", script))
        self.hurry()

    def hurry(self) -> None:
        """The command has been killed, so fetch its result without waiting for a poll."""
        self._killed = True
        self._wake.set()

    async def _await_result(self) -> RunResult:
        assert self._job
        machine = self._machine
        result = await self._collect(FIRST_LOOK)
        while result is None and not self._killed:
            # A look now and then finds a job that was lost, and shows the service that the sandbox is not idle.
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_INTERVAL):
                    await machine.client.jobs.wait(self._job, self._wake)
            self._wake.clear()
            result = await self._collect(0)
        self.result = result or await self._collect(int(machine.client.call_timeout / 2))
        if self.result is None:
            raise SandboxError(f"a command in sandbox {machine.id} outlived its kill")
        return self.result

    async def _collect(self, wait: int) -> RunResult | None:
        assert self._job
        script = COLLECT.format(folder=self.folder, exit_file=self._job.exit_file, wait=wait, cap=self._max_output)
        reply = await self._machine.execute("fetch a command's result", script)
        if not reply.exit_code and not reply.stdout:
            return None
        header, _, stdout = reply.stdout.partition("\n")
        numbers = header.split()
        if reply.exit_code or len(numbers) != 3 or not all(map(str.isdecimal, numbers)):
            raise SandboxError(f"a command's result in sandbox {self._machine.id} is unreadable: {reply.stderr[-200:]}")
        status, *sizes = map(int, numbers)
        return RunResult(status, stdout, reply.stderr, truncated=max(sizes) > self._max_output)
