"""The model that a request's rollouts call."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from ..protocol.messages import ModelSpec

# For each prompt: (token_ids, logprobs), which a finish reason and then a dict of arrays may follow.
Generations = Sequence[Sequence[Any]]
GenerateFunction = Callable[[list[list[int]], dict[str, Any]], Generations | Awaitable[Generations]]


@dataclass(frozen=True)
class Model:
    """An OpenAI-compatible endpoint, or with `generate` the trainer's own model. See docs/tokens.md."""

    name: str
    base_url: str | Sequence[str] | None = None  # Or one for each engine.
    api_key: str | None = field(default=None, repr=False)
    _: KW_ONLY
    headers: dict[str, str] | None = field(default=None, repr=False)
    tokens: bool = False
    tokenizer: str | None = None
    renderer: dict[str, Any] | str | None = None
    engine: str | None = None
    generate: GenerateFunction | None = None
    concurrency: int | None = None  # Calls in flight at each endpoint, from all workers.
    rate: float | None = None  # Calls a second, likewise.

    @cached_property
    def _spec(self) -> ModelSpec:
        callback = self.generate is not None
        return ModelSpec(
            self.name,
            self.base_url if isinstance(self.base_url, str | None) else list(self.base_url),
            self.api_key,
            self.headers or {},
            self.tokens or callback,
            self.tokenizer,
            self.renderer,
            self.engine,
            callback,
            self.concurrency,
            self.rate,
        )
