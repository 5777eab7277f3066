"""A worker's sandboxes: opening them within the daemon's limits, and seeing that each is removed."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path

import structlog

from ..protocol.errors import Failure, SetupError
from ..protocol.link import Gate, Limited, no_limit
from .errors import SandboxGone, SandboxStartError, SandboxUnsupported
from .owner import Owner
from .runtime import Runtime, chosen_runtime
from .sandbox import Sandbox
from .settings import RuntimeSettings
from .spec import SandboxSpec

log = structlog.get_logger()
# A gate's numbers for the places under `max_open` that this task has asked for, oldest first.
asked_permits: ContextVar[tuple[int, ...]] = ContextVar("rolloutd_permits", default=())
_checked_hosts: set[tuple[str, str]] = set()


def check_spec(settings: RuntimeSettings, spec: SandboxSpec) -> None:
    """SetupError unless the chosen runtime works here and can enforce the spec. Only the first call is slow."""
    name, runtime, options = chosen_runtime(settings)
    runtime.check_spec(spec, options)
    if (key := (name, repr(options))) not in _checked_hosts:
        runtime.check_host(options)
        _checked_hosts.add(key)


class Sandboxes:
    def __init__(self, settings: RuntimeSettings, owner: Owner, gate: Gate = no_limit) -> None:
        self._settings = settings
        self._owner = owner
        self._gate = gate
        self._runtime: Runtime | None = None
        self._open: dict[str, Sandbox | None] = {}  # None while it is being made
        self._permits: dict[str, AsyncExitStack] = {}  # Each holds a sandbox's place under `max_open`.
        self._teardowns: dict[str, asyncio.Task[None]] = {}

    @property
    def count(self) -> int:
        """Sandboxes that exist, those half made or half removed included."""
        return len(self._open)

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:
            name, runtime, options = chosen_runtime(self._settings)
            self._runtime = runtime(name, options, self._owner)
        return self._runtime

    @cached_property
    def sockets(self) -> Path:
        """The folder of Unix sockets that every local sandbox can reach. Give a socket in it mode 0666."""
        folder = self._owner.folder / "sockets"
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o755)  # A sandbox may run as another user.
        return folder

    @asynccontextmanager
    async def open(self, spec: SandboxSpec | None = None) -> AsyncIterator[Sandbox]:
        name = f"rolloutd-{os.urandom(8).hex()}"
        watch = None
        try:  # Creation is inside: a cancel can land when the sandbox is half made.
            spec = spec or SandboxSpec()
            if self._settings.max_open:
                self._permits[name] = AsyncExitStack()
                await self._permits[name].enter_async_context(self._gate(Limited.OPEN))
            sandbox = await self._create(name, spec)
            if spec.idle_timeout:
                watch = asyncio.create_task(self._close_when_idle(sandbox, spec.idle_timeout))
            yield sandbox
        finally:
            if watch:
                watch.cancel()
            if teardown := self._close(name):
                await asyncio.shield(teardown)  # A second cancel ends only this wait.
            elif name in self._permits:
                await self._permits.pop(name).aclose()

    async def aclose(self) -> None:
        for name in list(self._open):
            self._close(name)
        if self._teardowns:
            await asyncio.wait(self._teardowns.values())
        if runtime := self._runtime:
            self._runtime = None
            await runtime.aclose()

    async def _create(self, name: str, spec: SandboxSpec) -> Sandbox:
        try:
            runtime = self.runtime
            runtime.check_spec(spec, runtime.options)
            spec = spec.model_copy(update={"labels": spec.labels | self._owner.labels})
            async with self._gate(Limited.CREATE):
                self._open[name] = None
                sandbox = await runtime.create(name, spec, self.sockets)
        except SetupError as error:
            raise SandboxUnsupported(str(error)) from error
        except SandboxUnsupported:
            raise
        except Failure as error:
            raise SandboxStartError(str(error), retryable=error.retryable) from error
        except Exception as error:  # An OSError from here must not pass for one about the model's files.
            raise SandboxStartError(f"the sandbox could not be made: {error!r}") from error
        if name not in self._open or name in self._teardowns:
            await runtime.destroy(name)
            raise SandboxGone(f"sandbox {name} was closed while it was being made")
        sandbox.max_output = int(self._settings.max_output)
        self._open[name] = sandbox
        return sandbox

    def _close(self, name: str, reason: str = "is closed") -> asyncio.Task[None] | None:
        if name in self._open and name not in self._teardowns:
            if sandbox := self._open[name]:
                sandbox.mark_closed(reason)
            self._teardowns[name] = asyncio.create_task(self._destroy(name))
        return self._teardowns.get(name)

    async def _destroy(self, name: str) -> None:
        try:
            async with self._permits.pop(name, AsyncExitStack()) as stack:
                with suppress(Exception):  # A gate that broke is no reason to leak a sandbox.
                    await stack.enter_async_context(self._gate(Limited.DELETE))
                await self.runtime.destroy(name)
        except Exception as error:  # The rollout's result is good all the same.
            log.warning("sandbox not deleted, and left to the sweep", sandbox=name, cause=str(error))
        finally:
            del self._open[name], self._teardowns[name]

    async def _close_when_idle(self, sandbox: Sandbox, limit: float) -> None:
        while (left := limit - sandbox.idle_seconds()) > 0:
            await asyncio.sleep(left)
        self._close(sandbox.name, f"was closed after {limit:g} s without use. Raise `idle_timeout` in its spec")
