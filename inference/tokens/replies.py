"""Engines' replies with token data.

A long answer is megabytes of JSON, nearly all of it unused. These types name only what is read, so msgspec skips the
rest without building it, and `gc=False` keeps one object for each token from waking the collector.
"""

import struct
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from msgspec import Struct

from ...protocol.arrays import ROUTED_EXPERTS, SAMPLING_MASK, Arrays, TokenArray
from ...protocol.codec import DecodeError, from_json
from ...protocol.tokens import VersionSpan, pack_ids, pack_logprobs
from ..call import Settings
from ..completion import Completion, Sampled, TokenCounts, check_finished, completion_of, is_abort, reported_versions
from ..faults import ModelFailure
from .arrays import aligned, check_asked_for, read_masks, read_routing
from .rows import WIDTH

_NO_LOGPROB = -9999.0  # What vLLM sends in place of NaN and infinity.
_LLAMA_HINT = ". llama.cpp gives no logprob for a token that is part of a stop string, or that ends inside a character"


class _Entry(Struct, gc=False):
    logprob: float | None = None
    id: int | None = None  # llama.cpp


class _Logprobs(Struct):
    content: list[_Entry] | None = None  # Chat routes, and vLLM's native one.
    token_logprobs: list[float | None] | None = None  # /completions


class _SGLangArrays(Struct, kw_only=True):
    routed_experts: Any = None
    output_token_sampling_mask: list[Any] | None = None
    output_token_sampling_logprobs: list[Any] | None = None


class _TokenChoice(Struct):
    message: dict[str, Any] | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None
    response_token_ids: list[int] | None = None  # SGLang's chat route
    prompt_token_ids: list[int] | None = None
    weight_versions: Any = None  # vLLM
    routed_experts: Any = None  # vLLM
    sampling_mask: list[Any] | None = None  # vLLM's native route
    meta_info: _SGLangArrays | None = None  # SGLang's chat route, with `return_meta_info`


class _TokenReply(Struct):
    choices: list[_TokenChoice]
    usage: TokenCounts | None = None
    prompt_token_ids: list[int] | None = None  # vLLM's chat route
    metadata: Any = None  # SGLang
    sglext: _SGLangArrays | None = None


class _LlamaReply(Struct):
    tokens: list[int]
    completion_probabilities: list[_Entry] = []
    stop_type: str | None = None
    tokens_evaluated: int | None = None
    tokens_predicted: int | None = None


class _SGLangFinish(Struct):
    type: str


class _SGLangMeta(_SGLangArrays):
    finish_reason: _SGLangFinish
    output_token_logprobs: list[tuple[float | None, int, Any]] | None = None  # With each token's id and text.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    weight_version: Any = None
    weight_versions: Any = None


class _SGLangReply(Struct):
    meta_info: _SGLangMeta
    output_ids: list[int] | None = None


