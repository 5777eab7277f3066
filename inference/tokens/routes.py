"""How each engine is asked for tokens."""

from collections.abc import Callable
from secrets import token_hex
from typing import Any

from msgspec import Struct

from ...protocol.codec import from_json, to_json
from ...protocol.job import Job
from ...protocol.messages import Generate, ModelSpec
from ...protocol.overflow import ContextOverflow
from ...protocol.tokens import unpack_ids, unpack_logprobs
from ..call import LENGTH_LIMITS, ModelCall, Settings
from ..chat import chat_body, send_chat
from ..completion import Completion, check_finished, is_abort, read_completion
from ..discovery import LLAMA_CPP, NATIVE, SGLANG, SGLANG_NATIVE, VLLM_NATIVE, EngineInfo, ask_quickly
from ..faults import ModelFailure
from ..repairs import check_limit_is_positive
from ..transport import ModelLink
from .arrays import ARRAY_SETTINGS, in_engines_terms
from .id_json import JsonIds
from .replies import RawGeneration, read_chat, read_generation, read_llama_generation, read_sglang_generation
from .rows import WIDTH, Earlier
from .sampling import PLAIN_SAMPLING, biasing, warn_of_bias

_CHAT_ONLY = ("chat_template_kwargs", "reasoning_effort", "tool_choice", "parallel_tool_calls", "top_logprobs")
# The length limit when nothing tells the context window. The engines' own defaults are 16 and 128.
UNKNOWN_ENGINE_MAX_TOKENS = 4096
_KNOWN_ENGINE_MAX_TOKENS = 1 << 17  # If that is too long, the engine's refusal tells its window.
# SGLang's /generate refuses unknown names in `sampling_params`.
_SGLANG_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
_SGLANG_OUTER = ("cache_salt", "extra_key", "priority", "lora_path", "custom_logit_processor", "routed_dp_rank")
_SGLANG_OUTER += ARRAY_SETTINGS
_OPENAI_ONLY = ("logprobs", "return_token_ids", "user", "metadata")


class _Prompt(Struct):
    prompt: str


class _Tokens(Struct):
    tokens: list[int]


def tokenizer_of(model: ModelSpec) -> str | None:
    """The tokenizer, if turns go in as token ids."""
    if model.callback or model.engine in NATIVE or (model.tokens and model.renderer):
        return model.tokenizer or model.name
    return model.tokenizer if model.tokens else None


async def chat_with_ids(
    link: ModelLink, engine: EngineInfo, call: ModelCall, find_earlier: Callable[[ModelCall], Earlier | None]
) -> Completion:
    """The engine renders the prompt, and tells its ids."""
    plain = chat_body(link, engine, call)
    dropped = {
        "seed",
        *biasing(call.extra),
        *ARRAY_SETTINGS,
    }  # An agent's. One seed would make a group's rollouts alike.
    body = {name: value for name, value in plain.items() if name not in dropped}
    body |= PLAIN_SAMPLING | {name: value for name, value in call.sampling.items() if name not in LENGTH_LIMITS}
    body |= {"logprobs": True, "top_logprobs": 0, "return_token_ids": True}  # llama.cpp would list the top 20.
    body["return_weight_versions"] = True
    body = in_engines_terms(body, engine)
    if body.get("return_sampling_mask"):
        body["return_meta_info"] = True  # SGLang's masks come in it.
    try:
        completion, generation = await send_chat(link, body, read_chat)
    except ModelFailure as fault:
        added = body.keys() - plain.keys()
        if fault.code != "model_rejected" or not any(name in str(fault) for name in added):
            raise
        completion = await send_chat(link, plain, read_completion)
        completion.tokens = f"the endpoint refused the request for token ids: {fault}"
        return completion
    warn_of_bias(call.sampling, engine, bool(generation.masks))
    prompt_ids = generation.prompt_ids
    if generation.token_ids is None and engine.routed:
        completion.tokens = "sglang-router gives no token ids on its chat route. Name a tokenizer, to use /generate"
    elif generation.token_ids is None:
        completion.tokens = f"{link.endpoint} gave no sampled token ids. vLLM, SGLang and llama.cpp's server do"
    elif generation.logprobs is None:
        completion.tokens = f"{link.endpoint} gave no logprobs"
    elif not (prompt_ids := prompt_ids or await _llama_prompt_ids(link, body)):
        completion.tokens = f"{link.endpoint} gave no prompt ids. Name a tokenizer, to send them instead"
    else:
        sampled = completion.tokens = generation.checked(prompt_ids)
        # The prompt's ids were not known before the call, so the engine has sent the routing of them all.
        earlier = find_earlier(call) if generation.routing else None
        like, covered = (earlier.arrays, earlier.covered(sampled.prompt_ids)) if earlier else ({}, 0)
        sampled.arrays = generation.arrays(len(prompt_ids), like, covered, call.sampling)
        completion.input_tokens, completion.output_tokens = len(prompt_ids), len(generation.token_ids)
    return completion


