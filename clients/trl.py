"""Rollouts for TRL's GRPOTrainer. See docs/trainers.md."""

import asyncio
import itertools
import os
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeVar, Unpack

import structlog

from ..protocol.errors import RolloutdError, SetupError, missing_extra
from ..protocol.frames import DEFAULT_ADDRESS
from ..protocol.messages import EnvInfo
from ..protocol.trace import Trace
from ..system.tasks import run_blocking
from .asynchronous import AsyncClient
from .model import Model
from .options import RunOptions, TaskRef
from .training import MAX_FAILED_BATCHES, TrainingRow, metrics_of, name_of, rows_of, task_in_prompt, why_no_rows

__all__ = ["Rollouts"]

log = structlog.get_logger()
T = TypeVar("T")


class Rollouts:
    """Gives a GRPOTrainer its `train_dataset`, `rollout_func` and reward function.

    Without `model`, it samples from the trainer's own. `tokenizer` and `renderer` are then as for `Model`.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        key: str | os.PathLike[str] | None = None,
        model: Model | None = None,
        tokenizer: str | None = None,
        renderer: dict[str, Any] | str | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        if model and (tokenizer or renderer):
            raise SetupError("with `model`, give the tokenizer and the renderer to that Model")
        self._client = AsyncClient(address, key=key)
        self._model, self._tokenizer, self._renderer = model, tokenizer, renderer
        self._options = options
        self._info: EnvInfo | None = None
        self._failed_batches = 0
        self._warned_of_breaks = False

    def dataset(self) -> Any:
        """The environment's tasks. TRL hands `rollout_func` only the column `prompt`, so that holds the index."""
        try:
            from datasets import Dataset
        except ImportError:
            raise missing_extra("A dataset for TRL", "trl") from None
        info = self._env_info()
        if not info.num_tasks:
            raise SetupError(f"{info.name} has no tasks. Serve it with --tasks FILE, or give TRL a dataset of your own")
        return Dataset.from_dict({"prompt": range(info.num_tasks)})

    def rollout_func(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """One row for each entry of `prompts`, in which TRL has already repeated each task."""
        groups = self._groups(prompts, trainer)
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        options = self._options.copy()
        options.setdefault("policy_version", trainer.state.global_step)
        options["sampling"] = {**_sampling(trainer.args), **(options.get("sampling") or {})}
        if self._model:
            traces = self._run(groups, replace(self._model, tokens=True), options)
        else:
            from .trl_policy import TrainerPolicy

            policy = TrainerPolicy(trainer, tokenizer)
            model = Model(self._tokenizer or name_of(tokenizer), renderer=self._renderer, generate=policy.generate)
            traces = self._run(groups, model, options)
            if policy.error:  # Such as running out of memory, which is the trainer's to report.
                raise policy.error

        found = [rows_of(trace) for trace in traces]
        self._report(traces, found)
        # TRL takes no empty row, so a failed rollout is one masked token.
        blank = TrainingRow([tokenizer.eos_token_id], [tokenizer.eos_token_id], [0], [0.0])
        rows = [each[-1] if each else blank for each in found]
        return {
            "prompt_ids": [row.prompt_ids for row in rows],
            "completion_ids": [row.response_ids for row in rows],
            "env_mask": [row.mask for row in rows],
            "logprobs": [row.logprobs for row in rows],
            "rolloutd_reward": [trace.reward if each else None for trace, each in zip(traces, found, strict=True)],
            "rolloutd_metrics": list(map(_metrics, traces, found)),
        }

    def reward_func(self, **columns: Any) -> list[float | None]:
        """None for a failed rollout, which TRL then leaves out of its group's baseline."""
        if "rolloutd_reward" not in columns:
            raise SetupError("the rewards come with the rollouts: give GRPOTrainer rollout_func=rollouts.rollout_func")
        if log_metric := columns.get("log_metric"):
            for metrics in columns["rolloutd_metrics"]:
                for name, value in metrics.items():
                    log_metric(f"rolloutd/{name}", value)
        return columns["rolloutd_reward"]

    def _env_info(self) -> EnvInfo:
        async def ask() -> EnvInfo:
            await self._client.wait_ready(env=self._options.get("env"))
            return await self._client.info(self._options.get("env"))

        self._info = self._info or self._connected(ask)
        return self._info

    def _groups(self, prompts: list[Any], trainer: Any) -> list[tuple[TaskRef, int]]:
        """Groups go by position among all processes' rows: two that follow one another may have the same task."""
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        if self._env_info().requires_group_scoring and len(prompts) % size:
            raise SetupError(
                f"this environment scores a group together, but each process has {len(prompts)} rows, which splits "
                f"groups of {size}. Make the generation batch of one process a multiple of num_generations"
            )
        first = trainer.accelerator.process_index * len(prompts)
        runs = itertools.groupby(enumerate(prompts, first), lambda row: (row[0] // size, row[1]))
        return [(task_in_prompt(prompt), len(list(rows))) for (_, prompt), rows in runs]

    def _run(self, groups: list[tuple[TaskRef, int]], model: Model, options: RunOptions) -> list[Trace]:
        async def run() -> list[list[Trace]]:
            return await asyncio.gather(*(self._client.run_group(*group, model=model, **options) for group in groups))

        return [trace for group in self._connected(run) for trace in group]

    def _connected(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Nothing stays open between steps, so there is nothing to close, and nothing for a data loader to fork."""

        async def run() -> T:
            async with self._client:
                return await work()

        return run_blocking(run())

    def _report(self, traces: list[Trace], found: list[list[TrainingRow]]) -> None:
        causes = [why_no_rows(trace) for trace, rows in zip(traces, found, strict=True) if not rows]
        self._failed_batches = self._failed_batches + 1 if len(causes) == len(traces) else 0
        if self._failed_batches >= MAX_FAILED_BATCHES:
            raise RolloutdError(f"every rollout of the last {self._failed_batches} batches failed. One: {causes[0]}")
        if causes:
            log.warning("rollouts failed, and stay out of the baseline", count=len(causes), first=causes[0][-1000:])
        if not self._warned_of_breaks and any(len(rows) > 1 for rows in found):
            self._warned_of_breaks = True
            log.warning("TRL trains only the last of a rollout's sequences. Watch rolloutd/untrained_tokens")


def _sampling(args: Any) -> dict[str, Any]:
    sampling = {
        "max_tokens": args.max_completion_length,
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k or None,  # TRL's 0 for "off" is an error to some engines.
        "min_p": args.min_p,
        "repetition_penalty": args.repetition_penalty,
        "chat_template_kwargs": args.chat_template_kwargs or None,
    }
    return {name: value for name, value in sampling.items() if value is not None}


def _metrics(trace: Trace, rows: list[TrainingRow]) -> dict[str, float]:
    if not rows:
        return {"failed": 1.0}
    return {
        "failed": 0.0,
        "untrained_tokens": sum(sum(row.mask) for row in rows[:-1]),
        **metrics_of(trace),
    }
