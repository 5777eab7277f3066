"""Where `check` runs plain rewards and tools: in threads, as a daemon does, or on the main thread for a debugger."""

import contextlib
import inspect
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from ..envs.load.loaded import LoadedEnv
from .eval_report import note

DEBUG_NOTICE = (
    "A breakpoint or a debugger is in use, so plain functions run on the main thread and reward_timeout is off. "
    "Under a daemon they run in threads, where signals do not work."
)
_BREAKPOINT = re.compile(r"^[^#\n]*\b(?:breakpoint|set_trace)\(", re.MULTILINE)


def is_being_debugged(loaded: LoadedEnv) -> bool:
    for name in loaded.modules:
        with contextlib.suppress(KeyError, OSError, TypeError):
            if _BREAKPOINT.search(inspect.getsource(sys.modules[name])):
                return True
    return sys.gettrace() is not None and ("pdb" in sys.modules or "pydevd" in sys.modules)


@contextlib.contextmanager
def warning_of_signals() -> Iterator[None]:
    """Report a signal handler that is set in a thread. Code that catches the ValueError would score 0 in silence."""
    original, places = signal.signal, set[str]()

    def set_handler(*arguments: Any) -> Any:
        caller = traceback.extract_stack(limit=2)[0]
        place = f"{caller.filename}, line {caller.lineno}"
        if threading.current_thread() is not threading.main_thread() and place not in places:
            places.add(place)
            note(
                f"warning: {place} sets a signal handler, which fails in the thread of a plain reward or tool. "
                "Use `reward_timeout` or `tool_timeout` for a time limit, or run the code in a process of its own."
            )
        return original(*arguments)

    signal.signal = set_handler
    try:
        yield
    finally:
        signal.signal = original
