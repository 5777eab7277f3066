# pyright: reportMissingImports=false
"""Plug-in functions for slime: the daemon runs the rollout, and slime's engines generate. See docs/trainers.md."""

import asyncio
import copy
import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from ..protocol.arrays import COUNTS, ROUTED_EXPERTS, SAMPLING_MASK
from ..protocol.errors import SetupError
from ..protocol.frames import DEFAULT_ADDRESS
from ..protocol.overflow import is_overflow
from ..protocol.trace import Trace
from .asynchronous import AsyncClient
from .model import Model
from .options import task_in
from .training import (
    FailureStreak,
    SharedGroups,
    TrainingRow,
    metrics_of,
    rows_of_all_chats,
    why_no_rows,
)

try:
    import httpx
    import torch
    from slime.rollout import sglang_rollout
    from slime.rollout.filter_hub.base_types import DynamicFilterOutput
    from slime.utils.types import Sample
except ImportError as error:
    raise SetupError("these functions run inside slime. Install rolloutd where slime is installed") from error

__all__ = ["generate", "has_signal", "post_process_rewards"]

_SETTINGS = ("address", "key", "tokenizer", "renderer", "options")
_POLL_SECONDS = 0.25  # slime has a flag, and no event, for the end of a batch.
_CENTRED = ("grpo", "gspo", "cispo", "reinforce_plus_plus_baseline")  # Advantage estimators.
_SCALED = ("grpo", "gspo", "cispo")


class _Daemon:
    """What the rollouts of one process share."""

    def __init__(self, address: str, key: str | None) -> None:
        self.client = AsyncClient(address, key=key)
        self.groups = SharedGroups()
        self.failures = FailureStreak()


_daemon = functools.cache(_Daemon)


class _SlimeEngine:
    """Generates for one request, each turn by slime's own function."""

    def __init__(self, args: Any, sampling_params: dict[str, Any], session_id: str | None) -> None:
        self._args, self._params, self._session_id = args, sampling_params, session_id
        self.versions: list[str] = []

    async def generate(self, prompts: list[list[int]], sampling: dict[str, Any]) -> list[tuple[Any, ...]]:
        return await asyncio.gather(*(self._generate(prompt, sampling) for prompt in prompts))

    async def _generate(self, prompt: list[int], sampling: dict[str, Any]) -> tuple[Any, ...]:
        if _is_aborted(self._args):
            return [], [], "abort"
        limit = min(sampling["max_tokens"], (self._args.rollout_max_context_len or math.inf) - len(prompt))
        if limit < 1:
            return [], [], "context_overflow"
        params = {**self._params, "max_new_tokens": limit, "stop": sampling.get("stop")}
        params["stop_token_ids"] = sampling["stop_token_ids"]
        try:
            turn = await sglang_rollout.generate(
                self._args, Sample(tokens=[*prompt], session_id=self._session_id), params
            )
        except httpx.HTTPStatusError as error:
            if is_overflow(error.response.text):
                return [], [], "context_overflow"
            raise
        self.versions += turn.weight_versions
        arrays = {ROUTED_EXPERTS: turn.rollout_routed_experts}
        if (offsets := turn.rollout_top_p_token_offsets) is not None:
            arrays |= {SAMPLING_MASK: turn.rollout_top_p_token_ids, SAMPLING_MASK + COUNTS: offsets.diff()}
        reason = {Sample.Status.TRUNCATED: "length", Sample.Status.ABORTED: "abort"}.get(turn.status, "stop")
        return turn.tokens[len(prompt) :], turn.rollout_log_probs or [], reason, arrays


