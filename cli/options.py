"""The flags that set up environments, shared by `serve`, `eval` and the like."""

import argparse
from typing import Any

from ..server.config import Config
from ..server.config_sources import load_config
from ..server.observe.logs import configure_logs

_TO_SETTING = "setting_"  # Prefixes the `dest` of a flag that is a setting by another name.


def add_setting(group: Any, flag: str, metavar: str, help: str, name: str | None = None, **options: Any) -> None:
    """Values stay text, so that flags, variables and TOML all meet the same validation."""
    dest = _TO_SETTING + (name or flag.removeprefix("--").replace("-", "_"))
    group.add_argument(flag, dest=dest, metavar=metavar, help=help, **options)


def add_env_arguments(parser: argparse.ArgumentParser) -> None:
    env = parser.add_argument_group("environment")
    env.add_argument("-c", "--config", metavar="FILE", help="settings in TOML; flags and ROLLOUTD_* variables win")
    add_setting(env, "--tasks", "FILE", "JSON Lines, JSON, CSV, TSV or Parquet, or hf:NAME; for harbor, a folder")
    pair = {"action": "append", "type": name_and_value}
    add_setting(env, "--column", "FIELD=COLUMN", "read a task's field from this column", "columns", **pair)
    add_setting(env, "--option", "NAME=VALUE", "set one of the environment's options", "options", **pair)
    add_setting(env, "--runtime", "NAME", "for sandboxes: bubblewrap (default), container, prime or subprocess")
    add_setting(env, "--python", "PATH", "load the environment with this interpreter")
    add_setting(env, "--max-turns", "N", "model calls in a rollout")
    for kind in ("input", "output", "total"):
        add_setting(env, f"--max-{kind}-tokens", "N", f"{kind} tokens in a rollout")
    add_setting(env, "--max-seconds", "SECONDS", "for a rollout, which is then scored as truncated")
    add_setting(env, "--reward-timeout", "SECONDS", "for a reward to return")


def add_daemon_arguments(parser: argparse.ArgumentParser) -> None:
    add_env_arguments(parser)
    pool = parser.add_argument_group("pool")
    add_setting(pool, "--workers", "MIN:MAX", "for each environment (default 1:CORES)")
    add_setting(pool, "--slots", "N", "rollouts for each worker before the pool grows; not a cap (default 128)")
    add_setting(pool, "--max-slots", "N", "a worker's cap (default 4 times --slots); a larger group runs whole, alone")
    add_setting(pool, "--max-sandboxes", "N", "a cap on open sandboxes, across all workers", "max_open")
    add_setting(pool, "--max-attempts", "N", "workers that one request may kill (default 3)")
    add_setting(pool, "--stall-timeout", "SECONDS", "before a silent worker is killed (default 60)")
    add_setting(pool, "--recycle-after", "N", "replace a worker after this many rollouts")
    add_setting(pool, "--max-memory", "SIZE", "replace a worker that grows past this, such as 2GiB")
    add_setting(pool, "--log-level", "LEVEL", "debug, info, warning or error")


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    return {
        name.removeprefix(_TO_SETTING): value
        for name, value in vars(args).items()
        if name.startswith(_TO_SETTING) and value is not None
    }


def daemon_config(args: argparse.Namespace, envs: list[str], base: dict[str, Any] | None = None) -> Config:
    configure_logs()  # Reading the settings may warn.
    flags = given_settings(args)
    flags |= {name: dict(flags[name]) for name in ("columns", "options") if name in flags}
    if "max_open" in flags:
        flags["sandbox"] = {"max_open": flags.pop("max_open")}
    if "secrets" in flags:
        flags["secrets"] = {
            name: [url for other, url in flags["secrets"] if other == name] for name, _ in flags["secrets"]
        }
    return load_config(envs, flags, args.config, None if args.config else base)


def name_and_value(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value
