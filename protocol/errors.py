"""The exceptions that rolloutd raises."""


class RolloutdError(Exception):
    """The base of every exception below."""


class Refused(RolloutdError):
    """The daemon did not run a request. `code` names the kind on the wire."""

    code = "refused"

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class BadRequest(Refused):
    """The request is wrong, and would be refused again."""

    code = "bad_request"


class Forbidden(Refused):
    """The client lacks the key, or the operator's permission, for this."""

    code = "forbidden"


class Overloaded(Refused):
    """The queue is full. Try again after `retry_after` seconds."""

    code = "overloaded"


class Draining(Refused):
    """The daemon is stopping and takes no new work."""

    code = "draining"


class NotReady(Refused):
    """The environment has no working worker, or new code failed to load. The message gives the cause."""

    code = "not_ready"


class Cancelled(RolloutdError):
    """The request was cancelled by tag or by policy version, or its client was closed."""


class Unreachable(RolloutdError, TimeoutError):
    """No daemon answered before the deadline."""


class NoBatch(RolloutdError):
    """`batches` cannot fill a batch. The message says what became of the groups that it asked for."""


class SetupError(RolloutdError):
    """Something that the user supplied cannot be used. The message names the cause and the fix."""


class Failure(RolloutdError):
    """A fault that is not the model's doing. It ends a rollout with an error and no reward.

    Raise it from a tool, a reward or a rollout. Without a `phase`, it gets the one in which it was raised.
    """

    def __init__(self, cause: str, *, phase: str = "", code: str = "failure", retryable: bool = False) -> None:
        super().__init__(cause)
        self.phase = phase
        self.code = code
        self.retryable = retryable


def missing_extra(feature: str, extra: str) -> SetupError:
    return SetupError(f'{feature} needs the `{extra}` extra. In a clone of rolloutd, run: pip install ".[{extra}]"')


REFUSALS = {kind.code: kind for kind in (BadRequest, Forbidden, Overloaded, Draining, NotReady)}
