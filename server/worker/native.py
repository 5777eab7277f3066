"""Hosts an environment written for rolloutd."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from ...envs.load.loading import load_env
from ...envs.run.runner import Runner
from ...inference.engine import Inference
from ...protocol.job import Job
from ...protocol.link import Gate
from ...runtimes.manager import Sandboxes
from ...runtimes.owner import Owner
from ..config import WorkerSpec
from ..host import Attempt, answer_tasks, parse_run_request


class NativeHost:
    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.loaded = load_env(spec.name, spec.env, spec.sandbox)
        self.info = self.loaded.info
        self._stock_clients = None
        if spec.env.dialect:
            from ..verifiers.native import StockClients

            self._stock_clients = StockClients(spec, self.info, self.loaded.task_fields, self._play)

    @property
    def sandboxes(self) -> int:
        return self._sandboxes.count

    @property
    def tainted(self) -> str | None:
        return self._runner.tainted

    def task_fields(self, idx: int) -> dict[str, Any]:
        return self.loaded.task_fields(idx)

    @contextlib.asynccontextmanager
    async def serving(self, owner: Owner, gate: Gate, inference: Inference) -> AsyncIterator[None]:
        self._sandboxes = Sandboxes(self.spec.sandbox, owner, gate)
        self._runner = Runner(self.loaded, inference, self._sandboxes, owner)
        async with contextlib.aclosing(self._sandboxes), self._runner:
            yield

    async def run(self, attempt: Attempt) -> None:
        if attempt.dialect and self._stock_clients:
            await self._stock_clients.run(attempt)
        elif attempt.header.method == "tasks":
            answer_tasks(attempt, self.info.num_tasks, self.loaded.task_fields)
        else:
            job = attempt.start_job(parse_run_request(attempt))
            await (self._runner.score(job) if attempt.header.method == "score" else self._runner.run(job))

    async def _play(self, job: Job) -> None:
        await self._runner.run(job)
