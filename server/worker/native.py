"""Hosts an environment written for rolloutd."""

import contextlib
from collections.abc import AsyncIterator

from ...envs.load.loading import load_env
from ...envs.run.runner import Runner
from ...inference.engine import Inference
from ...protocol.codec import pack
from ...protocol.errors import BadRequest
from ...protocol.frames import check_nesting, parse_payload, reply_frames
from ...protocol.messages import RunRequest, TasksRequest
from ...protocol.trace import Trace
from ...runtimes.manager import Gate, Sandboxes
from ...runtimes.owner import Owner
from ..host import Call, Reply, native_reply
from .spec import WorkerSpec


class NativeHost:
    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.loaded = load_env(spec.name, spec.env, spec.sandbox)
        self.info = self.loaded.info
        self._stock_clients = None
        if spec.env.dialect:
            from ..verifiers.native import StockClients

            self._stock_clients = StockClients(self)

    @property
    def sandboxes(self) -> int:
        return self._sandboxes.count

    @property
    def tainted(self) -> str | None:
        return self._runner.tainted

    @contextlib.asynccontextmanager
    async def serving(self, owner: Owner, gate: Gate) -> AsyncIterator[None]:
        inference = Inference(self.spec.model)
        self._sandboxes = Sandboxes(self.spec.sandbox, owner, gate)
        self._runner = Runner(self.loaded, inference, self._sandboxes, owner)
        async with contextlib.aclosing(inference), contextlib.aclosing(self._sandboxes), self._runner:
            yield

    async def run(self, call: Call) -> Reply:
        if call.dialect and self._stock_clients:
            return await self._stock_clients.run(call)
        if call.header.method == "tasks":
            page: TasksRequest = parse_payload(call.payload, TasksRequest)
            indices = range(page.start, min(self.info.num_tasks, page.start + page.count))
            return Reply(reply_frames(call.header.id, "ok", pack([self.loaded.task_fields(i) for i in indices])))
        return native_reply(call, await self.traces(call, parse_run_request(call)))

    async def traces(self, call: Call, request: RunRequest) -> list[Trace]:
        job = call.start_job(request)
        return await (self._runner.score(job) if call.header.method == "score" else self._runner.run(job))


def parse_run_request(call: Call) -> RunRequest:
    header = call.header
    request: RunRequest = parse_payload(call.payload, RunRequest)
    if request.sampling:
        check_nesting(request.sampling, "sampling")
    if request.task:
        check_nesting(request.task, "task")
    if header.method == "score":
        if len(request.traces) != header.n:
            raise BadRequest(f"n is {header.n}, but the payload has {len(request.traces)} traces to score")
    elif (header.task is None) == (request.task is None):
        raise BadRequest("give a task's index in the header, or its fields in the payload, and not both")
    return request
