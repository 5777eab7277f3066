"""What a run is to do, and its form on disk: config.toml."""

import functools
import hashlib
import json
import random
from typing import Annotated, Any

import msgspec
import tomli_w
from msgspec import Meta, Struct

from ..protocol.errors import SetupError
from ..protocol.messages import EnvInfo
from ..protocol.text import parse_toml
from ..protocol.withholding import WITHHELD, withhold

FORMAT = 1
MAX_ROLLOUTS = 50_000_000  # A resume and a summary each hold 8 bytes for every rollout.
DEFAULT_CONCURRENCY = 32

Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]

_HEADER = "# Written by `rolloutd eval`. To change a setting, give its flag with --resume.\n"
_AS_JSON = "$json"  # The only key of a table that stands for a value that TOML lacks, such as null.


class PlannedModel(Struct, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    base_url: str | None = None
    api_key_var: str | None = None
    tokens: bool = False
    tokenizer: str | None = None
    concurrency: Count | None = None
    rate: Positive | None = None
    renderer: str | None = None
    headers: dict[str, str] = {}  # On disk, every value is withheld.

    @property
    def is_toy(self) -> bool:
        return self.name == "toy" and self.base_url is None


class PlannedEnv(Struct, forbid_unknown_fields=True):
    """The environment as its daemon described it."""

    name: str
    grouped: bool
    fingerprints: dict[str, str]

    @classmethod
    def of(cls, info: EnvInfo) -> "PlannedEnv":
        return cls(info.name, info.requires_group_scoring, info.fingerprints or {"code": info.fingerprint})

    def rescoring(self, old: "PlannedEnv") -> "PlannedEnv":
        """Rescored traces were still made with the old system prompt, so a resume must not add to them with another."""
        prints = {part: value for part, value in self.fingerprints.items() if part != "system_prompt"}
        prints |= {part: value for part, value in old.fingerprints.items() if part == "system_prompt"}
        return PlannedEnv(self.name, self.grouped, prints)


class Shuffle(Struct, frozen=True, forbid_unknown_fields=True):
    seed: Annotated[int, Meta(ge=0)]
    tasks: Count  # All that the environment had.


@functools.lru_cache(maxsize=4)
def _draw(shuffle: Shuffle, count: int) -> tuple[list[int], dict[int, int]]:
    """The first tasks of a shuffle, and the place of each. A larger `count` adds to the end.

    Stored runs depend on this order. Of Python's generator, only `random()` is promised to stay the same.
    """
    generator, moved, tasks = random.Random(shuffle.seed), dict[int, int](), []
    for place in range(min(count, shuffle.tasks)):
        other = place + int(generator.random() * (shuffle.tasks - place))
        tasks.append(moved.get(other, other))
        moved[other] = moved.pop(place, place)
    return tasks, {task: place for place, task in enumerate(tasks)}


class Plan(Struct, kw_only=True, forbid_unknown_fields=True):
    num_tasks: Count
    rollouts_per_task: Count
    shuffle: Shuffle | None = None
    max_concurrent: Count = DEFAULT_CONCURRENCY
    timeout: Positive | None = None
    pass_threshold: float = 1.0
    workdir: str | None = None  # Where relative paths and `module:Class` start from.
    rescored_from: str | None = None
    model: PlannedModel
    sampling: dict[str, Any] = {}
    budgets: dict[str, Count | Positive] = {}
    env: PlannedEnv
    daemon: dict[str, Any] | None = None  # The settings of the run's own daemon, or else
    connect: dict[str, str] | None = None  # the address and key files of a running one.

    def check_size(self) -> None:
        if self.rollouts > MAX_ROLLOUTS:
            raise SetupError(
                f"{self.num_tasks:,} tasks with {self.rollouts_per_task:,} rollouts each is more than the "
                f"{MAX_ROLLOUTS:,} rollouts that one run holds. Lower -n or -r."
            )

    def task_at(self, place: int) -> int:
        """The index of the task at this place in the run's order."""
        return _draw(self.shuffle, self.num_tasks)[0][place] if self.shuffle else place

    def place_of(self, task: int) -> int:
        return _draw(self.shuffle, self.num_tasks)[1][task] if self.shuffle else task

    def includes(self, task: int) -> bool:
        return task in _draw(self.shuffle, self.num_tasks)[1] if self.shuffle else task < self.num_tasks

    @property
    def rollouts(self) -> int:
        return self.num_tasks * self.rollouts_per_task

    @property
    def request_size(self) -> int:
        """Rollouts go one by one where they can, so that none waits for its slowest sibling to be saved."""
        return self.rollouts_per_task if self.env.grouped else 1

    @property
    def concurrent_requests(self) -> int:
        return max(1, self.max_concurrent // self.request_size)


def dump_plan(plan: Plan, key: str | None = None) -> bytes:
    fields = {name: value for name, value in msgspec.to_builtins(plan).items() if value not in (None, {})}
    for name in fields.keys() & {"model", "sampling", "daemon"}:
        fields[name] = withhold(fields[name], key)
    if plan.model.headers:  # A gateway may call its key anything.
        fields["model"]["headers"] = dict.fromkeys(plan.model.headers, WITHHELD)
    if plan.daemon and "envs" in plan.daemon:  # An environment may well be named "password".
        fields["daemon"]["envs"] = {name: withhold(env, key) for name, env in plan.daemon["envs"].items()}
    fields["checksums"] = _checksums(msgspec.convert(fields, Plan))
    return (_HEADER + tomli_w.dumps({"format": FORMAT, **_to_toml(fields)})).encode()


def load_plan(data: bytes, where: str) -> Plan:
    try:
        fields = _from_toml(parse_toml(data))
        version = fields.pop("format", None)
        if not isinstance(version, int):
            raise ValueError("it has no `format` number, as every run's has")
        checksums = dict(fields.pop("checksums", {}))
        if version != FORMAT:
            raise SetupError(
                f"{where} has format {version!r}, and this rolloutd reads format {FORMAT}. "
                "Use the version of rolloutd that wrote it."
            )
        plan = msgspec.convert(fields, Plan)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise SetupError(f"{where} cannot be read: {error}. Undo the last edit to it, and save it as UTF-8.") from None
    plan.check_size()
    if edited := [part for part, checksum in _checksums(plan).items() if checksums.get(part, checksum) != checksum]:
        raise SetupError(
            f"{where} no longer describes its results: its {' and '.join(edited)} changed by an edit. "
            "Undo that, or start a new run."
        )
    return plan


def _checksums(plan: Plan) -> dict[str, str]:
    """Rows do not name their model, so nothing else would show an edit to the settings that may not change."""
    fixed = {"model": _identity(plan.model), "sampling": withhold(plan.sampling), "budgets": plan.budgets}
    if plan.shuffle:
        fixed["shuffle"] = msgspec.to_builtins(plan.shuffle)
    return {
        part: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
        for part, value in fixed.items()
    }


def _to_toml(value: Any) -> Any:
    if isinstance(value, dict):
        if _AS_JSON not in value and all(map(_is_unicode, value)):
            return {name: _to_toml(item) for name, item in value.items()}
    elif isinstance(value, list):
        return [_to_toml(item) for item in value]
    elif isinstance(value, float) or _is_unicode(value) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    return {_AS_JSON: json.dumps(value)}


def _is_unicode(value: Any) -> bool:
    return isinstance(value, str) and not any("\ud800" <= character <= "\udfff" for character in value)


def _from_toml(value: Any) -> Any:
    if isinstance(value, list):
        return [_from_toml(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _AS_JSON in value:
        return json.loads(value[_AS_JSON])
    return {name: _from_toml(item) for name, item in value.items()}


def sampling_differences(old: Plan, new: Plan, key: str | None = None) -> list[str]:
    """What differs in the model, its sampling and its budgets."""
    found = _changes("model", _identity(old.model), _identity(new.model))
    found += _changes("sampling", withhold(old.sampling, key), withhold(new.sampling, key))
    return found + _changes("budget", old.budgets, new.budgets)


def setting_differences(old: Plan, new: Plan, key: str | None = None) -> list[str]:
    """Why rollouts made under `new` cannot join those made under `old`. Needs no daemon."""
    found = sampling_differences(old, new, key)
    found += _changes("shuffle", *({"seed": plan.shuffle.seed} if plan.shuffle else {} for plan in (old, new)))
    if new.num_tasks < old.num_tasks:
        found.append(f"-n was {old.num_tasks}, now {new.num_tasks}; it may only grow")
    if new.rollouts_per_task < old.rollouts_per_task:
        found.append(f"-r was {old.rollouts_per_task}, now {new.rollouts_per_task}; it may only grow")
    return found


def env_differences(old: PlannedEnv, new: PlannedEnv) -> list[str]:
    found = [
        f"the environment's {part} changed (fingerprint {old.fingerprints.get(part, 'none')[:12]}, "
        f"now {new.fingerprints.get(part, 'none')[:12]})"
        for part in sorted(old.fingerprints.keys() | new.fingerprints.keys())
        if old.fingerprints.get(part) != new.fingerprints.get(part)
    ]
    if old.grouped != new.grouped:
        found.append(f"the environment {'now' if new.grouped else 'no longer'} scores by group")
    return found


def _identity(model: PlannedModel) -> dict[str, Any]:
    # An endpoint that serves a model named "toy" is not the built-in toy.
    name = "the built-in toy" if model.is_toy else model.name
    renderer = {"renderer": model.renderer} if model.renderer else {}  # Older runs' checksums have none.
    return {"name": name, "tokens": model.tokens, "tokenizer": model.tokenizer, **renderer}


def _changes(subject: str, old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    def show(values: dict[str, Any], name: str) -> str:
        return json.dumps(values[name]) if name in values else "unset"

    return [
        f"{subject} {name} was {show(old, name)}, now {show(new, name)}"
        for name in sorted(old.keys() | new.keys())
        if name not in old or name not in new or old[name] != new[name]
    ]
