"""Records tokens for a hosted environment's native clients.

verifiers can get tokens only from one route of vLLM. So its plain chat calls are pointed at this loopback endpoint,
which makes them as a native rollout would: with any engine, or with the client's own `generate`.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import msgspec
from aiohttp import web

from ...inference.engine import Inference
from ...inference.proxy.chat import chat_refusal, chat_response
from ...inference.replay import CallLog
from ...inference.session import Session
from ...protocol.codec import DecodeError, from_json
from ...protocol.errors import Failure
from ...protocol.job import Job
from ...protocol.messages import Budgets, ModelSpec
from ...protocol.trace import Branch, Trace, TraceError
from ...system.http import LoopbackServer
from ...system.tasks import BackgroundTasks
from .stock import TRACE_HEADER, Policy
from .to_native import arrange_chats, chat_names, is_trainable
from .wire import Record, readable

# Names the request, and is the only credential. It rides in the sampling settings, which verifiers adds to each call
# after the harness has made it. A key would not do: verifiers keeps an HTTP client for each one, for good.
TICKET = "rolloutd_ticket"


class Recording:
    """The model calls of one request, by the stock trace that made them."""

    def __init__(self, inference: Inference, job: Job, member: int) -> None:
        self._log = CallLog(job, member)  # One for all sessions, as verifiers names its traces anew in a rerun.
        self._member = member
        self.job = job
        self.calls = BackgroundTasks()
        self._inference = inference
        self._sessions: dict[str, tuple[Session, Trace]] = {}

    def session(self, stock_id: str) -> Session:
        if stock_id not in self._sessions:
            trace = Trace(id=stock_id)
            self._sessions[stock_id] = self._inference.session(self.job, trace, Budgets(), self._log), trace
            self._sessions[stock_id][0].derive_seed(self._member + self.job.n * (len(self._sessions) - 1))
        return self._sessions[stock_id][0]

    def sessions(self) -> list[Session]:
        return [session for session, _ in list(self._sessions.values())]

    def fill(self, trace: Trace, stock_traces: list[Record]) -> None:
        """Replace the conversations that `trace` has from verifiers with the recorded ones, which have tokens."""
        seen = [stock for stock in stock_traces if stock["id"] in self._sessions]
        seen.sort(key=lambda stock: (stock["id"] != trace.id, not is_trainable(stock)))
        names = chat_names(stock_traces)
        for position, stock in enumerate(seen):
            session, part = self._sessions[stock["id"]]
            session.finish()
            for each in (*part.turns, *part.token_rows):
                each.chat = names.get(stock["id"])
            if position == 0:
                for field in ("messages", "branches", "turns", "token_rows", "token_breaks", "no_tokens"):
                    setattr(trace, field, getattr(part, field))
                trace.timings.model, trace.policy_version = part.timings.model, part.policy_version
                usage = trace.usage
                usage.replayed_tokens, usage.discarded_tokens = part.usage.replayed_tokens, part.usage.discarded_tokens
            else:
                _append(trace, part, is_trainable(stock))
            if failure := session.failure:
                trace.error = None  # verifiers' account of it is second-hand.
                trace.fail(TraceError(failure.phase, str(failure), failure.retryable, failure.code))
        if trace.chats:
            arrange_chats(trace)


def _append(trace: Trace, part: Trace, trained: bool) -> None:
    """Add another agent's calls, as branches."""
    first, rows = len(trace.branches) + 1, len(trace.token_rows)
    trace.branches += [Branch(part.messages), *(Branch(b.messages, b.parent + first, b.shared) for b in part.branches)]
    for turn in part.turns:
        turn.conversation += first
        turn.trained &= trained
        turn.row = turn.row + rows if trained and turn.row is not None else None
    trace.turns[:0] = part.turns  # The main conversation keeps the last turn.
    if trained:
        trace.token_rows += [msgspec.structs.replace(row, parent=row.parent + rows) for row in part.token_rows]
        trace.token_breaks += part.token_breaks
        trace.policy_version = min(
            (v for v in (trace.policy_version, part.policy_version) if v is not None), default=None
        )
    trace.timings.model += part.timings.model


class Relay(LoopbackServer):
    """One for each worker. It listens from its first use."""

    def __init__(self, inference: Inference, max_body_bytes: int) -> None:
        super().__init__(self._answer, max_body_bytes)
        self._inference = inference
        self._recordings: dict[str, Recording] = {}

    @asynccontextmanager
    async def record(self, job: Job, member: int) -> AsyncIterator[tuple[Policy, Recording]]:
        spec, ticket = ModelSpec(job.request.model.name, f"{await self.url()}/v1"), secrets.token_hex(16)
        recording = self._recordings[ticket] = Recording(self._inference, job, member)
        try:
            yield Policy(spec, {TICKET: ticket}, {"type": "eval"}), recording
        finally:
            del self._recordings[ticket]
            recording.calls.cancel()

    async def _answer(self, request: web.Request) -> web.Response:
        if request.path != "/v1/chat/completions":
            return chat_refusal("a hosted harness must use chat completions for tokens, pauses, limits or engines")
        try:
            body = from_json(await request.read(), Record)
        except DecodeError as error:
            return chat_refusal(f"the body is not a JSON object: {error}")
        recording, call = self._recordings.get(str(body.pop(TICKET, ""))), asyncio.current_task()
        if recording is None or call is None:
            return chat_refusal("this call belongs to no running rollout")
        policy, name = recording.job.request.model, body.get("model")
        recording.calls.add(call)
        try:
            completion = await recording.session(request.headers.get(TRACE_HEADER, "")).complete(
                body["messages"],
                tools=body.get("tools"),
                model=None if name == policy.name else policy.sibling(str(name)),
                extra={key: value for key, value in body.items() if key != "stream_options"},
            )
        except Failure as failure:  # The session has already retried what can be.
            return chat_refusal(str(failure))
        if completion.refused:  # verifiers knows an overflow by these words.
            return chat_refusal("the prompt is longer than the model's context length")
        return chat_response(replace(completion, message=readable(completion.message)), body)
