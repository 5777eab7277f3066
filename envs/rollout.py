"""The handle through which an environment reaches the model and sandboxes."""

from __future__ import annotations

import os
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any

from ..protocol.errors import BadRequest, Failure
from ..protocol.messages import ModelSpec
from ..protocol.trace import Message, Trace
from ..runtimes import RunResult, Sandbox, SandboxSpec
from .chat import Chat
from .scope.scope import Scope, must_await

if TYPE_CHECKING:
    from .tools.tool import ToolLike


class NeedsSandbox(BadRequest):
    def __init__(self, who: str) -> None:
        super().__init__(
            f"{who} needs the rollout's live sandbox, which saved traces do not have. Run the eval again, "
            "or have the rollout save what the reward needs in `r.info`."
        )


class Rollout:
    """One attempt at one task."""

    __slots__ = ("scope", "task", "trace")

    def __init__(self, task: Any, trace: Trace, scope: Scope) -> None:
        self.task = task
        self.trace = trace  # Its conversations are filled in when `Env.rollout` returns.
        self.scope = scope  # For rolloutd's own use.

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
        if self.scope.boxes:
            return self.scope.boxes[-1]
        if self.scope.rescoring:
            raise NeedsSandbox("a reward")
        in_rollout = self.scope.phase == "rollout"
        fix = "Open one with `async with r.sandbox()`" + ("" if in_rollout else ", and set `keep_sandbox = True`")
        raise Failure(f"no sandbox is open. {fix}.", phase="rollout" if in_rollout else "scoring", code="exception")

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
            if self.scope.phase != "rollout":
                raise ValueError("a reward cannot add trained turns. Use r.chat(trained=False).")
            if model is not None or sampling is not None:
                raise ValueError("the trainer picks the model and sampling of trained turns. Pass trained=False.")
            if system is None:
                system = self.scope.worker.env.system_prompt
        return Chat(self, tools, system, trained, model, None if sampling is None else dict(sampling))

    @asynccontextmanager
    async def sandbox(self, spec: SandboxSpec | None = None, *, keep: bool | None = None) -> AsyncIterator[Sandbox]:
        """Open a sandbox, as `Env.sandbox_for` gives it, with the fields that `spec` sets on top.

        With `keep`, which defaults to `Env.keep_sandbox`, it stays open until the rollout's rewards have run.
        """
        env = self.scope.worker.env
        spec = (env.sandbox_for(self.task) or SandboxSpec()).refine(spec)
        async with AsyncExitStack() as block:
            stack = self.scope.stack if (env.keep_sandbox if keep is None else keep) else block
            yield await self._open_sandbox(spec, stack)

    async def _open_sandbox(self, spec: SandboxSpec, stack: AsyncExitStack) -> Sandbox:
        scope = self.scope
        scope.job.phase = "sandbox"
        started = time.monotonic()
        try:
            box = await stack.enter_async_context(scope.worker.sandboxes.open(spec))
        except Failure as failure:
            scope.failure = scope.failure or failure
            raise
        finally:
            self.trace.timings.sandbox += time.monotonic() - started
            scope.job.phase = scope.phase
        scope.hold(box, stack)
        return box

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

        return await run_agent(
            self,
            argv,
            sandbox=sandbox,
            prompt=prompt,
            env=env,
            cwd=cwd,
            timeout=timeout,
            check=check,
            tools=tools,
            hidden_calls=hidden_calls,
            media_urls=media_urls,
        )
