"""Loads an environment and checks all that can be checked before any work starts."""

import difflib
import inspect
import typing
from pathlib import Path
from typing import Any

import structlog
from pydantic import BaseModel, ConfigDict, ValidationError

from ...protocol.errors import SetupError
from ...protocol.messages import Budgets, EnvInfo
from ...protocol.wording import explain, suggest
from ...runtimes import SandboxSpec
from ...runtimes.manager import check_spec
from ...runtimes.settings import RuntimeSettings
from ..env import Env, Task
from ..folder_env import FolderEnv
from ..rewards import Scorer, find_scorers
from ..scope.shared import folder_of
from ..tasks.files import read_tasks
from ..tasks.maker import BadRow, TaskMaker, validate_text
from ..tools.functions import signature_of
from ..tools.tool import Tool, Toolset
from . import fingerprints
from .finding import find_env
from .loaded import LoadedEnv
from .secrets import require_secrets
from .settings import BUDGET_NAMES, EnvSettings

log = structlog.get_logger()


def load_env(name: str, settings: EnvSettings, runtime: RuntimeSettings) -> LoadedEnv:
    return load_class(name, find_env(settings.env), settings, runtime)


def load_class(name: str, cls: type[Env[Any]], settings: EnvSettings, runtime: RuntimeSettings) -> LoadedEnv:
    declared = _declared_task_type(cls)
    sources = fingerprints.source_files(cls, declared or Task)
    env = cls.__new__(cls)
    options = env.options = _make_options(cls, settings.options)
    if not isinstance(cls.required_secrets, property):
        require_secrets(cls.__name__, cls.required_secrets)  # First, because `__init__` may read them.
    env.__init__()
    require_secrets(cls.__name__, env.required_secrets)
    _check_attributes(env)
    scorers = find_scorers(env)
    _warn_of_misspellings(cls, scorers)
    if not scorers:
        log.warning("the environment has no @reward, so every rollout scores 0", env=name)
    tasks, maker = _load_tasks(env, declared, settings, runtime)
    _check_sandboxes(env, tasks, runtime)
    prints = {
        "code": fingerprints.of_code(cls.__qualname__, sources.values()),
        "tasks": fingerprints.of_models(tasks),
        "options": fingerprints.of_models([options]),
    }
    if env.system_prompt:  # It may come from a file or a variable, which the code's digest does not see.
        prints["system_prompt"] = fingerprints.digest([env.system_prompt.encode(errors="surrogatepass")])
    info = EnvInfo(
        name=name,
        num_tasks=len(tasks),
        requires_group_scoring=any(scorer.kind == "group_reward" for scorer in scorers),
        fingerprint=fingerprints.digest(value.encode() for value in prints.values()),
        fingerprints=prints,
        reward_weights={scorer.name: scorer.weight for scorer in scorers if scorer.kind != "metric"},
        repeatable=bool(env.repeatable),
    )
    budgets = Budgets(**{budget: getattr(settings, budget) or getattr(env, budget) for budget in BUDGET_NAMES})
    timeout = settings.reward_timeout or env.reward_timeout
    return LoadedEnv(env, info, settings, tasks, maker, scorers, frozenset(sources), timeout, budgets)


def _declared_task_type(cls: type[Env[Any]]) -> type[Task] | None:
    """The `Sum` of `Env[Sum]`, or failing that, of a method's `task: Sum`."""
    for base in cls.__mro__:
        for generic in vars(base).get("__orig_bases__", ()):
            if Env in getattr(typing.get_origin(generic), "__mro__", ()):
                for argument in typing.get_args(generic):
                    if inspect.isclass(argument) and issubclass(argument, Task):
                        return argument
                    if typing.get_origin(generic) is Env and inspect.isclass(argument) and argument is not Any:
                        raise SetupError(f"{cls.__name__}: {argument.__name__} must extend rolloutd.envs.Task")
    for _, method in inspect.getmembers(cls, inspect.isfunction):
        if inspect.isclass(hint := method.__annotations__.get("task")) and issubclass(hint, Task):
            return hint
    return None


class UntypedTask(Task):
    """For an environment that names no task type, so that it still gets every column."""

    model_config = ConfigDict(extra="allow")


class _NoOptions(BaseModel):
    pass


def _make_options(cls: type[Env[Any]], given: dict[str, Any]) -> BaseModel:
    model = getattr(cls, "Options", _NoOptions)
    if not (inspect.isclass(model) and issubclass(model, BaseModel)):
        raise SetupError(f"{cls.__name__}.Options must extend pydantic.BaseModel")
    known = [field.alias or name for name, field in model.model_fields.items()]
    given = {key if key in known else key.replace("-", "_"): value for key, value in given.items()}
    for key in given:
        if key not in known:
            choices = f"Its options are: {', '.join(known)}." if known else "It takes none."
            raise SetupError(f"{cls.__name__} has no option {key!r}.{suggest(key, known)} {choices}")
    try:
        return validate_text(model, given)
    except ValidationError as error:
        raise SetupError(
            f"bad options for {cls.__name__}: {explain(error)}. Set one with --option NAME=VALUE."
        ) from None


