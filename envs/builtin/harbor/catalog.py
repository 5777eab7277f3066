"""Reads a folder of tasks: chooses among them, plans each, and reports what cannot be honoured."""

import fnmatch
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import structlog
from pydantic import PrivateAttr, ValidationError
from pydantic_core import to_jsonable_python

from ....protocol.errors import SetupError
from ....protocol.text import parse_toml
from ....protocol.wording import explain, suggest
from ....runtimes import SandboxSpec
from ....runtimes.manager import check_spec
from ....runtimes.settings import RuntimeSettings
from ...env import Task
from .files import CONFIG, BadTask, digest_of, find_tasks, read_text
from .options import HarborOptions
from .plan import TaskPlan
from .planner import Planner
from .schema import TaskToml

log = structlog.get_logger()

LISTED = 20  # Faulty tasks named in one error.

Actor = Literal["policy", "solution", "nobody"]


class HarborTask(Task):
    """Holds no path and no setting, so a request that sends these fields can only pick a loaded task by its name."""

    name: str  # The folder's path below --tasks.
    digest: str = ""
    metadata: dict[str, Any] = {}
    _actor: Actor = PrivateAttr("policy")  # Private, so that no request can set it.

    @property
    def actor(self) -> Actor:
        return self._actor

    def acted_by(self, actor: Actor) -> "HarborTask":
        copy = self.model_copy()
        copy._actor = actor
        return copy


@dataclass(slots=True)
class Catalog:
    tasks: list[HarborTask] = field(default_factory=list)
    plans: dict[str, TaskPlan] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)


def read_catalog(top: Path, options: HarborOptions, runtime: RuntimeSettings) -> Catalog:
    if runtime.runtime == "subprocess":
        raise SetupError("Harbor tasks need images and isolation. Use --runtime bubblewrap, container or prime.")
    check_spec(runtime, SandboxSpec(image="debian"))  # A fault of the host is no task's.
    catalog, faults, notices = Catalog(), {}, defaultdict(list)
    for name, folder in _choose(top, options).items():
        try:
            toml = TaskToml.model_validate(parse_toml((folder / CONFIG).read_bytes()))
            digest = digest_of(folder)
            planner = Planner(folder, toml, options, runtime)
            plan = catalog.plans[name] = planner.plan()
        except SetupError as error:
            catalog.left_out[name] = str(error)
        except (BadTask, ValueError, OSError) as error:
            faults[name] = _describe(error, folder)
        else:
            metadata = to_jsonable_python(toml.metadata)
            catalog.tasks.append(
                HarborTask(prompt=plan.steps[0].instruction, name=name, digest=digest, metadata=metadata)
            )
            for notice in dict.fromkeys(planner.notices):
                notices[notice].append(name)
    if faults:
        raise SetupError(f"Mend these tasks, or leave them out with --option exclude=NAME,NAME:{_listing(faults)}")
    if not catalog.tasks:
        raise SetupError(f"no task in {top} can run here:{_listing(catalog.left_out)}")
    for name, cause in catalog.left_out.items():
        log.warning("a task is left out", task=name, cause=cause)
    for notice, names in notices.items():
        log.warning("tasks run with a difference", difference=notice, tasks=", ".join(names))
    return catalog


def _choose(top: Path, options: HarborOptions) -> dict[str, Path]:
    try:
        found = find_tasks(top)
        listed = read_text(Path(options.exclude_from).expanduser()).split("\n") if options.exclude_from else []
    except (BadTask, OSError) as error:
        raise SetupError(f"the tasks cannot be read: {error}") from None
    folders = {
        folder.resolve().name if folder in (top, top.parent) else str(folder.relative_to(top)): folder.resolve()
        for folder in found
    }

    def matching(patterns: list[str]) -> set[str]:
        names: set[str] = set()
        for pattern in patterns:
            if not (matches := [name for name in folders if _matches(name, pattern)]):
                hint = suggest(pattern, folders)
                raise SetupError(f"no task in {top} is named {pattern!r}.{hint} A task's name is its folder's path.")
            names.update(matches)
        return names

    chosen = matching(options.include) if options.include else set(folders)
    chosen -= matching(options.exclude) | {line.strip() for line in listed}
    if not chosen:
        raise SetupError(f"the options leave out every task in {top}")
    return {name: folder for name, folder in folders.items() if name in chosen}


def _matches(name: str, pattern: str) -> bool:
    pattern = pattern.rstrip("/")
    return name == pattern or fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*/{pattern}")


def _describe(error: Exception, folder: Path) -> str:
    if isinstance(error, OSError):
        return f"{str(error.filename).removeprefix(f'{folder}/')}: {error.strerror}"
    if isinstance(error, BadTask):
        return str(error)
    return f"{CONFIG}: {explain(error) if isinstance(error, ValidationError) else error}"


def _listing(causes: dict[str, str]) -> str:
    lines = [f"\n  {name}: {cause}" for name, cause in causes.items()]
    return "".join(lines[:LISTED]) + f"\n  and {len(lines) - LISTED} more" * (len(lines) > LISTED)
