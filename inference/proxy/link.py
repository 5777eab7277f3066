"""One agent's line to its rollout's model, for as long as the agent runs."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from aiohttp import web

from ...protocol.errors import Failure
from ..completion import Completion
from ..messages import reasoning_of, text_of
from ..session import Session
from .api import Answer, Call, Rejected
from .responses_request import Stored
from .streaming import Emit

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

MAX_OPEN_REQUESTS = 256

# An agent whose calls go unanswered is stopped after this many, or this long. The allowance lets parallel
# sub-agents each get their refusal, and the agent end in its own way.
PATIENCE_CALLS = 32
PATIENCE_SECONDS = 5.0


class Link:
    def __init__(self, session: Session, *, hidden_calls: bool = False, media_urls: bool = False) -> None:
        self.secret = f"sk-rollout-{secrets.token_hex(24)}"
        self.model_name = session.model.name
        self.hidden_calls = hidden_calls
        self.media_urls = media_urls
        self.mcp: Handler | None = None
        self.stored = Stored()
        self.stop = asyncio.Event()  # Set when the agent should be stopped.
        self.revoked = False
        self.answered = False  # At least one trained call was.
        self.refused = False
        self.dropped: set[bytes] = set()  # Digests of requests whose streams the agent left midway.
        self.fault: Failure | None = None
        self.last_rejection: str | None = None
        self._session = session
        self._requests: set[asyncio.Task[object]] = set()
        self._calls: list[float] = []  # When each call in flight began, oldest first.
        self._unanswered = 0  # Since the last trained answer.
        self._lost_since: float | None = None
        self._out_of_patience = False
        self._reasoning_field = "reasoning_content"

    @property
    def waiting(self) -> float:
        """Seconds that the oldest call in flight has taken."""
        return time.monotonic() - self._calls[0] if self._calls else 0.0

    @contextmanager
    def request(self) -> Iterator[None]:
        """Held by each request's task, so that `hang_up` can end it."""
        if len(self._requests) >= MAX_OPEN_REQUESTS:
            raise Rejected(f"an agent may have {MAX_OPEN_REQUESTS} requests open at once", 429)
        task = asyncio.current_task()
        assert task is not None
        self._requests.add(task)
        try:
            yield
        finally:
            self._requests.discard(task)

    async def hang_up(self) -> None:
        """End the requests in flight, and wait, so that none adds a turn to a finished trace."""
        self.revoked = True
        for task in self._requests:
            task.cancel()
        if self._requests:
            await asyncio.wait(self._requests)

    def break_down(self, error: Exception) -> None:
        self.fault = self.fault or Failure(f"the model proxy failed: {error!r}", phase="agent", code="exception")
        self.stop.set()

    async def answer(self, call: Call, *, hidden: bool, retry: bool | None, emit: Emit | None = None) -> Answer:
        """Ask the model, streaming to `emit` if there is one. Raises Rejected."""
        self._calls.append(began := time.monotonic())
        answer = None
        try:
            answer = self._read(await self._ask(call, hidden, retry, emit))
            return answer
        except Failure as failure:
            # The cause names the endpoint and quotes it, which is not for the sandbox to see.
            problem = f"the model call failed ({failure.code}). The rollout's trace has the cause."
            raise Rejected(problem, 502 if failure.retryable else 400) from None
        finally:
            self._calls.remove(began)
            self._count(answer, hidden)

    async def _ask(self, call: Call, hidden: bool, retry: bool | None, emit: Emit | None) -> Completion:
        messages = call.messages
        for message in messages:
            if "reasoning_content" in message:  # An engine reads it back under the name that it uses itself.
                message[self._reasoning_field] = message.pop("reasoning_content")
        if not call.tools:  # Engines refuse these without tools.
            call.extra.pop("tool_choice", None)
            call.extra.pop("parallel_tool_calls", None)
        options = {"tools": call.tools, "trained": not hidden, "counted": True, "extra": call.extra, "retry": retry}
        if emit is None:
            return await self._session.complete(messages, **options)
        async with self._session.stream(messages, **options) as stream:
            async for chunk in stream:
                delta = (chunk.get("choices") or [{}])[0].get("delta") or {}
                reasoning, text = reasoning_of(delta), text_of(delta)
                if reasoning or text:
                    await emit(reasoning, text)
        assert stream.completion is not None
        return stream.completion

    def _read(self, completion: Completion) -> Answer:
        message = completion.message
        if message.get("reasoning") and not message.get("reasoning_content"):
            self._reasoning_field = "reasoning"
        return Answer(
            reasoning_of(message),
            text_of(message),
            [call for call in message.get("tool_calls") or () if "function" in call],
            completion.finish_reason or "stop",
            completion.input_tokens,
            completion.output_tokens,
            refused=bool(completion.refused),
        )

    def _count(self, answer: Answer | None, hidden: bool) -> None:
        if answer is None or answer.refused:
            self.refused |= answer is not None
            self._unanswered += 1
            self._out_of_patience |= self._unanswered > PATIENCE_CALLS
            # An agent may abandon a call now and then, so the clock runs only once the rollout is over or failing.
            if self.refused or self._session.failure:
                self._lost_since = self._lost_since or time.monotonic()
                self._out_of_patience |= time.monotonic() - self._lost_since > PATIENCE_SECONDS
        elif not hidden:
            self.answered = True
            self._unanswered, self._lost_since = 0, None
            self._out_of_patience &= self.refused  # An agent that mended a fault may go on.
        if self._out_of_patience and not self._calls and not self.revoked:  # Calls that hold a turn finish first.
            self.stop.set()
