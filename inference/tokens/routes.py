"""How each engine is asked for tokens."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from secrets import token_hex
from typing import Any, TypeVar

from msgspec import Struct
from yarl import URL

from ...protocol.codec import from_json
from ...protocol.job import Job
from ...protocol.messages import Generate, ModelSpec
from ...protocol.tokens import pack_ids, unpack_ids, unpack_logprobs
from ..call import LENGTH_LIMITS, ModelCall, Settings
from ..completion import Completion, check_finished, is_abort, read_completion
from ..faults import ContextOverflow, ModelFailure
from ..transport import ModelLink
from .replies import RawGeneration, read_chat, read_generation, read_llama_generation

T = TypeVar("T")

PROBE_TIMEOUT = 10.0  # Seconds, for a request that samples nothing.
VLLM, VLLM_NATIVE, SGLANG, LLAMA_CPP = ENGINES = ("vllm", "vllm-native", "sglang", "llama.cpp")

_OWNERS = {"vllm": VLLM, "sglang": SGLANG, "llamacpp": LLAMA_CPP}
# Engines default to narrowed sampling, or take the model's defaults, and the logprobs would then not be the policy's.
_PLAIN_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_NOT_AN_AGENTS = ("presence_penalty", "frequency_penalty", "seed")  # One seed would make a group's rollouts alike.
_CHAT_ONLY = ("chat_template_kwargs", "reasoning_effort", "tool_choice", "parallel_tool_calls", "top_logprobs")
_FALLBACK_MAX_TOKENS = 4096  # When nothing tells the context window. The engines' own default is 16.
_SGLANG_RESERVE = 64  # With speculative decoding it keeps the window's end for drafts, and does not say how much.


@dataclass(frozen=True, slots=True)
class EngineInfo:
    kind: str | None = None
    window: int | None = None


class _Card(Struct):
    id: str = ""
    owned_by: str | None = None
    max_model_len: int | None = None


class _Cards(Struct):
    data: list[_Card] = []


class _Prompt(Struct):
    prompt: str


class _Tokens(Struct):
    tokens: list[int]


def tokenizer_of(model: ModelSpec) -> str | None:
    """The tokenizer, if turns go in as token ids."""
    if model.callback or model.engine == VLLM_NATIVE or (model.tokens and model.renderer):
        return model.tokenizer or model.name
    return model.tokenizer if model.tokens else None


async def _ask(link: ModelLink, url: URL, body: dict[str, Any] | None, parse: Callable[[bytes], T]) -> T:
    """A request that samples nothing, and so has no reason to take long."""
    limit = asyncio.timeout(PROBE_TIMEOUT)
    try:
        async with limit:
            return await link.fetch(url, body, parse)
    except TimeoutError:
        if not limit.expired():
            raise
    cause = f"{link.endpoint} did not answer {url.path} within {PROBE_TIMEOUT:g} s"
    fault = ModelFailure(cause, "model_timeout", outage=True)
    fault.slow = True
    raise fault


async def probe(link: ModelLink, model: ModelSpec) -> EngineInfo:
    try:
        cards = await _ask(link, link.endpoint.api("models"), None, lambda body: from_json(body, _Cards).data)
    except ModelFailure as fault:
        if fault.retryable or fault.code == "model_key":
            raise
        cards = []  # A gateway need not list its models.
    # An adapter's card has no window, and SGLang answers to any name: both run on the engine's one base model.
    cards.sort(key=lambda card: card.id != model.name)
    kind = model.engine or (_OWNERS.get(cards[0].owned_by or "") if cards else None)
    windows = (card.max_model_len for card in cards if kind or card.id == model.name)
    return EngineInfo(kind, next(filter(None, windows), None))


async def chat_with_ids(link: ModelLink, call: ModelCall) -> Completion:
    """The engine renders the prompt, and tells its ids."""
    url = link.endpoint.chat_url
    plain = link.salted(call.body(), call.sampling)
    body = {name: value for name, value in plain.items() if name not in _NOT_AN_AGENTS}
    body |= _PLAIN_SAMPLING | call.sampling
    body |= {"logprobs": True, "top_logprobs": 0, "return_token_ids": True}  # llama.cpp would list the top 20.
    body["return_weight_versions"] = True
    try:
        completion, generation = await link.fetch(url, body, read_chat)
    except ModelFailure as fault:
        added = body.keys() - plain.keys()
        if fault.code != "model_rejected" or not any(name in str(fault) for name in added):
            raise
        completion = await link.fetch(url, plain, read_completion)
        completion.tokens = f"the endpoint refused the request for token ids: {fault}"
        return completion
    prompt_ids = generation.prompt_ids
    if generation.token_ids is None:
        completion.tokens = f"{link.endpoint} gave no sampled token ids. vLLM, SGLang and llama.cpp's server do"
    elif generation.logprobs is None:
        completion.tokens = f"{link.endpoint} gave no logprobs"
    elif not (prompt_ids := prompt_ids or await _llama_prompt_ids(link, body)):
        completion.tokens = f"{link.endpoint} gave no prompt ids. Name a tokenizer, to send them instead"
    else:
        completion.tokens = generation.checked(prompt_ids)
        completion.input_tokens, completion.output_tokens = len(prompt_ids), len(generation.token_ids)
    return completion


async def _llama_prompt_ids(link: ModelLink, body: dict[str, Any]) -> list[int] | None:
    """llama.cpp's chat route leaves them out, but it offers both of the steps by which it makes them."""
    endpoint = link.endpoint
    try:
        prompt = await _ask(link, endpoint.native("apply-template"), body, lambda data: from_json(data, _Prompt).prompt)
        text = {"model": body["model"], "content": prompt, "add_special": True, "parse_special": True}
        return await _ask(link, endpoint.native("tokenize"), text, lambda data: from_json(data, _Tokens).tokens)
    except ModelFailure as fault:
        if fault.retryable:
            raise
        return None


