"""The daemon behind `eval` and `rescore`: which one the flags and a stored run name, and a client of it."""

import argparse
import copy
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..clients import AsyncClient
from ..envs.load.settings import BUDGET_NAMES
from ..evals.plan import Count, Plan, Positive
from ..protocol.errors import SetupError
from ..protocol.messages import EnvInfo
from ..protocol.withholding import withheld
from ..server.config import Config
from ..server.config_sources import env_name
from ..server.private import private_daemon
from .control import add_connect_arguments, connect_options
from .options import add_daemon_arguments, daemon_config, given_settings

CONNECT_SECONDS = 10
STORED_SETTINGS = {"envs", "model", "sandbox", "launcher", "ray"}  # The rest are about this machine, or for `serve`.


def add_target_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    add_connect_arguments(parser)
    help = "which environment, if --connect or -c has several" + "; may be repeated" * several
    parser.add_argument("--env", dest="env_name", metavar="NAME", action="append" if several else "store", help=help)
    add_daemon_arguments(parser)


@dataclass
class EvalDaemon:
    env_name: str | None
    budgets: dict[str, float]
    connect: dict[str, str] | None = None  # How to reach a running daemon, or else
    config: Config | None = None  # the settings for one of the run's own,
    workdir: Path = Path()  # and the folder that it starts in.

    @classmethod
    def from_flags(cls, args: argparse.Namespace, stored: Plan | None, folder: Path | None) -> "EvalDaemon":
        if args.key and not os.path.exists(args.key):  # It is not repeated, as it may be the model's key.
            raise SetupError(
                "--key names a file from `rolloutd keygen`, and there is none. A model's is --api-key-var."
            )
        names_its_own = args.environment or args.config
        if names_its_own and args.connect:
            raise SetupError("give ENV or --connect, not both. With --connect, --env NAME picks the environment.")
        if args.connect or (stored and stored.connect and not names_its_own):
            return _running_daemon(args, stored)
        if names_its_own or stored:
            return _own_daemon(args, stored, folder)
        raise SetupError("name an environment, as in `rolloutd eval arithmetic --model toy`, or give --connect.")

    def stored_settings(self) -> dict[str, Any] | None:
        if self.config is None:
            return None
        settings = self.config.model_dump(mode="json", exclude_unset=True, include=STORED_SETTINGS)
        return _with_prefix(settings, f"{self.workdir}/", "./")

    @asynccontextmanager
    async def open(self) -> AsyncIterator[tuple[AsyncClient, EnvInfo]]:
        async with AsyncExitStack() as stack:
            options: dict[str, Any] = self.connect or {}
            if self.config:
                with chdir(self.workdir):
                    options = {"address": await stack.enter_async_context(private_daemon(self.config))}
            client = await stack.enter_async_context(AsyncClient(**options))
            await client.wait_ready(timeout=CONNECT_SECONDS, env=self.env_name)
            yield client, await client.info(env=self.env_name)


def _running_daemon(args: argparse.Namespace, stored: Plan | None) -> EvalDaemon:
    budgets = dict(stored.budgets) if stored else {}
    for name, value in given_settings(args).items():
        if name not in BUDGET_NAMES:
            raise SetupError(f"a running daemon's {name} cannot be set from here. Give that to `rolloutd serve`.")
        kind, words = (Positive, "number") if name == "max_seconds" else (Count, "whole number")
        try:
            budgets[name] = msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError:
            raise SetupError(f"--{name.replace('_', '-')} needs a {words} above 0, not {value!r}.") from None
    before = (stored and stored.connect) or {}
    options = connect_options(args)
    connect = {"address": args.connect or before.get("address") or options["address"]}
    if key := options["key"] or before.get("key"):
        connect["key"] = os.path.abspath(key)
    return EvalDaemon(args.env_name or (stored.env.name if stored else None), budgets, connect)


def _own_daemon(args: argparse.Namespace, stored: Plan | None, folder: Path | None) -> EvalDaemon:
    workdir, base = Path.cwd(), None
    if stored and stored.daemon and folder:
        home = (folder / (stored.workdir or "")).resolve()
        home = home if home.is_dir() else workdir  # The project has moved.
        base = _with_prefix(stored.daemon, "./", f"{home}/")
        if args.environment:  # It takes over the run's tasks and options, even under another name.
            base["envs"] = {env_name(args.environment): next(iter(base["envs"].values()), {})}
        else:
            workdir = home
    config = daemon_config(args, [args.environment] if args.environment else [], base)

    name = args.env_name or (stored.env.name if stored and len(config.envs) > 1 else None)
    if (name is None and len(config.envs) > 1) or (name is not None and name not in config.envs):
        raise SetupError(f"give --env with one of these environments: {', '.join(config.envs)}.")
    name = name or next(iter(config.envs))
    env = config.envs[name]
    config.envs = {name: env}
    if lost := [".".join(path) for path in withheld(config.model_dump(mode="json"))]:
        raise SetupError(f"config.toml does not keep secrets. Give these again, by --option or -c: {', '.join(lost)}")
    budgets = {budget: value for budget in BUDGET_NAMES if (value := getattr(env, budget))}
    return EvalDaemon(name, budgets, config=config, workdir=workdir)


def _with_prefix(settings: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """Files inside the project are stored relative to it, so that it can move."""
    settings = copy.deepcopy(settings)
    try:
        for env in settings["envs"].values():
            for name in ("env", "tasks", "python"):
                if (env.get(name) or "").startswith(old):
                    env[name] = new + env[name].removeprefix(old)
    except (KeyError, AttributeError):
        raise SetupError("config.toml has no usable [daemon.envs] table. Undo the last edit to it.") from None
    return settings