async def _llama_prompt_ids(link: ModelLink, body: dict[str, Any]) -> list[int] | None:
    """llama.cpp's chat route leaves them out, but it offers both of the steps by which it makes them."""
    endpoint = link.endpoint
    try:
        prompt = await ask_quickly(
            link, endpoint.native("apply-template"), body, lambda data: from_json(data, _Prompt).prompt
        )
        text = {"model": body["model"], "content": prompt, "add_special": True, "parse_special": True}
        return await ask_quickly(link, endpoint.native("tokenize"), text, lambda data: from_json(data, _Tokens).tokens)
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
    link: ModelLink, engine: EngineInfo, prompt: JsonIds, settings: Settings, covered: int
) -> RawGeneration:
    """A token-in call. The engine may leave out the routing of the first `covered` positions."""
    own = link.salted({**PLAIN_SAMPLING, **in_engines_terms(settings, engine, covered)}, settings)
    generation = await _generate_what_fits(link, engine, prompt, own)
    if generation.token_ids:
        warn_of_bias(settings, engine, bool(generation.masks))
    return generation


async def _generate_what_fits(
    link: ModelLink, engine: EngineInfo, prompt: JsonIds, settings: Settings
) -> RawGeneration:
    """Lowers the length limit until it fits."""
    if engine.kind == LLAMA_CPP:  # It stops at the window's end by itself.
        return await _generate_on_llama(link, engine, prompt, settings)
    send = {VLLM_NATIVE: _generate_on_vllm, SGLANG_NATIVE: _generate_on_sglang}.get(engine.kind or "", _complete)
    limit = _first_limit(engine, prompt.length, settings.get("max_tokens"))
    while True:
        settings["max_tokens"] = limit
        if isinstance(limit, int) and isinstance(settings.get("min_tokens"), int):
            settings["min_tokens"] = min(settings["min_tokens"], limit)
        try:
            return await send(link, engine, prompt, dict(settings))
        except ContextOverflow as overflow:
            check_limit_is_positive(settings, overflow)
            room = overflow.room(prompt.length)
            if not isinstance(limit, int) or limit <= 1 or (room is not None and room < 1):
                raise
            limit = room if room is not None and room < limit else limit // 2
            if limit == room and overflow.window:
                engine.window = prompt.length + limit  # So that later calls fit at once.


def _first_limit(engine: EngineInfo, prompt_length: int, wanted: Any) -> Any:
    if engine.window is None:
        return wanted or (_KNOWN_ENGINE_MAX_TOKENS if engine.kind else UNKNOWN_ENGINE_MAX_TOKENS)
    room = engine.window - prompt_length
    if room < 1:
        raise ContextOverflow(f"the prompt has {prompt_length} tokens, and the context window {engine.window}")
    return min(wanted, room) if isinstance(wanted, int) else wanted or room


