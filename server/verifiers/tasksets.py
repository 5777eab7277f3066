"""Runs a stock taskset with the verifiers release that is installed."""

# pyright: reportMissingImports=false

import importlib
import itertools
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import pydantic
import structlog
import verifiers.v1 as vf
from verifiers.v1.clients import ClientConfig, ModelContext, resolve_client

from ...protocol.errors import BadRequest, SetupError
from ...protocol.wording import explain
from .guards import TaskGuard
from .live import show
from .stock import Clients, Policy, SendDelta, StockEnv, StockReply, lend_key, pack_stock, reply_02
from .to_native import episode_of, reward_fault, scoring_error, summary
from .wire import V02, V04, Record, is_after_040, pack, request_failed, succeeded

log = structlog.get_logger()

ENDLESS_TASKS = 1000  # How many tasks of an infinite taskset get an index.

_client_configs = pydantic.TypeAdapter(ClientConfig)


class _Taskset(StockEnv):
    def __init__(self, tasks: Iterable[Any]) -> None:
        self._tasks = list(tasks)
        self._guard = TaskGuard([task.data for task in self._tasks])
        self.num_tasks = len(self._tasks)

    def task_fields(self, idx: int) -> Record:
        return self._tasks[idx].data.model_dump(mode="json")


class Taskset02(_Taskset):
    """verifiers 0.2: the server has the tasks, and a group is scored together."""

    dialect = V02

    def __init__(self, config: Record, budgets: Record) -> None:
        from verifiers.utils.serve_utils import msgpack_encoder
        from verifiers.v1.decorators import discover_decorated
        from verifiers.v1.env import EnvConfig, Environment

        self._encoder = msgpack_encoder
        self._env = Environment(EnvConfig.model_validate(config | budgets))
        super().__init__(self._env.taskset.load())
        self._clients = Clients(lambda policy, variable: resolve_client(_client_config(policy, variable)))
        self.requires_group_scoring = any(discover_decorated(task, "group_reward") for task in self._tasks[:1])

    def task(self, which: int | Record) -> Any:
        if isinstance(which, int):
            return self._tasks[which]
        if not self._tasks:
            raise BadRequest("the taskset is empty, so the type of its tasks is unknown")
        sample = self._tasks[0]
        data = _validated(type(sample.data), {"idx": 0} | which)
        self._guard.check(data)
        return type(sample)(data, sample.config)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with self._env.serving(), aclosing(self._clients):
            yield

    async def run(self, task: Any, n: int, policy: Policy) -> list[Record]:
        return [episode_of(record) for record in await self._play(task, n, policy)]

    async def reply(self, task: Any, n: int | None, policy: Policy, send: SendDelta) -> StockReply:
        return reply_02(await self._play(task, n or 1, policy), n, self._encoder)

    async def _play(self, task: Any, n: int, policy: Policy) -> list[Record]:
        sampling = _validated(vf.SamplingConfig, policy.sampling)
        async with self._clients.use(policy) as client:
            context = ModelContext(client=client, model=policy.spec.name, sampling=sampling)
            episode = self._env.episode(task, context, n)
            for rollout in episode.rollouts:
                show(partial(_nodes_of_rollout, rollout))
            return [trace.model_dump() for trace in await episode.run()]


