"""A token-exact call, from messages to a message with its ids."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic
from typing import Any, Generic, TypeVar

from ...protocol.codec import to_json
from ...protocol.job import Job
from ..call import ModelCall
from ..completion import Completion, completion_of
from ..transport import ModelLink
from . import routes
from .rows import Earlier
from .template import ChatTemplate, load_template

T = TypeVar("T")

_PROBE_SECONDS = 60  # An engine may be restarted with another context window.
_FAULT_SECONDS = 5  # So that a misspelt tokenizer is not looked up for every rollout.


class _Once(Generic[T]):
    """Results that many rollouts wait for at once, each made by one task."""

    def __init__(self, size: int, keep_result: float, keep_fault: float) -> None:
        self._size = size
        self._keep_result = keep_result
        self._keep_fault = keep_fault
        self._tasks: dict[Hashable, tuple[asyncio.Future[T], float]] = {}

    async def get(self, key: Hashable, make: Callable[[], Awaitable[T]]) -> T:
        task, started = self._tasks.pop(key, (None, 0.0))
        if task is None or (task.done() and monotonic() - started > self._lifetime(task)):
            task, started = asyncio.ensure_future(make()), monotonic()
            task.add_done_callback(self._lifetime)  # Reads the exception, even if every waiter has left.
        self._tasks[key] = task, started
        if len(self._tasks) > self._size:
            del self._tasks[next(iter(self._tasks))]
        return task.result() if task.done() else await asyncio.shield(task)

    def cancel(self) -> None:
        for task, _ in self._tasks.values():
            task.cancel()
        self._tasks.clear()

    def _lifetime(self, task: asyncio.Future[T]) -> float:
        return self._keep_fault if task.cancelled() or task.exception() else self._keep_result


class Sampler:
    """Holds a worker's tokenizers, and what it has learnt of its engines."""

    def __init__(self) -> None:
        self._templates = _Once[ChatTemplate](8, float("inf"), _FAULT_SECONDS)
        self._engines = _Once[routes.EngineInfo](256, _PROBE_SECONDS, 0)
        # Off the loop, since a long prompt takes a while. One thread, since a tokenizer cannot be shared by several.
        self._thread = ThreadPoolExecutor(1, "tokenizer")

    async def sample(self, call: ModelCall, link: ModelLink | None, job: Job, earlier: Earlier | None) -> Completion:
        """Without a link, the client generates."""
        model = call.model
        tokenizer = routes.tokenizer_of(model)
        if tokenizer is None:
            assert link is not None
            return await routes.chat_with_ids(link, call)
        options = (model.renderer, call.sampling.get("chat_template_kwargs"))
        key = (tokenizer, to_json(options))
        template = await self._templates.get(key, lambda: asyncio.to_thread(load_template, tokenizer, *options))
        prompt_ids = await self._run(template.prompt, call.messages, call.tools, earlier)
        settings = routes.token_in_settings(call, template.stop_ids)
        if link is None:
            generation = await routes.generate_by_callback(job, prompt_ids, settings)
        else:
            # The probe serves other rollouts too, so this one's deadline must not end it.
            probe = partial(routes.probe, ModelLink(link.pool, link.endpoint, link.endpoint.headers, None), model)
            engine = await self._engines.get((link.endpoint, model.name, model.engine), probe)
            generation = await routes.generate(link, engine, model.name, prompt_ids, settings)
        tokens = generation.checked(prompt_ids)
        ids = generation.token_ids or []
        message = await self._run(template.parse, prompt_ids, ids, call.tools, settings.get("stop", ()))
        finish_reason = generation.finish_reason or ("stop" if ids and ids[-1] in template.stop_ids else "length")
        if finish_reason == "stop" and message.get("tool_calls"):
            finish_reason = "tool_calls"
        completion = completion_of(message, finish_reason, None)
        completion.input_tokens, completion.output_tokens, completion.tokens = len(prompt_ids), len(ids), tokens
        return completion

    def close(self) -> None:
        self._templates.cancel()
        self._engines.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _run(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
