"""How a sandbox fails. None of these is the model's doing, so none may be scored as 0."""

from ..protocol.errors import Failure
from ..protocol.trace import Phase


class SandboxError(Failure):
    """The sandbox, or the service behind it, broke."""

    def __init__(self, cause: str, *, code: str = "sandbox_failed", retryable: bool = True) -> None:
        super().__init__(cause, phase=Phase.SANDBOX, code=code, retryable=retryable)


class SandboxStartError(SandboxError):
    """The sandbox could not be made."""

    def __init__(self, cause: str, *, retryable: bool = True) -> None:
        super().__init__(cause, code="sandbox_start", retryable=retryable)


class PreparationFailed(SandboxError):
    """The sandbox's disk could not be prepared."""

    def __init__(self, cause: str, *, retryable: bool = False) -> None:
        super().__init__(cause, code="sandbox_setup", retryable=retryable)


class SandboxGone(SandboxError):
    """The sandbox was closed, or died."""

    def __init__(self, cause: str, *, retryable: bool = True) -> None:
        super().__init__(cause, code="sandbox_gone", retryable=retryable)


class SandboxUnsupported(SandboxError):
    """The runtime cannot do what was asked, and never will."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, code="sandbox_unsupported", retryable=False)
