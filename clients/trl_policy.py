# pyright: reportMissingImports=false
"""Generation by callback from a TRL trainer's own model."""

import bisect
from typing import Any

from ..protocol.errors import SetupError, missing_extra

try:
    import torch
    from trl.distributed import DistributedBackend
    from trl.models import unwrap_model_for_generation
except ImportError as error:
    raise missing_extra("Sampling from a TRL trainer's model", "trl") from error

Result = tuple[list[int], list[float], str]
# Off, whatever the model's files say.
_NARROWING = {"top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}


class TrainerPolicy:
    def __init__(self, trainer: Any, tokenizer: Any) -> None:
        backend = DistributedBackend(trainer.accelerator)
        if backend.is_fsdp or backend.is_zero3:
            # Sharded weights need all processes to generate in step, and rollouts' calls come when they like.
            raise SetupError("a model sharded by FSDP or ZeRO-3 cannot generate by callback. Give Rollouts a `model`")
        self._trainer, self._tokenizer = trainer, tokenizer
        self.error: Exception | None = None

    async def generate(self, prompts: list[list[int]], sampling: dict[str, Any]) -> list[Result]:
        """Blocks the loop on purpose. On the trainer's thread it has the right device, and cannot outlast the step."""
        trainer = self._trainer
        try:
            with (
                unwrap_model_for_generation(
                    trainer.model_wrapped,
                    trainer.accelerator,
                    gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
                ) as model,
                torch.no_grad(),
            ):
                return self._within_window(model, prompts, sampling)
        except Exception as error:
            self.error = self.error or error
            raise

    def _within_window(self, model: Any, prompts: list[list[int]], sampling: dict[str, Any]) -> list[Result]:
        window = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**20
        # A prompt near the window's end runs apart, or it would cut the others' replies short.
        by_limit: dict[int, list[int]] = {}
        for index, prompt in enumerate(prompts):
            by_limit.setdefault(min(sampling.get("max_tokens", window), window - len(prompt)), []).append(index)
        results: dict[int, Result] = {}
        for limit, indexes in by_limit.items():
            if limit > 0:
                sampled = self._sample(model, [prompts[index] for index in indexes], sampling, limit)
                results.update(zip(indexes, sampled, strict=True))
        return [results.get(index, ([], [], "context_overflow")) for index in range(len(prompts))]

    def _sample(self, model: Any, prompts: list[list[int]], sampling: dict[str, Any], limit: int) -> list[Result]:
        stop_ids, stop = sampling["stop_token_ids"], sampling.get("stop")
        width, device = max(map(len, prompts)), self._trainer.accelerator.device
        temperature = sampling.get("temperature", 1.0)
        settings: dict[str, Any] = {name: sampling.get(name, off) for name, off in _NARROWING.items()}
        settings |= {"temperature": temperature or 1.0, "top_k": max(settings["top_k"], 0)}
        settings |= self._trainer.args.generation_kwargs or {}
        settings |= {"max_new_tokens": limit, "eos_token_id": stop_ids, "pad_token_id": stop_ids[0]}
        if stop:
            settings |= {"stop_strings": stop, "tokenizer": self._tokenizer}
        recorder = _LogprobRecorder(settings["temperature"])
        output = model.generate(
            input_ids=torch.tensor([[stop_ids[0]] * (width - len(ids)) + ids for ids in prompts], device=device),
            attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device),
            logits_processor=[recorder],
            **{"do_sample": temperature > 0, "use_cache": True, **settings},
        )
        results = []
        for ids, logprobs in zip(output[:, width:].tolist(), recorder.finish(output), strict=True):
            end = self._end(ids, stop_ids, stop or [])
            results.append((ids[:end], logprobs[: end or len(ids)], "length" if end is None else "stop"))
        return results

    def _end(self, ids: list[int], stop_ids: list[int], stop: list[str]) -> int | None:
        """Where a reply stopped by itself. Padding follows."""

        def has_stopped(end: int) -> bool:
            text = self._tokenizer.decode(ids[:end]) if stop else ""
            return not set(stop_ids).isdisjoint(ids[:end]) or any(each in text for each in stop)

        end = bisect.bisect_left(range(len(ids) + 1), True, lo=1, key=has_stopped)
        return end if end <= len(ids) else None


class _LogprobRecorder:
    """Logprobs after temperature, as TRL takes them. `output_scores` would keep the whole vocabulary for each token."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._last: Any = None
        self._chosen: list[Any] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._note_choice(input_ids)
        self._last = (scores.float() / self._temperature).log_softmax(-1)
        return scores

    def finish(self, output: Any) -> list[list[float]]:
        self._note_choice(output)
        return torch.cat(self._chosen, dim=1).tolist()

    def _note_choice(self, ids: Any) -> None:
        if self._last is not None:
            self._chosen.append(self._last.gather(1, ids[:, -1:]))
