"""One HTML file that shows an eval. Results reach it only as JSON, which its script shows as text."""

from pathlib import Path
from typing import Any

from ..protocol.codec import from_json, to_json
from ..protocol.trace import TOOL_ERRORS
from ..protocol.withholding import withhold
from ..system.files import replacing
from .folder import Folder
from .page_parts import data_element, page_frame, prompt_preview, trace_data
from .plan import Plan
from .rows import distinct_lines
from .summary import PlayerSignal, summarize

CONVERSATION_BYTES = 100_000_000  # What a browser opens in a few seconds. The rollouts share it equally.


def write_page(folder: Folder, plan: Plan, path: Path) -> None:
    summary = summarize(folder, plan)
    allowance = CONVERSATION_BYTES // max(summary.rollouts, 1)
    start, end = page_frame("page.html", ["page.css"], ["page.js", "page_eval.js"])
    tasks: dict[int, dict[str, Any]] = {}
    signal = PlayerSignal()
    with replacing(path) as page:
        page.write(start)
        for line, row in distinct_lines(folder.results, plan):
            trace = from_json(line.data.decode(errors="replace"))
            # An element for each rollout, so that the browser parses only those that are opened.
            page.write(data_element(f"r{row.task_idx}-{row.rollout}", trace_data(trace, allowance)))
            task = tasks.setdefault(row.task_idx, {"index": row.task_idx, "prompt": "", "rollouts": []})
            task["prompt"] = task["prompt"] or prompt_preview(trace)
            signal.add(row)
            task["signal"] = row.task_idx in signal.tasks
            task["rollouts"].append(
                {
                    "number": row.rollout,
                    "reward": None if row.error else row.reward,
                    "failed": row.error is not None,
                    "truncated": row.truncated,
                    "toolErrors": row.metrics.get(TOOL_ERRORS),
                    "tokens": row.usage.output_tokens,
                }
            )
        run = {"summary": summary, "sampling": withhold(plan.sampling), "tasks": list(tasks.values())}
        page.write(data_element("run", to_json(run)))
        page.write(end)
