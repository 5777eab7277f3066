"""One agent's line to its rollout's model, for as long as the agent runs."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from ...protocol.errors import Failure
from ...protocol.trace import Phase
from ...protocol.wording import describe
from ...system.http import Handler
from ..call import Caller
from ..chat import Emit
from ..completion import Completion
from ..messages import media_of
from ..repeats import CALLERS_FAULTS
from ..session import Session
from .api import AgentCall, Rejected
from .callers import Callers
from .chat import KnownMessages
from .history import Echoes, without_media
from .responses import Stored

MAX_OPEN_REQUESTS = 256
MAX_OPEN_BYTES = 1 << 30  # Of their bodies together, unless one body may be larger.

# An agent whose calls go unanswered is stopped after this many, or this long. The allowance lets parallel
# sub-agents each get their refusal, and the agent end in its own way.
PATIENCE_CALLS = 32
PATIENCE_SECONDS = 5.0
HELD_SECONDS = 1.0  # An agent that ends after calls were held for this long has likely given up on them.

_CUT_SHORT = ("length", "content_filter")  # Agents take either for a failed call.


def _new_secret() -> str:
    return f"sk-rollout-{secrets.token_hex(24)}"


class ModelFault(Rejected):
    """A call that the proxy passed on, and that failed."""


class Link:
    def __init__(
        self,
        session: Session,
        *,
        hidden_calls: bool = False,
        media_urls: bool = False,
        preset: bool = False,
        chat: str | None = None,
    ) -> None:
        """A `preset` calls with `agent_secret`, and only the commands that it runs use `secret`."""
        self.secret = _new_secret()
        self.agent_secret = _new_secret() if preset else self.secret
        self.secrets = {self.secret, self.agent_secret}
        self.callers = Callers(guess_commands=not preset)
        self.model_name = session.model.name
        self.hidden_calls = hidden_calls
        self.media_urls = media_urls
        self.mcp: Handler | None = None
        self.stored = Stored()
        self.known_messages = KnownMessages()
        self.stop = asyncio.Event()  # Set when the agent should be stopped.
        self.revoked = False
        self.answered = False  # At least one trained call was.
        self.cut_short = False  # The agent's own last reply was, by a length limit or a filter.
        self.refused = False
        self.dropped: set[bytes] = set()  # Digests of requests whose streams the agent left midway.
        self.fault: Failure | None = None
        self.last_rejection: str | None = None  # Of any request.
        self.rejected = False  # A model call was, and no trained one has been answered since.
        self.omitted_media = False  # The model refused an image or a file, so it is shown none.
        self._preset = preset
        self._chat = chat
        self._session = session
        self._echoes = Echoes()
        self._requests: dict[asyncio.Task[object], int] = {}  # With the bytes that each has read.
        self._calls: list[float] = []  # When each call in flight began, oldest first.
        self._unanswered = 0  # Since the last trained answer.
        self._lost_since: float | None = None
        self._patience_ended: float | None = None
        self._waited = 0.0  # Seconds with a call in flight, from the last answer until `_tallied`.
        self._tallied = 0.0
        self.held = 0.0  # Seconds that calls since the last answer spent in a pause, an outage or a limit's queue.
        self._reasoning_field = "reasoning_content"

    @property
    def waiting(self) -> float:
        """Seconds spent on calls since the last answer, abandoned ones too, or on the oldest call if that is more."""
        now = self._tally()
        return max(self._waited, now - self._calls[0]) if self._calls else self._waited

    @property
    def stalled(self) -> bool:
        """Whether the wait since the last answer is too long for a call that the agent merely lost interest in."""
        self._tally()
        return self._waited > PATIENCE_SECONDS

    @contextmanager
    def request(self) -> Iterator[None]:
        """Held by each request's task, so that `hang_up` can end it."""
        if len(self._requests) >= MAX_OPEN_REQUESTS:
            raise Rejected(f"an agent may have {MAX_OPEN_REQUESTS} requests open at once", 429)
        task = asyncio.current_task()
        assert task is not None
        self._requests[task] = 0
        try:
            yield
        finally:
            del self._requests[task]

    async def read(self, request: web.Request) -> bytes:
        """A request's body, from within `request()`. A cap on each body alone would let an agent hold 256 of them."""
        task, cap, blocks = asyncio.current_task(), request.client_max_size, []
        assert task is not None
        while block := await request.content.readany():
            blocks.append(block)
            self._requests[task] += len(block)
            if self._requests[task] > cap:
                raise web.HTTPRequestEntityTooLarge(cap, self._requests[task])
            if sum(self._requests.values()) > (limit := max(cap, MAX_OPEN_BYTES)):
                raise Rejected(f"an agent's open requests may hold {limit} bytes together", 429)
        return b"".join(blocks)

    async def hang_up(self) -> None:
        """End the requests in flight, and wait, so that none adds a turn to a finished trace."""
        self.revoked = True
        for task in self._requests:
            task.cancel()
        if self._requests:
            await asyncio.wait(list(self._requests))

    def break_down(self, error: Exception) -> None:
        cause = f"the model proxy failed: {describe(error)}"
        self.fault = self.fault or Failure(cause, phase=Phase.AGENT, code="exception")
        self.stop.set()

    def reject_call(self) -> None:
        """Note a model call that the proxy could not pass on."""
        self.rejected = True
        self._count(None, hidden=False)

    async def answer(
        self, call: AgentCall, caller: Caller, *, hidden: bool, retry: bool | None, emit: Emit | None = None
    ) -> Completion:
        """Ask the model, streaming to `emit` if there is one. Raises Rejected."""
        self._calls.append(began := self._tally())
        answer, really_began = None, time.monotonic()
        try:
            if hidden:
                answer = await self._ask(call, caller, hidden, retry, emit)
            else:
                answer = await self._take_turn(call, caller, retry, emit)
            if answer.message.get("reasoning") and not answer.message.get("reasoning_content"):
                self._reasoning_field = "reasoning"
            return answer
        except Failure as failure:
            # The cause names the endpoint and quotes it, which is not for the sandbox to see.
            problem = f"the model call failed ({failure.code}). The rollout's trace has the cause."
            raise ModelFault(problem, 502 if failure.retryable else 400) from None
        finally:
            own = self._tally() - began
            held = time.monotonic() - really_began - own
            self._calls.remove(began)
            if caller is not Caller.SIDE:
                self.held = 0.0 if answer else self.held + held
            # An agent may ask again for as long as we hold it up, and a side call says nothing about the agent.
            if answer or self._session.failure or (held <= own and caller is not Caller.SIDE):
                self._count(answer, hidden)

    async def _take_turn(self, call: AgentCall, caller: Caller, retry: bool | None, emit: Emit | None) -> Completion:
        if self.omitted_media:
            call.messages = without_media(call.messages)
        self._echoes.restore(call.messages)
        try:
            answer = await self._ask(call, caller, False, retry, emit)
        except Failure as failure:
            if not (self._preset and failure.code in CALLERS_FAULTS and any(map(media_of, call.messages))):
                raise
            # A preset's task is text, so the policy chose to open this file. An error would let it escape its score.
            self._session.dismiss(failure)
            self.omitted_media, call.messages = True, without_media(call.messages)
            answer = await self._ask(call, caller, False, retry, emit)
        self._echoes.add(call.messages, answer)
        self.callers.answered(answer)
        if caller is Caller.MAIN:
            self.cut_short = answer.finish_reason in _CUT_SHORT
        return answer

    async def _ask(
        self, call: AgentCall, caller: Caller, hidden: bool, retry: bool | None, emit: Emit | None
    ) -> Completion:
        messages = call.messages
        for message in messages:
            if "reasoning_content" in message:  # An engine reads it back under the name that it uses itself.
                message[self._reasoning_field] = message.pop("reasoning_content")
        if not call.tools:  # Engines refuse these without tools.
            call.extra.pop("tool_choice", None)
            call.extra.pop("parallel_tool_calls", None)
        options = {"tools": call.tools, "trained": not hidden, "counted": True, "extra": call.extra, "retry": retry}
        options["chat"] = None if hidden else self._chat
        return await self._session.complete(messages, caller=caller, emit=emit, **options)

    def _tally(self) -> float:
        """Bring `_waited` up to now, which is returned. Done before `_calls` changes."""
        now = self._session.clock.now()
        if self._calls:
            self._waited += now - self._tallied
        self._tallied = now
        return now

    def _count(self, answer: Completion | None, hidden: bool) -> None:
        now = self._session.clock.now()
        if answer is None or answer.refused:
            self.refused |= answer is not None
            self._unanswered += 1
            # An agent may abandon a call now and then, so the clock runs only once the rollout is over or failing.
            if self.refused or self._session.failure:
                self._lost_since = self._lost_since or now
            if self._unanswered > PATIENCE_CALLS or now - (self._lost_since or now) > PATIENCE_SECONDS:
                self._patience_ended = self._patience_ended or now
        else:
            self._waited = 0.0
            if not hidden:
                self.answered, self.rejected = True, False
                self._unanswered, self._lost_since = 0, None
                if not self.refused:  # An agent that mended a fault may go on.
                    self._patience_ended = None
        # Calls that held a turn by then finish first. Waiting for later ones too could go on forever.
        ended = self._patience_ended
        if ended and not self.revoked and not (self._calls and self._calls[0] <= ended):
            self.stop.set()