class Taskset03(_Taskset):
    """verifiers 0.3 and 0.4: the request has the task, and one episode holds a trace for each agent."""

    def __init__(self, config: Record, budgets: Record, dialect: str) -> None:
        from verifiers.v1.utils.loaders import load_environment, resolve_env_config

        self.dialect = dialect
        self._encoder = _moved("v1.serve.encoding", "utils.serve_utils").msgpack_encoder
        resolved = resolve_env_config(config)
        agents = {name: value for name, value in resolved if isinstance(value, vf.AgentConfig)}
        for name, agent in agents.items():
            _check_runtime(name, agent)
        limited = {name: agent.model_copy(update=budgets) for name, agent in agents.items()}
        self._env = load_environment(resolved.model_copy(update=limited) if budgets else resolved)
        taskset = self._env.taskset
        self._task_type = type(taskset).task_type()
        self._data_type = self._task_type.data_type()
        self.is_after_040 = is_after_040(self._data_type.model_fields)
        if hidden := [name for name, field in self._data_type.model_fields.items() if field.exclude]:
            raise SetupError(f"a trainer could not send this taskset's tasks whole: remove exclude=True from {hidden}")
        super().__init__(itertools.islice(taskset, ENDLESS_TASKS if taskset.INFINITE else None))

    def task(self, which: int | Record) -> Any:
        if isinstance(which, int):
            return self._tasks[which]
        data = _validated(self._data_type, which)
        self._guard.check(data)
        return self._task_type(data, self._env.config.taskset.task)

    def serving(self) -> AbstractAsyncContextManager[None]:
        return self._env.serving()

    async def run(self, task: Any, n: int, policy: Policy) -> list[Record]:
        slot = self._slot(task)
        with _context(policy) as context:
            return [(await self._env.run_slot(slot, context)).model_dump(serialize_as_any=True)]

    async def reply(self, task: Any, n: int | None, policy: Policy, send: SendDelta) -> StockReply:
        slot = self._slot(task)
        with _context(policy) as context:
            if self.dialect == V04:
                body = await self._stream(slot, context, policy, send)
            else:
                from verifiers.v1.serve.types import RunResponse

                body = RunResponse.model_construct(episode=await self._env.run_slot(slot, context)).model_dump()
                for record in body["episode"]["traces"]:
                    _echo_request(record, context, policy)
        episode = slot.episode

        def episodes() -> list[Record]:
            return [episode.model_dump(serialize_as_any=True)]

        read = {"calls": True, "timing": True, "rewards": True, "stop_condition": True, "agent": {"trainable"}}
        records = [trace.model_dump(include=read) for trace in episode.traces]
        if episode.ok and (cause := next(filter(None, map(reward_fault, records)), None)):
            # As a failed request, since on 0.4 the reward has gone out in a delta. It counts as one failed episode.
            error = scoring_error(cause)
            return StockReply(
                pack(request_failed(error["type"], error["message"])), [summary(records, [error])], episodes
            )
        errors = [] if episode.ok else episode.errors or [error for trace in episode.traces for error in trace.errors]
        summaries = [summary(records, [error.model_dump() for error in errors])]
        return StockReply(pack_stock(body, self._encoder), summaries, episodes)

    def _slot(self, task: Any) -> Any:
        (slot,) = self._env.slots(task)
        show(lambda: [trace.model_dump(include={"nodes"}) for trace in slot.traces])
        return slot

    async def _stream(self, slot: Any, context: Any, policy: Policy, send: SendDelta) -> Record:
        from verifiers.v1.serve.delta import DeltaStreamer, dump

        async def forward(delta: Record) -> None:
            _echo_request(delta.get("set", {}), context, policy)
            await send(pack_stock(delta, self._encoder))

        # A retry after this worker's death has new trace ids, and the client drops those that the reply does not list.
        async with DeltaStreamer(lambda: slot.traces, forward) as deltas:
            episode = await self._env.run_slot(slot, context, on_trace=deltas.watch)
        counts = [{"id": trace.id, "nodes": len(trace.nodes), "calls": len(trace.calls)} for trace in episode.traces]
        return succeeded(head=dump(episode, exclude={"traces"}), traces=counts)


def _nodes_of_rollout(rollout: Any) -> list[Record]:
    return [rollout.trace.model_dump(include={"nodes"})] if rollout.trace else []


def _moved(module: str, in_030: str) -> Any:
    """A module of verifiers that had another name in 0.3.0."""
    return importlib.import_module(f"verifiers.{in_030 if version('verifiers') == '0.3.0' else module}")


@contextmanager
def _context(policy: Policy) -> Iterator[Any]:
    sampling = _validated(vf.SamplingConfig, policy.sampling)
    with lend_key(policy.spec.api_key) as variable:
        yield ModelContext(client=_client_config(policy, variable), model=policy.spec.name, sampling=sampling)


def _client_config(policy: Policy, key_variable: str) -> Any:
    try:
        config = _client_configs.validate_python(policy.safe_client(key_variable))
    except pydantic.ValidationError as error:
        raise BadRequest(f"bad `client`: {explain(error, values=False)}") from None
    return config.model_copy(update={"headers": dict(policy.spec.headers)})  # Afterwards, since errors quote inputs.


def _echo_request(record: Record, context: Any, policy: Policy) -> None:
    """A trace records the client config, which by now holds headers that were filled from the daemon's variables."""
    client = record.get("agent", {}).get("config", {}).get("client")
    if client and client["api_key_var"] == context.client.api_key_var:
        client |= {name: policy.client.get(name) or "" for name in ("base_url", "api_key_var")}
        client |= {name: policy.client.get(name, {}) for name in ("headers", "headers_from_env") if name in client}


def _validated(kind: Any, fields: Record) -> Any:
    try:
        return kind.model_validate(fields)
    except pydantic.ValidationError as error:
        raise BadRequest(f"bad {error.title}: {explain(error, values=False)}") from None


def _check_runtime(name: str, agent: Any) -> None:
    """The default runtime is a paid, hosted one. Without a login, verifiers exits the process at the first rollout."""
    if agent.runtime.type != "prime":
        return
    load_prime_config = _moved("v1.utils.prime", "utils.client_utils").load_prime_config
    elsewhere = f"To run it on this machine, pass --option {name}.runtime.type=docker (or subprocess)."
    if not (os.environ.get("PRIME_API_KEY") or load_prime_config().get("api_key")):
        raise SetupError(f"`{name}` runs in Prime's hosted sandboxes, and PRIME_API_KEY is not set. {elsewhere}")
    log.warning(f"`{name}` runs in Prime's hosted sandboxes, which are billed. {elsewhere}")
