"""What a worker's rollouts share for calling models."""

from functools import cached_property
from typing import TYPE_CHECKING

from ..protocol.errors import BadRequest, Forbidden
from ..protocol.job import Job
from ..protocol.messages import Budgets, ModelSpec
from ..protocol.trace import Trace
from .endpoint import Endpoint, endpoint_of
from .faults import ModelFailure
from .session import Session
from .settings import InferenceSettings
from .tokens.routes import ENGINES, tokenizer_of
from .tokens.sampler import Sampler
from .transport import Pool
from .urls import lies_under, parse_url

if TYPE_CHECKING:
    from .toy import Toy

TOY = "toy"


class Inference:
    def __init__(self, settings: InferenceSettings) -> None:
        self.pool = Pool(settings)
        self.sampler = Sampler()
        self._settings = settings
        self._allowed = None if settings.allowed_urls is None else [parse_url(url) for url in settings.allowed_urls]

    def check(self, model: ModelSpec) -> None:
        """Refuse a request's model. An environment's own, such as a judge, is the operator's choice and not checked."""
        if model.engine is not None and model.engine not in ENGINES:
            raise BadRequest(f"unknown engine {model.engine!r}. Use one of {', '.join(ENGINES)}, or leave it out")
        tokenizers = self._settings.allowed_tokenizers
        if tokenizers is not None and (tokenizer := tokenizer_of(model)) and tokenizer not in tokenizers:
            raise Forbidden(f"the tokenizer {tokenizer!r} is not in this daemon's model.allowed_tokenizers")
        if not model.base_url and (model.callback or model.name == TOY):
            return
        try:
            endpoint = endpoint_of(model)
        except ValueError as error:
            raise BadRequest(str(error)) from None
        if self._allowed is not None and not any(lies_under(endpoint.url, url) for url in self._allowed):
            raise Forbidden(f"{endpoint} is not under any of this daemon's model.allowed_urls. Ask its operator")

    def session(self, job: Job, trace: Trace, budgets: Budgets) -> Session:
        return Session(self, job, trace, budgets)

    async def endpoint(self, model: ModelSpec) -> Endpoint:
        if not model.base_url and model.name == TOY:
            return await self._toy.endpoint()
        try:
            return endpoint_of(model)
        except ValueError as error:
            raise ModelFailure(str(error), "model_url") from None

    async def aclose(self) -> None:
        self.sampler.close()
        await self.pool.aclose()
        if toy := vars(self).pop("_toy", None):
            await toy.aclose()

    @cached_property
    def _toy(self) -> "Toy":
        from .toy import Toy

        return Toy()
