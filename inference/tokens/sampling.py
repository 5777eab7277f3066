"""Sampling settings under which an engine's logprobs are those of the policy, and warnings about the others."""

from functools import lru_cache

import structlog

from ..call import Settings
from ..discovery import EngineInfo

log = structlog.get_logger()

# Engines default to narrowed sampling, or take the model's defaults, and the logprobs would then not be the policy's.
PLAIN_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_MASKED = ("top_p", "top_k", "min_p")
_NEUTRAL = {
    **{name: (value,) for name, value in PLAIN_SAMPLING.items() if name != "temperature"},
    "top_k": (-1, 0),
    "typical_p": (1,),
    "repeat_penalty": (1,),
    "min_tokens": (0,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "logit_bias": ({},),
    **dict.fromkeys(("structured_outputs", "json_schema", "regex", "ebnf", "grammar", "structural_tag"), ()),
    **dict.fromkeys(("bad_words", "allowed_token_ids"), ([],)),
}


def biasing(settings: Settings) -> list[str]:
    """The names of the settings that make the engine sample from another distribution than the model's."""
    return [name for name, value in settings.items() if name in _NEUTRAL and value not in _NEUTRAL[name]]


def bias_warnings(settings: Settings, engine: EngineInfo, masked: bool = False) -> list[str]:
    """`masked` is whether the engine sends sampling masks, with which a trainer corrects for a narrowed choice."""
    warnings = []
    masked = masked or bool(settings.get("return_sampling_mask"))
    if names := [name for name in biasing(settings) if not (masked and name in _MASKED)]:
        warnings.append(
            f"with {' and '.join(names)}, tokens are not drawn from the model's own distribution, which biases a "
            "trainer's gradients and importance ratios. Remove that from sampling, unless the trainer corrects for it"
        )
    if (temperature := settings.get("temperature", 1)) == 0:
        warnings.append("with temperature 0, the members of a group are all alike. Train with temperature 1")
    elif temperature != 1 and not engine.is_sglang and not masked:  # vLLM gives masks only with processed logprobs.
        fix = ", or start vLLM with --logprobs-mode processed_logprobs" if engine.is_vllm else ""
        warnings.append(f"this engine may take its logprobs before the temperature is applied. Use temperature 1{fix}")
    return warnings


def warn_of_bias(settings: Settings, engine: EngineInfo, masked: bool) -> None:
    for warning in bias_warnings(settings, engine, masked):
        _log_once(warning)


@lru_cache(maxsize=64)
def _log_once(warning: str) -> None:
    log.warning("the sampling settings bias training", cause=warning)
