"""Finds the disk that a spec needs in the cache, and prepares it if it is missing."""

import asyncio
import functools
import hashlib
import json
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path
from typing import Any

import structlog

from ...protocol.errors import Failure, SetupError
from ...system.tasks import BackgroundTasks
from ..errors import PreparationFailed
from ..folders import walk
from ..settings import RuntimeSettings
from ..spec import GIB, SandboxSpec
from .cache import Disk, DiskCache, Draft
from .images import ImageSource, read_source
from .runtime import DiskLost, PreparingRuntime
from .setup import set_up

log = structlog.get_logger()

SHOWN = 1500  # Bytes from the end of a failure's log.
_PASSING_FAULT = 10  # Seconds for which a fault of the host or of a service is not tried again.
_MAX_REMEMBERED = 100_000
_IMAGE_FIELDS = {"image", "dockerfile", "context"}
_SETUP_FIELDS = {"setup", "setup_network", "env", "user", "workdir", "image_defaults", "mounts"}

Make = Callable[[Draft], Awaitable[None]]


class SourcesChanged(Exception):
    """The host's files changed during a preparation, so the disk may not be the one that its key names."""


class Preparer:
    """One for each worker. A preparation is its own task, so it goes on when the rollout that asked for it ends."""

    def __init__(self, settings: RuntimeSettings, runtime: PreparingRuntime, sockets: Path) -> None:
        self._settings = settings
        self._runtime = runtime
        self._sockets = sockets
        self._tasks = BackgroundTasks(quiet=True)
        self._tidying = asyncio.Lock()
        self._opening: asyncio.Task[DiskCache] | None = None
        self._keys: dict[str, str] = {}  # By a spec's fields. The host's files are read once in a worker's life.
        self._running: dict[str, asyncio.Task[ExitStack]] = {}
        self._waiters: dict[asyncio.Task[ExitStack], int] = {}

    async def aclose(self) -> None:
        await self._tasks.aclose()

    async def cache(self) -> DiskCache:
        if self._opening is None or (self._opening.done() and self._opening.exception()):
            self._opening = self._tasks.start(self._open_cache())
        return self._opening.result() if self._opening.done() else await asyncio.shield(self._opening)

    async def tidy(self) -> None:
        """Remove leftovers, hold the cache to its size, and see that new disks would survive a power cut."""
        cache = await self.cache()
        async with self._tidying:
            await cache.trim()
            await cache.flush()

    async def take(self, spec: SandboxSpec, stack: AsyncExitStack) -> list[Disk]:
        """The spec's image and the disk that is set up on it, as far as it has them. Both stay until `stack` closes."""
        disks: list[Disk] = []
        if spec.dockerfile or (spec.image and self._runtime.unpacks_images):
            name = spec.model_dump_json(include=_IMAGE_FIELDS)
            disks.append(await self._take(name, stack, functools.partial(self._plan_image, spec), spec))
        if spec.setup or spec.copies:
            image = disks[0] if disks else None
            fields = spec.model_dump_json(include=_IMAGE_FIELDS | _SETUP_FIELDS | {"copies", "checkpoint", "disk"})
            name = fields + (image.key if image else "")
            disks.append(await self._take(name, stack, functools.partial(self._plan_setup, spec, image), spec))
        return disks

    async def _take(
        self, name: str, stack: AsyncExitStack, plan: Callable[[], Awaitable[tuple[str, Make]]], spec: SandboxSpec
    ) -> Disk:
        cache = await self.cache()
        while not (name in self._keys and (disk := cache.take(self._keys[name], stack))):
            if name in self._keys:
                cache.check_failure(self._keys[name], self._conditions(spec))
            if name not in self._running or self._running[name].done():
                self._running[name] = self._tasks.start(self._prepare(name, plan, spec))
                self._running[name].add_done_callback(functools.partial(self._release, name))
            task = self._running[name]
            self._waiters[task] = self._waiters.get(task, 0) + 1
            try:
                await asyncio.shield(task)
                if name in self._keys and (disk := cache.take(self._keys[name], stack)):
                    return disk
            finally:
                self._waiters[task] -= 1
                self._release(name, task)
        return disk

    def _release(self, name: str, task: asyncio.Task[ExitStack]) -> None:
        """A finished preparation holds its disk until all who waited have taken it, or a full cache could evict it."""
        if task.done() and not self._waiters.get(task):
            self._waiters.pop(task, None)
            if self._running.get(name) is task:
                del self._running[name]
            if not task.cancelled() and not task.exception():
                task.result().close()

    async def _prepare(
        self, name: str, plan: Callable[[], Awaitable[tuple[str, Make]]], spec: SandboxSpec
    ) -> ExitStack:
        cache = await self.cache()
        if len(self._keys) > _MAX_REMEMBERED:
            self._keys.clear()
        try:
            with ExitStack() as held:
                for last in (False, True):
                    key, make = await plan()
                    self._keys[name] = key
                    with suppress(SourcesChanged):
                        making = functools.partial(self._make, make, plan, spec, last)
                        await cache.obtain(key, held, making, self._conditions(spec))
                        break
                return held.pop_all()
        except (OSError, SetupError) as error:
            raise PreparationFailed(f"the sandbox's disk could not be prepared: {error}") from error

    async def _make(
        self, make: Make, plan: Callable[[], Awaitable[tuple[str, Make]]], spec: SandboxSpec, last: bool, draft: Draft
    ) -> None:
        cache = await self.cache()
        self._tasks.start(self._trim_after(asyncio.current_task()))  # A failure can leave something too.
        async with cache.turn(self._settings.prepare_concurrency):
            log.info("preparing a disk", key=draft.key, log=str(draft.folder / "log"))
            try:
                async with asyncio.timeout(spec.setup_timeout):
                    await make(draft)
                if (await plan())[0] != draft.key:
                    raise SourcesChanged
            except (Failure, OSError, SetupError, SourcesChanged) as error:
                if isinstance(error, DiskLost) or (isinstance(error, SourcesChanged) and not last):
                    raise
                failure = self._explain(error, spec, draft, cache)
                seconds = self._settings.prepare_retry_after
                seconds = min(seconds, _PASSING_FAULT) if failure.retryable else seconds
                cache.note_failure(draft, failure, seconds, self._conditions(spec))
                log.warning("a disk could not be prepared", key=draft.key, cause=str(failure))
                raise failure from None

    def _conditions(self, spec: SandboxSpec) -> str:
        return key_of(spec.setup_timeout, spec.memory, spec.disk, self._settings.setup_env)

    async def _trim_after(self, preparation: asyncio.Task[Any] | None) -> None:
        await asyncio.wait(filter(None, [preparation]))
        await self.tidy()

    def _explain(self, error: Exception, spec: SandboxSpec, draft: Draft, cache: DiskCache) -> PreparationFailed:
        cause = str(error)
        if isinstance(error, TimeoutError):
            cause = f"it took over {spec.setup_timeout:g} s. Raise `setup_timeout` in its spec"
        elif isinstance(error, SourcesChanged):
            cause = "the files of its `copy` or context keep changing. Keep logs and results out of those folders"
        cause = f"the sandbox's disk could not be prepared: {self._conceal(cause).rstrip('.')}"
        if (path := draft.folder / "log").exists():
            output = self._conceal(path.read_bytes().decode(errors="replace"))
            with suppress(OSError):  # The disk may be full.
                path.write_text(output, "utf-8")  # It is kept, and people pass it on.
            cause += f". The end of its log, {cache.log_of(draft.key)}:\n{output[-SHOWN:].strip()}"
        return PreparationFailed(cause, retryable=isinstance(error, Failure) and error.retryable)

    def _conceal(self, text: str) -> str:
        for name, value in self._settings.setup_env.items():  # A proxy's address may hold a password.
            text = text.replace(value, f"${name}") if len(value) >= 8 else text
        return text

    async def _plan_image(self, spec: SandboxSpec) -> tuple[str, Make]:
        variables, cache = self._settings.setup_env, await self.cache()

        def read() -> tuple[ImageSource, str]:
            if not spec.dockerfile:
                return ImageSource(f"FROM {spec.image}\n", None), key_of("image", spec.image)
            source = read_source(spec.dockerfile, spec.context, self._settings.images, sorted(variables))
            return source, key_of(
                "build", source.dockerfile, source.context and _digest(source.context, source.files())
            )

        source, key = await asyncio.to_thread(read)
        return key, lambda draft: self._runtime.build(source, variables, draft, cache)

    async def _plan_setup(self, spec: SandboxSpec, image: Disk | None) -> tuple[str, Make]:
        def read() -> list[tuple[str, str]]:
            sources = [(Path(source), target) for source, target in spec.copies.items()]
            return [
                (_digest(path, walk(path)) if path.is_dir() else _digest(path.parent, [path], follow=True), target)
                for path, target in sources
            ]

        base = image.key if image else await self._runtime.base_of(spec)
        fields = spec.model_dump(mode="json", include=_SETUP_FIELDS)
        return key_of("setup", base, fields, await asyncio.to_thread(read)), functools.partial(
            self._set_up, spec, image
        )

    async def _set_up(self, spec: SandboxSpec, image: Disk | None, draft: Draft) -> None:
        if image:
            draft.held.enter_context(held := ExitStack())
            if not (await self.cache()).take(image.key, held):  # The rollout that held it may have ended.
                raise PreparationFailed("its image was evicted meanwhile", retryable=True)
            draft.parents, draft.data = [image.key], dict(image.data)
        changes = {
            "network": spec.setup_network if spec.setup else "none",
            "memory": spec.memory and max(spec.memory, 2 * GIB),  # An installer needs more than most rollouts.
            "processes": None,
            "idle_timeout": None,
            "labels": spec.labels | self._runtime.owner.labels,
        }
        name = f"rolloutd-{os.urandom(8).hex()}"
        try:
            box = await self._runtime.create_from(name, spec.model_copy(update=changes), self._sockets, image, draft)
            box.command_defaults.env |= spec.env
            await set_up(box, spec, self._settings.setup_env, draft.log)
            await self._runtime.save(box, draft)
        finally:
            await self._runtime.destroy(name)

    async def _open_cache(self) -> DiskCache:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        top = Path(self._settings.cache_dir or Path(home, "rolloutd", "disks")).expanduser().resolve()
        try:
            top.mkdir(0o700, parents=True, exist_ok=True)
            if (found := top.stat()).st_uid != os.geteuid() or found.st_mode & 0o022:
                raise PermissionError("another user can write to it")
            name = f"{self._runtime.name.rpartition(':')[2]}-{key_of(await self._runtime.disk_format(top))[:8]}"
            cache = DiskCache(top / name, int(self._settings.cache_size), self._runtime.discard)
        except OSError as error:
            raise PreparationFailed(f"{top} cannot hold prepared disks: {error}. Set [sandbox] cache_dir") from None
        self._tasks.start(self.tidy())
        return cache


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def _digest(top: Path, paths: Iterable[Path], follow: bool = False) -> str:
    """Of names, modes and contents. Times and owners do not count, so two checkouts of a repository are the same."""
    digest = hashlib.sha256()
    for path in paths:
        if path.is_symlink() and not follow:
            content = os.fsencode(os.readlink(path))
        elif path.is_dir():
            content = b""
        else:
            with open(path, "rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest().encode()
        mode = path.stat(follow_symlinks=follow).st_mode
        digest.update(b"%s\0%o\0%s\0" % (os.fsencode(path.relative_to(top)), mode, content))
    return digest.hexdigest()
