"""Runs a classic package: one with `load_environment()`, which verifiers supports up to 0.3."""

# pyright: reportMissingImports=false, reportAttributeAccessIssue=false

import logging
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

import pydantic
import structlog
import verifiers as vf
from verifiers.clients import resolve_client
from verifiers.types import ClientConfig
from verifiers.utils.serve_utils import msgpack_encoder

from ...protocol.errors import BadRequest, SetupError
from ...protocol.wording import explain
from .live import show
from .stock import TRACE_HEADER, Clients, Policy, SendDelta, StockEnv, StockReply, reply_02
from .to_native import episode_of, raised, scoring_error
from .to_stock import stock_message
from .wire import V02, Record

log = structlog.get_logger()

# The arguments of a chat call that classic clients take by name. They pass on others only from `extra_body`.
NAMED_SAMPLING = ("temperature", "top_p", "max_tokens", "max_completion_tokens", "reasoning_effort", "extra_body")

_reward_faults: ContextVar[list[str] | None] = ContextVar("reward_faults", default=None)


class _RewardFaults(logging.Handler):
    """A rubric scores a reward function that raised as 0. Its log line is the only sign of that."""

    def __init__(self, rubric: Any) -> None:
        super().__init__(logging.WARNING)
        weights = list(zip(rubric._get_reward_func_names(), rubric._get_reward_weights(), strict=False))
        # A metric is a reward function of weight 0. The reward is right without it.
        self._metrics = {name for name, _ in weights} - {name for name, weight in weights if weight}

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        log.warning(message)
        faults, found = _reward_faults.get(), re.search(r"reward function (\S+):", message)
        if faults is not None and found and found[1] not in self._metrics and record.levelno >= logging.ERROR:
            faults.append(message)


class Classic(StockEnv):
    def __init__(self, module: str, options: Record, budgets: Record, dialect: str) -> None:
        self.dialect = dialect
        self.replies_itself = dialect == V02 and _has_bridge()
        if unsupported := sorted(budgets.keys() - {"max_turns"}):
            raise SetupError(f"a classic environment has no {unsupported[0]}; set a limit of its own with --option")
        arguments = dict(options)
        settings = arguments.pop("extra_env_kwargs", {}) | budgets
        if isinstance(arguments.get("args"), dict):
            arguments |= arguments.pop("args")
        self._env = vf.load_environment(module, **arguments)
        if settings:
            self._env.set_kwargs(**settings)
        try:
            self._rows = self._env.get_dataset()
        except ValueError:  # It has only an eval split.
            self._rows = self._env.get_eval_dataset()
        self._clients = Clients(_client)
        _show_states(self._env)
        self.num_tasks = len(self._rows)
        self.requires_group_scoring = bool(getattr(self._env, "requires_group_rollouts", False))
        logging.getLogger(vf.Rubric.__module__).addHandler(_RewardFaults(self._env.rubric))

    def task_fields(self, idx: int) -> Record:
        return dict(self._rows[idx])

    def all_task_fields(self) -> Iterator[Record]:
        return iter(self._rows)  # A dataset reads rows several times faster in order.

    def task(self, which: int | Record) -> tuple[int | None, Record]:
        if isinstance(which, int):
            return which, self.task_fields(which)
        prompt = which.get("prompt")
        if isinstance(prompt, str):
            system = [{"role": "system", "content": self._env.system_prompt}] if self._env.system_prompt else []
            prompt = [*system, {"role": "user", "content": prompt}]
        if not isinstance(prompt, list):
            raise BadRequest("a classic environment's task needs a `prompt`: text, or a list of messages")
        return None, {"example_id": 0, **which, "prompt": prompt}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await self._clients.aclose()
            await self._env._teardown()  # verifiers leaves this to atexit, which a forked worker does not reach.

    async def run(self, task: Any, n: int, policy: Policy) -> list[Record]:
        named = {key: value for key, value in policy.sampling.items() if key in NAMED_SAMPLING}
        if others := {key: value for key, value in policy.sampling.items() if key not in named}:
            named["extra_body"] = (named.get("extra_body") or {}) | others
        try:
            outputs, fault = await self._play(task, n if self.requires_group_scoring else None, policy, named)
        except Exception as error:  # Any but its own kinds, such as a rejected key. The group's others go on.
            return [raised(error)] * n
        return [episode_of(_as_stock_trace(output, fault)) for output in outputs]

    async def reply(self, task: Any, n: int | None, policy: Policy, send: SendDelta) -> StockReply:
        from verifiers.v1.legacy import rollout_output_to_trace

        sampling = {key: value for key, value in policy.sampling.items() if value is not None}
        outputs, fault = await self._play(task, n, policy, sampling)
        records = [rollout_output_to_trace(output, task[0]).model_dump() for output in outputs]
        return reply_02(records, n, msgpack_encoder, fault)

    async def _play(
        self, task: Any, n: int | None, policy: Policy, sampling: Record
    ) -> tuple[list[Record], str | None]:
        """The outputs, and the first fault of a reward function."""
        _, row = task
        faults: list[str] = []
        _reward_faults.set(faults)
        async with self._clients.use(policy) as client:
            call = {"client": client, "model": policy.spec.name, "state_columns": ["trajectory", "trajectory_id"]}
            if n is None:
                outputs = [await self._env.run_rollout(dict(row), sampling_args=sampling, **call)]
            else:
                outputs = await self._env.run_group([dict(row) for _ in range(n)], sampling_args=sampling, **call)
        return outputs, faults[0] if faults else None


