"""Finds a stock environment in this interpreter, and loads it so that workers can be forked afterwards."""

import copy
import gc
import importlib
import importlib.util
import inspect
import json
import os
import re
import signal
import sys
from collections.abc import Container, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import ModuleType
from typing import Any

import pydantic
import structlog

from ...envs.load import fingerprints
from ...envs.load.settings import BUDGET_NAMES, EnvSettings
from ...protocol.errors import SetupError
from ...protocol.wording import explain
from ..config_sources import merge_setting
from .stock import StockEnv
from .warming import warm_up
from .wire import V02, V03, V04, Record

log = structlog.get_logger()

TESTED = ("0.1.12", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "0.4.1.dev86")
OLDEST = 0, 1, 12  # Before it, a classic environment took its client in another way.
NAMES = ("id", "type", "name")  # Fields that are text in every config. Read as JSON, the harness "null" would be none.
# OpenAI's SDK, with which verifiers calls the URL that a request names, would send these along.
SDK_HEADER_VARIABLES = ("OPENAI_CUSTOM_HEADERS", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID")


def load_stock(settings: EnvSettings) -> tuple[StockEnv, dict[str, str]]:
    """The environment, and its fingerprints."""
    env_id = settings.env.removeprefix("verifiers:")
    for setting in ("tasks", "columns", "reward_timeout", "max_seconds"):
        if getattr(settings, setting):
            raise SetupError(f"`{setting}` does not apply to {settings.env}. Give it its own settings with --option.")
    release = _release(env_id)
    budgets = {name: value for name in BUDGET_NAMES if (value := getattr(settings, name))}
    with _forkable():
        module = _import(env_id, release)
        as_text = _text_parameters(module)
        while True:
            options = nest_options(settings.options, as_text)
            try:
                env = _build(env_id, module, release, copy.deepcopy(options), budgets)
                break
            except pydantic.ValidationError as error:
                if not error.title.endswith("Config"):
                    raise
                if not (misread := _wanted_as_text(error, settings.options) - as_text):
                    fix = "Set one with --option NAME=VALUE."
                    raise SetupError(f"bad options for {settings.env}: {explain(error, values=False)}. {fix}") from None
                as_text |= misread
        tasks = fingerprints.of_models(map(_Fields, env.all_task_fields()))
    if removed := [name for name in SDK_HEADER_VARIABLES if os.environ.pop(name, None)]:
        log.warning("unset for rollouts, because they would be sent to any URL that a request names", variables=removed)
    code = fingerprints.of_code(f"{module.__name__} on verifiers {release}", _sources(module))
    return env, {"code": code, "tasks": tasks, "options": fingerprints.of_models([_Fields(options)])}


_Fields = pydantic.RootModel[Any]


def nest_options(options: Record, as_text: Container[str] = ()) -> Record:
    """`agent.runtime.type=docker` as nested tables. Text that is JSON is read as such: a flag has no other types."""
    nested: Record = {}
    for key, value in options.items():
        if isinstance(value, str) and key not in as_text and key.rpartition(".")[2] not in NAMES:
            with suppress(ValueError):
                value = json.loads(value)
        nested = merge_setting(nested, key.split("."), copy.deepcopy(value))
    return nested


def _wanted_as_text(error: pydantic.ValidationError, options: Record) -> set[str]:
    """The flags that were read as JSON, such as `taskset.split=2024`, for fields that take text."""
    fields = {problem["loc"][-1] for problem in error.errors() if problem["type"] == "string_type"}
    return {key for key, value in options.items() if isinstance(value, str) and key.rpartition(".")[2] in fields}


def _text_parameters(module: ModuleType) -> set[str]:
    loader = getattr(module, "load_environment", None)
    parameters = inspect.signature(loader).parameters.values() if callable(loader) else ()
    return {p.name for p in parameters if isinstance(p.default, str) or p.annotation in (str, str | None, "str")}


def _release(env_id: str) -> str:
    try:
        release = version("verifiers")
    except PackageNotFoundError:
        raise SetupError(
            f"verifiers is not installed for {sys.executable}. Install it and {env_id} in a virtual environment, "
            "and pass --python with that one's interpreter."
        ) from None
    if _numbers(release)[:3] < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise SetupError(f"{sys.executable} has verifiers {release}, and rolloutd hosts {oldest} or later. Upgrade it.")
    if release not in TESTED:
        log.warning(f"verifiers {release} has not been tested with rolloutd; {', '.join(TESTED)} have")
    return release


def _numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)))


