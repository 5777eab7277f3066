"""The handle through which an environment reaches the model and sandboxes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import cached_property
from typing import Any, Protocol

import msgspec

from ..protocol.messages import ModelSpec
from ..protocol.trace import Message, NamedChat, Phase, Trace
from ..runtimes import RunResult, Sandbox, SandboxSpec
from .agent.presets import AgentPreset
from .chat import STOP_CALLED, Chat, stop_chats
from .scope.scope import Handle, Scope, must_await
from .tools.tool import ToolLike


class ClientModel(Protocol):
    """A `rolloutd.clients.Model`, which this package may not import."""

    @cached_property
    def _spec(self) -> ModelSpec: ...


class Rollout(Handle):
    """One attempt at one task."""

    __slots__ = ("task", "trace")

    def __init__(self, task: Any, trace: Trace, scope: Scope) -> None:
        self.task = task
        self.trace = trace  # Its conversations are filled in when `Env.rollout` returns.
        self.scope = scope
        self.stop_called = False

    @property
    def info(self) -> dict[str, Any]:
        """Notes that are saved with the trace. Rewards read them as `trace.info`."""
        return self.trace.info

    @property
    def metrics(self) -> dict[str, float]:
        """Numbers that are reported but add nothing to the reward."""
        return self.trace.metrics

    @property
    def stopped(self) -> str | None:
        """The budget or limit for which a model call was refused, if any was, or "stop" after `stop()`."""
        return self.scope.session.stop_condition or (STOP_CALLED if self.stop_called else None)

    def stop(self) -> None:
        """End the chat or the agent once this turn's tool calls have returned. The rollout is scored as completed."""
        stop_chats(self)

    @property
    def box(self) -> Sandbox:
        """The sandbox that was opened last, of those that are open now."""
        return self.scope.box

    def chat(
        self,
        *,
        tools: Iterable[ToolLike] = (),
        system: str | None = None,
        trained: bool = True,
        model: ClientModel | ModelSpec | None = None,
        sampling: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Chat:
        """Start a conversation. A `name`, such as a player's, gives it rows of its own, and lets a reward go to it.

        `trained=False` is for a judge or a simulated user: it uses no budget, is not trained on, gets no system prompt
        unless given one, and may have a `model` and `sampling` of its own.
        """
        if trained:
            if self.scope.stage is not Phase.ROLLOUT:
                raise ValueError("a reward cannot add trained turns. Use r.chat(trained=False).")
            if model is not None or sampling is not None:
                raise ValueError("the trainer picks the model and sampling of trained turns. Pass trained=False.")
            if system is None:
                system = self.scope.shared.env.system_prompt
        name = self._register_chat(name, trained)
        return Chat(self, tools, system, trained, _spec_of(model), None if sampling is None else dict(sampling), name)

    def _register_chat(self, name: str | None, trained: bool) -> str | None:
        if name is not None:
            if not (name and isinstance(name, str)):
                raise ValueError(f'a chat\'s name is text, such as "white", not {name!r}')
            if self.trace.chats.setdefault(name := str(name), NamedChat(trained)).trained != trained:
                raise ValueError(f"{name!r} names both a trained chat and one that is not. Give each its own name.")
        return name

    def sandbox(
        self, spec: SandboxSpec | None = None, *, keep: bool | None = None
    ) -> AbstractAsyncContextManager[Sandbox]:
        """Open a sandbox, as `Env.sandbox_for` gives it, with the fields that `spec` sets on top.

        With `keep`, which defaults to `Env.keep_sandbox`, it stays open until the rollout's rewards have run.
        """
        return self.scope.sandbox(spec, keep)

    @must_await
    async def run_agent(
        self,
        argv: Sequence[str | os.PathLike[str]] | str | AgentPreset,
        *,
        sandbox: Sandbox | None = None,
        prompt: str | list[Message] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        timeout: float | None = None,
        check: bool = True,
        tools: Iterable[ToolLike] = (),
        hidden_calls: bool = False,
        media_urls: bool = False,
        name: str | None = None,
    ) -> RunResult:
        """Run an agent program in a sandbox, a new one unless given one. Its model calls become the trace's turns.

        A `name` makes the agent a player of its own, as it does for a chat.
        """
        from .agent.run import run_agent

        name = self._register_chat(name, trained=True)
        return await run_agent(
            self, argv, sandbox, prompt, env, cwd, timeout, check, tools, hidden_calls, media_urls, name
        )


def _spec_of(model: ClientModel | ModelSpec | None) -> ModelSpec | None:
    if model is None or isinstance(model, ModelSpec):
        return model
    if not isinstance(spec := getattr(model, "_spec", None), ModelSpec):
        raise TypeError(f"`model` is a rolloutd.clients.Model(name, base_url), not a {type(model).__name__}")
    if spec.callback:
        raise ValueError("a chat's own model needs a base_url. Only the trainer's model can have `generate`.")
    try:  # The trainer's model was checked as it was decoded.
        msgspec.convert({"name": "", "concurrency": spec.concurrency, "rate": spec.rate}, ModelSpec)
    except msgspec.ValidationError as error:
        raise ValueError(f"a model's concurrency is a number of calls, and its rate calls a second: {error}") from None
    return spec
