"""One rollout's model calls. Environments and the agent proxy both go through here."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from time import monotonic
from urllib.parse import quote

from ..protocol.errors import Failure
from ..protocol.job import Job
from ..protocol.messages import Budgets, ModelSpec
from ..protocol.seeds import member_sampling
from ..protocol.trace import Message, Trace
from .call import BudgetLedger, ModelCall, Settings, Tools, flatten
from .completion import Chunk, Completion, chunks_of, read_completion, refusal
from .endpoint import ModelEndpoint
from .faults import ContextOverflow, ModelFailure
from .messages import snapshot
from .recorder import Recorder, Repeats
from .tokens.routes import VLLM_NATIVE
from .tokens.sampler import Sampler
from .transport import ModelLink, Pool, Upstream

CONTEXT_OVERFLOW = "context_overflow"

FindEndpoint = Callable[[ModelSpec], Awaitable[ModelEndpoint]]


class ChunkStream:
    """A call's chunks. `completion` is set once they have ended, and from the start for a refused call."""

    def __init__(self) -> None:
        self.completion: Completion | None = None
        self._first: Chunk | None = None
        self._rest: AsyncGenerator[Chunk]

    def __aiter__(self) -> "ChunkStream":
        return self

    async def __anext__(self) -> Chunk:
        first, self._first = self._first, None
        return await anext(self._rest) if first is None else first


class Session:
    def __init__(
        self, job: Job, trace: Trace, budgets: Budgets, pool: Pool, sampler: Sampler, find_endpoint: FindEndpoint
    ) -> None:
        self.stop_condition: str | None = None  # Set by the first refusal.
        self.settings = pool.settings
        self._pool = pool
        self._sampler = sampler
        self._find_endpoint = find_endpoint
        self._job = job
        self._trace = trace
        self.model = policy = job.request.model
        self._sampling = flatten(job.request.sampling)
        if job.policy_version is not None:
            # The engine must not reuse a prefix cache that older weights computed.
            self._sampling.setdefault("cache_salt", str(job.policy_version))
        self._ledger = BudgetLedger(budgets)
        self._repeats = Repeats()
        self._recorder = Recorder(trace, None if _wants_tokens(policy) else "not asked for with tokens=True")
        self._flights: set[_Flight] = set()
        self._seconds = 0.0
        self._unanswered: ModelCall | None = None  # The first trained call that failed or was cancelled.
        self._scoring = bool(trace.turns)
        self._unwritten = True

    @property
    def failure(self) -> Failure | None:
        """A fault that no retry of the same prompt resolved. It fails the rollout even if it was swallowed."""
        return self._repeats.failure

    def derive_seed(self, member: int) -> None:
        """Give this member of a group a sampling seed of its own, if the request has one."""
        self._sampling = member_sampling(self._sampling, member)

    async def complete(
        self,
        messages: list[Message],
        *,
        tools: Tools = None,
        trained: bool = True,
        counted: bool | None = None,
        model: ModelSpec | None = None,
        sampling: Settings | None = None,
        extra: Settings | None = None,
        retry: bool | None = False,
    ) -> Completion:
        """Ask the model once. Raises Failure.

        A call that is not `trained` uses no turn, and counts against the token budgets only if it is `counted`.
        `model` and `sampling` are the environment's own, as for a judge; another model's replies are never trained.
        `extra` holds an agent's settings, which give way to the trainer's.
        `retry` is whether the caller repeats a call whose answer it did not get, or None if nobody knows. The
        recorded answer is then given again, and stays one turn.
        """
        return await self._complete(self._call(messages, tools, trained, counted, model, sampling, extra), retry)

    @asynccontextmanager
    async def stream(
        self,
        messages: list[Message],
        *,
        tools: Tools = None,
        trained: bool = True,
        counted: bool | None = None,
        extra: Settings | None = None,
        retry: bool | None = False,
    ) -> AsyncIterator[ChunkStream]:
        """Like `complete`, for the policy and in chunks. Entering waits for the first. Leaving closes the call."""
        stream = ChunkStream()
        call = self._call(messages, tools, trained, counted, None, None, extra)
        async with aclosing(self._chunks(call, retry, stream)) as stream._rest:
            stream._first = await anext(stream._rest)
            yield stream

    def finish(self) -> None:
        """Write the calls so far to the trace. Later calls are taken to be a reward's."""
        trace = self._trace
        self._scoring = True
        if self._unwritten:
            self._unwritten = False
            self._recorder.write()
        for flight in self._flights:
            flight.note_no_answer()
        if self._unanswered and not trace.messages:
            trace.messages = self._unanswered.messages  # Shows what was asked.
        trace.timings.model += self._seconds
        self._seconds = 0.0
        if self.stop_condition:
            trace.truncated = True
            if trace.stop_condition == "completed":
                trace.stop_condition = self.stop_condition

    def _call(
        self,
        messages: list[Message],
        tools: Tools,
        trained: bool,
        counted: bool | None,
        model: ModelSpec | None,
        sampling: Settings | None,
        extra: Settings | None,
    ) -> ModelCall:
        if model is None or model is self.model:
            model = self.model
            sampling = {**self._sampling, **flatten(sampling)} if sampling else self._sampling
        else:
            trained, sampling = False, flatten(sampling)
        messages = [snapshot(message) for message in messages]
        tools = list(tools) if tools else None
        return ModelCall(messages, tools, model, sampling, flatten(extra), trained, trained or bool(counted))

    async def _complete(self, call: ModelCall, retry: bool | None) -> Completion:
        if ready := await self._answer_without_model(call, retry):
            return ready
        with _Flight(self, call) as flight:
            if self._goes_by_tokens(call):
                link = None if call.model.callback else await self._link(call.model)
                earlier = self._recorder.earlier(call)
                flight.completion = await self._sampler.sample(call, link, self._job, earlier)
            else:
                link = await self._link(call.model)
                flight.completion = await link.fetch(link.endpoint.chat_url, call.body(), read_completion)
        return flight.completion

    async def _chunks(self, call: ModelCall, retry: bool | None, stream: ChunkStream) -> AsyncGenerator[Chunk]:
        if self._goes_by_tokens(call):  # Engines lose or refuse token ids when they stream.
            ready = await self._complete(call, retry)
        elif not (ready := await self._answer_without_model(call, retry)):
            with _Flight(self, call) as flight:
                upstream = Upstream(await self._link(call.model), call.body())
                try:
                    async with aclosing(upstream.chunks()) as chunks:
                        async for chunk in chunks:
                            yield chunk
                finally:
                    # A reader that has the finish reason has the whole answer, and may leave before the usage.
                    if upstream.assembler.finish_reason:
                        stream.completion = flight.completion = upstream.completion()
                    elif upstream.started:
                        self._ledger.charge(call, upstream.completion())
                return
            ready = flight.completion
        stream.completion = ready
        for chunk in chunks_of(ready, call.model.name):
            yield chunk

    async def _answer_without_model(self, call: ModelCall, retry: bool | None) -> Completion | None:
        """A replay or a refusal. If there is neither, the call's turn is now reserved."""
        if retry is not False and (replay := await self._repeats.replay(call, certain=bool(retry))):
            return replay
        stop_condition = self._ledger.reserve(call)
        return self._refuse(stop_condition) if stop_condition else None

    def _refuse(self, stop_condition: str) -> Completion:
        self.stop_condition = self.stop_condition or stop_condition
        return refusal(stop_condition)

    def _goes_by_tokens(self, call: ModelCall) -> bool:
        model = call.model
        has_no_chat_route = model.callback or model.engine == VLLM_NATIVE
        return model is self.model and (has_no_chat_route or (call.trained and model.tokens))

    async def _link(self, model: ModelSpec) -> ModelLink:
        endpoint = await self._find_endpoint(model)
        headers = endpoint.headers
        if model is self.model:
            # Headers, because strict endpoints refuse unknown fields in a body. SGLang's router reads the second.
            session_id = quote(self._trace.id or self._job.id, errors="replace")  # A client chose it.
            headers = {**headers, "x-session-id": session_id, "x-sgl-routing-key": session_id}
        return ModelLink(self._pool, endpoint, headers, self._job.deadline)


