"""`rolloutd prepare`: fill this machine's cache with the disks that the environments' tasks need."""

import argparse
import asyncio
import time

from ..envs.load.loading import load_env, sandbox_specs
from ..envs.run.local import local_sandboxes
from ..protocol.errors import Failure, SetupError
from ..runtimes import SandboxSpec
from ..runtimes.disks.cache import Disk
from ..runtimes.manager import Sandboxes
from ..runtimes.settings import RuntimeSettings
from ..system.streams import conceal_prints
from .eval_report import say
from .options import add_env_arguments, daemon_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 all disks are ready, 1 one failed or does not fit, 2 an environment did not load."
    parser.add_argument("envs", nargs="*", metavar="ENV", help="a built-in name, file.py or module:Class")
    parser.add_argument("--clear", action="store_true", help="first remove the runtime's disks that are not in use")
    add_env_arguments(parser)


def run(args: argparse.Namespace) -> int:
    config = daemon_config(args, args.envs)
    conceal_prints()
    wanted: list[tuple[str, SandboxSpec]] = []
    for name, settings in config.envs.items():
        if settings.env.startswith("verifiers:"):
            say(f"{name}: a verifiers environment has no disks to prepare.")
        elif settings.python:
            raise SetupError(f"prepare loads {name} in this process. Run: PYTHON -m rolloutd.cli prepare ENV")
        else:
            loaded = load_env(name, settings, config.sandbox)
            specs = sandbox_specs(loaded.env, loaded.tasks)
            wanted += [(name if task is None else f"{name}, task {task}", spec) for task, spec in specs]
    return asyncio.run(_prepare_all(wanted, config.sandbox, args.clear))


async def _prepare_all(wanted: list[tuple[str, SandboxSpec]], settings: RuntimeSettings, clear: bool) -> int:
    async with local_sandboxes(settings) as (sandboxes, _):
        if not (preparer := sandboxes.preparer):
            raise SetupError(f"the runtime {settings.runtime} keeps no disks: it sets up each sandbox by itself.")
        cache = await preparer.cache()
        cache.forget_failures()
        if clear:
            await cache.trim(-1)
        turns = asyncio.Semaphore(settings.prepare_concurrency)
        outcomes = await asyncio.gather(*(_prepare(sandboxes, label, spec, turns) for label, spec in wanted))
        await preparer.tidy()
        needed = {disks[-1].key for disks in outcomes if disks}
        kept = {disk.key: disk.size for disk in cache.disks()}
    failed, evicted = outcomes.count(None), len(needed - kept.keys())
    say(f"{len(needed) - evicted} ready, {failed} failed. {cache.folder} holds {sum(kept.values()) / 1e6:,.0f} MB.")
    if evicted:
        say(f"{evicted} more did not fit, and would be prepared again in a run. Raise [sandbox] cache_size.")
    return int(bool(failed or evicted))


async def _prepare(sandboxes: Sandboxes, label: str, spec: SandboxSpec, turns: asyncio.Semaphore) -> list[Disk] | None:
    async with turns:
        started = time.monotonic()
        try:
            disks = await sandboxes.prepare(spec)
        except Failure as failure:
            say(f"{label}: {failure}")
            return None
        if disks:
            say(f"{label}: ready in {time.monotonic() - started:.1f} s")
        return disks
