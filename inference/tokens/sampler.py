"""A token-exact call, from messages to a message with its ids."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from ...protocol.codec import to_json
from ...protocol.job import Job
from ...protocol.overflow import ContextOverflow
from ...protocol.tokens import pack_ids
from ..call import ModelCall, Settings
from ..completion import ABORT, Completion, Unfinished, completion_of, is_abort, label_tokens
from ..discovery import EngineDirectory
from ..faults import ModelFailure
from ..once import Once
from ..transport import ModelLink
from ..tries import Tries
from . import routes
from .continuation import PartialTurn, can_continue
from .id_json import IdEncoder
from .preloading import Preloader
from .prompts import WindowCheck
from .replies import RawGeneration
from .rows import WIDTH, Earlier
from .template import ChatTemplate

T = TypeVar("T")

_FAULT_SECONDS = 5  # So that a misspelt tokenizer is not looked up for every rollout.


class Progress(Protocol):
    """Where a call reports the tokens that it has before its answer is whole."""

    partial: Completion | None  # What it has so far, perhaps from an earlier attempt.

    def keep(self, partial: Completion) -> None: ...

    def drop_partial(self) -> None: ...

    def discard(self, tokens: int) -> None: ...


@dataclass(slots=True)
class PromptCache:
    """What one conversation's prompts have in common."""

    check: WindowCheck = field(default_factory=WindowCheck)
    encoder: IdEncoder = field(default_factory=IdEncoder)


class Sampler:
    """Holds a worker's tokenizers, and what it has learnt of its engines."""

    def __init__(self, preloader: Preloader) -> None:
        self._preloader = preloader
        self._templates: Once[ChatTemplate] = Once(8, float("inf"), _FAULT_SECONDS)
        self.engines = EngineDirectory()
        # Off the loop, since a long prompt takes a while. One thread, since a tokenizer cannot be shared by several.
        self._thread = ThreadPoolExecutor(1, "tokenizer")

    async def sample(
        self, call: ModelCall, tries: Tries, job: Job, earlier: Earlier | None, cache: PromptCache, progress: Progress
    ) -> Completion:
        """A token-in call. If the engine aborts it, it goes on from its tokens wherever that is exact."""
        model, tokenizer = call.model, routes.tokenizer_of(call.model)
        assert tokenizer is not None
        key = to_json([tokenizer, model.renderer, call.sampling.get("chat_template_kwargs")])
        template = await self._templates.get(key, lambda: asyncio.to_thread(self._preloader.get, key))
        prompt_ids = await self._run(template.prompt, call.messages, call.tools, earlier, cache.check)
        turn = PartialTurn(prompt_ids, earlier if call.trained else None)
        if progress.partial and not turn.restore(progress.partial):
            progress.drop_partial()
        settings = routes.token_in_settings(call, template.stop_ids)
        finish_reason = await self._finish_turn(turn, call, settings, tries, job, cache.encoder, progress)
        stops = settings.get("stop")
        if turn.parts > 1 and stops:
            sampled = len(turn.ids)
            finish_reason = "stop" if await self._run(turn.cut_at_stop, stops, template.decode) else finish_reason
            progress.discard(sampled - len(turn.ids))
        message = await self._run(template.parse, turn.prompt_ids, turn.ids, call.tools, stops or ())
        finish_reason = finish_reason or ("stop" if turn.ids and turn.ids[-1] in template.stop_ids else "length")
        if finish_reason == "stop" and message.get("tool_calls"):
            finish_reason = "tool_calls"
        return turn.fill(completion_of(message, finish_reason, None))

    async def _finish_turn(
        self,
        turn: PartialTurn,
        call: ModelCall,
        settings: Settings,
        tries: Tries,
        job: Job,
        encoder: IdEncoder,
        progress: Progress,
    ) -> str | None:
        """Sample until the turn has ended, and give its finish reason."""
        model = call.model
        while True:
            prompt_ids, rest = turn.next_call(settings)
            if turn.ids and turn.ids[-1] in settings["stop_token_ids"] and not settings.get("ignore_eos"):
                return "stop"
            if turn.ids and rest.get("max_tokens") == 0:
                return "length"
            try:
                async with tries as link:
                    if model.callback:
                        generation, exact = await routes.generate_by_callback(job, prompt_ids, rest, turn.covered), True
                    else:
                        engine = await self.engines.find(link, model, required=True)
                        tries.check_current()
                        generation = await routes.generate(link, engine, encoder.encode(prompt_ids), rest, turn.covered)
                        exact = engine.is_vllm
                    if is_abort(generation.finish_reason):
                        raise _keep_aborted(turn, generation, call, link, can_continue(rest, exact), progress)
                    _add(turn, generation, call, link)
                    return generation.finish_reason
            except ContextOverflow:
                if not turn.ids:
                    raise
                return "length"  # The turn's own tokens have filled the window.

    def close(self) -> None:
        self._templates.cancel()
        self.engines.close()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _run(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)


def _add(turn: PartialTurn, generation: RawGeneration, call: ModelCall, link: ModelLink) -> None:
    prompt_ids = turn.prompt_ids + pack_ids(turn.ids)
    logprobs, ids = generation.checked(prompt_ids).logprobs, generation.token_ids or []
    arrays = generation.arrays(len(prompt_ids) // WIDTH, turn.like, turn.covered, call.sampling) if call.trained else {}
    turn.add(ids, logprobs, label_tokens(generation.versions, link.version, len(ids)), arrays)


def _keep_aborted(
    turn: PartialTurn, generation: RawGeneration, call: ModelCall, link: ModelLink, exact: bool, to: Progress
) -> Unfinished:
    """Keep an aborted call's tokens if the turn can go on from them. Gives the fault that ends the try."""
    fault = Unfinished(ABORT, generation.count)
    if exact and generation.token_ids:
        with suppress(ModelFailure):  # An abort can leave ids, logprobs and arrays out of step.
            _add(turn, generation, call, link)
            to.keep(turn.fill())
            fault.tokens, fault.progressed = 0, True
    return fault
