"""What every page is made of. Results reach a page only as JSON, which conversation.js shows as text."""

import base64
import hashlib
from pathlib import Path
from string import Template
from typing import Any

from ..protocol.codec import to_json

MIN_TEXT = 120
PREVIEW = 200
SHOWN_FIELDS = (
    *("task", "messages", "branches", "turns", "chats", "token_breaks", "rewards", "metrics", "info", "error"),
    *("stop_condition", "truncated", "usage", "timings", "tags"),
)


def page_frame(template: str, styles: list[str], scripts: list[str], *, served: bool = False) -> tuple[bytes, bytes]:
    """A page's start and end, between which its data elements go. The arguments name files in this folder.

    The template has places for `$style` and `$policy`. conversation.css and conversation.js are always included.
    Only a `served` page may make requests, and only to its own server.
    """
    style = "".join(map(_asset, ["conversation.css", *styles]))
    script = "".join(map(_asset, ["conversation.js", *scripts]))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    start = Template(_asset(template)).substitute(style=style, policy=policy + "; connect-src 'self'" * served)
    return start.encode(), f"<script>{script}</script>\n</body>\n</html>\n".encode()


def data_element(name: str, data: bytes) -> bytes:
    # Without "<", no text can close the element or open a comment.
    return b'<script type="application/json" id="%b">%b</script>\n' % (name.encode(), data.replace(b"<", b"\\u003c"))


def shown_fields(trace: dict[str, Any]) -> dict[str, Any]:
    """What `traceView` in conversation.js reads of a trace."""
    return {name: trace[name] for name in SHOWN_FIELDS if trace.get(name)}


def trace_data(trace: dict[str, Any], allowance: int) -> bytes:
    """The shown fields as JSON, with the longest texts shortened until it has about `allowance` bytes."""
    shown = shown_fields(trace)
    data, limit = to_json(shown), allowance
    while len(data) > allowance and limit > MIN_TEXT:
        limit = max(limit * 2 // 3, MIN_TEXT)
        data = to_json(_shorten(shown, limit))
    return data


def prompt_preview(trace: dict[str, Any]) -> str:
    content = next((each.get("content") for each in trace.get("messages", ()) if each.get("role") == "user"), None)
    content = content or (trace.get("task") or {}).get("prompt")  # A rollout may fail before its first answer.
    if isinstance(content, list):
        content = " ".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content or "")[:PREVIEW]


def _shorten(value: Any, limit: int) -> Any:
    if isinstance(value, dict):
        return {name: _shorten(item, limit) for name, item in value.items()}
    if isinstance(value, list):
        return [_shorten(item, limit) for item in value]
    if isinstance(value, str) and len(value) > limit + MIN_TEXT:
        if value.startswith("data:image/"):
            return f"{len(value):,} characters in results.jsonl"
        half = limit // 2
        return f"{value[:half]}\n[… {len(value) - 2 * half:,} more characters in results.jsonl …]\n{value[-half:]}"
    return value


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
