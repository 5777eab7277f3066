"""One attempt at a request, in a worker: what it reports to the broker, and when."""

import asyncio
import os
from collections.abc import Callable, Sequence

import msgspec

from ...protocol import link
from ...protocol.codec import pack, unpack
from ...protocol.errors import BadRequest
from ...protocol.frames import MAX_REPLY_BYTES, reply_frames
from ...protocol.inspection import RunningRollout
from ...protocol.job import Job
from ...protocol.messages import Generate, Generated, ModelSpec, RunRequest
from ...protocol.trace import Phase, Trace
from ...protocol.trainer import TrainerState
from ...system.sockets import Frames
from ..dialect import dialect_named
from ..host import Encode, encode_within
from .permits import WorkerPermits
from .recording import TraceEncoder

SendReport = Callable[[link.Report, Frames], None]


class RunningAttempt:
    """A worker's `host.Attempt`. Each final trace is also given to `account`."""

    def __init__(
        self,
        order: link.Run,
        frames: list[bytes],
        trainer: TrainerState,
        send: SendReport,
        permits: WorkerPermits,
        account: Callable[[Trace], None],
        recorder: TraceEncoder,
    ) -> None:
        self.order = order
        self.header = header = order.header
        self.payload, *self._saved_calls = frames
        self.dialect = order.dialect
        self.trainer = trainer
        self.deadline = trainer.clock.now() + order.timeout
        self.aborted_at: float | None = None
        self._held = header.n + header.spare  # Slots, as the broker last heard.
        self.phases = dict.fromkeys(range(self._held), Phase.SETUP)  # Of the members that hold a slot.
        for member in order.finished:
            del self.phases[member]
        self.owed = header.n - len(order.finished)  # Traces that the broker still waits for.
        self.live: dict[int, Callable[[], RunningRollout]] = {}
        self.model: ModelSpec | None = None  # Once the job has started.
        self._permits = permits
        self._engines: dict[tuple[str, ...], tuple[int, asyncio.Future[link.Grant]]] = {}  # A permit for each list.
        self._room = MAX_REPLY_BYTES
        self._send = send
        self._account = account
        self._recorder = recorder
        self._encode: Encode = pack
        self._job: Job | None = None
        self._questions: dict[str, tuple[list[bytes], asyncio.Future[Generated]]] = {}  # Open `generate` messages.

    @property
    def is_recorded(self) -> bool:
        return bool(self.order.recorded)

    def start_job(self, request: RunRequest, encode: Encode = pack) -> Job:
        header, self.model, self._encode = self.header, request.model, encode
        if self.order.finished:
            self._report_slots()
        self._job = Job(
            header.id,
            request,
            task_idx=header.task,
            n=header.n,
            grouped=header.grouped or header.method == "run_group",
            deadline=self.deadline,
            attempts=self.order.attempts,
            queued=self.order.queued,
            policy_version=header.policy_version,
            tags=header.tags,
            generate=self._generate,
            phases=self.phases,
            on_progress=self._on_progress,
            spare=header.spare,
            trainer=self.trainer,
            choose_engine=self._choose_engine,
            logs_calls=self.order.logs_calls,
            saved_calls=unpack(self._saved_calls.pop()) if self._saved_calls else {},
            on_call=self._on_call,
            live=self.live,
        )
        return self._job

    def emit(self, frames: list[bytes]) -> None:
        self._send(link.Emit(self.order.attempt), frames)

    def reply(self, frames: list[bytes], summaries: list[Trace], traces: Sequence[Trace] = ()) -> None:
        if len(frames[-1]) > MAX_REPLY_BYTES:  # It would close our link, and be lost.
            raise BadRequest(f"the reply has {len(frames[-1]):,} bytes; the limit is 512 MiB. Ask for less.")
        for trace in summaries:
            self._account(trace)
        self.phases.clear()
        self.conclude(
            frames,
            tuple(trace.error.code for trace in summaries if trace.error),
            records=tuple(map(self._record, traces)),
        )

    def conclude(
        self,
        frames: list[bytes],
        errors: tuple[str, ...] = (),
        refusal: str | None = None,
        records: tuple[bytes, ...] = (),
    ) -> None:
        """Send the whole reply."""
        self.owed, self._held = 0, len(self.phases)
        self._send(link.Done(self.order.attempt, self._held, errors, refusal, tuple(frames[:-1]), records), frames[-1:])

    def end(self) -> None:
        """Free whatever slots are left."""
        self.owed = 0
        self._job = None  # It refers to this attempt, and the cycle would keep both until the collector ran.
        self.phases.clear()
        self.live.clear()
        self._report_slots()
        while self._engines:
            self._permits.release(self._engines.popitem()[1][0])

    def on_generated(self, answer: Generated) -> None:
        if (question := self._questions.get(answer.call)) and not question[1].done():
            question[1].set_result(answer)

    def repeat_questions(self) -> None:
        for frames, _ in self._questions.values():
            self.emit(frames)

    def _on_progress(self, member: int, trace: Trace | None) -> None:
        if trace is None or not self.owed:
            self._report_slots()
            return
        self.owed -= 1
        trace, part = encode_within(trace, self._encode, self._room - 1024 * (self.owed + 1))
        self._room -= len(part)
        self._account(trace)
        error = trace.error and trace.error.code
        record = self._record(trace) if self.order.recorded else b""
        if self.header.n == 1:  # So that the broker passes the reply on with no copy.
            self.conclude(
                dialect_named(self.dialect).traces(self.header, [part]),
                (error,) if error else (),
                records=(record,) if self.order.recorded else (),
            )
        else:
            self._held = len(self.phases)
            self._send(link.MemberDone(self.order.attempt, self._held, member, error, record), (part,))

    def _record(self, trace: Trace) -> bytes:
        assert self._job is not None
        return self._recorder.encode(trace, self._job, self.order.recorded)

    def _report_slots(self) -> None:
        # While a reply is owed the attempt keeps a slot, as 0 tells the broker that it is over.
        if (held := max(len(self.phases), min(self.owed, 1))) < self._held:
            self._held = held
            self._send(link.Freed(self.order.attempt, held), ())

    def _on_call(self, member: int, entry: bytes, version: int | None) -> None:
        if self.owed and (entry or version is not None):
            self._send(link.CallAnswered(self.order.attempt, member, version), (entry,))

    async def _choose_engine(self, engines: tuple[str, ...], live: tuple[str, ...]) -> str:
        while True:
            if engines not in self._engines:
                self._engines[engines] = self._permits.ask(link.EngineChoice(live, len(self.phases)))
            choice = self._engines[engines]
            if (engine := (await asyncio.shield(choice[1])).engine) in live:
                return engine
            if self._engines.get(engines) is choice:  # Otherwise another member has moved the group already.
                self._permits.release(self._engines.pop(engines)[0])

    async def _generate(self, wanted: Generate) -> Generated:
        call = os.urandom(12).hex()  # Unique, so that an answer to an earlier attempt cannot be taken for this one's.
        frames = reply_frames(self.header.id, "generate", pack(msgspec.structs.replace(wanted, call=call)))
        answer = asyncio.get_running_loop().create_future()
        self._questions[call] = frames, answer
        try:
            self.emit(frames)
            return await answer
        finally:
            del self._questions[call]
