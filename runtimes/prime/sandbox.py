"""A Prime virtual machine as a sandbox.

Each command is one of the SDK's background jobs, which needs no connection while it runs. The SDK bounds neither a
job's output nor its life, so the shell text here does both inside the sandbox.
"""

import asyncio
import itertools
import shlex
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from prime_sandboxes import BackgroundJob

from .. import guest as shell
from ..errors import SandboxError
from ..sandbox import MAX_FILE, Command, HostAccess, Process, RunResult, Sandbox, too_large
from .client import Machine, prime_call
from .tunnel import Tunnels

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
[ {user} = 0 ] || chown {user} out.pipe err.pipe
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
CHECKPOINT_TIMEOUT = 1800


class PrimeJob(Process):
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
            command=shell.exec_text(command, command.user),
            user=command.user.uid if command.user else 0,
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
            self._watch = self._machine.tasks.start(self._await_result())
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


class PrimeSandbox(Sandbox):
    def __init__(self, name: str, machine: Machine, allowed: list[str] | None, tunnels: Tunnels, folder: Path) -> None:
        super().__init__(name, shell.WORKDIR, HostAccess("tunnel"))
        self._machine = machine
        self._tasks = machine.tasks
        self._allowed = allowed  # None is an open network.
        self._egress_turn = asyncio.Lock()
        self._tunnels = tunnels
        self._folder = folder
        self._marks = itertools.count(shell.FIRST_MARK)
        self._jobs: list[PrimeJob] = []
        self.command_defaults.switches_users = True

    async def _start(self, command: Command) -> PrimeJob:
        spent = [job.folder for job in self._jobs if job.result]
        job = PrimeJob(self._machine, next(self._marks), command.max_output)
        self._jobs = [job, *(other for other in self._jobs if not other.result)]
        try:
            await self._tasks.run(job.launch(command, spent))
        except asyncio.CancelledError:  # The launch may have arrived, or may yet.
            await asyncio.wait([self._tasks.start(job.kill())])
            raise
        except SandboxError:
            self._tasks.start(job.kill())
            raise
        return job

    async def _read(self, path: str) -> bytes:
        await self._check(path, f'{shell.check_readable(path)}; : < "$file"')
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder) as copy:
                await self._tasks.run(self._machine.download(path, copy.name))
                data = await asyncio.to_thread(Path(copy.name).read_bytes)
        except OSError as error:  # It is about the worker's disk, and would pass for one about the model's file.
            raise SandboxError(f"the worker could not keep a copy of {path}: {error}") from error
        if len(data) > MAX_FILE:
            raise too_large(path)
        return data

    async def _write(self, path: str, data: bytes) -> None:
        await self._check(path, shell.make_writable(path))
        if data:
            await self._tasks.run(self._machine.upload(path, data))

    async def _check(self, path: str, script: str) -> None:
        """Transfers are the service's, and have root's rights. So the sandbox's user tries the file first."""
        if switch := shell.switch_to(self.command_defaults.user):
            script = f"exec {switch}bash -c {shlex.quote(script)}"
        reply = await self._tasks.run(self._machine.execute(f"look at {path}", script))
        if reply.exit_code:
            raise shell.file_error(path, reply.stderr)

    async def _kill_all(self) -> None:
        jobs = [job for job in self._jobs if not job.result]
        flags = "".join(f"mkdir -p {job.folder}; : > {job.folder}/killed\n" for job in jobs)
        script = f"{shell.KILL_MARKED}{flags}kill_marked '{shell.ANY_MARK}'"
        await self._tasks.run(self._machine.execute("kill all commands", script))
        for job in jobs:
            job.hurry()

    async def _checkpoint(self) -> str:
        return await self.take_checkpoint(lambda _: None)

    async def take_checkpoint(self, note: Callable[[str], None]) -> str:
        """`note` gets the id as soon as there is one."""

        async def take() -> str:
            sdk = self._machine.client.sdk
            await self._machine.execute("flush the disk", "sync -f /")
            async with prime_call("take a checkpoint", self._machine.client.call_timeout):
                checkpoint = await sdk.checkpoint(self._machine.id)
            note(checkpoint.id)
            async with prime_call(f"finish checkpoint {checkpoint.id}", CHECKPOINT_TIMEOUT):
                await sdk.wait_for_checkpoint(checkpoint.id, CHECKPOINT_TIMEOUT)
            return checkpoint.id

        return await self._tasks.run(take())

    async def _tunnel(self, port: int) -> str:
        url = await self._tunnels.url(port)
        if not (host := urlsplit(url).hostname):
            raise SandboxError(f"Prime's tunnel has no host in its address, {url!r}")
        await self._tasks.run(self._allow(host))
        return url

    async def _allow(self, host: str) -> None:
        async with self._egress_turn:
            if self._allowed is None or host in self._allowed:
                return
            allowed = [*self._allowed, host]
            async with prime_call("change the egress policy", self._machine.client.call_timeout):
                state = await self._machine.client.sdk.set_network(self._machine.id, allow=allowed)
            await self._machine.confirm_egress(allowed, state.generation)
            self._allowed = allowed