async def generate(args: Any, sample: Any, sampling_params: dict[str, Any], evaluation: bool = False) -> Any:
    """For --custom-generate-function-path. A member of a group gives a list of samples, one for each sequence."""
    settings = _settings(args, in_training=not evaluation and sample.group_index is not None)
    daemon = _daemon(settings.get("address", DEFAULT_ADDRESS), settings.get("key"))
    engine = _SlimeEngine(args, sampling_params, sample.session_id)
    run = asyncio.create_task(_play(args, settings, daemon, engine, sample, sampling_params))
    try:
        while not (await asyncio.wait([run], timeout=_POLL_SECONDS))[0] and not _is_aborted(args):
            pass
    finally:
        run.cancel()
    if not run.done() or run.cancelled():
        sample.status = Sample.Status.ABORTED
        return sample
    trace = run.result()
    rows = rows_of_all_chats(trace)
    daemon.failures.count(trace, not rows, args.rollout_batch_size * args.n_samples_per_prompt)
    samples = [_sample(sample, trace, row, engine.versions) for row in rows] or [_failed(args, sample, trace)]
    if evaluation:  # slime averages over samples, so a rollout must be one.
        samples[-1].reward = trace.reward if rows else math.nan
        return samples[-1]
    # slime cannot flatten a batch in which only some members are lists.
    return samples[0] if sample.group_index is None and len(samples) == 1 else samples


def post_process_rewards(args: Any, samples: list[Any]) -> tuple[list[float], list[float]]:
    """For --custom-reward-post-process-path: rewards to log, and advantages within each group and chat."""
    seats = _rewards_by_seat(samples)
    estimator = args.advantage_estimator if getattr(args, "rewards_normalization", False) else None
    scored = [sample.reward for sample in samples if not _has_failed(sample)]
    # A failed rollout is logged with the others' mean, which leaves the mean as it is.
    rewards = [statistics.fmean(scored or [0]) if _has_failed(sample) else sample.reward for sample in samples]

    def advantage(sample: Any) -> float:
        if _has_failed(sample):
            return 0.0
        if estimator not in _CENTRED:
            return sample.reward
        peers = list(seats[_seat(sample)].values())
        scaled = estimator in _SCALED and args.grpo_std_normalization and len(peers) > 1
        return (sample.reward - statistics.fmean(peers)) / (statistics.stdev(peers) + 1e-6 if scaled else 1)

    return rewards, list(map(advantage, samples))


def has_signal(args: Any, samples: list[Any], **kwargs: Any) -> Any:
    """For --dynamic-sampling-filter-path: keeps a group in which some chat's rewards differ."""
    seats = _rewards_by_seat([row for member in samples for row in (member if isinstance(member, list) else [member])])
    keep = any(max(rewards.values()) - min(rewards.values()) > 1e-6 for rewards in seats.values())
    return DynamicFilterOutput(keep=keep, reason=None if keep else "no_signal" if seats else "failed")


def _rewards_by_seat(samples: list[Any]) -> dict[Hashable, dict[int, float]]:
    """By group and chat, then by rollout, so that a rollout with several sequences counts once."""
    seats = defaultdict[Hashable, dict[int, float]](dict)
    for sample in samples:
        if not _has_failed(sample):
            seats[_seat(sample)][sample.index] = sample.reward
    return seats


def _seat(sample: Any) -> Hashable:
    return sample.group_index, sample.metadata.get("rolloutd", {}).get("chat")


def _has_failed(sample: Any) -> bool:
    return sample.status in (Sample.Status.FAILED, Sample.Status.ABORTED)


def _is_aborted(args: Any) -> bool:
    return sglang_rollout.GenerateState(args).aborted


def _settings(args: Any, in_training: bool) -> dict[str, Any]:
    settings = getattr(args, "rolloutd", None) or {}
    if unknown := settings.keys() - set(_SETTINGS):
        raise SetupError(
            f"`rolloutd` in --custom-config-path has no setting {min(unknown)!r}. Use {', '.join(_SETTINGS)}"
        )
    if in_training and not args.custom_reward_post_process_path:
        flag = f"--custom-reward-post-process-path {__name__}.post_process_rewards"
        raise SetupError(f"slime's own baseline would count failed rollouts, and mix up groups. Add {flag}")
    for name in ("partial_rollout", "group_rm", "reward_key"):
        if getattr(args, name, None):
            raise SetupError(f"rolloutd's rollouts cannot be used with --{name.replace('_', '-')}. Leave it out")
    return settings


