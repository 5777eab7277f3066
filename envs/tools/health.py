"""Counts and logs the exceptions of tools. Only the model is told of them, so a broken tool would go unseen."""

import math
import time
from collections import deque

import structlog

from ...protocol.trace import TOOL_ERRORS, Trace
from ...protocol.wording import MAX_CAUSE, clip, describe, format_traceback, leaves
from .functions import ServerToolError, ToolError

log = structlog.get_logger()

LOG_SECONDS = 60.0  # Between two lines about one kind of exception from one tool.
RECENT_CALLS = 50
FEWEST_CALLS = 10
NEARLY_ALL = 0.9
MAX_TRACKED = 1024  # An environment may name its tools anew for each task.
_NEARLY_ALL_RAISE = "nearly all"


class ToolHealth:
    """One for each worker."""

    def __init__(self) -> None:
        self._recent: dict[str, deque[bool]] = {}  # For each tool, whether each of its last calls raised.
        self._logged: dict[tuple[str, str], tuple[float, int]] = {}  # When, and how many lines were held back since.

    def returned(self, tool: str) -> None:
        self._calls(tool).append(False)

    def raised(self, tool: str, error: Exception, trace: Trace) -> None:
        trace.metrics[TOOL_ERRORS] = (trace.metrics.get(TOOL_ERRORS) or 0.0) + 1.0
        calls = self._calls(tool)
        calls.append(True)
        in_server = isinstance(error, ServerToolError)
        kind = error.kind if in_server else type(next(leaves(error))).__name__
        cause = clip(str(error), MAX_CAUSE) if in_server else describe(error)
        if (suppressed := self._take_turn(tool, kind)) is not None:
            # A ToolError is the author's own answer, as to an illegal move.
            write = log.info if kind == ToolError.__name__ else log.warning
            traceback = error.traceback if in_server else format_traceback(error)
            write("a tool raised", tool=tool, cause=cause, suppressed=suppressed, rollout=trace.id, exception=traceback)
        mostly_raises = len(calls) >= FEWEST_CALLS and sum(calls) >= NEARLY_ALL * len(calls)
        if mostly_raises and self._take_turn(tool, _NEARLY_ALL_RAISE) is not None:
            log.warning(
                f"nearly every call of the tool {tool} raises ({sum(calls)} of the last {len(calls)}), and those "
                "rollouts are still scored. If the fault is not the model's, mend the tool or have it raise Failure.",
                cause=cause,
            )

    def _calls(self, tool: str) -> deque[bool]:
        if (calls := self._recent.get(tool)) is None:
            if len(self._recent) >= MAX_TRACKED:
                self._recent.clear()
                self._logged.clear()
            calls = self._recent[tool] = deque(maxlen=RECENT_CALLS)
        return calls

    def _take_turn(self, tool: str, kind: str) -> int | None:
        """If a line may be logged now, the number that were held back before it."""
        now = time.monotonic()
        since, held = self._logged.get((tool, kind), (-math.inf, 0))
        due = now - since >= LOG_SECONDS
        self._logged[tool, kind] = (now, 0) if due else (since, held + 1)
        return held if due else None

    async def aclose(self) -> None:
        """Nothing to close. `Shared.service` asks for it."""