def _check_attributes(env: Env[Any]) -> None:
    name = type(env).__name__
    for method in ("rollout", "setup", "teardown"):
        function = getattr(env, method)
        if not (inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inspect.unwrap(function))):
            raise SetupError(f"{name}.{method} must be an `async def`")
    try:
        inspect.signature(env.rollout).bind(None, None)
    except TypeError:
        raise SetupError(f"{name}.rollout must take (self, task, r)") from None
    for budget in BUDGET_NAMES:
        value = getattr(env, budget)
        if budget != "max_seconds" and value is not None and (type(value) is not int or value < 1):
            raise SetupError(f"{name}.{budget} must be a positive integer or None, not {value!r}")
    seconds = {
        "reward_timeout": env.reward_timeout or 0,
        "tool_timeout": env.tool_timeout,
        "max_seconds": env.max_seconds,
    }
    for limit, value in seconds.items():
        if value is not None and not (isinstance(value, int | float) and value > 0):
            raise SetupError(f"{name}.{limit} must be a positive number of seconds, not {getattr(env, limit)!r}")
    if not isinstance(env.system_prompt, str | None):
        raise SetupError(f"{name}.system_prompt must be text, not {env.system_prompt!r:.100}")
    try:
        for tool in env.tools:
            if not isinstance(tool, Tool | Toolset):
                signature_of(tool)  # Workers then inherit the schema.
    except TypeError as error:
        raise SetupError(f"{name}.tools: {error}") from None


def _warn_of_misspellings(cls: type[Env[Any]], scorers: list[Scorer]) -> None:
    """`def rolout` leaves the default in force, and nothing else would tell."""
    defined = {name for base in cls.__mro__ if base not in Env.__mro__ for name in vars(base) if name[0] != "_"}
    members = {name for name in vars(Env) if name[0] != "_"} | {"Options"}
    for name in sorted(defined - members - {"options", *(scorer.name for scorer in scorers)}):
        for meant in difflib.get_close_matches(name, members - defined, n=1, cutoff=0.85):
            log.warning(f"{cls.__name__}.{name} means nothing to rolloutd. Did you mean {meant}?")


def _load_tasks(
    env: Env[Any], declared: type[Task] | None, settings: EnvSettings, runtime: RuntimeSettings
) -> tuple[list[Task], TaskMaker]:
    name = type(env).__name__
    source = settings.tasks
    if source is None and env.task_file is not None:
        source = str(env.task_file)
        if not source.startswith("hf:"):
            owner = next((cls for cls in type(env).__mro__[:-2] if vars(cls).get("task_file")), type(env))
            source = str(Path(inspect.getfile(owner)).parent / Path(source).expanduser())
    maker = TaskMaker(declared or UntypedTask, settings.columns)
    if isinstance(env, FolderEnv):
        return env.read_folder(Path(source).expanduser() if source else None, runtime), maker
    if source is not None:
        return read_tasks(source, maker), maker
    given = env.tasks() if callable(env.tasks) else env.tasks
    if not isinstance(given, typing.Iterable) or isinstance(given, str | dict | BaseModel):
        if inspect.iscoroutine(given):
            given.close()
        raise SetupError(f"{name}.tasks must be a plain `def` that returns or yields tasks, but it gave {given!r:.100}")
    tasks: list[Task] = []
    for index, item in enumerate(given):
        if declared is None and index == 0 and isinstance(item, Task) and type(item) is not Task:
            maker = TaskMaker(type(item), settings.columns)
        try:
            tasks.append(item if isinstance(item, declared or Task) else maker.make(item))
        except BadRow as error:
            raise SetupError(f"{name}.tasks(), task {index}: {error}") from None
    if not tasks:
        log.warning("the environment has no tasks: give it --tasks, or send each task's fields", env=name)
    return tasks, maker


def sandbox_specs(env: Env[Any], tasks: list[Task]) -> list[tuple[int | None, SandboxSpec]]:
    """Each distinct spec, with the index of the first task that has it. None stands for the environment's own."""
    specs: list[tuple[int | None, Any]] = [(None, env.sandbox)]
    if isinstance(env, FolderEnv):
        specs = [(index, spec) for index, task in enumerate(tasks) for spec in env.all_specs(task)]
    elif type(env).sandbox_for is not Env.sandbox_for:
        specs = [*enumerate(map(env.sandbox_for, tasks)), *specs]
    distinct: dict[str, tuple[int | None, SandboxSpec]] = {}
    for index, spec in specs:
        if spec is not None and (name := repr(spec)) not in distinct:
            if not isinstance(spec, SandboxSpec):
                raise SetupError(f"{type(env).__name__}'s sandbox must be a SandboxSpec(...), not {spec!r:.100}")
            distinct[name] = index, spec.relative_to(folder_of(type(env)))
    return list(distinct.values())


def _check_sandboxes(env: Env[Any], tasks: list[Task], runtime: RuntimeSettings) -> None:
    for _, spec in sandbox_specs(env, tasks):
        check_spec(runtime, spec)
