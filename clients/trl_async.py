# pyright: reportMissingImports=false
"""TRL's AsyncGRPOTrainer, on a daemon's rollouts. See docs/trainers.md."""

import asyncio
import os
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import aiohttp

from ..protocol.arrays import COUNTS, SAMPLING_MASK
from ..protocol.errors import SetupError, missing_extra
from ..protocol.frames import DEFAULT_ADDRESS
from ..protocol.overflow import is_overflow
from ..protocol.tokens import Sequence
from ..protocol.trace import TOOL_ERRORS, Trace
from .asynchronous import AsyncClient
from .model import Model
from .options import RunOptions
from .training import FailureStreak, SharedGroups, metrics_of, name_of, task_in_prompt
from .trl import Rollouts

try:
    import numpy
    from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer, AsyncRolloutLoop, Rollout, TurnRecord
    from trl.trainer.async_grpo_trainer import _chain_to_sequences as chain_to_sequences
except ImportError as error:
    raise missing_extra("The asynchronous trainer, of TRL 1.20 or later,", "trl") from error

__all__ = ["RolloutdAsyncGRPOTrainer"]

_TOP_IDS, _TOP_LOGPROBS = "top_ids", "top_logprobs"  # Arrays of each token's likeliest rivals, for score centering.
_WHERE_TO_STOP = ("max_tokens", "stop", "stop_token_ids")  # All other sampling settings are TRL's.


@dataclass(slots=True)
class _Call:
    settings: dict[str, Any]
    finish_reason: str | None = None


_call = ContextVar[_Call]("call")


