# pyright: reportMissingImports=false
"""An agent loop for verl: the daemon runs the rollout, and verl's servers generate. See docs/trainers.md."""

import asyncio
import functools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

from ..protocol.arrays import ARRAY_FLAGS, ROUTED_EXPERTS
from ..protocol.errors import RolloutdError, SetupError, missing_extra
from ..protocol.frames import DEFAULT_ADDRESS
from ..protocol.trace import Trace
from .asynchronous import AsyncClient
from .model import Model
from .options import RunOptions, TaskRef, task_in
from .training import TrainingRow, name_of, rows_of, why_no_rows

try:
    from omegaconf import OmegaConf
    from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
except ImportError as error:
    raise missing_extra("The agent loop for verl", "verl") from error

__all__ = ["RolloutdAgentLoop"]


class _VerlEngine:
    """Generates for one request, within verl's lengths."""

    def __init__(self, servers: Any, prompt_length: int, response_length: int) -> None:
        self._servers = servers
        self._prompt_length, self._response_length = prompt_length, response_length
        self._session = uuid4().hex  # Keeps the turns on the server that has their prefix cached.
        self._openings: list[list[int]] = []
        self.versions: list[int] = []  # Of the weights that sampled.

    async def generate(self, prompts: list[list[int]], sampling: dict[str, Any]) -> list[tuple[Any, ...]]:
        return await asyncio.gather(*(self._generate(prompt, sampling) for prompt in prompts))

    async def _generate(self, prompt: list[int], sampling: dict[str, Any]) -> tuple[Any, ...]:
        room = self._room(prompt)
        if room < 1:
            return [], [], "context_overflow"
        limit = min(room, sampling.get("max_tokens", room))
        sampling = {name: value for name, value in sampling.items() if name not in ARRAY_FLAGS}
        output = await self._servers.generate(
            self._session, prompt_ids=prompt, sampling_params={**sampling, "max_tokens": limit, "logprobs": True}
        )
        versions = (output.extra_fields.get(name) for name in ("min_global_steps", "max_global_steps"))
        self.versions += [version for version in versions if version is not None]
        ids, arrays = output.token_ids, {ROUTED_EXPERTS: output.routed_experts}
        if output.stop_reason in ("abort", "aborted"):  # A server manager that goes on by itself never says this.
            return ids, output.log_probs or [], "abort", arrays
        # verl's vLLM server says "completed" either way.
        cut = len(ids) >= limit and ids[-1] not in sampling["stop_token_ids"]
        return ids, output.log_probs or [], "length" if cut else "stop", arrays

    def _room(self, prompt: list[int]) -> int:
        """All that follows a sequence's first prompt is its response, tool results too."""
        opening = next((each for each in self._openings if prompt[: len(each)] == each), None)
        if opening is None:
            self._openings.append(opening := prompt)
        return min(len(opening), self._prompt_length) + self._response_length - len(prompt)


@dataclass(slots=True)
class _FormingGroup:
    engine: _VerlEngine  # The first member's.
    size: int = 0
    traces: asyncio.Task[list[Trace]] | None = None


_forming: dict[Hashable, _FormingGroup] = {}


@functools.cache
def _shared_client(address: str, key: str | None) -> AsyncClient:
    """verl makes an agent loop for each rollout, and they all share one socket."""
    return AsyncClient(address, key=key)


class RolloutdAgentLoop(AgentLoopBase):
    """Its arguments come from the file at `rollout.agent.agent_loop_config_path`."""

    def __init__(
        self,
        *args: Any,
        address: str = DEFAULT_ADDRESS,
        key: str | None = None,
        tokenizer_name: str | None = None,
        renderer: Any = None,
        options: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._client = _shared_client(address, key)
        self._tokenizer_name = tokenizer_name or name_of(self.tokenizer)
        self._renderer = _plain(renderer)
        self._options: RunOptions = _plain(options) or {}

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        """Raises for a failed rollout: verl has no other way to keep one out of the baseline."""
        trace, engine = await self._rollout(sampling_params, row)
        rows = rows_of(trace, self.rollout_config.prompt_length)
        if not rows:
            raise RolloutdError(f"rollout {trace.id} cannot be trained on: {why_no_rows(trace)}")
        versions = engine.versions or [int(row.get("global_steps", 0))]
        outputs = [_output(trace, each, versions, bool(sampling_params.get("logprobs"))) for each in rows]
        # Only the V1 trainer's workers number their sessions, and only they take several sequences.
        return outputs if "session_id" in row else outputs[-1]

    async def _rollout(self, sampling_params: dict[str, Any], row: dict[str, Any]) -> tuple[Trace, _VerlEngine]:
        task, options, config = _task(row), self._run_options(sampling_params, row), self.rollout_config
        engine = _VerlEngine(self.server_manager, config.prompt_length, config.response_length)
        model = Model(self._tokenizer_name, renderer=self._renderer, generate=engine.generate)

        # verl starts a prompt's rollouts in one turn of the loop, so after one more the group is whole.
        name = row.get("uid") or uuid4(), repr(sampling_params)
        group = _forming.setdefault(name, _FormingGroup(engine))
        member, group.size = group.size, group.size + 1
        try:
            await asyncio.sleep(0)
        finally:
            _forming.pop(name, None)

        if not (await self._client.info(options.get("env"))).requires_group_scoring:
            return await self._client.run_rollout(task, model=model, **options), engine
        if group.traces is None:
            model = replace(model, generate=group.engine.generate)
            group.traces = asyncio.create_task(self._client.run_group(task, group.size, model=model, **options))
        return (await group.traces)[member], group.engine

    def _run_options(self, sampling_params: dict[str, Any], row: dict[str, Any]) -> RunOptions:
        options = self._options.copy()
        template = {"chat_template_kwargs": _plain(self.apply_chat_template_kwargs) or None}
        options["sampling"] = {**sampling_params, **template, **(options.get("sampling") or {})}
        if "global_steps" in row:
            options.setdefault("policy_version", int(row["global_steps"]))
        return options


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _task(row: dict[str, Any]) -> TaskRef:
    task = (row.get("extra_info") or {}).get("task")
    if task is None:
        raise SetupError('each row of the dataset needs extra_info={"task": ...}, with a task\'s index or its fields')
    return task_in(task)


def _output(trace: Trace, row: TrainingRow, versions: list[int], with_logprobs: bool) -> Any:
    timings = trace.timings
    return AgentLoopOutput(
        prompt_ids=row.prompt_ids,
        response_ids=row.response_ids,
        response_mask=row.mask,
        response_logprobs=row.logprobs if with_logprobs else None,
        routed_experts=row.arrays.get(ROUTED_EXPERTS),
        reward_score=trace.reward,
        num_turns=len(trace.messages),
        metrics={"generate_sequences": timings.model, "tool_calls": timings.tools, "compute_score": timings.scoring},
        extra_fields={
            "reward_extra_info": {"score": trace.reward},
            "min_global_steps": min(versions),
            "max_global_steps": max(versions),
        },
    )