def token_in_settings(call: ModelCall, stop_ids: list[int]) -> Settings:
    """Of an agent's settings, only where to stop carries over. The others belong to the chat route."""
    merged = call.settings()
    settings = {name: value for name, value in call.sampling.items() if name not in (*_CHAT_ONLY, *LENGTH_LIMITS)}
    if limit := next((merged[name] for name in LENGTH_LIMITS if name in merged), None):
        settings["max_tokens"] = limit
    if stop := merged.get("stop"):
        settings["stop"] = [stop] if isinstance(stop, str) else stop
    settings["stop_token_ids"] = list(dict.fromkeys([*stop_ids, *settings.get("stop_token_ids", ())]))
    return settings


async def generate(
    link: ModelLink, engine: EngineInfo, model: str, prompt_ids: list[int], settings: Settings
) -> RawGeneration:
    endpoint = link.endpoint
    settings = link.salted({**_PLAIN_SAMPLING, **settings}, settings)
    if engine.kind == LLAMA_CPP:
        settings.setdefault("n_predict", settings.pop("max_tokens", -1))
        settings.setdefault("repeat_penalty", settings.pop("repetition_penalty"))
        settings.pop("logprobs", None)
        body = {**settings, "model": model, "prompt": prompt_ids, "n_probs": 1, "return_tokens": True}
        return await link.fetch(endpoint.native("completion"), body, read_llama_generation)
    settings["max_tokens"] = _max_tokens(engine, len(prompt_ids), settings.get("max_tokens"))
    settings["logprobs"] = 1
    if engine.kind == VLLM_NATIVE:
        outer = {name: settings.pop(name) for name in ("cache_salt", "priority") if name in settings}
        settings.pop("return_token_ids", None)
        settings.setdefault("skip_special_tokens", False)
        body = {**outer, "model": model, "token_ids": prompt_ids, "sampling_params": settings}
        return await link.fetch(endpoint.native("inference/v1/generate"), body, read_generation)
    body = {**settings, "model": model, "prompt": prompt_ids, "return_token_ids": True}
    if engine.kind != SGLANG:  # SGLang tells its versions unasked.
        body["return_weight_versions"] = True
    return await link.fetch(endpoint.api("completions"), body, read_generation)


def _max_tokens(engine: EngineInfo, prompt_length: int, wanted: Any) -> Any:
    """Given ids, engines refuse a prompt that fits if `max_tokens` would not."""
    if engine.window is None:
        return wanted or (None if engine.kind in (VLLM, VLLM_NATIVE) else _FALLBACK_MAX_TOKENS)
    room = engine.window - prompt_length
    if room < 1:
        raise ContextOverflow(f"the prompt has {prompt_length} tokens, and the context window {engine.window}")
    if engine.kind == SGLANG:
        room = max(room - _SGLANG_RESERVE, 1)
    return min(wanted, room) if isinstance(wanted, int) else wanted or room


async def generate_by_callback(job: Job, prompt_ids: list[int], settings: Settings) -> RawGeneration:
    if job.generate is None:
        raise ModelFailure("this request's client cannot generate. Give the model a base_url", "model_callback")
    settings = {name: value for name, value in settings.items() if name != "cache_salt"}  # It knows its own weights.
    reply = await job.generate(Generate(token_hex(16), pack_ids(prompt_ids), settings))
    if reply.error is not None:
        raise ModelFailure(f"the client's generate function failed: {reply.error}", "model_callback")
    if reply.finish_reason == "context_overflow":
        raise ContextOverflow(f"the client has no room for a prompt of {len(prompt_ids)} tokens")
    if not is_abort(reply.finish_reason):
        check_finished(reply.finish_reason, len(reply.token_ids) // 4)
    if len(reply.token_ids) % 4 or len(reply.logprobs) % 4:
        raise ModelFailure("the client's ids and logprobs are not arrays of 4-byte values", "model_tokens")
    generation = RawGeneration(None, unpack_ids(reply.token_ids), unpack_logprobs(reply.logprobs), reply.finish_reason)
    if reply.policy_version is not None:
        generation.versions = [(0, generation.count, reply.policy_version)]
    return generation