async def _complete(link: ModelLink, engine: EngineInfo, prompt: JsonIds, settings: Settings) -> RawGeneration:
    body = {**settings, "model": engine.model, "prompt": prompt.raw, "logprobs": 1, "return_token_ids": True}
    if engine.kind != SGLANG:  # SGLang tells its versions unasked.
        body["return_weight_versions"] = True
    return await link.fetch(
        link.endpoint.api("completions"), body, lambda data: read_generation(prompt.without_echo(data))
    )


async def _generate_on_vllm(link: ModelLink, engine: EngineInfo, prompt: JsonIds, settings: Settings) -> RawGeneration:
    outer = {name: settings.pop(name) for name in ("cache_salt", "priority") if name in settings}
    settings.pop("return_token_ids", None)
    settings = {"skip_special_tokens": False, **settings, "logprobs": 1}
    body = {**outer, "model": engine.model, "token_ids": prompt.raw, "sampling_params": settings}
    return await link.fetch(link.endpoint.native("inference/v1/generate"), body, read_generation)


async def _generate_on_sglang(
    link: ModelLink, engine: EngineInfo, prompt: JsonIds, settings: Settings
) -> RawGeneration:
    body = {name: settings.pop(name) for name in _SGLANG_OUTER if name in settings}
    if "cache_salt" in body:  # sglang-router drops the salt, and passes on this other part of the cache's key.
        body.setdefault("extra_key", body["cache_salt"])
    if engine.adapter:
        body["lora_path"] = engine.adapter
    if schema := _json_schema(settings.pop("response_format", None)):
        settings["json_schema"] = schema
    inner = {_SGLANG_NAMES.get(name, name): value for name, value in settings.items() if name not in _OPENAI_ONLY}
    # Only a router reads the model's name here, and it knows the base model alone.
    base = engine.model.removesuffix(f":{engine.adapter}") if engine.adapter else engine.model
    body |= {"model": base, "input_ids": prompt.raw, "sampling_params": inner, "return_logprob": True}
    return await link.fetch(link.endpoint.native("generate"), body, read_sglang_generation)


def _json_schema(response_format: Any) -> str | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return '{"type": "object"}'
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return to_json(schema).decode()
    raise ModelFailure("SGLang's /generate takes a response_format of json_object or json_schema", "model_rejected")


async def _generate_on_llama(link: ModelLink, engine: EngineInfo, prompt: JsonIds, settings: Settings) -> RawGeneration:
    settings.setdefault("n_predict", settings.pop("max_tokens", -1))
    settings.setdefault("repeat_penalty", settings.pop("repetition_penalty"))
    settings.pop("logprobs", None)
    body = {**settings, "model": engine.model, "prompt": prompt.raw, "n_probs": 1, "return_tokens": True}
    return await link.fetch(link.endpoint.native("completion"), body, read_llama_generation)


async def generate_by_callback(job: Job, prompt_ids: bytes, settings: Settings, covered: int) -> RawGeneration:
    if job.generate is None:
        raise ModelFailure("this request's client cannot generate. Give the model a base_url", "model_callback")
    settings = {name: value for name, value in settings.items() if name != "cache_salt"}  # It knows its own weights.
    reply = await job.generate(Generate(token_hex(16), prompt_ids, settings, covered))
    if reply.error is not None:
        raise ModelFailure(f"the client's generate function failed: {reply.error}", "model_callback")
    if reply.finish_reason == "context_overflow":
        length = len(prompt_ids) // WIDTH
        raise ContextOverflow(f"a prompt of {length} tokens left no room within the trainer's length limits")
    if not is_abort(reply.finish_reason):
        check_finished(reply.finish_reason, len(reply.token_ids) // 4)
    if len(reply.token_ids) % 4 or len(reply.logprobs) % 4:
        raise ModelFailure("the client's ids and logprobs are not arrays of 4-byte values", "model_tokens")
    generation = RawGeneration(None, unpack_ids(reply.token_ids), unpack_logprobs(reply.logprobs), reply.finish_reason)
    generation.pieces = reply.arrays
    if reply.policy_version is not None:
        generation.versions = [(0, generation.count, reply.policy_version)]
    return generation
