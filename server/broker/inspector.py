"""Answers `inspect`: finds a request, asks its worker about it, and says what it can if that worker is silent."""

import asyncio
import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from ...pool.scheduler import Scheduler
from ...pool.state import Request, Worker
from ...protocol import link
from ...protocol.codec import unpack
from ...protocol.errors import BadRequest, Overloaded
from ...protocol.inspection import BlockedWorker, Inspection
from ...protocol.trace import Phase
from ...system.tasks import BackgroundTasks
from ..rundir import RunDir
from ..worker_files import DUMP_THREADS, read_evidence, read_threads, threads_file
from .replies import ClientRequest
from .router import Peer

ANSWER_SECONDS = 3.5  # A blocked worker's standby thread answers within about 2.5 s of its last beat.
MAX_OPEN = 64
_DUMP_SECONDS = 0.2
_MEMBER_ID = re.compile(r"(.+)-([0-9]{1,4})", re.DOTALL)


class KnownWorker(Protocol):
    pid: int | None
    host: str
    remote: bool
    beat: link.Beat | None


class Inspector:
    def __init__(
        self,
        run_dir: RunDir,
        scheduler: Scheduler,
        records: Mapping[str, KnownWorker],
        send: Callable[[str, link.Order], None],
    ) -> None:
        self._run_dir, self._scheduler, self._records, self._send = run_dir, scheduler, records, send
        self._questions: dict[int, tuple[str, link.Inspect, asyncio.Future[bytes]]] = {}  # By serial, with the worker.
        self._serials = itertools.count()
        self._inspections = BackgroundTasks()

    def find(self, wanted: str, owner: Peer | None) -> tuple[list[Request], int | None]:
        """The requests with this id, oldest first, and the member if the id is one's. An operator has no `owner`."""
        requests = self._scheduler.requests
        clients = [requests.get(owner, {})] if owner else requests.values()
        of_member = _MEMBER_ID.fullmatch(wanted)
        for name, member in [(wanted, None), *([(of_member[1], int(of_member[2]))] if of_member else [])]:
            found = [each[name] for each in clients if name in each and (member or 0) < each[name].slots]
            if found:
                return sorted(found, key=lambda request: request.submitted_at), member
        if owner:  # In the same words whether or not another client has it.
            raise BadRequest(
                f"this client has no request {wanted[:300]!r} that is queued or running. To see another client's, "
                "use operator.key, or run `rolloutd inspect` as the daemon's user."
            )
        raise BadRequest(
            f"no request {wanted[:300]!r} is queued or running. It may have ended; `rolloutd inspect` lists the oldest."
        )

    def inspect(self, wanted: str, owner: Peer | None) -> "asyncio.Future[Inspection]":
        [request, *_], member = self.find(wanted, owner)
        if len(self._inspections) >= MAX_OPEN:
            raise Overloaded(f"{MAX_OPEN} inspections are waiting for their workers. Ask again soon.", ANSWER_SECONDS)
        return self._inspections.start(self._inspect(request, member, owner))

    def open_question(self, worker: str) -> link.Inspect | None:
        """The oldest order that this worker has not answered."""
        return next((order for to, order, got in self._questions.values() if to == worker and not got.done()), None)

    def on_answer(self, serial: int, state: bytes) -> None:
        if (question := self._questions.get(serial)) and not question[2].done():
            question[2].set_result(state)

    async def _inspect(self, request: Request, member: int | None, owner: Peer | None) -> Inspection:
        inspection, worker = self._describe(request), request.worker
        if worker is None or (record := self._records.get(worker.id)) is None:
            return inspection
        inspection.worker, inspection.host, inspection.pid = worker.id, record.host, record.pid
        phases = {running.attempt: running.phase for running in record.beat.oldest} if record.beat else {}
        inspection.phase = phases.get(request.attempt, Phase.WORKER)
        if state := await self._ask(worker.id, request.attempt, member):
            inspection.members, inspection.stack = state.members, state.stack
            inspection.phase = state.phase or inspection.phase
            if state.blocked_at is not None:
                inspection.blocked = _blocked(worker, (state.blocked_by,), state.blocked_at, owner)
        elif self._records.get(worker.id) is not record or request.worker is not worker:
            return self._describe(request)  # Its worker has died meanwhile, or it has ended.
        elif record.remote or record.pid is None:
            inspection.blocked = _blocked(worker, (), None, owner)
        else:
            executing = read_evidence(self._run_dir.path, worker.id, None).executing
            inspection.blocked = _blocked(worker, executing, await self._dump_threads(worker.id, record.pid), owner)
        return inspection

    def _describe(self, request: Request) -> Inspection:
        message: ClientRequest = request.message
        now, header = time.monotonic(), message.header
        return Inspection(
            id=request.id,
            env=request.env,
            task_idx=header.task,
            n=header.n,
            tags=header.tags,
            age=now - request.submitted_at,
            seconds_left=max(0.0, self._scheduler.seconds_left(request, now)),
            attempts=request.attempts,
            paused=request.client in self._scheduler.paused_since,
            phase=Phase.TEARDOWN if request.ended else Phase.QUEUE,
            finished=sorted(message.members),
        )

    async def _ask(self, worker: str, attempt: int, member: int | None) -> link.AttemptState | None:
        order, answer = link.Inspect(next(self._serials), attempt, member), asyncio.get_running_loop().create_future()
        self._questions[order.serial] = worker, order, answer
        try:
            self._send(worker, order)
            return unpack(await asyncio.wait_for(answer, ANSWER_SECONDS), link.AttemptState)
        except TimeoutError:
            return None
        finally:
            del self._questions[order.serial]

    async def _dump_threads(self, worker: str, pid: int) -> str:
        """A signal's handler needs no interpreter lock, which a regular expression or a C library may be holding."""
        file = threads_file(self._run_dir.path, worker)
        with contextlib.suppress(OSError):
            os.truncate(file, 0)
            os.kill(pid, DUMP_THREADS)
        await asyncio.sleep(_DUMP_SECONDS)
        return read_threads(file)


def _blocked(worker: Worker, executing: tuple[int, ...], stack: str | None, owner: Peer | None) -> BlockedWorker:
    blocked = BlockedWorker(time.monotonic() - worker.heard_at)
    culprits = [worker.running[attempt] for attempt in executing if attempt in worker.running]
    if owner is None or (culprits and all(request.client is owner for request in culprits)):
        blocked.by, blocked.stack = culprits[0].id if len(culprits) == 1 else None, stack or None
    return blocked
