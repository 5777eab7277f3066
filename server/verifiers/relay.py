"""Records tokens for a hosted environment's native clients.

verifiers can get tokens only from one route of vLLM. So its plain chat calls are pointed at this loopback endpoint,
which makes them as a native rollout would: with any engine, or with the client's own `generate`.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from aiohttp import web

from ...inference.chunks import chunks_of
from ...inference.completion import Completion
from ...inference.engine import Inference
from ...inference.session import Session
from ...protocol.codec import DecodeError, from_json, to_json
from ...protocol.errors import Failure
from ...protocol.job import Job
from ...protocol.messages import Budgets, ModelSpec
from ...protocol.trace import Branch, Trace, TraceError
from .stock import TRACE_HEADER, Policy
from .to_native import is_trainable
from .wire import Record, readable

# Names the request, and is the only credential. It rides in the sampling settings, which verifiers adds to each call
# after the harness has made it. A key would not do: verifiers keeps an HTTP client for each one, for good.
TICKET = "rolloutd_ticket"


class Recording:
    """The model calls of one request, by the stock trace that made them."""

    def __init__(self, inference: Inference, job: Job) -> None:
        self.job = job
        self.calls: set[asyncio.Task[Any]] = set()
        self._inference = inference
        self._sessions: dict[str, tuple[Session, Trace]] = {}

    def session(self, stock_id: str) -> Session:
        if stock_id not in self._sessions:
            trace = Trace(id=stock_id)
            self._sessions[stock_id] = self._inference.session(self.job, trace, Budgets()), trace
        return self._sessions[stock_id][0]

    def fill(self, trace: Trace, stock_traces: list[Record]) -> None:
        """Replace the conversations that `trace` has from verifiers with the recorded ones, which have tokens."""
        seen = [stock for stock in stock_traces if stock["id"] in self._sessions]
        seen.sort(key=lambda stock: (stock["id"] != trace.id, not is_trainable(stock)))
        for position, stock in enumerate(seen):
            session, part = self._sessions[stock["id"]]
            session.finish()
            if position == 0:
                for field in ("messages", "branches", "turns", "token_rows", "token_breaks", "no_tokens"):
                    setattr(trace, field, getattr(part, field))
                trace.timings.model = part.timings.model
            else:
                _append(trace, part, is_trainable(stock))
            if failure := session.failure:
                trace.error = None  # verifiers' account of it is second-hand.
                trace.fail(TraceError(failure.phase, str(failure), failure.retryable, failure.code))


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
    trace.timings.model += part.timings.model


class Relay:
    """One for each worker. It listens from its first use."""

    def __init__(self, inference: Inference, max_body_bytes: int) -> None:
        self._inference = inference
        self._max_body_bytes = max_body_bytes
        self._recordings: dict[str, Recording] = {}
        self._starting = asyncio.Lock()
        self._runner: web.ServerRunner | None = None

    @asynccontextmanager
    async def record(self, job: Job) -> AsyncIterator[tuple[Policy, Recording]]:
        spec, ticket = ModelSpec(job.request.model.name, await self._url()), secrets.token_hex(16)
        recording = self._recordings[ticket] = Recording(self._inference, job)
        try:
            yield Policy(spec, {TICKET: ticket}, {"type": "eval"}), recording
        finally:
            del self._recordings[ticket]
            for call in recording.calls:
                call.cancel()

    async def aclose(self) -> None:
        if self._runner is not None:
            await self._runner.cleanup()

    async def _url(self) -> str:
        async with self._starting:
            if self._runner is None:
                server = web.Server(self._serve, access_log=None, handler_cancellation=True)
                runner = web.ServerRunner(server, shutdown_timeout=0.1)
                await runner.setup()
                await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
                self._runner = runner
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def _serve(self, request: web.BaseRequest) -> web.Response:
        if request.path != "/v1/chat/completions":
            return _refusal("with tokens=True, a hosted environment's harness must use chat completions")
        try:
            body = from_json(await request.clone(client_max_size=self._max_body_bytes).read(), Record)
        except DecodeError as error:
            return _refusal(f"the body is not a JSON object: {error}")
        recording, call = self._recordings.get(str(body.pop(TICKET, ""))), asyncio.current_task()
        if recording is None or call is None:
            return _refusal("this call belongs to no running rollout")
        policy, name = recording.job.request.model, body.get("model")
        recording.calls.add(call)
        try:
            completion = await recording.session(request.headers.get(TRACE_HEADER, "")).complete(
                body["messages"],
                tools=body.get("tools"),
                model=None
                if name == policy.name
                else ModelSpec(str(name), policy.base_url, policy.api_key, policy.headers),
                extra={key: value for key, value in body.items() if key != "stream_options"},
            )
        except Failure as failure:
            return _refusal(str(failure))
        finally:
            recording.calls.discard(call)
        if completion.refused:  # verifiers knows an overflow by these words.
            return _refusal("the prompt is longer than the model's context length")
        return _response(completion, str(name), stream=bool(body.get("stream")))


def _refusal(message: str) -> web.Response:
    """Always 400, which no SDK retries: the session has already retried what can be."""
    return web.json_response({"error": {"message": message}}, status=400)


def _response(completion: Completion, model: str, *, stream: bool) -> web.Response:
    chunks = readable(chunks_of(completion, model))
    if stream:
        events = b"".join(b"data: %b\n\n" % to_json(chunk) for chunk in chunks)
        return web.Response(body=events + b"data: [DONE]\n\n", content_type="text/event-stream")
    choice = {"index": 0, "message": readable(completion.message), "finish_reason": completion.finish_reason or "stop"}
    whole = {**chunks[-1], "object": "chat.completion", "choices": [choice]}
    return web.Response(body=to_json(whole), content_type="application/json")
