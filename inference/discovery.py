"""What an endpoint says of itself: which engine it is, its context window, and its name for a model."""

import asyncio
from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import structlog
from msgspec import Struct
from yarl import URL

from ..protocol.codec import from_json, prepare_from_json
from ..protocol.messages import ModelSpec
from .faults import ModelFailure
from .once import Once
from .transport import NETWORK_FAULTS, ModelLink

T = TypeVar("T")
log = structlog.get_logger()

ENGINES = ("vllm", "vllm-native", "sglang", "sglang-native", "llama.cpp")
VLLM, VLLM_NATIVE, SGLANG, SGLANG_NATIVE, LLAMA_CPP = ENGINES
NATIVE = (VLLM_NATIVE, SGLANG_NATIVE)  # These routes take only token ids.
PROBE_TIMEOUT = 10.0  # Seconds, for a request that samples nothing.

_OWNERS = {"vllm": VLLM, "sglang": SGLANG, "llamacpp": LLAMA_CPP}
_ROUTER_OWNER = "local"  # In sglang-router's list of models.
_PROBE_SECONDS = 60  # An engine may be restarted with another context window.
_ENGINES_KEPT = 1024


@dataclass(slots=True)
class EngineInfo:
    model: str  # The name to send.
    kind: str | None = None
    window: int | None = None  # Lowered when the engine refuses a length that it had advertised.
    adapter: str | None = None  # SGLang's name for the model, if that is a LoRA adapter.
    listed: bool = False  # Whether the endpoint lists the model.
    routed: bool = False  # Whether the endpoint is sglang-router.

    @property
    def is_vllm(self) -> bool:
        return self.kind in (VLLM, VLLM_NATIVE)

    @property
    def is_sglang(self) -> bool:
        return self.kind in (SGLANG, SGLANG_NATIVE)


class _Card(Struct):
    id: str = ""
    owned_by: str | None = None
    parent: str | None = None  # An adapter's base model.
    max_model_len: int | None = None


class _Cards(Struct):
    data: list[_Card] = []


prepare_from_json(_Cards)


class _ModelInfo(Struct):
    model_path: str


class EngineDirectory:
    """A worker's knowledge of its endpoints."""

    def __init__(self) -> None:
        self._probes: Once[EngineInfo] = Once(_ENGINES_KEPT, _PROBE_SECONDS, 0)
        self._last_good: dict[Hashable, EngineInfo] = {}

    async def find(self, link: ModelLink, model: ModelSpec, *, required: bool = False) -> EngineInfo:
        """What the endpoint last said of itself. Only the first probe is waited for, so a later one holds up nothing.

        Unless the answer is `required`, an endpoint that fails to give it is taken for an unknown engine.
        """
        key = link.endpoint, model.name, model.engine, required
        if key in self._last_good:
            self._probes.start(key, lambda: self._probe(key, link, model, required))
            return self._last_good[key]
        try:
            return await self._probes.get(key, lambda: self._probe(key, link, model, required))
        except ModelFailure as fault:
            if required or fault.code != "model_unavailable":
                raise
            return EngineInfo(model.name, model.engine)  # The call will show whether the endpoint is down.

    def close(self) -> None:
        self._probes.cancel()

    async def _probe(self, key: Hashable, link: ModelLink, model: ModelSpec, required: bool) -> EngineInfo:
        known, endpoint = self._last_good.get(key), link.endpoint
        try:
            with closing(ModelLink(link.pool, endpoint, endpoint.headers)) as own:
                info = await probe(own, model)
        except ModelFailure as fault:
            down = fault.outage and not fault.rate_limited and fault.code != "model_timeout"
            if required or fault.code == "model_name" or (down and not known):
                raise
            info = known or EngineInfo(model.name, model.engine)
        # A gateway lists models whose engines are down, so its list is no reason to wait through an outage.
        if info.listed and info.kind and endpoint.name not in link.pool.answered:
            link.pool.note_first_answer(endpoint.name)
        if known and known.adapter and not info.listed:  # The adapter is being replaced. Never fall back to the base.
            info = known
        if not known and (warning := name_warning(info)):
            log.warning("the engine does not list the model", endpoint=endpoint.name, cause=warning)
        self._last_good[key] = info
        if len(self._last_good) > _ENGINES_KEPT:
            del self._last_good[next(iter(self._last_good))]
        return info


async def probe(link: ModelLink, model: ModelSpec) -> EngineInfo:
    cards = await _get(link, link.endpoint.api("models"), lambda body: from_json(body, _Cards).data) or []
    cards.sort(key=lambda card: card.id != model.name)
    owner = cards[0].owned_by if cards else None
    info = EngineInfo(model.name, model.engine or _OWNERS.get(owner or ""))
    info.listed = bool(cards) and cards[0].id == model.name
    if owner == _ROUTER_OWNER and (info.kind is None or info.is_sglang):
        url = link.endpoint.native("get_model_info")
        if await _get(link, url, lambda body: from_json(body, _ModelInfo)):
            info.kind, info.routed = SGLANG_NATIVE, True  # Its /v1/completions refuses token ids.
    # An adapter's card has no window, and SGLang answers to any name: both run on the engine's one base model.
    windows = (card.max_model_len for card in cards if info.kind or card.id == model.name)
    info.window = next(filter(None, windows), None)
    if info.is_sglang:
        _find_adapter(info, cards, link)
    return info


def name_warning(engine: EngineInfo) -> str | None:
    if not engine.is_sglang or engine.listed or engine.adapter:
        return None
    return (
        f"SGLang samples its base model for a name that it does not list, such as {engine.model!r}. "
        f"If that is a LoRA adapter, name it 'BASE:{engine.model}'"
    )


def _find_adapter(info: EngineInfo, cards: list[_Card], link: ModelLink) -> None:
    """SGLang lists an adapter by its own name, but samples the base model unless asked for `base:adapter`."""
    name, adapters = info.model, [card.id for card in cards if card.parent]
    if info.listed:
        if cards[0].parent:
            info.model, info.adapter = f"{cards[0].parent}:{name}", name
    elif ":" in name:
        base = next((card.id for card in cards if name.startswith(f"{card.id}:")), name.partition(":")[0])
        info.adapter = name[len(base) + 1 :].strip() or None
        info.listed = info.adapter in adapters
    elif adapters:
        listed = ", ".join(repr(card.id) for card in cards[:10])
        cause = f"{link.endpoint} has no model or adapter {name!r}, and would sample its base model"
        raise ModelFailure(f"{cause}. Load the adapter, or use one of {listed}", "model_name")


async def _get(link: ModelLink, url: URL, parse: Callable[[bytes], T]) -> T | None:
    """None if the endpoint has no such route, which a gateway need not have."""
    try:
        return await ask_quickly(link, url, None, parse)
    except NETWORK_FAULTS as error:
        raise link.network_fault(error) from None
    except ModelFailure as fault:
        if (fault.retryable and fault.code != "model_reply") or fault.code == "model_key":
            raise
        return None


async def ask_quickly(link: ModelLink, url: URL, body: dict[str, Any] | None, parse: Callable[[bytes], T]) -> T:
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
