"""Several environments in one `eval`: a run of its own for each, and one table at the end."""

import argparse
import itertools
import re
from typing import Any, NamedTuple

from ..evals.folder import Folder
from ..evals.summary import Summary
from ..protocol.errors import SetupError
from .eval_daemon import EvalDaemon
from .eval_flags import plan_from_flags
from .eval_report import figure, say
from .status import table


class Outcome(NamedTuple):
    status: int
    summary: Summary | None  # None if the run did not start.
    cause: str | None  # Why it ended early.


def split_runs(args: argparse.Namespace) -> dict[str, argparse.Namespace]:
    """The arguments of each run, by its name. Mistakes in the flags of several runs are raised before the first."""

    def single(environment: str | None, env_name: str | None, **changes: Any) -> argparse.Namespace:
        return argparse.Namespace(**vars(args) | {"environment": environment, "env_name": env_name} | changes)

    specs, names = args.environment or [None], args.env_name or [None]
    if len(specs) == len(names) == 1:
        is_parent = args.resume and not Folder(args.resume).config.exists() and specs == names == [None]
        inner = sorted(path.parent for path in args.resume.glob("*/config.toml")) if is_parent else []
        return {path.name: single(None, None, resume=path) for path in inner} or {"": single(specs[0], names[0])}
    if args.resume:
        raise SetupError("--resume takes one environment at most. To resume several runs, give their -o folder alone.")
    if args.environment and args.env_name:
        raise SetupError("name several environments either as ENV or with --env, not in both ways.")
    runs: dict[str, argparse.Namespace] = {}
    for spec, name in itertools.product(specs, names):
        each = single(spec, name)
        target = EvalDaemon.from_flags(each, None, None)
        plan_from_flags(each, target, None)
        name = re.sub(r"[^\w.-]+", "-", target.env_name or "").strip(".") or "env"
        if name in runs:
            raise SetupError(f"two environments are named {name}. Name one yourself, as NAME=ENV.")
        runs[name] = each
        if args.output:
            Folder(args.output).check_unused()
            each.output = args.output / name
            Folder(each.output).check_unused()
    return runs


def print_outcomes(names: list[str], outcomes: list[Outcome]) -> None:
    """An interrupt leaves the last names with no outcome."""
    titles = "ENV", "TASKS", "SCORED", "ERRORS", "MEAN REWARD", "STD ERROR", "PASS@1", "TRUNCATED", "NOTE"
    rows = itertools.starmap(_row, itertools.zip_longest(names, outcomes))
    say("\n" + "\n".join(table(titles, rows)))


def _row(name: str, outcome: Outcome | None) -> tuple[object, ...]:
    cause = (outcome.cause or "").partition("\n")[0][:80] if outcome else "interrupted"
    if not (outcome and (s := outcome.summary)):
        return name, *[None] * 7, f"not run: {cause}"
    figures = (
        None if each is None else figure(each) for each in (s.mean_reward, s.standard_error, s.pass_at_k.get("1"))
    )
    truncated = None if s.truncated_share is None else f"{s.truncated_share:.1%}"
    return name, s.num_tasks, s.scored, s.errors, *figures, truncated, cause and f"{s.missing} missing: {cause}"
