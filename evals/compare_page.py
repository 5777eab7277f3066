"""One HTML file with the tasks that moved most between two runs, and both runs' conversations side by side."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from ..protocol.codec import from_json, to_json
from .compare import Comparison, SavedRun
from .folder import replacing
from .page_parts import data_element, page_frame, trace_data
from .rows import distinct_lines

CONVERSATION_BYTES = 100_000_000
ROLLOUTS_SHOWN = 16  # Of one task in one run: its best and its worst.


def write_compare_page(comparison: Comparison, a: SavedRun, b: SavedRun, path: Path) -> None:
    moved = {move.task_idx for move in comparison.moves}
    shown = {"a": _choose_rollouts(a, moved), "b": _choose_rollouts(b, moved)}
    count = sum(len(rollouts) for tasks in shown.values() for rollouts in tasks.values())
    start, end = page_frame("compare.html", ["compare.css"], ["compare.js"])
    with replacing(path) as page:
        page.write(start)
        for side, run in (("a", a), ("b", b)):
            for line, row in distinct_lines(run.folder.results, run.plan):
                if any(each["number"] == row.rollout for each in shown[side].get(row.task_idx, ())):
                    data = trace_data(from_json(line.data.decode(errors="replace")), CONVERSATION_BYTES // count)
                    page.write(data_element(f"{side}{row.task_idx}-{row.rollout}", data))
        page.write(data_element("comparison", to_json({"comparison": comparison, "rollouts": shown})))
        page.write(end)


def _choose_rollouts(run: SavedRun, tasks: set[int]) -> dict[int, list[dict[str, Any]]]:
    """The scored rollouts of these tasks, from the lowest reward to the highest."""
    chosen: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)
    for _, row in distinct_lines(run.folder.results, run.plan):
        if row.task_idx in tasks and row.error is None and row.reward is not None:
            chosen[row.task_idx].append({"number": row.rollout, "reward": row.reward})
    for rollouts in chosen.values():
        rollouts.sort(key=lambda each: (each["reward"], each["number"]))
        if len(rollouts) > ROLLOUTS_SHOWN:
            del rollouts[ROLLOUTS_SHOWN // 2 : -ROLLOUTS_SHOWN // 2]
    return chosen
