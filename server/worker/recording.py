"""A worker's part of `--record`: it encodes each trace as JSON, which the broker writes without reading it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from ...inference.endpoint import secrets_of
from ...protocol.job import Job
from ...protocol.recording import Recorded, encode_trace, saved_fields
from ...protocol.redaction import conceal, json_redacted
from ...protocol.trace import Trace
from ...protocol.withholding import withhold_text
from ..observe.logs import Throttle

MAX_TRACE_BYTES = 256 * 2**20  # Much more would close the link to the broker.


class TraceEncoder:
    def __init__(self, fields_of: Callable[[int], dict[str, Any]]) -> None:
        self._fields_of = lru_cache(256)(lambda idx: saved_fields(fields_of(idx)))
        self._throttle = Throttle(lines=1)

    def encode(self, trace: Trace, job: Job, recorded: Recorded) -> bytes:
        """Empty if the trace cannot be recorded, which must not fail its rollout."""
        try:
            data = encode_trace(self._completed(trace, job), tokens=recorded is Recorded.TOKENS)
            if len(data) > MAX_TRACE_BYTES:
                raise ValueError(f"it has {len(data):,} bytes, and the limit is 256 MiB")
            return json_redacted(data, secrets_of(job.request.model))
        except Exception as error:
            self._throttle.warning("a trace cannot be recorded", task=job.task_idx, cause=str(error)[:500])
            return b""

    def _completed(self, trace: Trace, job: Job) -> Trace:
        """A copy with the task's fields and the version, and with no credentials in its error."""
        task = conceal(job.request.task) if job.task_idx is None else self._fields_of(job.task_idx)
        trace = msgspec.structs.replace(trace, task=task)
        if trace.policy_version is None:  # It may have failed before its first token.
            trace.policy_version = job.version_in_force
        if trace.policy_version is None:  # verifiers' clients have no other place for a version.
            trace.policy_version = _salted_version(job.request.sampling)
        if error := trace.error:
            key = job.request.model.api_key
            stack = error.traceback and withhold_text(error.traceback, key)
            trace.error = msgspec.structs.replace(error, cause=withhold_text(error.cause, key), traceback=stack)
        return trace


def _salted_version(sampling: dict[str, Any]) -> int | None:
    nested = sampling.get("extra_body")
    salt = str(sampling.get("cache_salt") or (isinstance(nested, dict) and nested.get("cache_salt")))
    return int(salt) if salt.isdecimal() and len(salt) < 10 else None
