"""The wording of errors: exceptions, tracebacks, validation problems and near misses, as text of a bounded size."""

import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from .redaction import conceal

MAX_CAUSE = 2_000
MAX_TRACEBACK = 20_000

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# Packages whose frames only lead to an environment's code. A built-in environment is such code itself.
_PLUMBING = re.compile(r"(rolloutd(?!\.envs\.builtin)|asyncio|importlib|uvloop|functools|contextlib|threading)\b")


def printable(text: str) -> str:
    """The text with escapes for whatever could drive a terminal or has no UTF-8 form. Tabs and newlines stay."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def clip(text: str, limit: int) -> str:
    """Both ends of a long text, without the declared secrets, which the cut could otherwise split."""
    text = conceal(text)
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"


def suggest(name: str, choices: Iterable[str], cutoff: float = 0.6, show: Callable[[str], str] = str) -> str:
    """A sentence that names the nearest choice, to append to an error. Empty if none is near."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=cutoff)
    return f" Did you mean {show(by_lower[close[0]])}?" if close else ""


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The exception itself, or those that task groups wrapped."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    else:
        yield error


def describe(error: BaseException) -> str:
    """An exception's type and message."""
    leaf = next(leaves(error))
    try:
        text = str(leaf)
    except Exception:
        text = ""
    return clip(f"{type(leaf).__name__}: {text}" if text else type(leaf).__name__, MAX_CAUSE)


def explain(error: Any, *, values: bool = True) -> str:
    """The first problems of a pydantic ValidationError, on one line. Turn `values` off if one may be a secret."""
    problems = error.errors(include_url=False)
    lines = [
        ": ".join(filter(None, (".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, "))))
        + (
            ""
            if not values or problem["type"] in ("missing", "extra_forbidden")
            else f" (got {problem['input']!r:.60})"
        )
        for problem in problems[:5]
    ]
    return "; ".join(lines) + (f"; and {len(problems) - 5} more" if len(problems) > 5 else "")


def format_traceback(error: BaseException) -> str:
    """A traceback that starts at the user's own code, if it passes through any."""
    first = error.__traceback__
    while first and _is_plumbing(first.tb_frame):
        first = first.tb_next
    return clip("".join(traceback.format_exception(type(error), error, first or error.__traceback__)), MAX_TRACEBACK)


def format_stack(frames: Iterable[FrameType]) -> str:
    """The user's own frames of a running stack, which is given outermost first."""
    theirs = ((frame, frame.f_lineno) for frame in frames if not _is_plumbing(frame))
    return clip("".join(traceback.StackSummary.extract(theirs).format()), MAX_TRACEBACK)


def _is_plumbing(frame: FrameType) -> bool:
    names = frame.f_globals
    return bool(_PLUMBING.match(str(names.get("__package__") or names.get("__name__"))))
