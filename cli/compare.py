"""Compare two evals, task by task."""

import argparse
import json
from pathlib import Path

from ..evals.compare import Comparison, SavedRun, compare
from ..evals.compare_page import write_compare_page
from ..evals.folder import Folder
from ..protocol.codec import to_json
from ..protocol.errors import SetupError
from .eval_report import TOY_NOTICE, figure, note, print_table, say

MOVES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", type=Path, help="the folder of the run to compare with")
    add("b", metavar="B", type=Path, help="the folder of the other run; the difference is B less A")
    add("-o", "--output", metavar="FILE", type=Path, help="the page (default: B/compare.html)")
    add("--json", action="store_true", help="print the figures as one JSON object")
    add("--allow-changed-tasks", action="store_true", help="the tasks were edited, but each kept its place")


def run(args: argparse.Namespace) -> int:
    page: Path = args.output or args.b / "compare.html"
    if page.suffix.lower() not in (".html", ".htm"):  # Also keeps a slip from replacing the results.
        raise SetupError(f"-o names the page to write, so it must end in .html, and {page} does not.")
    try:
        a, b = SavedRun(Folder(args.a)), SavedRun(Folder(args.b))
    except OSError as error:
        raise SetupError(f"cannot read {error.filename}: {error.strerror}") from None
    comparison = compare(a, b, allow_changed_tasks=args.allow_changed_tasks)
    if args.json:
        say(json.dumps(json.loads(to_json(comparison))))
    else:
        _print(comparison)
    try:
        write_compare_page(comparison, a, b, page)
    except OSError as error:
        raise SetupError(f"cannot write {page}: {error}. Give -o a file in a folder that you can write to.") from None
    (note if args.json else say)(f"The conversations, side by side: {page}")
    return 0


def _print(c: Comparison) -> None:
    a, b = c.a, c.b
    say(f"A: {a.env} with {a.model}, in {a.folder}\nB: {b.env} with {b.model}, in {b.folder}")
    spread = "" if c.standard_error is None else f" +/- {c.standard_error:.3f} (paired standard error)"
    rows = [("changed", change) for change in c.changes]
    rows += [
        ("paired tasks", f"{c.tasks}: {c.rose} rose, {c.fell} fell, {c.unchanged} unchanged"),
        ("mean reward", _moved(a.mean_reward, b.mean_reward)),
        ("difference", f"{c.difference:+.3f}{spread}"),
        *((f"reward {name}", _moved(value, b.rewards[name])) for name, value in a.rewards.items()),
        *((f"chat {name}", _moved(value, b.chats[name])) for name, value in a.chats.items()),
        ("truncated", f"{a.truncated_share:.1%} -> {b.truncated_share:.1%}"),
        ("output tokens", f"{a.output_tokens:.0f} -> {b.output_tokens:.0f}"),
    ]
    if a.unpaired or b.unpaired:
        rows.append(("tasks left out", f"{a.unpaired} scored only in A, {b.unpaired} only in B"))
    if a.errors or b.errors:
        rows.append(("errors left out", f"{a.errors} rollouts in A, {b.errors} in B"))
    print_table(rows)
    if c.standard_error and abs(c.difference) < 2 * c.standard_error:
        say("The difference is within two standard errors, so it may be chance.")
    if c.moves:
        say("\nTasks that moved most")
        print_table([(f"task {move.task_idx}", _moved(move.a, move.b)) for move in c.moves[:MOVES_SHOWN]])
    if a.toy or b.toy:
        say(TOY_NOTICE)


def _moved(a: float, b: float) -> str:
    return f"{figure(a)} -> {figure(b)}"
