"""What an endpoint's errors mean for a rollout."""

import re
import time
from email.utils import parsedate_to_datetime
from typing import Any

from ..protocol.codec import DecodeError, from_json
from ..protocol.errors import Failure
from ..protocol.overflow import ContextOverflow, is_overflow
from ..protocol.redaction import redacted
from ..protocol.trace import Phase
from .endpoint import ModelEndpoint

_UNKNOWN_MODEL = re.compile(
    r"model_not_found|\b(unknown|invalid|no such) model\b|\bmodel\b.{0,200}(does not exist|not found)", re.IGNORECASE
)
_OUTAGE_STATUSES = (429, 502, 503, 504, 529)  # A 500 can be one prompt's doing, and then comes every time.
_QUOTED_CHARACTERS = 600


class ModelFailure(Failure):
    """A fault in a model call. A retryable one is sent again, no sooner than `retry_after`."""

    rate_limited = False
    slow = False  # It took a time-out to find.
    progressed = False  # The call was aborted, and its tokens are kept.

    def __init__(
        self, cause: str, code: str, *, retryable: bool = False, retry_after: float = 0.0, outage: bool = False
    ) -> None:
        """With `outage`, the fault says that the endpoint takes no calls for now, and nothing about this one."""
        super().__init__(cause, phase=Phase.MODEL, code=code, retryable=retryable or outage)
        self.retry_after = retry_after
        self.outage = outage


def no_prompt_fits(overflow: ContextOverflow) -> ModelFailure:
    """For a rollout in which the model never had a turn, so that a reward would say nothing about it."""
    fix = "Shorten the prompt or its tools, or serve the model with a longer context window"
    return ModelFailure(
        f"the first prompt does not fit the model's context window: {overflow}. {fix}", "prompt_too_long"
    )


def status_fault(endpoint: ModelEndpoint, status: int, body: bytes, retry_after: str | None = None) -> Exception:
    try:
        error = from_json(body)
    except DecodeError:
        error = body.decode(errors="replace")
    return _fault(endpoint, status, error, retry_after)


def inline_fault(endpoint: ModelEndpoint, reply: dict[str, Any]) -> Exception:
    """For an error that came with status 200, as it must once a stream has begun."""
    error = _unwrap(reply)
    code = error.get("code") if isinstance(error, dict) else None
    if not (isinstance(code, int) and 400 <= code < 600):
        code = 400 if is_overflow(str(error)) else 500
    return _fault(endpoint, code, reply, None)


def is_error(reply: Any) -> bool:
    return isinstance(reply, dict) and (bool(reply.get("error")) or reply.get("object") == "error")


def unreadable_reply(endpoint: ModelEndpoint, body: bytes, problem: object) -> Exception:
    """For a reply with status 200 that is not what the route should give."""
    try:
        reply = from_json(body)
    except DecodeError:
        reply = None
        if body.lstrip()[:1] in (b"", b"{"):  # With no Content-Length, a broken connection looks like a body's end.
            cause = f"{endpoint} sent a reply that is empty or cut short, after {len(body)} bytes"
            return ModelFailure(cause, "model_reply", retryable=True)
    if reply is not None and is_error(reply):
        return inline_fault(endpoint, reply)
    said = _quote(endpoint, body.decode(errors="replace"))
    if body.lstrip().startswith(b"<"):
        return ModelFailure(f"{endpoint} answered with a web page: {said}. Check base_url", "model_url")
    return ModelFailure(
        f"{endpoint} sent a reply that cannot be read ({_quote(endpoint, str(problem))}): {said}", "model_reply"
    )


def _unwrap(error: Any) -> Any:
    return (error.get("error") or error) if isinstance(error, dict) else error


def _quote(endpoint: ModelEndpoint, text: str) -> str:
    text = redacted(text, endpoint.secrets)[:_QUOTED_CHARACTERS]
    return " ".join("".join(char if char.isprintable() else " " for char in text).split()) or "(nothing)"


def _fault(endpoint: ModelEndpoint, status: int, error: Any, retry_after: str | None) -> Exception:
    error = _unwrap(error)
    kind = ""
    if isinstance(error, dict):
        kind = f"{error.get('type')} {error.get('code')}"
        error = error.get("message") or error.get("detail") or error
    said = _quote(endpoint, str(error))
    cause = f"{endpoint} answered {status}: {said.rstrip('.')}"
    # Gateways pass an overflow on as a 500, and sending it again cannot help.
    if status in (400, 413, 422, 500) and is_overflow(f"{kind} {said}"):
        return ContextOverflow(cause)
    if status in (408, 429) or status >= 500:
        wait, outage = _seconds(retry_after), status in _OUTAGE_STATUSES
        fault = ModelFailure(cause, "model_unavailable", retryable=True, retry_after=wait, outage=outage)
        fault.rate_limited = status == 429
        return fault
    if status == 407:
        return ModelFailure(f"{cause}. Check the user and password in the proxy's variable", "model_key")
    if status in (401, 403):
        return ModelFailure(f"{cause}. Check the model's API key", "model_key")
    if status < 400:
        return ModelFailure(f"{cause}. Redirects are not followed: give the final address as base_url", "model_url")
    if _UNKNOWN_MODEL.search(f"{kind} {said}"):
        return ModelFailure(f"{cause}. Check the model's name against the endpoint's /models", "model_name")
    if status in (404, 405):
        return ModelFailure(f"{cause}. Check base_url, which usually ends in /v1", "model_url")
    return ModelFailure(cause, "model_rejected")


def _seconds(retry_after: str | None) -> float:
    """Retry-After holds seconds or a date."""
    if not retry_after:
        return 0.0
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return seconds if 0 < seconds < float("inf") else 0.0