class _Flight:
    """A call with a reserved turn. However it ends, the turn is either recorded or given back."""

    __slots__ = ("_call", "_resolves", "_session", "_started", "completion")
    completion: Completion

    def __init__(self, session: Session, call: ModelCall) -> None:
        self._session = session
        self._call = call

    def __enter__(self) -> "_Flight":
        repeats = self._session._repeats
        self._started = monotonic()
        self._resolves = repeats.unresolved_failures(self._call)
        repeats.began(self._call)
        self._session._flights.add(self)
        return self

    def note_no_answer(self) -> None:
        self._charge_time()
        if self._call.trained:
            self._session._unanswered = self._session._unanswered or self._call

    def _charge_time(self) -> None:
        now = monotonic()
        self._session._seconds += now - self._started
        self._started = now

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        session, call = self._session, self._call
        self._charge_time()
        session._flights.remove(self)
        session._repeats.ended(call)
        if hasattr(self, "completion"):
            session._unwritten = True
            session._ledger.charge(call, self.completion)
            session._repeats.answered(call, session._recorder.add(call, self.completion))
            session._repeats.resolve(self._resolves)
            return False
        session._ledger.release(call)
        if isinstance(error, ContextOverflow):
            if call.model is session.model and not session._scoring:
                session._repeats.resolve(self._resolves)
                self.completion = session._refuse(CONTEXT_OVERFLOW)
                return True
            # An empty verdict would be scored as the policy's fault.
            failure = ModelFailure(f"a judge's prompt is too long: {error}", "model_rejected")
            session._repeats.failed(call, failure)
            raise failure from None
        self.note_no_answer()
        if isinstance(error, Failure):
            session._repeats.failed(call, error)
        return False


def _wants_tokens(model: ModelSpec) -> bool:
    return model.tokens or model.callback or model.engine == VLLM_NATIVE
