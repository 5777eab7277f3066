"""Apply today's rewards to a run's saved traces, into a new folder."""

import argparse
import shlex
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from ..evals.folder import Folder
from ..evals.plan import PlannedEnv
from ..evals.rescore import Changes, rescore
from ..evals.run import watching
from ..evals.summary import Summary, summarize, write_report
from ..protocol.errors import SetupError
from .eval_daemon import EvalDaemon, add_target_arguments
from .eval_flags import add_shared_arguments, plan_from_flags
from .eval_report import CLEAN, WITH_ERRORS, Progress, figure, note, print_summary, print_table, run_to_end, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", type=Path, help="the run to rescore, which is only read")
    add("environment", metavar="ENV", nargs="?", help="the environment whose rewards to apply (default: the run's)")
    add("-o", "--output", metavar="DIR", type=Path, help="the new folder (default: a new one beside the run)")
    add("--allow-changed-tasks", action="store_true", help="the tasks were edited, but each kept its place")
    add_shared_arguments(parser)
    add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    ending = run_to_end(_rescore(args))
    if ending.cause:
        note(f"rolloutd rescore: {ending.cause}")
    return ending.status


async def _rescore(args: argparse.Namespace) -> int:
    source = Folder(args.folder)
    stored = source.read_plan()
    output = args.output and Folder(args.output)
    if output:
        output.check_unused()
    target = EvalDaemon.from_flags(args, stored, source.path)
    plan = replace(plan_from_flags(args, target, stored), budgets=stored.budgets, rescored_from=source.path.name)
    before = summarize(source, stored)

    async with target.open() as (client, info):
        today = PlannedEnv.of(info)
        plan.env = today.rescoring(stored.env)
        if plan.env.fingerprints.get("tasks") != stored.env.fingerprints.get("tasks") and not args.allow_changed_tasks:
            raise SetupError(
                "the tasks changed since this run, and a trace names its task only by its place among them. "
                "If each task kept its place, as when an answer is corrected, add --allow-changed-tasks."
            )
        output = output or Folder.fresh(source.path.parent, info.name, "rescored")
        with output.claimed(), closing(Progress(before.rollouts)) as progress:
            changes = await watching(client, today, rescore(client, source, output, plan, progress.add))
            after = summarize(output, plan)
            write_report(output, output.summary.name, after)
            write_report(output, "changes.json", changes)

    print_summary(after)
    _print_changes(before, after, changes)
    say(f"Look at the results with: rolloutd view {shlex.quote(str(output.path))}")
    return WITH_ERRORS if after.errors else CLEAN


def _print_changes(before: Summary, after: Summary, changes: Changes) -> None:
    def moved(old: float | None, new: float | None) -> str:
        return f"{figure(old)} -> {figure(new)}"

    say("\nWhat changed")
    rows = [("mean reward", moved(before.mean_reward, after.mean_reward))]
    for name in before.rewards | after.rewards:
        rows.append((f"reward {name}", moved(before.rewards.get(name), after.rewards.get(name))))
    for name in before.chats | after.chats:
        rows.append((f"chat {name}", moved(before.chats.get(name), after.chats.get(name))))
    rows.append(("rollouts", f"{changes.rose} rose, {changes.fell} fell, {changes.unchanged} unchanged"))
    if changes.newly_scored or changes.newly_failed:
        rows.append(("scoring errors", f"{changes.newly_scored} mended, {changes.newly_failed} new"))
    if changes.not_rescored:
        rows.append(("not rescored", f"{changes.not_rescored} (failed before scoring, or in an incomplete group)"))
    for each in changes.largest:
        player = f" for {each.chat}" if each.chat else ""
        rows.append((f"task {each.task_idx}, rollout {each.rollout}", moved(each.before, each.after) + player))
    print_table(rows)
