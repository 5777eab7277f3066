"""Turns what an environment's code raises into a trace's error."""

from ...protocol.errors import Failure
from ...protocol.inspection import Wait
from ...protocol.trace import Phase, TraceError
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


def deadline_error(stage: Phase, waits: list[Wait]) -> TraceError:
    """The error of a rollout whose deadline passed in this stage, during these waits. The oldest comes first."""
    oldest = {wait.phase: wait for wait in reversed(waits)}
    phase, doing, fix = stage, "running the environment", "Raise `timeout`."
    if stage is Phase.SCORING:  # The phase stays, whatever a reward waits for, so that it can be rescored.
        reward = oldest.get(Phase.SCORING)
        doing = f"scoring, {reward.seconds:.1f} s into `{reward.name}`" if reward and reward.name else "scoring"
    elif tool := oldest.get(Phase.TOOL):
        phase, doing = Phase.TOOL, f"waiting for the tool `{tool.name}`, {tool.seconds:.1f} s into its call"
        fix = "If it hangs, set a lower `tool_timeout`, so that the model is told and goes on. If not, raise `timeout`."
    elif Phase.MODEL in oldest:
        phase, doing = Phase.MODEL, "waiting for the model"
    elif call := oldest.get(Phase.SANDBOX):
        phase, doing = Phase.SANDBOX, f"waiting for the sandbox, {call.seconds:.1f} s into `{call.name}`"
    return TraceError(phase, f"the deadline passed while {doing}. {fix}", True, "deadline")
