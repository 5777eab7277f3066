"""Runs an environment against a scripted model, for its author's tests. It needs no daemon and no pytest plug-in."""

import asyncio
import inspect
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from aiohttp import web

from ..inference.completion import Completion, completion_of
from ..inference.engine import Inference
from ..inference.proxy.chat import chat_refusal, chat_response
from ..inference.replay import CallLog
from ..inference.session import Session
from ..inference.settings import InferenceSettings
from ..protocol.codec import from_json, pack, unpack
from ..protocol.job import Job
from ..protocol.messages import Budgets, ModelSpec, RunRequest
from ..protocol.trace import Message, Trace
from ..runtimes.settings import RuntimeSettings
from ..system.http import LoopbackServer
from ..system.tasks import run_blocking
from .env import Env, Task
from .load.finding import find_env
from .load.loaded import LoadedEnv
from .load.loading import load_class
from .load.settings import EnvSettings
from .run.local import local_runner

__all__ = ["run_group", "run_rollout", "tool_call"]

Reply = str | Message
Script = str | Sequence[Reply] | Callable[[list[Message]], Any]
EnvLike = type[Env[Any]] | str | os.PathLike[str]
TaskLike = int | Task | Mapping[str, Any]

_call_ids = itertools.count(1)


def tool_call(name: str, /, **arguments: Any) -> Message:
    """A reply that calls a tool."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": f"call_{next(_call_ids)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def run_rollout(env: EnvLike, task: TaskLike = 0, *, replies: Script, **settings: Any) -> Trace:
    """One rollout, whose model calls get `replies` in order, a judge's included.

    `replies` may also be a function from a call's messages to its reply. The other arguments are `run_group`'s.
    """
    __tracebackhide__ = True
    return run_group(env, task, replies=[replies], **settings)[0]


def run_group(
    env: EnvLike,
    task: TaskLike = 0,
    *,
    replies: Sequence[Script],
    runtime: str | None = None,
    timeout: float | None = None,
    allow_errors: bool = False,
    **settings: Any,
) -> list[Trace]:
    """A group with one member for each script in `replies`.

    A failed rollout raises AssertionError with its traceback, unless `allow_errors` is set.
    `settings` are an operator's: `options`, `tasks`, `columns`, `max_turns` and so on.
    """
    __tracebackhide__ = True
    if isinstance(replies, str) or not replies:
        raise TypeError('run_group needs a list with one script for each member, as in replies=["5", "6"]')
    cls = env if inspect.isclass(env) else find_env(os.fspath(env))
    if settings.get("tasks") is not None:
        settings["tasks"] = os.fspath(settings["tasks"])
    sandboxes = RuntimeSettings(runtime=runtime or os.environ.get("ROLLOUTD_RUNTIME"))
    loaded = load_class(cls.__name__, cls, EnvSettings(env=cls.__name__, **settings), sandboxes)
    model = ScriptedModel(replies)
    traces = run_blocking(_run(loaded, task, model, sandboxes, timeout))
    if model.error:
        raise model.error
    for trace in traces:
        if trace.error and not allow_errors:
            raise AssertionError(
                f"the rollout failed in {trace.error.phase}: {trace.error.cause}\n{trace.error.traceback or ''}"
            )
    return unpack(pack(traces), list[Trace])  # As a trainer would get them.


async def _run(
    loaded: LoadedEnv, task: TaskLike, model: "ScriptedModel", runtime: RuntimeSettings, timeout: float | None
) -> list[Trace]:
    if isinstance(task, Task):
        loaded.tasks.append(task)
        task = len(loaded.tasks) - 1
    async with aclosing(LoopbackServer(model.answer)) as server:
        url = await server.url()
        request = RunRequest(ModelSpec("scripted", url), task=None if isinstance(task, int) else dict(task))
        job = Job("test", request, task if isinstance(task, int) else None, n=len(model.scripts), grouped=True)
        async with local_runner(loaded, _ScriptedInference(url), runtime) as runner:
            job.deadline = timeout and asyncio.get_running_loop().time() + timeout
            return await runner.run(job)


class _ScriptedInference(Inference):
    """Sends each member's calls to its own script, whichever model they name."""

    def __init__(self, url: str) -> None:
        super().__init__(InferenceSettings())
        self._url = url
        self._members = itertools.count()

    def session(self, job: Job, trace: Trace, budgets: Budgets, log: CallLog | None = None) -> Session:
        member = ModelSpec("scripted", f"{self._url}/{next(self._members)}/v1")
        return Session(
            job, trace, budgets, log or CallLog(job), self.pool, self.sampler, lambda _: self.endpoints(member)
        )


class ScriptedModel:
    """A chat endpoint that answers calls to /N/v1 from script N."""

    def __init__(self, scripts: Sequence[Script]) -> None:
        self.scripts: list[Iterator[Reply] | Callable[[list[Message]], Any]] = [
            script if callable(script) else iter([script] if isinstance(script, str | dict) else script)
            for script in scripts
        ]
        self.error: Exception | None = None  # The script's own, which the test must see.

    async def answer(self, request: web.Request) -> web.Response:
        if request.method != "POST":  # A worker asks each endpoint for its models.
            return web.Response(status=404)
        body = from_json(await request.read())
        try:
            message = await self._next_message(int(request.url.parts[1]), body["messages"])
        except Exception as error:
            self.error = self.error or error
            return chat_refusal("the script failed")
        reason = message.pop("finish_reason", "tool_calls" if message.get("tool_calls") else "stop")
        completion = Completion(message, reason, sum(map(_words, body["messages"])), _words(message))
        if body.get("stream"):  # A stream needs each tool call's arguments as text.
            completion.message = completion_of(message, None, None).message
        return chat_response(completion, body)

    async def _next_message(self, member: int, messages: list[Message]) -> Message:
        script = self.scripts[member]
        reply = script(messages) if callable(script) else next(script, None)
        if inspect.isawaitable(reply):
            reply = await reply
        if reply is None:
            raise AssertionError(f"the script has no reply left for a call that ends in {messages[-1]!r:.500}")
        return {"role": "assistant", **({"content": reply} if isinstance(reply, str) else reply)}


def _words(message: Message) -> int:
    return len(str(message.get("content") or message.get("tool_calls") or "").split())
