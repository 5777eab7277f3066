"""The handle through which an environment reaches the model and sandboxes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from ..protocol.messages import ModelSpec
from ..protocol.trace import Message, Phase, Trace
from ..runtimes import RunResult, Sandbox, SandboxSpec
from .chat import Chat
from .scope.scope import Handle, Scope, must_await
from .tools.tool import ToolLike


class Rollout(Handle):
    """One attempt at one task."""

    __slots__ = ("task", "trace")

    def __init__(self, task: Any, trace: Trace, scope: Scope) -> None:
        self.task = task
        self.trace = trace  # Its conversations are filled in when `Env.rollout` returns.
        self.scope = scope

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
        """The budget or limit for which a model call was refused, if any was."""
        return self.scope.session.stop_condition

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
        model: ModelSpec | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> Chat:
        """Start a conversation.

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
        return Chat(self, tools, system, trained, model, None if sampling is None else dict(sampling))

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
        argv: Sequence[str | os.PathLike[str]] | str,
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
    ) -> RunResult:
        """Run an agent program in a sandbox, a new one unless given one. Its model calls become the trace's turns."""
        from .agent.run import run_agent

        return await run_agent(self, argv, sandbox, prompt, env, cwd, timeout, check, tools, hidden_calls, media_urls)
