"""A Prime virtual machine as a sandbox."""

import asyncio
import itertools
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from .. import guest_shell as shell
from ..errors import SandboxError
from ..sandbox import MAX_FILE, Command, HostAccess, Sandbox, too_large
from .calls import prime_call
from .jobs import Job
from .machine import Machine
from .tunnel import Tunnels

CHECKPOINT_TIMEOUT = 1800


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
        self._jobs: list[Job] = []

    async def _start(self, command: Command) -> Job:
        spent = [job.folder for job in self._jobs if job.result]
        job = Job(self._machine, next(self._marks), command.max_output)
        self._jobs = [job, *(other for other in self._jobs if not other.result)]
        try:
            await self._tasks.run(job.launch(command, spent))
        except asyncio.CancelledError:  # The launch may have arrived, or may yet.
            await asyncio.wait([self._tasks.spawn(job.kill())])
            raise
        except SandboxError:
            self._tasks.spawn(job.kill())
            raise
        return job

    async def _read(self, path: str) -> bytes:
        await self._check(path, shell.check_readable(path))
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
        async def take() -> str:
            sdk = self._machine.client.sdk
            await self._machine.execute("flush the disk", "sync -f /")
            async with prime_call("take a checkpoint", self._machine.client.call_timeout):
                checkpoint = await sdk.checkpoint(self._machine.id)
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