@dataclass(slots=True)
class RawGeneration:
    """What an engine said of a call's tokens, before any check."""

    prompt_ids: list[int] | None
    token_ids: list[int] | None
    logprobs: list[Any] | None
    finish_reason: str | None
    usage: TokenCounts | None = None
    hint: str = ""  # Why this engine's counts may disagree.
    versions: list[VersionSpan] = field(default_factory=list)  # As the engine reported them.
    routing: Any = None  # In the engine's own form.
    masks: list[Any] | None = None
    pieces: dict[str, TokenArray] = field(default_factory=dict)  # A generate function's arrays.

    @property
    def count(self) -> int:
        """How many tokens were sampled."""
        return len(self.token_ids or ()) or (self.usage and self.usage.completion_tokens) or 0

    def checked(self, prompt_ids: bytes | list[int]) -> Sampled:
        """Raises unless every count agrees. Padding or cutting would train on tokens that were never sampled."""
        ids, logprobs, usage = self.token_ids, self.logprobs or [], self.usage or TokenCounts()
        if ids is None:
            raise _wrong("no token ids. Token-in needs vLLM, SGLang or llama.cpp; without a tokenizer, chat is used")
        if len(logprobs) != len(ids):
            raise _wrong(f"{len(ids)} token ids but {len(logprobs)} logprobs{self.hint}")
        if usage.completion_tokens not in (None, len(ids)):
            raise _wrong(
                f"{len(ids)} token ids and logprobs, but its usage counts {usage.completion_tokens}{self.hint}"
            )
        try:
            prompt = prompt_ids if isinstance(prompt_ids, bytes) else pack_ids(prompt_ids)
            if usage.prompt_tokens not in (None, length := len(prompt) // WIDTH):
                raise _wrong(f"a usage of {usage.prompt_tokens} prompt tokens for {length} prompt ids")
            if (
                self.prompt_ids is not None
                and self.prompt_ids is not prompt_ids
                and pack_ids(self.prompt_ids) != prompt
            ):
                raise _wrong("other prompt ids than it was sent")
            packed = pack_logprobs(logprobs)
            # Searching the bytes is far quicker than the list, but can match across two values.
            missing = pack_logprobs([_NO_LOGPROB]) in packed and _NO_LOGPROB in logprobs
            if isfinite(sum(logprobs)) and not missing:
                return Sampled(prompt, pack_ids(ids), packed)
        except (TypeError, OverflowError, struct.error):
            pass
        raise _wrong("a logprob that is missing, infinite or -9999, or a token id out of range")

    def arrays(self, prompt: int, earlier: Arrays, covered: int, settings: Settings) -> Arrays:
        """Its checked arrays, from position `covered` on. `earlier` has those before that, and `prompt` is a length."""
        if not self.token_ids:
            return {}
        pieces, sampled = dict(self.pieces), len(self.token_ids)
        if self.routing:
            like = earlier[ROUTED_EXPERTS][0] if ROUTED_EXPERTS in earlier else None
            pieces[ROUTED_EXPERTS] = read_routing(self.routing, prompt + sampled - 1, covered, like)
        if self.masks:
            pieces[SAMPLING_MASK] = read_masks(self.masks, prompt)
        check_asked_for(pieces, settings)
        return aligned(pieces, prompt, sampled, covered) if pieces else {}


def read_chat(body: bytes) -> tuple[Completion, RawGeneration]:
    choice, generation = _read(body)
    if choice.message is None:
        raise DecodeError("it has no message")
    check_finished(choice.finish_reason, generation.count)
    completion = completion_of(choice.message, choice.finish_reason, generation.usage)
    completion.versions = generation.versions
    return completion, generation


def read_generation(body: bytes) -> RawGeneration:
    """An aborted generation is no fault here, as a call can go on from its tokens."""
    generation = _read(body)[1]
    if not is_abort(generation.finish_reason):
        check_finished(generation.finish_reason, generation.count)
    return generation


def read_sglang_generation(body: bytes) -> RawGeneration:
    reply = from_json(body, _SGLangReply)
    meta, entries = reply.meta_info, reply.meta_info.output_token_logprobs or []
    # The ids beside the logprobs come first: in older releases, `output_ids` opens with the end of the prompt.
    ids = [entry[1] for entry in entries] or reply.output_ids
    usage = TokenCounts(meta.prompt_tokens, meta.completion_tokens)
    generation = RawGeneration(None, ids, [entry[0] for entry in entries], meta.finish_reason.type, usage)
    labels = {"weight_version": meta.weight_version}
    generation.versions = reported_versions(meta.weight_versions, labels, generation.count)
    _take_sglang_arrays(generation, meta)
    return generation


def read_llama_generation(body: bytes) -> RawGeneration:
    reply = from_json(body, _LlamaReply)
    logprobs = [entry.logprob for entry in reply.completion_probabilities]
    finish_reason = "length" if reply.stop_type == "limit" else "stop"
    usage = TokenCounts(reply.tokens_evaluated, reply.tokens_predicted)
    return RawGeneration(None, reply.tokens, logprobs, finish_reason, usage, _LLAMA_HINT)


def _read(body: bytes) -> tuple[_TokenChoice, RawGeneration]:
    reply = from_json(body, _TokenReply)
    if not reply.choices:
        raise DecodeError("it has no choices")
    choice = reply.choices[0]
    ids = choice.response_token_ids if choice.token_ids is None else choice.token_ids
    logprobs = choice.logprobs.token_logprobs if choice.logprobs else None
    hint = ""
    if choice.logprobs and (entries := choice.logprobs.content) is not None:
        logprobs = [entry.logprob for entry in entries]
        if ids is None and entries and entries[0].id is not None:
            ids = [-1 if entry.id is None else entry.id for entry in entries]
            hint = _LLAMA_HINT
    prompt_ids = reply.prompt_token_ids or choice.prompt_token_ids
    generation = RawGeneration(prompt_ids, ids, logprobs, choice.finish_reason, reply.usage, hint)
    generation.versions = reported_versions(choice.weight_versions, reply.metadata, generation.count)
    generation.routing, generation.masks = choice.routed_experts, choice.sampling_mask
    if sent := choice.meta_info or reply.sglext:
        _take_sglang_arrays(generation, sent)
    return choice, generation


def _take_sglang_arrays(generation: RawGeneration, sent: _SGLangArrays) -> None:
    generation.routing, generation.masks = sent.routed_experts, sent.output_token_sampling_mask
    if generation.masks and sent.output_token_sampling_logprobs:
        # Normalised over the mask, as vLLM's are. A trainer that applies the mask must divide by these.
        generation.logprobs = sent.output_token_sampling_logprobs


def _wrong(what: str) -> ModelFailure:
    return ModelFailure(f"the engine gave {what}", "model_tokens")
