"""One rollout's model calls. Environments and the agent proxy both go through here."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from time import monotonic

from ..protocol.arrays import ARRAY_FLAGS
from ..protocol.clock import Clock
from ..protocol.errors import Failure
from ..protocol.inspection import RunningRollout, Wait
from ..protocol.job import Job
from ..protocol.messages import Budgets, ModelSpec
from ..protocol.overflow import ContextOverflow
from ..protocol.redaction import conceal, declared
from ..protocol.seeds import member_sampling
from ..protocol.trace import Message, Phase, Trace
from .call import BudgetLedger, Caller, ModelCall, Settings, Tools, flatten
from .chat import Emit, Upstream, chat_body, emit_any, send_chat
from .completion import ABORT, Completion, label_tokens, read_completion, refusal
from .discovery import NATIVE
from .endpoint import ModelEndpoint
from .faults import ModelFailure, no_prompt_fits
from .messages import snapshot
from .prefixes import PrefixCache
from .recorder import Recorder, chat_label
from .repeats import Repeats
from .replay import CallLog
from .tokens.routes import chat_with_ids, tokenizer_of
from .tokens.sampler import PromptCache, Sampler
from .transport import Pool
from .tries import Tries

CONTEXT_OVERFLOW = "context_overflow"
MAX_SECONDS = "max_seconds"

FindEndpoints = Callable[[ModelSpec], Awaitable[list[ModelEndpoint]]]


class _OutOfTime(Exception):
    """The `max_seconds` budget ran out during a call."""


class Session:
    def __init__(
        self, job: Job, trace: Trace, budgets: Budgets, log: CallLog, pool: Pool, sampler: Sampler, find: FindEndpoints
    ) -> None:
        self.stop_condition: str | None = None  # Set by the first refusal.
        self.on_stop: Callable[[], None] | None = None  # Called when the rollout is told that its time is up.
        self.settings = pool.settings
        self._pool = pool
        self._sampler = sampler
        self._find_endpoints = find
        self._log = log
        # Time limits that judge the policy are on this clock. It stands still in a pause, an outage or a limit's queue.
        self.clock = Clock(job.trainer.clock)
        self.playtime = Clock(self.clock)  # The same, but a replayed call takes as long as it first took.
        self._began = self.playtime.now()
        self.ends_at = budgets.max_seconds and self._began + budgets.max_seconds  # On `playtime`.
        self._replayed = self._discarded = 0
        self._job = job
        self._trace = trace
        self.model = policy = job.request.model
        self._sampling = flatten(job.request.sampling)
        self._ledger = BudgetLedger(budgets)
        self._repeats = Repeats()
        self._snapshots: PrefixCache[Message] = PrefixCache()
        self._prompts: dict[str | None, PromptCache] = defaultdict(PromptCache)  # By chat.
        self._recorder = Recorder(trace, None if _wants_tokens(policy) else "not asked for with tokens=True")
        self._flights: list[_Flight] = []  # Oldest first.
        self._seconds = 0.0
        self._unanswered: ModelCall | None = None  # The first trained call that failed or was cancelled.
        self._scoring = bool(trace.turns)
        self._unwritten = True
        self._has_turn = False
        self._overflow: Failure | None = None  # Of a trained call, while no other has been answered.

    @property
    def failure(self) -> Failure | None:
        """A fault that no retry of the same prompt resolved. It fails the rollout even if it was swallowed."""
        return self._repeats.failure or (None if self._has_turn else self._overflow)

    def derive_seed(self, member: int) -> None:
        """Give this member of a group a sampling seed of its own, if the request has one."""
        self._sampling = member_sampling(self._sampling, member)

    def dismiss(self, failure: Failure) -> None:
        """Forget a fault that proved to be the policy's doing, so that the rollout is scored."""
        self._repeats.dismiss(failure)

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
        caller: Caller = Caller.MAIN,
        chat: str | None = None,
        emit: Emit | None = None,
    ) -> Completion:
        """Ask the model once. Raises Failure.

        A call that is not `trained` uses no turn, and counts against the token budgets only if it is `counted`.
        `model` and `sampling` are the environment's own, as for a judge; another model's replies are never trained.
        `extra` holds an agent's settings, which give way to the trainer's.
        `retry` is whether the caller repeats a call whose answer it did not get, or None if nobody knows. The
        recorded answer is then given again, and stays one turn.
        `emit` is given the answer's reasoning and text as they come, or at the end if the call cannot be streamed.
        """
        call = self._call(messages, tools, trained, counted, model, sampling, extra, caller, chat)
        if not (answer := await self._answer_without_model(call, retry)):
            with _Flight(self, call) as flight:
                if not flight.replay():
                    if emit and self._may_stream(call):
                        asking = self._stream(call, flight, emit)
                    else:
                        asking = self._sample(call, flight)
                    answer = await (self._in_time(asking) if self.ends_at and not self._scoring else asking)
                    self._recorder.check(call, answer)
                    flight.completion = answer
            if flight.streamed:
                return flight.completion
            answer = flight.completion
        if emit:
            await emit_any(emit, answer.message)
        return answer

    def finish(self) -> None:
        """Write the calls so far to the trace. Later calls are taken to be a reward's."""
        trace = self._trace
        scoring, self._scoring = self._scoring, True
        if self._unwritten:
            self._unwritten = False
            self._recorder.write()
        if not scoring:
            self._discard(self._log.drop_unused())
            if self._job.trainer.policy:
                oldest = self._recorder.oldest_version
                trace.policy_version = self._job.version_in_force if oldest is None else oldest
        if self._replayed or self._discarded:
            trace.usage.replayed_tokens, trace.usage.discarded_tokens = self._replayed, self._discarded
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

    def describe(self, rollout: RunningRollout) -> None:
        """Add the conversations so far, and the calls in flight. It changes nothing here."""
        chats, main, rollout.turns = self._recorder.newest()
        for flight in self._flights.copy():
            call, held_by = flight._call, flight._tries and flight._tries.held_by()
            chats[label := chat_label(call.chat, call.trained)] = call.messages
            main = label if call.trained else main
            rollout.waits.append(Wait(Phase.MODEL, monotonic() - flight._started, call.model.name, held_by))
        rollout.messages, rollout.chats = self._trace.messages if main is None else chats.pop(main), chats

    def stop(self, stop_condition: str) -> None:
        """Note that a limit has cut the rollout short."""
        self.stop_condition = self.stop_condition or stop_condition
        if self.on_stop and stop_condition == MAX_SECONDS:
            self.on_stop()

    def close(self) -> None:
        """Call when the trace is final, so that no rerun will need its calls."""
        self._log.close()

    def drop(self) -> None:
        """Count the tokens of a rollout whose trace will not be returned."""
        self.finish()
        self._pool.counts["discarded"] += self._trace.usage.output_tokens

    def _discard(self, tokens: int) -> None:
        if tokens:
            self._discarded += tokens
            self._pool.counts["discarded"] += tokens

    def _call(
        self,
        messages: list[Message],
        tools: Tools,
        trained: bool,
        counted: bool | None,
        model: ModelSpec | None,
        sampling: Settings | None,
        extra: Settings | None,
        caller: Caller,
        chat: str | None,
    ) -> ModelCall:
        if model is None or model is self.model:
            model = self.model
            sampling = {**self._sampling, **flatten(sampling)} if sampling else self._sampling
            if not trained and _wants_tokens(model):
                sampling = {name: value for name, value in sampling.items() if name not in ARRAY_FLAGS}
        else:
            trained, sampling = False, flatten(sampling)
        copies, tools = self._snapshots.find(messages), list(tools) if tools else None
        new = snapshot(list(messages[len(copies) :]))
        if declared():
            new, tools = conceal(new), conceal(tools)
        copies += new
        self._snapshots.keep(copies, copies)
        counted = trained or bool(counted)
        return ModelCall(copies, tools, model, sampling, flatten(extra), trained, counted, caller, chat)

    async def _sample(self, call: ModelCall, flight: "_Flight") -> Completion:
        tries, by_tokens = await flight.tries(), self._goes_by_tokens(call)
        if by_tokens and tokenizer_of(call.model):
            earlier, cache = self._recorder.earlier(call), self._prompts[call.chat]
            return await self._sampler.sample(call, tries, self._job, earlier, cache, flight)
        while True:
            async with tries as link:
                engine = await self._sampler.engines.find(link, call.model)
                tries.check_current()
                if by_tokens:
                    answer = await chat_with_ids(link, engine, call, self._recorder.earlier)
                else:
                    answer = await send_chat(link, chat_body(link, engine, call), read_completion)
                if answer.versions or link.version is not None:
                    reported = answer.versions if call.model is self.model else []
                    answer.versions = label_tokens(reported, link.version, answer.output_tokens)
                return answer

    async def _in_time(self, answer: Awaitable[Completion]) -> Completion:
        limit = self.playtime.timeout_at(self.ends_at)
        try:
            async with limit:
                return await answer
        except TimeoutError as error:
            raise _OutOfTime if limit.expired() else error from None

    async def _stream(self, call: ModelCall, flight: "_Flight", emit: Emit) -> Completion:
        tries = await flight.tries()
        while True:
            async with tries as link:
                engine = await self._sampler.engines.find(link, call.model)
                upstream = Upstream(link, emit)
                try:
                    answer = await upstream.send(chat_body(link, engine, call))
                except BaseException:
                    if upstream.assembler.finish_reason:  # The reader left when only the usage was missing.
                        flight.completion = _labelled(upstream.completion(), link.version)
                    elif link.committed:
                        self._ledger.charge(call, upstream.completion())
                        flight.discard(upstream.assembler.pieces)
                    raise
                flight.streamed = link.committed
                return _labelled(answer, link.version)

    def _may_stream(self, call: ModelCall) -> bool:
        # Engines lose or refuse token ids when they stream. And an answer that a reader has begun to see cannot start
        # again, which it must after each weight update of a trainer that pauses, nor end at `max_seconds`.
        return not (self._goes_by_tokens(call) or self._job.trainer.policy or self.ends_at)

    async def _answer_without_model(self, call: ModelCall, retry: bool | None) -> Completion | None:
        """A replay or a refusal. If there is neither, the call's turn is now reserved."""
        if retry is not False and (replay := await self._repeats.replay(call, certain=bool(retry))):
            return replay
        late = self.ends_at and not self._scoring and not self.playtime.wait_for(self.ends_at)
        stop_condition = MAX_SECONDS if late else self._ledger.reserve(call)
        return self._refuse(stop_condition) if stop_condition else None

    def _refuse(self, stop_condition: str) -> Completion:
        self.stop(stop_condition)
        return refusal(stop_condition)

    def _goes_by_tokens(self, call: ModelCall) -> bool:
        model = call.model
        has_no_chat_route = model.callback or model.engine in NATIVE
        return model is self.model and (has_no_chat_route or (call.trained and model.tokens))


