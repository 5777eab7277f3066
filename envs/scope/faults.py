"""Turns what an environment's code raises into a trace's error."""

from ...protocol.errors import Failure
from ...protocol.trace import TraceError
from ...protocol.wording import MAX_CAUSE, clip, describe, format_traceback, leaves


class BudgetSpent(BaseException):
    """Ends a rollout that keeps calling the model after a refusal. `except Exception` must not catch it."""


def find_failure(error: BaseException) -> Failure | None:
    return next((leaf for leaf in leaves(error) if isinstance(leaf, Failure)), None)


def trace_error(error: BaseException, phase: str, culprit: str) -> TraceError:
    if failure := find_failure(error):
        # An author's bug needs a traceback. A dead endpoint would only repeat ours in every trace.
        source = {"exception": failure.__cause__, "failure": failure}.get(failure.code)
        details = format_traceback(source) if source else None
        cause = clip(str(failure), MAX_CAUSE)
        return TraceError(failure.phase or phase, cause, failure.retryable, failure.code, details)
    return TraceError(phase, f"{culprit} raised {describe(error)}", False, "exception", format_traceback(error))