async def _play(
    args: Any, settings: dict[str, Any], daemon: _Daemon, engine: _SlimeEngine, sample: Any, params: dict[str, Any]
) -> Trace:
    if (task := task_in(sample.metadata.get("task"))) is None:
        raise SetupError('each row of the dataset needs "metadata": {"task": ...}, with a task\'s index or its fields')
    client, options = daemon.client, dict(settings.get("options") or {})
    sampling = {"max_tokens": params["max_new_tokens"], "stop": params.get("stop")}
    sampling["stop_token_ids"] = params.get("stop_token_ids")
    sampling["chat_template_kwargs"] = args.apply_chat_template_kwargs or None
    sampling["return_routed_experts"] = args.use_rollout_routing_replay or None
    options["sampling"] = sampling | (options.get("sampling") or {})
    model = Model(
        settings.get("tokenizer", args.hf_checkpoint), renderer=settings.get("renderer"), generate=engine.generate
    )
    if sample.group_index is None or not (await client.info(options.get("env"))).requires_group_scoring:
        return await client.run_rollout(task, model=model, **options)
    params.pop("sampling_seed", None)  # The first member's engine samples for them all.
    n = args.n_samples_per_prompt
    return await daemon.groups.member(sample.group_index, n, lambda: client.run_group(task, n, model=model, **options))


def _sample(prompt: Any, trace: Trace, row: TrainingRow, versions: list[str]) -> Any:
    sample = copy.copy(prompt)
    sample.rollout_id = prompt.index
    sample.tokens, sample.response_length = row.prompt_ids + row.response_ids, len(row.response_ids)
    sample.loss_mask, sample.rollout_log_probs = row.mask, row.logprobs
    sample.response, sample.reward, sample.weight_versions = trace.completion, row.reward, versions.copy()
    sample.status = Sample.Status.TRUNCATED if trace.truncated else Sample.Status.COMPLETED
    sample.non_generation_time = max(trace.timings.total - trace.timings.model, 0)
    sample.metadata = prompt.metadata | {"rolloutd": {"id": trace.id, "chat": row.chat, **metrics_of(trace)}}
    if ROUTED_EXPERTS in row.arrays:  # slime wants none for the last token.
        sample.rollout_routed_experts = torch.tensor(row.arrays[ROUTED_EXPERTS][:-1])
    if SAMPLING_MASK in row.arrays:
        counts = row.arrays[SAMPLING_MASK + COUNTS][len(row.prompt_ids) :]
        sample.rollout_top_p_token_ids = torch.tensor(row.arrays[SAMPLING_MASK], dtype=torch.int32)
        sample.rollout_top_p_token_offsets = torch.tensor([0, *counts.cumsum().tolist()], dtype=torch.int32)
    return sample


def _failed(args: Any, prompt: Any, trace: Trace) -> Any:
    """slime takes no empty sample, and would score one without a reward itself. So this is one masked token."""
    sample = _sample(prompt, trace, TrainingRow([0], [0], [0], [0.0], reward=0.0), [])
    sample.status, sample.remove_sample = Sample.Status.FAILED, True
    sample.metadata["rolloutd"]["error"] = why_no_rows(trace)
    if args.use_rollout_routing_replay:
        sample.rollout_routed_experts = torch.arange(args.moe_router_topk, dtype=torch.int32).repeat(
            1, args.num_layers, 1
        )
    if args.rollout_top_p != 1:
        sample.rollout_top_p_token_ids = torch.zeros(0, dtype=torch.int32)
        sample.rollout_top_p_token_offsets = torch.zeros(2, dtype=torch.int32)
    return sample
