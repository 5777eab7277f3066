"""Turns what an environment's code raises into a trace's error."""

import asyncio
import importlib
import os
import traceback
from collections.abc import Iterator
from types import FrameType

from ..protocol.errors import Failure
from ..protocol.trace import TraceError

MAX_CAUSE = 2_000
MAX_TRACEBACK = 20_000

_HERE = os.path.dirname(__file__)
_ON_THE_WAY = {_HERE, os.path.join(os.path.dirname(_HERE), "cli"), *asyncio.__path__, *importlib.__path__}


class BudgetSpent(BaseException):
    """Ends a rollout that keeps calling the model after a refusal. `except Exception` must not catch it."""


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The exception itself, or those that task groups wrapped."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    else:
        yield error


def find_failure(error: BaseException) -> Failure | None:
    return next((leaf for leaf in leaves(error) if isinstance(leaf, Failure)), None)


def describe(error: BaseException) -> str:
    leaf = next(leaves(error))
    try:
        text = str(leaf)
    except Exception:
        text = ""
    return clip(f"{type(leaf).__name__}: {text}" if text else type(leaf).__name__, MAX_CAUSE)


def format_traceback(error: BaseException) -> str:
    """It starts at the environment's own code, where there is any."""
    frames = error.__traceback__
    while frames and frames.tb_next and _leads_there(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    return clip("".join(traceback.format_exception(type(error), error, frames)), MAX_TRACEBACK)


def _leads_there(path: str) -> bool:
    return os.path.dirname(path) in _ON_THE_WAY or path.startswith("<frozen importlib")


def format_stack(frame: FrameType) -> str:
    """The frames below rolloutd's last one."""
    stack = traceback.extract_stack(frame)
    last = max((index for index, entry in enumerate(stack) if os.path.dirname(entry.filename) == _HERE), default=-1)
    return "".join(traceback.format_list(stack[last + 1 :] or stack[-1:]))


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"


def trace_error(error: BaseException, phase: str, culprit: str) -> TraceError:
    if failure := find_failure(error):
        # An author's bug needs a traceback. A dead endpoint would only repeat ours in every trace.
        details = format_traceback(failure.__cause__) if failure.code == "exception" and failure.__cause__ else None
        return TraceError(failure.phase, clip(str(failure), MAX_CAUSE), failure.retryable, failure.code, details)
    return TraceError(phase, f"{culprit} raised {describe(error)}", False, "exception", format_traceback(error))