def _series(release: str) -> tuple[int, ...]:
    return _numbers(release)[:2]


def _import(env_id: str, release: str) -> ModuleType:
    name = _package_name(env_id).replace("-", "_")
    bundled = [f"verifiers.v1.tasksets.{name.lower()}"] if _series(release) >= (0, 2) else []
    found = next(filter(_is_installed, (*bundled, name, name.lower())), None) if name.isidentifier() else None
    if found is None:
        raise SetupError(
            f"the verifiers environment {env_id!r} is not installed for {sys.executable}, and rolloutd installs "
            "nothing. Install its package, or pass --python with an interpreter that has it."
        )
    try:
        return importlib.import_module(found)
    except (ImportError, AttributeError) as error:
        # On 0.4 a classic package fails as soon as it names one of the classes that are gone.
        if _series(release) >= (0, 4) and re.search(r"'verifiers(\.(?!v1)\w+)*'", str(error)):
            raise _too_new(found, release) from error
        raise


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent is not there either.
        return False


def _package_name(env_id: str) -> str:
    """Of `owner/name@version`. Given that whole, verifiers 0.2 would download and install it."""
    return env_id.rpartition("/")[2].partition("@")[0]


def _build(env_id: str, module: ModuleType, release: str, options: Record, budgets: Record) -> StockEnv:
    series = _series(release)
    dialect = V02 if series < (0, 3) else V03 if series < (0, 4) else V04
    if series >= (0, 2) and _exports_taskset(module):
        from .tasksets import Taskset02, Taskset03

        if not isinstance(taskset := options.get("taskset", {}), dict):
            raise SetupError("the option `taskset` must be a table, as in --option taskset.split=test")
        options["taskset"] = taskset | {"id": _package_name(env_id) if dialect == V02 else env_id}
        return Taskset02(options, budgets) if dialect == V02 else Taskset03(options, budgets, dialect)
    if not hasattr(module, "load_environment"):
        raise SetupError(f"{module.__name__} has neither a Taskset in its `__all__` nor a load_environment()")
    if dialect == V04:
        raise _too_new(module.__name__, release)
    from .classic import Classic

    return Classic(module.__name__, options, budgets, dialect)


def _too_new(name: str, release: str) -> SetupError:
    return SetupError(
        f"{name} is a classic environment, which verifiers {release} cannot run. "
        "Install it beside verifiers 0.3.1 or 0.2.0, and pass --python with that interpreter."
    )


def _exports_taskset(module: ModuleType) -> bool:
    exported = (getattr(module, name, None) for name in getattr(module, "__all__", ()))
    bases = (base for kind in exported if isinstance(kind, type) for base in kind.__mro__)
    return any(base.__name__ == "Taskset" and base.__module__ == "verifiers.v1.taskset" for base in bases)


def _sources(module: ModuleType) -> list[bytes]:
    files = [file for folder in getattr(module, "__path__", ()) for file in Path(folder).rglob("*.py")]
    return [file.read_bytes() for file in files or [Path(module.__file__ or os.devnull)]]


@contextmanager
def _forkable() -> Iterator[None]:
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")  # A thread would rule out forking.
    with suppress(ImportError):
        importlib.import_module("tqdm.std").tqdm.monitor_interval = 0  # A progress bar would leave a thread behind.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    warm_up()
    for number, handler in handlers.items():  # A classic environment takes these over as it is built.
        if signal.getsignal(number) != handler:
            signal.signal(number, handler)
    _idle_pools[:] = [item for item in gc.get_objects() if issubclass(type(item), ProcessPoolExecutor)]


_idle_pools: list[Any] = []


def renew_process_pools() -> None:
    """Call in each worker. A pool made at load, as MathRubric's is, has its pipes in common with the other workers,
    which would then take each other's results."""
    while _idle_pools:
        pool = _idle_pools.pop()
        ProcessPoolExecutor.__init__(pool, pool._max_workers, pool._mp_context, pool._initializer, pool._initargs)
