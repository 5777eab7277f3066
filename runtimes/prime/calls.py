"""A deadline on each call to the SDK, which has none on its control calls, and its errors in our terms."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from prime_sandboxes import CommandTimeoutError, PaymentRequiredError, SandboxNotRunningError, UnauthorizedError
from prime_tunnel.exceptions import TunnelAuthError

from ...protocol.errors import Failure
from ..errors import SandboxError, SandboxGone


class PrimeError(SandboxError):
    def __init__(self, cause: str, status: int | None = None) -> None:
        # A 4xx means that the request was understood and turned down, so that it changed nothing.
        self.refused = status is not None and 400 <= status < 500
        self.status = status
        super().__init__(cause, retryable=not self.refused or status in (408, 409, 429))


@asynccontextmanager
async def prime_call(what: str, timeout: float) -> AsyncIterator[None]:
    # The SDK's errors are not chained: some quote the command, which may hold an agent's secret.
    deadline = asyncio.timeout(timeout)
    try:
        async with deadline:
            yield
    except Failure:
        raise
    except SandboxNotRunningError as error:
        reason = f"it is {error.status} ({error.error_type})" if error.command else error
        retryable = error.error_type != "IMAGE_PULL_FAILED"
        raise SandboxGone(f"Prime could not {what}: {reason}", retryable=retryable) from None
    except Exception as error:
        if deadline.expired() or isinstance(error, CommandTimeoutError):
            raise PrimeError(f"Prime did not {what} within {timeout:g} s") from None
        raise PrimeError(f"Prime could not {what}: {str(error)[:500] or repr(error)}", _status(error)) from None


def _status(error: Exception) -> int | None:
    if isinstance(error, UnauthorizedError | TunnelAuthError):
        return 401
    if isinstance(error, PaymentRequiredError):
        return 402
    found = re.search(r"\bHTTP (\d{3})\b", str(error))  # The SDK keeps the status only in the text.
    return int(found[1]) if found else None