class _Flight:
    """A call with a reserved turn. However it ends, the turn is either recorded or given back."""

    completion: Completion

    def __init__(self, session: Session, call: ModelCall) -> None:
        self._session = session
        self._call = call
        self._replayed = False
        self._tries: Tries | None = None
        self.partial: Completion | None = None
        self.streamed = False  # Whether its reader was given the answer as it came.

    def __enter__(self) -> "_Flight":
        repeats = self._session._repeats
        self._started = monotonic()
        self._resolves = repeats.unresolved_failures(self._call)
        repeats.began(self._call)
        self._session._flights.append(self)
        return self

    def replay(self) -> bool:
        """Take what an earlier attempt had for this call. Says whether that is the whole answer."""
        session = self._session
        if not (saved := session._log.take(self._call)):
            return False
        answer, elapsed = saved
        try:
            session._recorder.check(self._call, answer)
        except ModelFailure:  # Its arrays go on from those of a turn that this attempt does not have.
            self.discard(answer.output_tokens)
            return False
        session.playtime.skip_to(session._began + elapsed)
        if self._call.trained:
            session._replayed += answer.output_tokens
            session._pool.counts["replayed"] += answer.output_tokens
        if answer.finish_reason == ABORT:
            self.partial = answer
        else:
            self.completion, self._replayed = answer, True
        return self._replayed

    async def tries(self) -> Tries:
        session, model = self._session, self._call.model
        self._tries = Tries(session._pool, session._job, session.clock, model, await session._find_endpoints(model))
        return self._tries

    def keep(self, partial: Completion) -> None:
        self.partial = partial
        self._write_log(partial)

    def drop_partial(self) -> None:
        partial, self.partial = self.partial, None
        self.discard(partial.output_tokens if partial else 0)

    def discard(self, tokens: int) -> None:
        self._session._discard(tokens if self._call.trained else 0)

    def _write_log(self, answer: Completion) -> None:
        session = self._session
        session._log.add(self._call, answer, session.playtime.now() - session._began)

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
        if self._tries and self._tries.discarded:
            self.discard(self._tries.discarded)
        if hasattr(self, "completion"):
            session._unwritten = True
            session._has_turn |= call.trained
            session._ledger.charge(call, self.completion)
            session._repeats.answered(call, turn := session._recorder.add(call, self.completion))
            if not self._replayed:
                self._write_log(replace(self.completion, message=turn.node.message))  # The caller may edit its own.
            session._repeats.resolve(self._resolves)
            return False
        session._ledger.release(call)
        self.drop_partial()
        if isinstance(error, _OutOfTime):
            self.completion = session._refuse(MAX_SECONDS)
            return True
        if isinstance(error, ContextOverflow):
            if call.model is session.model and not session._scoring and call.caller is not Caller.SIDE:
                session._repeats.resolve(self._resolves)
                if call.trained and not session._has_turn:
                    session._overflow, session._unanswered = no_prompt_fits(error), session._unanswered or call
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


def _labelled(answer: Completion, version: int | None) -> Completion:
    answer.versions = label_tokens([], version, answer.output_tokens)
    return answer


def _wants_tokens(model: ModelSpec) -> bool:
    return model.tokens or model.callback or model.engine in NATIVE
