"""Hosts a stock environment in a worker, for stock clients and native ones."""

import copy
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import msgspec
import structlog

from ...envs.load import fingerprints
from ...inference.call import flatten
from ...inference.engine import Inference
from ...inference.tokens.routes import VLLM_NATIVE
from ...protocol.errors import BadRequest, Refused
from ...protocol.job import Job
from ...protocol.link import Gate
from ...protocol.messages import Budgets, EnvInfo, ModelSpec, RunRequest
from ...protocol.redaction import redact_logs, redacted, remember
from ...protocol.seeds import member_sampling
from ...protocol.trace import Phase, Trace, TraceError
from ...runtimes.owner import Owner
from ...system.tasks import run_all
from ..config import WorkerSpec
from ..host import Attempt, answer_tasks, parse_run_request
from . import wire
from .guards import check_renderer, check_sampling
from .live import LiveRollouts
from .loading import load_stock, renew_process_pools
from .native import PLUGIN_INDEX, StockClients
from .relay import Relay
from .stock import Policy
from .to_native import from_episode, raised
from .wire import Record

log = structlog.get_logger()

DEADLINE_CAUSE = "the deadline passed while running the environment. Raise `timeout`."


class StockHost:
    sandboxes = 0  # verifiers opens its own, and does not count them.
    tainted = None

    def __init__(self, spec: WorkerSpec) -> None:
        self.loaded, prints = load_stock(spec.env)
        self.info = EnvInfo(
            name=spec.name,
            num_tasks=self.loaded.num_tasks,
            requires_group_scoring=self.loaded.requires_group_scoring,
            fingerprint=fingerprints.digest(value.encode() for value in prints.values()),
            fingerprints=prints,
            dialect=self.loaded.dialect,
        )
        self._translator = StockClients(spec, self.info, self.loaded.task_fields, self._run_job)

    @asynccontextmanager
    async def serving(self, owner: Owner, gate: Gate, inference: Inference) -> AsyncIterator[None]:
        self._inference, self._relay = inference, Relay(inference, inference.pool.settings.max_agent_body_bytes)
        renew_process_pools()
        redact_logs()
        async with aclosing(self._relay), self.loaded.serving():
            yield

    def task_fields(self, idx: int) -> Record:
        return self.loaded.task_fields(idx)

    async def run(self, attempt: Attempt) -> None:
        header, dialect = attempt.header, attempt.dialect
        if header.task is not None and header.task >= self.info.num_tasks:  # A reload can shorten the list.
            raise BadRequest(f"there is no task {header.task}: {self.info.name} has {self.info.num_tasks} tasks")
        if header.method == "tasks":
            return answer_tasks(attempt, self.info.num_tasks, self.loaded.task_fields)
        if header.method == "score":
            raise BadRequest(f"{self.info.name} is a verifiers environment, which scores a rollout only as it runs it")
        if dialect is None:
            return await self._run_job(attempt.start_job(parse_run_request(attempt)))
        if dialect == self.loaded.dialect and self.loaded.replies_itself:
            request = wire.read_request(attempt.payload, dialect)
            data = request.task_data or {}
            if PLUGIN_INDEX not in data:
                if dialect == wire.V04 and wire.is_after_040(data) != self.loaded.is_after_040:
                    return await self._translator.run(attempt, wire.across_040(data))
                return await self._answer_stock(attempt, dialect, request)
        return await self._translator.run(attempt)

    async def _answer_stock(self, attempt: Attempt, dialect: str, request: wire.StockRequest) -> None:
        """Send verifiers' own reply, untranslated."""
        model = self._translator.secrets.model_of(request)
        job = attempt.start_job(RunRequest(model, request.sampling, request.task_data))
        task = self._task(job)
        policy = await self._policy(model, request.sampling, request.client)

        async def send(delta: bytes) -> None:
            attempt.emit(wire.delta_frames(job.id, delta))

        job.phases.update(dict.fromkeys(job.phases, Phase.ROLLOUT))
        LiveRollouts(job, list(job.phases))
        started, episodes = time.time(), None
        limit = job.trainer.clock.timeout_at(job.deadline)
        try:
            async with limit:
                body, summaries, episodes = await self.loaded.reply(task, job.n if job.grouped else None, policy, send)
        except Refused:
            raise
        except Exception as error:
            summaries = [_failed_trace(error, limit.expired())] * job.n
            kind, text = type(error).__name__, DEADLINE_CAUSE if limit.expired() else redacted(str(error))
            body = wire.pack(wire.request_failed(kind, text))
        traces = _whole_traces(episodes, summaries) if attempt.is_recorded else []
        for member, trace in enumerate(traces):
            self._label(trace, job, member, started, time.time() - started)
        attempt.reply(wire.reply_frames(dialect, job.id, body), summaries, traces)

    async def _run_job(self, job: Job) -> None:
        """Report a native trace for each member. Members run apart, unless they are scored together."""
        if job.request.budgets not in (None, Budgets()):
            raise BadRequest(f"{self.info.name} is a verifiers environment: set its budgets on the daemon instead")
        if job.spare:
            raise BadRequest(
                f"{self.info.name} is a verifiers environment, which takes no spare. Ask for a larger group."
            )
        task, members = self._task(job), list(job.phases)
        job.phases.update(dict.fromkeys(members, Phase.ROLLOUT))
        batches = [members] if self.info.requires_group_scoring else [[member] for member in members]
        await run_all(*(self._run_members(job, task, batch) for batch in batches))

    async def _run_members(self, job: Job, task: Any, members: list[int]) -> None:
        started, clock = time.time(), time.monotonic()
        version = job.version_in_force  # For calls that verifiers makes itself, whose oldest may begin now.
        limit = job.trainer.clock.timeout_at(job.deadline)
        try:
            async with limit:
                traces = await self._play(job, task, members)
        except Refused:
            raise
        except Exception as error:
            traces = [_failed_trace(error, limit.expired()) for _ in members]
        for member, trace in zip(members, traces, strict=True):
            self._label(trace, job, member, started, time.monotonic() - clock)
            trace.policy_version = version if trace.policy_version is None else trace.policy_version
            job.report(member, trace, freed=True)

    def _label(self, trace: Trace, job: Job, member: int, started: float, seconds: float) -> None:
        """Add what verifiers does not know of a rollout."""
        trace.id = trace.id or f"{job.id}-{member}"
        trace.env, trace.task_idx, trace.task = self.info.name, job.task_idx, job.request.task
        trace.attempts, trace.tags = job.attempts, job.tags
        trace.timings.started, trace.timings.queue, trace.timings.total = started, job.queued, seconds

    async def _play(self, job: Job, task: Any, members: list[int]) -> list[Trace]:
        model, n, live = job.request.model, len(members), LiveRollouts(job, members)
        sampling = flatten(job.request.sampling)
        # verifiers gives all members of a group the same settings.
        if _needs_our_calls(job) or (n > 1 and member_sampling(sampling, 1) != sampling):
            self._inference.check(model)
            async with self._relay.record(job, members[0]) as (policy, recording):
                live.sessions = recording.sessions
                episodes = await self.loaded.run(task, n, policy)
            traces = [from_episode(episode) for episode in episodes]
            for trace, episode in zip(traces, episodes, strict=True):
                recording.fill(trace, episode["traces"])
            return traces
        sampling = member_sampling(sampling, members[0])
        if job.policy_version is not None:
            sampling.setdefault("cache_salt", str(job.policy_version))
        policy = await self._policy(model, sampling, {"type": "eval"})
        return [from_episode(episode) for episode in await self.loaded.run(task, n, policy)]

    def _task(self, job: Job) -> Any:
        if self.info.requires_group_scoring and job.n < 2:
            raise BadRequest(f"{self.info.name} compares the rollouts of a group. Use run_group, with n of 2 or more.")
        return self.loaded.task((job.request.task or {}) if job.task_idx is None else job.task_idx)

    async def _policy(self, spec: ModelSpec, sampling: Record, client: Record) -> Policy:
        self._inference.check(spec)
        check_sampling(sampling)
        if spec.tokens:
            check_renderer(client, sampling)
        url = (await self._inference.endpoints(spec))[0].chat_url
        if url.query:
            raise BadRequest("verifiers cannot call a base_url that has a query. Send it in headers instead.")
        # In the form that was checked, since verifiers parses URLs with another library.
        base_url = str(url).removesuffix("/chat/completions")
        checked = msgspec.structs.replace(spec, base_url=base_url, api_key=(spec.api_key or "").strip())
        own = client.get("headers", {})  # Not secret from a stock client, which sent them.
        remember([checked.api_key, *(value for name, value in spec.headers.items() if own.get(name) != value)])
        return Policy(checked, sampling, client)


def _needs_our_calls(job: Job) -> bool:
    """Whether the request asks for something that verifiers' own model calls cannot give."""
    model = job.request.model
    by_tokens = model.tokens or model.callback or model.engine == VLLM_NATIVE
    return bool(by_tokens or job.trainer.policy or isinstance(model.base_url, list) or model.concurrency or model.rate)


def _whole_traces(episodes: Callable[[], list[Record]] | None, summaries: list[Trace]) -> list[Trace]:
    """The native traces of a stock reply, or else its summaries. The reply must go out in either case."""
    try:
        if episodes:
            return list(map(from_episode, episodes()))
    except Exception:
        log.exception("a rollout is recorded without its conversation")
    return list(map(copy.copy, summaries))


def _failed_trace(error: Exception, late: bool) -> Trace:
    if late:
        return Trace(error=TraceError(Phase.ROLLOUT, DEADLINE_CAUSE, True, "deadline"), stop_condition="error")
    return from_episode(raised(error))