class _DaemonLoop(AsyncRolloutLoop):
    """Runs in TRL's rollout process. The daemon plays each rollout, and hands its model calls back to TRL's code."""

    def __init__(self, *, daemon: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._client = AsyncClient(daemon["address"], key=daemon["key"])
        tokenizer = daemon["tokenizer"] or name_of(self.tokenizer)
        self._model = Model(tokenizer, renderer=daemon["renderer"], generate=self._generate)
        self._options: RunOptions = {"policy_version": lambda: self.model_version}
        self._options.update(daemon["options"])
        sampling = {"max_tokens": self.config.max_completion_length, "stop_token_ids": list(self.eos_token_ids)}
        sampling["chat_template_kwargs"] = self.chat_template_kwargs or None
        self._options["sampling"] = {**sampling, **(self._options.get("sampling") or {})}
        self._groups = SharedGroups()
        self._scored_together = False
        self._seats: dict[str, dict[str | None, Any]] = {}  # By rollout, until it is scored: a Rollout for each chat.
        self._failures = FailureStreak()

    async def setup(self) -> None:
        await self._client.wait_ready(env=self._options.get("env"))
        self._scored_together = (await self._client.info(self._options.get("env"))).requires_group_scoring

    async def close(self) -> None:
        await self._client.close()

    async def generate_one(self, prompt: Any, tools: Any, group_id: int = 0) -> Any:
        trace = await self._play(task_in_prompt(prompt), group_id)
        sequences = [] if trace.error else trace.sequences()
        turns = sorted((turn.row, turn.start, turn.end, turn.chat) for turn in trace.turns if turn.row is not None)
        records = [
            (chat, _record(sequences[row], start, end)) for row, start, end, chat in turns if sequences and end > start
        ]
        self._report(trace, failed=not records)
        if not records:
            return Rollout([], [], [])
        whole = _rollout(trace, None, [record for _, record in records])
        self._seats[whole.rollout_id] = {
            name: _rollout(trace, name, [record for chat, record in records if chat == name])
            for name in dict.fromkeys(chat for chat, _ in records)
        }
        return whole

    async def _play(self, task: Any, group_id: int) -> Trace:
        client, n = self._client, self.config.num_generations
        if not self._scored_together:
            return await client.run_rollout(task, model=self._model, **self._options)
        return await self._groups.member(
            group_id, n, lambda: client.run_group(task, n, model=self._model, **self._options)
        )

    def _report(self, trace: Trace, failed: bool) -> None:
        for name, value in {"failed": float(failed), **({} if failed else metrics_of(trace))}.items():
            rate = self._rates[f"rolloutd/{name}"]
            rate[0], rate[1] = rate[0] + value, rate[1] + 1
        self._failures.count(trace, failed, max(self.config.max_concurrent_rollouts, self.config.num_generations))

    async def _score_group(self, group: Any) -> list[Any]:
        """TRL scores each seat as a group of its own. A failed rollout has no seat, so no reward function sees it."""
        members = [self._seats.pop(rows[0].rollout_id) for rows in group.completions_sequences if rows]
        samples = []
        for name in dict.fromkeys(name for seats in members for name in seats):
            rollouts = [seats[name] for seats in members if name in seats]
            seat = replace(
                group,
                prompts=group.prompts[: len(rollouts)],
                reward_kwargs={column: cells[: len(rollouts)] for column, cells in group.reward_kwargs.items()},
                completions=[rollout.completion for rollout in rollouts],
                completions_ids=[rollout.completion_ids for rollout in rollouts],
                completions_sequences=[chain_to_sequences(rollout)[0] for rollout in rollouts],
                tool_call_counts=[rollout.tool_call_count for rollout in rollouts],
                tool_failure_counts=[rollout.tool_failure_count for rollout in rollouts],
                rollout_rewards=[rollout.reward for rollout in rollouts],
            )
            samples += await super()._score_group(seat)
        return samples

    async def _generate(self, prompts: list[list[int]], sampling: dict[str, Any]) -> list[tuple[Any, ...]]:
        return await asyncio.gather(*(self._generate_turn(prompt, sampling) for prompt in prompts))

    async def _generate_turn(self, prompt: list[int], sampling: dict[str, Any]) -> tuple[Any, ...]:
        _call.set(call := _Call({name: sampling[name] for name in _WHERE_TO_STOP if name in sampling}))
        try:
            turn = await self.generate_one_turn(prompt)
        except aiohttp.ClientResponseError as error:
            if is_overflow(error.message):
                return [], [], "context_overflow"
            raise
        arrays = {SAMPLING_MASK: turn.output_sampling_mask}
        if tops := turn.output_sampler_logprobs:
            counts = [len(top) for top in tops]
            arrays |= {_TOP_IDS: [token for top in tops for token in top], _TOP_IDS + COUNTS: counts}
            logprobs = numpy.array([logprob for top in tops for logprob in top.values()], "f4")
            arrays |= {_TOP_LOGPROBS: logprobs, _TOP_LOGPROBS + COUNTS: counts}
        return turn.output_ids, turn.output_log_probs, call.finish_reason, arrays

    async def _post(self, path: str, payload: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """`generate_one_turn` takes no length limit or stop string, and gives no finish reason."""
        call = _call.get()
        payload.get("sampling_params", payload).update(call.settings)
        reply = await super()._post(path, payload, *args, **kwargs)
        call.finish_reason = reply["choices"][0].get("finish_reason")
        return reply


class RolloutdAsyncGRPOTrainer(AsyncGRPOTrainer):
    """Takes AsyncGRPOTrainer's arguments too. Without `train_dataset`, it trains on the environment's tasks."""

    loop_cls = _DaemonLoop

    def __init__(
        self,
        model: Any,
        *,
        address: str = DEFAULT_ADDRESS,
        key: str | os.PathLike[str] | None = None,
        tokenizer: str | None = None,
        renderer: dict[str, Any] | str | None = None,
        options: RunOptions | None = None,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("tools") or kwargs.get("environment_factory"):
            raise SetupError("the daemon's environment has the tools. Leave out `tools` and `environment_factory`")
        options = options or {}
        daemon = {"address": address, "key": key, "tokenizer": tokenizer, "renderer": renderer, "options": options}
        self._rollout_loop_kwargs = {"daemon": daemon}
        if kwargs.get("train_dataset") is None:
            kwargs["train_dataset"] = Rollouts(address, key=key, **options).dataset()
        super().__init__(model, **kwargs)


def _rollout(trace: Trace, chat: str | None, turns: list[Any]) -> Any:
    named = trace.chats.get(chat or "")
    messages = trace.conversations()[(named and named.conversation) or 0]
    first = next((index for index, message in enumerate(messages) if message["role"] == "assistant"), 0)
    calls = sum(len(message.get("tool_calls") or ()) for message in messages)
    ids = [token for turn in turns for token in turn.output_ids]
    return Rollout(messages[first:], ids, turns, calls, int(trace.metrics.get(TOOL_ERRORS, 0)), trace.reward_of(chat))


def _record(row: Sequence, start: int, end: int) -> Any:
    masks, ids, logprobs = (_by_token(row, name, start, end) for name in (SAMPLING_MASK, _TOP_IDS, _TOP_LOGPROBS))
    tops = [dict(zip(*top, strict=True)) for top in zip(ids, logprobs, strict=True)] if ids and logprobs else None
    return TurnRecord(row.token_ids[:start], row.token_ids[start:end], row.logprobs[start:end], None, masks, tops)


def _by_token(row: Sequence, name: str, start: int, end: int) -> list[list[Any]] | None:
    """A ragged array's entries, as a list for each token in [start:end]."""
    if name not in row.arrays:
        return None
    offsets = [0, *row.arrays[name + COUNTS][:end].cumsum().tolist()]
    return [row.arrays[name][offsets[index] : offsets[index + 1]].tolist() for index in range(start, end)]
