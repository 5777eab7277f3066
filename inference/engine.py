"""What a worker's rollouts share for calling models."""

from functools import cached_property
from typing import TYPE_CHECKING

from ..protocol.errors import BadRequest, Forbidden
from ..protocol.job import Job
from ..protocol.messages import Budgets, ModelSpec
from ..protocol.trace import Trace
from .discovery import ENGINES
from .endpoint import ModelEndpoint, endpoints_of, lies_under, parse_url
from .faults import ModelFailure
from .replay import CallLog
from .session import Session
from .settings import InferenceSettings
from .tokens.preloading import Preloader
from .tokens.routes import tokenizer_of
from .tokens.sampler import Sampler
from .transport import Pool

if TYPE_CHECKING:
    from ..system.http import LoopbackServer

TOY = "toy"


class Inference:
    def __init__(
        self, settings: InferenceSettings, pool: Pool | None = None, preloader: Preloader | None = None
    ) -> None:
        self.pool = pool or Pool(settings)
        self.sampler = Sampler(preloader or Preloader())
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
            endpoints = endpoints_of(model)
        except ValueError as error:
            raise BadRequest(str(error)) from None
        for endpoint in endpoints if self._allowed is not None else ():
            if not any(lies_under(endpoint.url, url) for url in self._allowed or ()):
                raise Forbidden(f"{endpoint} is not under any of this daemon's model.allowed_urls. Ask its operator")

    def session(self, job: Job, trace: Trace, budgets: Budgets, log: CallLog | None = None) -> Session:
        return Session(job, trace, budgets, log or CallLog(job), self.pool, self.sampler, self.endpoints)

    async def endpoints(self, model: ModelSpec) -> list[ModelEndpoint]:
        """One for each engine, and none if the client generates."""
        if model.callback:
            return []
        if not model.base_url and model.name == TOY:
            model = ModelSpec(TOY, f"{await self._toy.url()}/v1")
        try:
            return endpoints_of(model)
        except ValueError as error:
            raise ModelFailure(str(error), "model_url") from None

    async def aclose(self) -> None:
        self.sampler.close()
        await self.pool.aclose()
        if toy := vars(self).pop("_toy", None):
            await toy.aclose()

    @cached_property
    def _toy(self) -> "LoopbackServer":
        from .toy import toy_server

        return toy_server()
