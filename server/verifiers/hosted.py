"""Hosts a stock environment in a worker, for stock clients and native ones."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import msgspec

from ...envs.load import fingerprints
from ...inference.call import flatten
from ...inference.engine import Inference
from ...inference.tokens.routes import VLLM_NATIVE
from ...protocol import codec
from ...protocol.errors import BadRequest, Refused
from ...protocol.frames import parse_payload, reply_frames
from ...protocol.job import Job
from ...protocol.messages import Budgets, EnvInfo, ModelSpec, RunRequest, TasksRequest
from ...protocol.trace import Trace, TraceError
from ...runtimes.manager import Gate
from ...runtimes.owner import Owner
from ..host import Call, Reply, native_reply
from ..worker.native import parse_run_request
from ..worker.spec import WorkerSpec
from . import wire
from .guards import check_renderer, check_sampling
from .loading import load_stock, renew_process_pools
from .native import PLUGIN_INDEX, StockClients
from .redaction import redact_logs, redacted, remember
from .relay import Relay
from .stock import Policy, StockEnv
from .to_native import from_episode, raised
from .wire import Record

DEADLINE_CAUSE = "the deadline passed while running the environment. Raise `timeout`."


def load_host(spec: WorkerSpec) -> "StockHost":
    env, prints = load_stock(spec.env)
    info = EnvInfo(
        name=spec.name,
        num_tasks=env.num_tasks,
        requires_group_scoring=env.requires_group_scoring,
        fingerprint=fingerprints.digest(value.encode() for value in prints.values()),
        fingerprints=prints,
        dialect=env.dialect,
    )
    return StockHost(spec, env, info)


class StockHost:
    sandboxes = 0  # verifiers opens its own, and does not count them.
    tainted = None

    def __init__(self, spec: WorkerSpec, loaded: StockEnv, info: EnvInfo) -> None:
        self.spec = spec
        self.loaded = loaded
        self.info = info
        self._inference = Inference(spec.model)
        self._relay = Relay(self._inference, spec.model.max_agent_body_bytes)
        self._translator = StockClients(self)

    @asynccontextmanager
    async def serving(self, owner: Owner, gate: Gate) -> AsyncIterator[None]:
        renew_process_pools()
        redact_logs()
        async with aclosing(self._inference), aclosing(self._relay), self.loaded.serving():
            yield

    async def run(self, call: Call) -> Reply:
        if call.header.task is not None and call.header.task >= self.info.num_tasks:  # A reload can shorten the list.
            raise BadRequest(f"there is no task {call.header.task}: {self.info.name} has {self.info.num_tasks} tasks")
        if call.dialect is None:
            return await self._answer_native(call)
        if call.dialect == self.loaded.dialect and self.loaded.replies_itself:
            request = wire.read_request(call.payload, call.dialect)
            if PLUGIN_INDEX not in (request.task_data or ()):
                return await self._answer_stock(call, call.dialect, request)
        return await self._translator.run(call)

    async def _answer_native(self, call: Call) -> Reply:
        if call.header.method == "tasks":
            page = parse_payload(call.payload, TasksRequest)
            indexes = range(self.info.num_tasks)[page.start : page.start + page.count]
            tasks = [self.loaded.task_fields(idx) for idx in indexes]
            return Reply(reply_frames(call.header.id, "ok", codec.pack(tasks)))
        if call.header.method == "score":
            raise BadRequest(f"{self.info.name} is a verifiers environment, which scores a rollout only as it runs it")
        return native_reply(call, await self.traces(call, parse_run_request(call)))

    async def _answer_stock(self, call: Call, dialect: str, request: wire.StockRequest) -> Reply:
        """The reply is verifiers' own, untranslated."""
        model = self._translator.secrets.model_of(request)
        job = call.start_job(RunRequest(model, request.sampling, request.task_data))
        task = self._task(job)
        policy = await self._policy(model, request.sampling, request.client)
        request_id = wire.id_bytes(call.header.id)

        async def send(delta: bytes) -> None:
            call.emit(wire.delta_frames(request_id, delta))

        job.phase = "rollout"
        limit = asyncio.timeout_at(job.deadline)
        try:
            async with limit:
                body, summaries = await self.loaded.reply(task, job.n if job.grouped else None, policy, send)
        except Refused:
            raise
        except Exception as error:
            summaries = _failed_traces(job, error, limit)
            kind, text = type(error).__name__, DEADLINE_CAUSE if limit.expired() else redacted(str(error))
            body = wire.pack(wire.request_failed(kind, text))
        return Reply(wire.reply_frames(dialect, request_id, body), summaries)

    async def traces(self, call: Call, request: RunRequest) -> list[Trace]:
        job = call.start_job(request)
        if request.budgets not in (None, Budgets()):
            raise BadRequest(f"{self.info.name} is a verifiers environment: set its budgets on the daemon instead")
        task = self._task(job)
        job.phase, started, clock = "rollout", time.time(), time.monotonic()
        limit = asyncio.timeout_at(job.deadline)
        try:
            async with limit:
                traces = await self._play(job, task)
        except Refused:
            raise
        except Exception as error:
            traces = _failed_traces(job, error, limit)
        for index, trace in enumerate(traces):
            trace.id = trace.id or f"{job.id}-{index}"
            trace.env, trace.task_idx, trace.task = self.info.name, job.task_idx, request.task
            trace.attempts, trace.policy_version, trace.tags = job.attempts, job.policy_version, job.tags
            trace.timings.started, trace.timings.queue = started, job.queued
            trace.timings.total = time.monotonic() - clock
        return traces

    async def _play(self, job: Job, task: Any) -> list[Trace]:
        model = job.request.model
        if model.tokens or model.callback or model.engine == VLLM_NATIVE:
            self._inference.check(model)
            async with self._relay.record(job) as (policy, recording):
                episodes = await self.loaded.run(task, job.n, policy)
            traces = [from_episode(episode) for episode in episodes]
            for trace, episode in zip(traces, episodes, strict=True):
                recording.fill(trace, episode["traces"])
            return traces
        sampling = flatten(job.request.sampling)
        if job.policy_version is not None:
            sampling.setdefault("cache_salt", str(job.policy_version))
        policy = await self._policy(model, sampling, {"type": "eval"})
        return [from_episode(episode) for episode in await self.loaded.run(task, job.n, policy)]

    def _task(self, job: Job) -> Any:
        if self.info.requires_group_scoring and job.n < 2:
            raise BadRequest(f"{self.info.name} compares the rollouts of a group. Use run_group, with n of 2 or more.")
        return self.loaded.task((job.request.task or {}) if job.task_idx is None else job.task_idx)

    async def _policy(self, spec: ModelSpec, sampling: Record, client: Record) -> Policy:
        self._inference.check(spec)
        check_sampling(sampling)
        if spec.tokens:
            check_renderer(client, sampling)
        url = (await self._inference.endpoint(spec)).chat_url
        if url.query:
            raise BadRequest("verifiers cannot call a base_url that has a query. Send it in headers instead.")
        # In the form that was checked, since verifiers parses URLs with another library.
        base_url = str(url).removesuffix("/chat/completions")
        checked = msgspec.structs.replace(spec, base_url=base_url, api_key=(spec.api_key or "").strip())
        own = client.get("headers", {})  # Not secret from a stock client, which sent them.
        remember([checked.api_key, *(value for name, value in spec.headers.items() if own.get(name) != value)])
        return Policy(checked, sampling, client)


def _failed_traces(job: Job, error: Exception, limit: asyncio.Timeout) -> list[Trace]:
    if limit.expired():
        late = TraceError("rollout", DEADLINE_CAUSE, retryable=True, code="deadline")
        return [Trace(error=late, stop_condition="error") for _ in range(job.n)]
    return [from_episode(raised(error)) for _ in range(job.n)]
