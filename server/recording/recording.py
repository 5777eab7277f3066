"""Chooses the groups that a recording keeps. Traces arrive from workers as JSON, and are not read here."""

import itertools
import os
import random
import time
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import NamedTuple

from ...protocol.frames import Header
from ...protocol.job import failed_traces
from ...protocol.messages import Failed, ModelSpec, PolicyState, RunRequest
from ...protocol.recording import Recorded, encode_trace, group_lines
from ...protocol.withholding import withhold_text
from ..config import Config
from .segments import Segments
from .writer import Writer


class GroupTicket(NamedTuple):
    """A request's place in the recording."""

    id: str
    sampled: bool  # If not, it is kept only if it has an error.
    key: Hashable | None  # What later requests must match to join this group.


class Recording:
    def __init__(self, folder: str, config: Config) -> None:
        self.writer = Writer(Segments(Path(folder), config.record_max_bytes))
        self.recorded = Recorded.TOKENS if config.record_tokens else Recorded.TEXT
        self._share = config.record_share
        self._boot, self._numbers = os.urandom(4).hex(), itertools.count(1)
        self._open: dict[Hashable, GroupTicket] = {}

    def admit(self, key: Hashable | None) -> GroupTicket:
        """Requests with one `key` are a group, if they arrive before any of them has ended."""
        ticket = self._open.get(key) or GroupTicket(
            f"{self._boot}-{next(self._numbers)}", random.random() < self._share, key
        )
        if key is not None:
            self._open[key] = ticket
        return ticket

    def release(self, ticket: GroupTicket) -> None:
        if self._open.get(ticket.key) is ticket:
            del self._open[ticket.key]

    def keep(self, ticket: GroupTicket, traces: Iterable[bytes], has_error: bool) -> None:
        """An empty trace is one that its worker could not encode."""
        if ticket.sampled or has_error:
            given = list(traces)
            if lost := given.count(b""):
                self.writer.lose(lost, "a worker could not encode a trace; its log says why")
                given = list(filter(None, given))
            if given:
                self.writer.add(group_lines(given, ticket.id, 1.0 if has_error else 1 / self._share), len(given))


def encode_failure(failed: Failed, header: Header, policy: PolicyState | None) -> list[bytes]:
    """A trace for each member of a request that got none from a worker. It names its task by index alone."""
    traces = failed_traces(failed, header, RunRequest(ModelSpec("")))
    for trace in traces:
        trace.timings.started = time.time()
        if policy and policy.policy_version is not None:
            trace.policy_version = policy.policy_version
        if error := trace.error:
            error.cause = withhold_text(error.cause, None)
            error.traceback = error.traceback and withhold_text(error.traceback, None)
    return [encode_trace(trace, tokens=False) for trace in traces]
