"""A worker's sandboxes: opening them within the daemon's limits, and seeing that each is removed."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path

import structlog

from ..protocol.errors import Failure, SetupError
from ..protocol.link import Gate, Limited, no_limit
from ..protocol.wording import describe
from .disks.cache import Disk
from .disks.images import map_image
from .disks.preparer import Preparer
from .disks.runtime import DiskLost, PreparingRuntime
from .disks.setup import set_up_alone
from .errors import PreparationFailed, SandboxGone, SandboxStartError, SandboxUnsupported
from .owner import Owner
from .runtime import Runtime, RuntimeOptions, chosen_runtime, refuse
from .sandbox import Sandbox
from .settings import RuntimeSettings
from .spec import SandboxSpec

log = structlog.get_logger()
# A gate's numbers for the places under `max_open` that this task has asked for, oldest first.
asked_permits: ContextVar[tuple[int, ...]] = ContextVar("rolloutd_permits", default=())
# A builder would read these from the host's files.
_NOT_A_NAME = re.compile(r"\s|^[-/.]|^(dir|oci|oci-archive|docker-archive|containers-storage|ostree|sif|tarball):")
_checked_hosts: set[tuple[str, str]] = set()


def check_spec(settings: RuntimeSettings, spec: SandboxSpec) -> None:
    """SetupError unless the chosen runtime works here and can enforce the spec. Only the first call is slow."""
    name, runtime, options = chosen_runtime(settings)
    _enforceable(name, runtime, options, spec, settings)
    for path in filter(None, [spec.dockerfile, spec.context, *spec.copies]):
        if not os.path.exists(path):
            raise SetupError(f"{path} does not exist, and a sandbox's spec needs it.")
    if (key := (name, repr(options))) not in _checked_hosts:
        runtime.check_host(options)
        _checked_hosts.add(key)


def _enforceable(
    name: str, runtime: type[Runtime], options: RuntimeOptions, spec: SandboxSpec, settings: RuntimeSettings
) -> SandboxSpec:
    """The spec as the runtime gets it, or SetupError."""
    if spec.image:
        if _NOT_A_NAME.search(spec.image):
            raise SetupError(f"{spec.image!r} is not an image's name. To use a file or folder, map a name to it.")
        spec = spec.model_copy(update={"image": map_image(spec.image, settings.images)})
    runtime.check_spec(spec, options)
    if issubclass(runtime, PreparingRuntime):
        return runtime.adapt(spec)
    refuse(name, spec, "dockerfile", "user", "image_defaults", instead="a built-in runtime")
    return spec


@contextmanager
def _as_sandbox_errors() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SandboxUnsupported(str(error)) from error
    except (SandboxUnsupported, PreparationFailed, DiskLost):
        raise
    except Failure as error:
        raise SandboxStartError(str(error), retryable=error.retryable) from error
    except Exception as error:  # An OSError from here must not pass for one about the model's files.
        raise SandboxStartError(f"the sandbox could not be made: {describe(error)}") from error


class Sandboxes:
    def __init__(self, settings: RuntimeSettings, owner: Owner, gate: Gate = no_limit) -> None:
        self._settings = settings
        self._owner = owner
        self._gate = gate
        self._runtime: Runtime | None = None
        self._open: dict[str, Sandbox | None] = {}  # None while it is being made
        self._permits: dict[str, AsyncExitStack] = {}  # Each holds a sandbox's disk, and its place under `max_open`.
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

    @cached_property
    def preparer(self) -> Preparer | None:
        """None if the runtime cannot keep prepared disks."""
        runtime = self.runtime
        return Preparer(self._settings, runtime, self.sockets) if isinstance(runtime, PreparingRuntime) else None

    async def prepare(self, spec: SandboxSpec) -> list[Disk]:
        """See that the spec's disks are in the cache."""
        async with AsyncExitStack() as held:
            try:
                return await self._take(self._checked(spec), held)
            except DiskLost as lost:
                await self._drop(lost.disk)
                return await self._take(self._checked(spec), held)

    @asynccontextmanager
    async def open(self, spec: SandboxSpec | None = None) -> AsyncIterator[Sandbox]:
        name = f"rolloutd-{os.urandom(8).hex()}"
        watch = None
        try:  # Creation is inside: a cancel can land when the sandbox is half made.
            held = self._permits[name] = AsyncExitStack()
            spec = self._checked(spec or SandboxSpec())
            sandbox = await self._take_and_create(name, spec, held)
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
        if preparer := vars(self).pop("preparer", None):
            await preparer.aclose()
        if runtime := self._runtime:
            self._runtime = None
            await runtime.aclose()

    def _checked(self, spec: SandboxSpec) -> SandboxSpec:
        with _as_sandbox_errors():
            runtime = self.runtime
            return _enforceable(runtime.name, type(runtime), runtime.options, spec, self._settings)

    async def _take(self, spec: SandboxSpec, held: AsyncExitStack) -> list[Disk]:
        with _as_sandbox_errors():
            return await self.preparer.take(spec, held) if self.preparer else []

    async def _drop(self, disk: Disk) -> None:
        assert self.preparer
        log.warning("a prepared disk was removed from outside, and is prepared again", key=disk.key)
        (await self.preparer.cache()).drop(disk)

    async def _take_and_create(self, name: str, spec: SandboxSpec, held: AsyncExitStack) -> Sandbox:
        needs_permit = bool(self._settings.max_open)
        for tries_left in (2, 1, 0):  # An image, and the disk that was set up on it, may both be lost.
            try:
                disks = await self._take(spec, held)
                if needs_permit:
                    await held.enter_async_context(self._gate(Limited.OPEN))
                    needs_permit = False
                return await self._create(name, spec, disks)
            except DiskLost as lost:
                if not tries_left:
                    raise
                await self._drop(lost.disk)
                await self.runtime.destroy(name)
        raise AssertionError

    async def _create(self, name: str, spec: SandboxSpec, disks: list[Disk]) -> Sandbox:
        runtime = self.runtime
        with _as_sandbox_errors():
            spec = spec.model_copy(update={"labels": spec.labels | self._owner.labels})
            async with self._gate(Limited.CREATE):
                self._open[name] = None
                if disks and isinstance(runtime, PreparingRuntime):
                    sandbox = await runtime.create_from(name, spec, self.sockets, disks[-1])
                else:
                    sandbox = await runtime.create(name, spec, self.sockets)
            sandbox.command_defaults.env |= spec.env
            if not self.preparer:
                await set_up_alone(sandbox, spec)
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
