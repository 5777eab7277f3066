"""Hosts a stock environment in a worker, for stock clients and native ones."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from ...envs import fingerprints
from ...envs.settings import EnvSettings
from ...inference.engine import Inference
from ...inference.settings import InferenceSettings
from ...inference.tokens.routes import VLLM, VLLM_NATIVE
from ...protocol import codec
from ...protocol.errors import BadRequest, Forbidden
from ...protocol.frames import check_nesting, parse_payload, reply_frames
from ...protocol.job import Job
from ...protocol.messages import Budgets, EnvInfo, Failed, ModelSpec, RunRequest, TasksRequest
from ...protocol.trace import Trace, TraceError
from ...runtimes.manager import Gate
from ...runtimes.owner import Owner
from ..worker.host import Call, Reply, native_reply
from . import wire
from .dialects import DIALECTS
from .loading import load_stock, renew_process_pools
from .native import PLUGIN_INDEX, StockCalls
from .secrets import Secrets
from .stock import Policy, StockEnv, redacted
from .wire import Record

CODE_KEYS = {"import_path", "chat_template"}


def load_host(
    name: str, settings: EnvSettings, model: InferenceSettings, secrets: Mapping[str, Sequence[str]]
) -> "StockHost":
    env, prints = load_stock(settings)
    info = EnvInfo(
        name=name,
        num_tasks=env.num_tasks,
        requires_group_scoring=env.requires_group_scoring,
        fingerprint=fingerprints.digest(value.encode() for value in prints.values()),
        fingerprints=prints,
        dialect=env.dialect,
    )
    return StockHost(env, info, Inference(model), secrets)


class StockHost:
    sandboxes = 0  # verifiers opens its own, and does not count them.
    tainted = None

    def __init__(
        self, env: StockEnv, info: EnvInfo, inference: Inference, secrets: Mapping[str, Sequence[str]]
    ) -> None:
        self.info = info
        self._env = env
        self._inference = inference  # For the operator's rules, and the toy. verifiers calls the model itself.
        self._listed = secrets

    @asynccontextmanager
    async def serving(self, owner: Owner, gate: Gate) -> AsyncIterator[None]:
        renew_process_pools()
        self._secrets = Secrets(self._listed, owner.run_dir)
        self._translated = StockCalls(self.info, self._task_fields, self._run_job, self._secrets)
        try:
            async with self._env.serving():
                yield
        finally:
            await self._inference.aclose()

    async def run(self, call: Call) -> Reply:
        if call.dialect is None:
            return await self._answer_native(call)
        if call.dialect == self._env.dialect and self._env.replies_itself:
            request = wire.read_request(call.payload, call.dialect)
            if PLUGIN_INDEX not in (request.task_data or ()):
                return await self._answer_stock(call, call.dialect, request)
        return await self._translated.answer(call)

    async def _answer_native(self, call: Call) -> Reply:
        if call.header.method == "tasks":
            page = parse_payload(call.payload, TasksRequest)
            indexes = range(self.info.num_tasks)[page.start : page.start + page.count]
            return Reply(reply_frames(call.header.id, "ok", codec.pack([self._task_fields(idx) for idx in indexes])))
        if call.header.method == "score":
            raise BadRequest(f"{self.info.name} is a verifiers environment, which scores a rollout only as it runs it")
        request = parse_payload(call.payload, RunRequest)
        check_nesting(request.task, "task")
        check_nesting(request.sampling, "sampling")
        return native_reply(call, await self._run_job(call.start_job(request)))

    async def _answer_stock(self, call: Call, dialect: str, request: wire.StockRequest) -> Reply:
        """The reply is verifiers' own, untranslated."""
        job = call.start_job(RunRequest(self._secrets.model_of(request), request.sampling, request.task_data))
        task = self._task(job)
        policy = await self._policy(job.request.model, request.sampling, request.client)
        request_id = wire.id_bytes(call.header.id)

        async def send(delta: bytes) -> None:
            call.emit(wire.delta_frames(request_id, delta))

        job.phase = "rollout"
        limit = asyncio.timeout_at(job.deadline)
        try:
            async with limit:
                body, summaries = await self._env.reply(task, job.n if job.grouped else None, policy, send)
        except TimeoutError:
            if not limit.expired():
                raise
            traces = _expired(job)
            failed = Failed(_deadline_error(), job.attempts, self.info.name)
            return Reply(DIALECTS[dialect].failure(call.header, call.payload, failed), traces)
        return Reply(wire.reply_frames(dialect, request_id, body), summaries)

    async def _run_job(self, job: Job) -> list[Trace]:
        request = job.request
        if request.budgets not in (None, Budgets()):
            raise BadRequest(f"{self.info.name} is a verifiers environment: set its budgets on the daemon instead")
        task = self._task(job)
        policy = await self._policy(request.model, request.sampling, _stock_client(request.model))
        job.phase, started, clock = "rollout", time.time(), time.monotonic()
        limit = asyncio.timeout_at(job.deadline)
        try:
            async with limit:
                traces = await self._env.run(task, job.n, policy)
        except TimeoutError:
            if not limit.expired():
                raise
            traces = _expired(job)
        for index, trace in enumerate(traces):
            trace.id = trace.id or f"{job.id}-{index}"
            trace.env, trace.task_idx, trace.task = self.info.name, job.task_idx, request.task
            trace.attempts, trace.policy_version, trace.tags = job.attempts, job.policy_version, job.tags
            trace.timings.started, trace.timings.queue = started, job.queued
            trace.timings.total = time.monotonic() - clock
            if error := trace.error:
                error.cause = redacted(error.cause, policy)
                error.traceback = error.traceback and redacted(error.traceback, policy)
        return traces

    def _task_fields(self, idx: int) -> Record:
        return self._env.task_fields(self._checked(idx))

    def _checked(self, idx: int) -> int:
        if idx >= self.info.num_tasks:
            raise BadRequest(f"there is no task {idx}: {self.info.name} has {self.info.num_tasks} tasks")
        return idx

    def _task(self, job: Job) -> Any:
        if self.info.requires_group_scoring and job.n < 2:
            raise BadRequest(f"{self.info.name} compares the rollouts of a group. Use run_group, with n of 2 or more.")
        if job.task_idx is not None:
            return self._env.task(self._checked(job.task_idx))
        if job.request.task is None:
            raise BadRequest("the request has neither a task's index nor its fields")
        return self._env.task(job.request.task)

    async def _policy(self, spec: ModelSpec, sampling: Record, client: Record) -> Policy:
        self._inference.check(spec)
        if spec.tokens:
            spec = msgspec.structs.replace(spec, engine=spec.engine or VLLM, tokenizer=spec.tokenizer or spec.name)
            self._inference.check(spec)  # Now that it names the tokenizer that verifiers will load.
            _refuse_code(client, sampling)
        if spec.callback or (spec.tokens and (spec.engine not in (VLLM, VLLM_NATIVE) or not spec.base_url)):
            raise BadRequest(
                f"{self.info.name} is a verifiers environment, which gets tokens only from vLLM's "
                "/inference/v1/generate. Give the model that engine's base_url, or ask for no tokens."
            )
        url = (await self._inference.endpoint(spec)).chat_url
        if url.query:
            raise BadRequest("verifiers cannot call a base_url that has a query. Send it in headers instead.")
        # In the form that was checked, since verifiers parses URLs with another library.
        checked = msgspec.structs.replace(spec, base_url=str(url.parent), api_key=(spec.api_key or "").strip())
        return Policy(checked, sampling, client)


def _stock_client(spec: ModelSpec) -> Record:
    if not spec.tokens:
        return {"type": "eval"}
    renderer = {"name": spec.renderer} if isinstance(spec.renderer, str) else spec.renderer
    return {"type": "train", "renderer": renderer, "renderer_model_name": spec.tokenizer or spec.name}


def _refuse_code(client: Record, sampling: Record) -> None:
    """Merely validating a custom renderer's config imports the module or file that it names."""
    layers = [layer for layer in (sampling, sampling.get("extra_body")) if isinstance(layer, dict)]
    for config in (client.get("renderer"), *(layer.get("chat_template_kwargs") for layer in layers)):
        if isinstance(config, dict) and (config.get("name") == "custom" or config.keys() & CODE_KEYS):
            raise Forbidden(
                "a request cannot bring a custom renderer or a chat template. "
                "The operator can set one for the environment, with --option agent.client=..."
            )


def _deadline_error() -> TraceError:
    return TraceError(
        "rollout", "the deadline passed while running the environment. Raise `timeout`.", True, "deadline"
    )


def _expired(job: Job) -> list[Trace]:
    return [Trace(error=_deadline_error(), stop_condition="error") for _ in range(job.n)]