def _show_states(env: Any) -> None:
    """Let `inspect` read each rollout's state, which verifiers hands out only at the end."""
    init_state = env.init_state

    async def init_and_show(*args: Any, **options: Any) -> Any:
        state = await init_state(*args, **options)
        show(lambda: [{"nodes": _nodes(state.get("trajectory") or []) or _prompt_nodes(state.get("prompt") or [])}])
        return state

    env.init_state = init_and_show


def _prompt_nodes(prompt: Any) -> list[Record]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else map(_plain, prompt)
    return [{"parent": i - 1 if i else None, "message": stock_message(each)} for i, each in enumerate(messages)]


def _has_bridge() -> bool:
    """Whether this release's own server turns classic rollouts into 0.2 traces. If so, it does here too."""
    try:
        return find_spec("verifiers.v1.legacy") is not None
    except ImportError:
        return False


def _client(policy: Policy, key_variable: str) -> Any:
    spec = policy.spec
    config: Record = {"api_base_url": spec.base_url, "api_key_var": key_variable, "extra_headers": dict(spec.headers)}
    config["extra_headers_from_state"] = {TRACE_HEADER: "trajectory_id"}
    if spec.tokens:
        config |= {
            "client_type": "renderer",
            "renderer_model_name": spec.tokenizer,
            "renderer_config": policy.client.get("renderer"),
            "renderer_pool_size": policy.client.get("pool_size", 1),
        }
    try:
        return resolve_client(ClientConfig(**config))
    except pydantic.ValidationError as error:
        raise BadRequest(f"bad model settings: {explain(error, values=False)}") from None


def _as_stock_trace(output: Record, fault: str | None) -> Record:
    errors = [scoring_error(fault)] if fault else []
    if error := output.get("error"):
        errors = [{"type": error["error"], "message": error.get("error_chain_repr") or error.get("message")}]
    timing = output.get("timing") or {}
    return {
        "id": output["trajectory_id"],
        "nodes": _nodes(output.get("trajectory") or []),
        "rewards": {"reward": output.get("reward")},
        "metrics": {name: float(value) for name, value in (output.get("metrics") or {}).items()},
        "tools": [_plain(tool) for tool in output.get("tool_defs") or ()],
        "stop_condition": output.get("stop_condition"),
        "is_truncated": output.get("is_truncated"),
        "errors": errors,
        "timing": {name: span for name in ("generation", "scoring") if isinstance(span := timing.get(name), dict)},
    }


def _nodes(steps: list[Record]) -> list[Record]:
    """Each step repeats its whole prompt. One that continues the step before it, in text and in ids, joins its path."""
    nodes: list[Record] = []
    path: list[Record] = []
    path_ids: list[int] = []
    for step in steps:
        response, tokens = _plain(step["response"]), step.get("tokens") or {}
        prompt = [stock_message(_plain(message)) for message in step["prompt"]]
        prompt_ids, sampled_ids = list(tokens.get("prompt_ids", ())), list(tokens.get("completion_ids", ()))
        if prompt[: len(path)] != path or prompt_ids[: len(path_ids)] != path_ids:
            path, path_ids = [], []
        reply = stock_message(response["message"])
        for message in [*prompt[len(path) :], reply]:
            nodes.append({"parent": len(nodes) - 1 if path else None, "message": message})
            path.append(message)
        context_ids = prompt_ids[len(path_ids) :]
        nodes[-1] |= {
            "sampled": True,
            "finish_reason": response["message"].get("finish_reason"),
            "usage": response.get("usage"),
            "token_ids": context_ids + sampled_ids,
            "mask": [False] * len(context_ids) + [True] * len(sampled_ids),
            "logprobs": tokens.get("completion_logprobs", []),
        }
        path_ids = prompt_ids + sampled_ids
    return nodes


def _plain(value: Any) -> Record:
    return value.model_dump() if isinstance(value, pydantic.BaseModel) else value
