"""Run a model on an environment's tasks, or finish such a run."""

import argparse
import shlex
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import replace

from ..clients import AsyncClient
from ..evals.folder import Folder
from ..evals.plan import Plan, PlannedEnv, env_differences, setting_differences
from ..evals.resume import Ledger, set_aside
from ..evals.run import read_key, run_owed, watching
from ..evals.summary import Summary, summarize, write_report
from ..protocol.errors import SetupError
from ..protocol.messages import EnvInfo
from .eval_daemon import EvalDaemon, add_target_arguments
from .eval_flags import add_run_arguments, add_shared_arguments, plan_from_flags
from .eval_report import (
    CLEAN,
    WITH_ERRORS,
    Progress,
    RunEnding,
    disk_fault,
    interrupted,
    note,
    print_summary,
    run_to_end,
    say,
)
from .eval_several import Outcome, print_outcomes, split_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 clean, 1 finished with errors, 2 misuse, 3 stopped by a fault, 130 Ctrl-C."
    parser.add_argument("environment", metavar="ENV", nargs="*", help="built-in names, file.py or module:Class")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "-o", "--output", metavar="DIR", type=Path, help="the run's folder (default: a new one in runs/)"
    )
    where.add_argument("--resume", metavar="DIR", type=Path, help="run what this folder still owes")
    parser.add_argument("--keep-going", action="store_true", help="do not stop when every rollout fails in one way")
    add_run_arguments(parser)
    add_shared_arguments(parser)
    add_target_arguments(parser, several=True)


def run(args: argparse.Namespace) -> int:
    runs = split_runs(args)
    outcomes = []
    for each in runs.values():
        with ExitStack() as held:
            evaluation = Evaluation(each, held)
            ending = run_to_end(evaluation.run())
            outcomes.append(Outcome(evaluation.conclude(ending), evaluation.summary, ending.cause))
        if outcomes[-1].status > 128:  # A signal.
            break
    if len(runs) > 1:
        print_outcomes(list(runs), outcomes)
    return max(outcome.status for outcome in outcomes)


class Evaluation:
    """One environment's run, which may end at any step."""

    def __init__(self, args: argparse.Namespace, held: ExitStack) -> None:
        self.summary: Summary | None = None
        self._args = args
        self._held = held
        self._folder: Folder | None = None
        self._started: Plan | None = None  # Once the folder holds it.

    async def run(self) -> int:
        args, stored = self._args, None
        if args.resume:
            self._folder = Folder(args.resume)
            self._folder.read_plan()  # Before the lock, which would leave a file in a folder that is no run.
            self._held.enter_context(self._folder.held())
            stored = self._folder.read_plan()
        elif args.output:
            self._folder = Folder(args.output)
            self._folder.check_unused()
        target = EvalDaemon.from_flags(args, stored, self._folder and self._folder.path)
        plan = plan_from_flags(args, target, stored)
        key = read_key(plan.model)
        if stored:
            _refuse(setting_differences(stored, plan, key))

        async with target.open() as (client, info):
            if stored:
                _refuse(env_differences(stored.env, PlannedEnv.of(info)))
            plan = _fitted(plan, info, args.num_tasks or (stored and stored.num_tasks), is_new=not stored)
            folder = self._folder = self._folder or Folder.fresh(Path("runs"), info.name, plan.model.name)
            if not stored:
                self._held.enter_context(folder.claimed())
            ledger = Ledger.read(folder, plan)
            folder.write_plan(plan, key)
            self._started = plan
            if stored:
                _note_ledger(ledger, folder)
                folder.summary.unlink(missing_ok=True)  # A kill must not leave the old figures beside new rows.
                set_aside(folder, ledger)
            await self._run_owed(client, folder, ledger)
        return CLEAN

    async def _run_owed(self, client: AsyncClient, folder: Folder, ledger: Ledger) -> None:
        plan = ledger.plan
        note(f"Saving {plan.rollouts} rollouts of {plan.env.name} in {folder.path}")
        with closing(Progress(plan.rollouts, ledger.kept, ledger.mean)) as progress:
            work = run_owed(client, folder, ledger, progress.add, keep_going=self._args.keep_going)
            await watching(client, plan.env, work)

    def conclude(self, ending: RunEnding) -> int:
        folder, plan = self._folder, self._started
        if not (folder and plan):
            note(f"rolloutd eval: {ending.cause}")
            return ending.status
        errors = 0
        try:
            summary = self.summary = summarize(folder, plan)
            errors = summary.errors
            print_summary(summary)
            write_report(folder, folder.summary.name, summary)
        except OSError as error:
            ending = ending if ending.cause else disk_fault(error)
        except KeyboardInterrupt:
            ending = interrupted()
        path = shlex.quote(str(folder.path))
        say(f"Look at the results with: rolloutd view {path}")
        if ending.cause:
            note(f"Stopped: {ending.cause}")
            note(f"Resume with: rolloutd eval --resume {path}")
        elif errors:
            note(f"Run the failed rollouts again with: rolloutd eval --resume {path}")
        return ending.status or (WITH_ERRORS if errors else CLEAN)


def _refuse(differences: list[str]) -> None:
    if differences:
        raise SetupError(
            "this run cannot be resumed, because its rollouts would not be comparable:\n"
            + "".join(f"  - {difference}\n" for difference in differences)
            + "Nothing was changed. Undo that, or start a new run. If only rewards changed, use `rolloutd rescore`."
        )


def _fitted(plan: Plan, info: EnvInfo, wanted: int | None, is_new: bool) -> Plan:
    if info.num_tasks < 1:
        raise SetupError(f"{info.name} has no tasks of its own. Give --tasks FILE.")
    shuffle = replace(plan.shuffle, tasks=info.num_tasks) if plan.shuffle and is_new else plan.shuffle
    available = min(info.num_tasks, shuffle.tasks) if shuffle else info.num_tasks
    if wanted and wanted > available:
        note(f"{info.name} has only {available} tasks.")
    fitted = replace(plan, env=PlannedEnv.of(info), num_tasks=min(wanted or available, available), shuffle=shuffle)
    fitted.check_size()
    return fitted


def _note_ledger(ledger: Ledger, folder: Folder) -> None:
    kept = ledger.kept
    moved = f", {ledger.lines - kept} moving to {folder.replaced.name}" if ledger.lines > kept else ""
    note(f"Resuming: {kept} rollouts kept, {ledger.plan.rollouts - kept} to run{moved}.")
    if ledger.damaged:
        note(f"Torn or damaged lines in {folder.results.name}: {ledger.damaged}, from line {ledger.first_damaged}.")
