"""Sandboxes with a prepared repository of 100 MB, beside empty ones, on bubblewrap."""

import os
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import psutil
import uvloop

from rolloutd.envs.run.local import local_sandboxes
from rolloutd.runtimes import SandboxSpec
from rolloutd.runtimes.disks.cache import measure
from rolloutd.runtimes.manager import Sandboxes
from rolloutd.runtimes.settings import RuntimeSettings

from .figures import Figure, at_most, require, within

FILE = 25_000  # bytes


def prepared_repository(quick: bool) -> list[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        return uvloop.run(_measure(Path(folder), *((40, 1, 2, 4) if quick else (4000, 7, 50, 64))))


async def _measure(folder: Path, files: int, rounds: int, opens: int, crowd: int) -> list[Figure]:
    for number in range(files):
        (path := folder / f"repo/{number // 40}/{number}").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(FILE))
    empty, prepared = SandboxSpec(), SandboxSpec(copy={folder / "repo": "/workspace"}, setup="touch made")
    ours, theirs, memory, empty_memory, disk = [], [], [], [], []
    async with local_sandboxes(RuntimeSettings(cache_dir=str(folder / "cache"))) as (sandboxes, _):
        await _time_opens(sandboxes, prepared, 1, "made\n")
        await sandboxes.preparer.tidy()
        for _ in range(rounds):
            ours.append(await _time_opens(sandboxes, prepared, opens, "made\n"))
            theirs.append(await _time_opens(sandboxes, empty, opens, ""))
        for _ in range(min(rounds, 3)):
            for spec, size, samples in ((prepared, files * FILE, memory), (empty, 0, empty_memory)):
                before = _used_memory()
                async with AsyncExitStack() as stack:
                    await _open_and_read(sandboxes, spec, crowd, size, stack)
                    samples.append(max(_used_memory() - before, 1) / crowd)
                    disk += [measure(folder / "cache")] * (spec is prepared)
    repository = f"a prepared {files * FILE / 1e6:g} MB repository"
    each = f"memory for each of {crowd} such sandboxes, having read all of it"
    return [
        Figure(f"time to open, use and close a sandbox with {repository}", "ms", ours, within(2), "empty", theirs),
        Figure(each, "MB", memory, None, "empty", empty_memory),
        Figure(f"disk for all {crowd}", "MB", disk, at_most(200)),
    ]


async def _time_opens(sandboxes: Sandboxes, spec: SandboxSpec, count: int, expected: str) -> float:
    start = time.perf_counter()
    for _ in range(count):
        async with sandboxes.open(spec) as box:
            listed = await box.run(["ls", "made"])
            require(listed.stdout == expected, "a sandbox has the wrong files", listed)
    return (time.perf_counter() - start) / count


async def _open_and_read(sandboxes: Sandboxes, spec: SandboxSpec, count: int, size: int, stack: AsyncExitStack) -> None:
    """Each also writes to a file, which the next must find empty."""
    for _ in range(count):
        box = await stack.enter_async_context(sandboxes.open(spec))
        read = await box.run("find . -type f -exec cat {} + | wc -c; echo mine >> made")
        require((read.exit_code, read.stdout) == (0, f"{size}\n"), "a sandbox has the wrong files", read)


def _used_memory() -> int:
    """The whole machine's, with the page cache and the kernel's own, where a copy would show."""
    memory = psutil.virtual_memory()
    return memory.total - memory.free
