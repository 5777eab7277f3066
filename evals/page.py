"""One HTML file that shows a run. Results reach it only as JSON, which its script shows as text."""

import base64
import hashlib
from pathlib import Path
from string import Template
from typing import Any

from ..protocol.codec import from_json, to_json
from ..protocol.redaction import withhold
from .folder import Folder, replacing
from .plan import Plan
from .rows import distinct_lines
from .summary import summarize

CONVERSATION_BYTES = 100_000_000  # What a browser opens in a few seconds. The rollouts share it equally.
MIN_TEXT = 120
PREVIEW = 200
SHOWN_FIELDS = ("messages", "branches", "rewards", "metrics", "info", "error", "stop_condition", "usage", "timings")


def write_page(folder: Folder, plan: Plan, path: Path) -> None:
    summary = summarize(folder, plan)
    allowance = CONVERSATION_BYTES // max(summary.rollouts, 1)
    script = _asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    tasks: dict[int, dict[str, Any]] = {}
    with replacing(path) as page:
        page.write(Template(_asset("page.html")).substitute(style=_asset("page.css"), script_hash=digest).encode())
        for line, row in distinct_lines(folder.results, plan):
            trace = from_json(line.data.decode(errors="replace"))
            # An element for each rollout, so that the browser parses only those that are opened.
            page.write(_data_element(f"r{row.task_idx}-{row.rollout}", _conversation(trace, allowance)))
            task = tasks.setdefault(row.task_idx, {"index": row.task_idx, "prompt": "", "rollouts": []})
            task["prompt"] = task["prompt"] or _prompt(trace)
            task["rollouts"].append(
                {
                    "number": row.rollout,
                    "reward": None if row.error else row.reward,
                    "failed": row.error is not None,
                    "truncated": row.truncated,
                    "tokens": row.usage.output_tokens,
                }
            )
        run = {"summary": summary, "sampling": withhold(plan.sampling), "tasks": list(tasks.values())}
        page.write(_data_element("run", to_json(run)))
        page.write(f"<script>{script}</script>\n</body>\n</html>\n".encode())


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _data_element(name: str, data: bytes) -> bytes:
    # Without "<", no text can close the element or open a comment.
    return b'<script type="application/json" id="%b">%b</script>\n' % (name.encode(), data.replace(b"<", b"\\u003c"))


def _conversation(trace: dict[str, Any], allowance: int) -> bytes:
    shown = {name: trace[name] for name in SHOWN_FIELDS if trace.get(name)}
    data, limit = to_json(shown), allowance
    while len(data) > allowance and limit > MIN_TEXT:
        limit = max(limit * 2 // 3, MIN_TEXT)
        data = to_json(_shorten(shown, limit))
    return data


def _shorten(value: Any, limit: int) -> Any:
    if isinstance(value, dict):
        return {name: _shorten(item, limit) for name, item in value.items()}
    if isinstance(value, list):
        return [_shorten(item, limit) for item in value]
    if isinstance(value, str) and len(value) > limit + MIN_TEXT:
        half = limit // 2
        return f"{value[:half]}\n[… {len(value) - 2 * half:,} more characters in results.jsonl …]\n{value[-half:]}"
    return value


def _prompt(trace: dict[str, Any]) -> str:
    content = next((each.get("content") for each in trace.get("messages", ()) if each.get("role") == "user"), None)
    if isinstance(content, list):
        content = " ".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content or "")[:PREVIEW]
