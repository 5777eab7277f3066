"""Runs an agent program in a sandbox, and decides what the way it ended means for the rollout."""

import asyncio
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial

from ...inference.messages import media_of, text_of
from ...inference.proxy.link import HELD_SECONDS, Link
from ...inference.proxy.server import Proxy
from ...inference.session import MAX_SECONDS, Session
from ...protocol.codec import to_json
from ...protocol.errors import Failure
from ...protocol.redaction import redacted
from ...protocol.trace import Message, Phase
from ...runtimes.sandbox import Process, RunResult, Sandbox
from ...runtimes.spec import SandboxSpec
from ..scope.faults import BudgetSpent
from ..scope.scope import Handle, Scope
from ..tools.tool import ToolLike
from .presets import AgentPreset, ProxyAccess, command
from .route import proxy_url

_OUTPUT_IN_CAUSE = 1200

# Saves stdin as a file outside the working folder, which may be a repository, and gives the agent both.
_LAUNCH = """
export ROLLOUTD_PROMPT_FILE="${TMPDIR:-/tmp}/$1"; shift
cat >"$ROLLOUTD_PROMPT_FILE" && exec "$@" <"$ROLLOUTD_PROMPT_FILE"
"""


async def run_agent(
    r: Handle,
    argv: Sequence[str | os.PathLike[str]] | str | AgentPreset,
    sandbox: Sandbox | None,
    prompt: str | list[Message] | None,
    env: Mapping[str, str] | None,
    cwd: str | None,
    timeout: float | None,
    check: bool,
    tools: Iterable[ToolLike],
    hidden_calls: bool,
    media_urls: bool,
    name: str | None,
) -> RunResult:
    """`Rollout.run_agent` has the defaults, and docs/agents.md the meanings."""
    scope = r.scope
    preset = argv if isinstance(argv, AgentPreset) else None
    if isinstance(argv, AgentPreset):
        words = [argv.name]
    else:
        words = ["sh", "-c", argv] if isinstance(argv, str) else [os.fspath(word) for word in argv]
    if not words:
        raise ValueError("run_agent needs a program to run")
    if scope.stage is not Phase.ROLLOUT:
        raise ValueError("a reward cannot add trained turns. Run the agent in `rollout`.")
    if r.stop_called:
        raise BudgetSpent("r.stop() was called")
    prompt = scope.task.prompt if prompt is None else prompt
    if preset:
        prompt = _as_text(prompt, preset.name)
    program = words[0]
    proxy = scope.shared.service(Proxy, lambda: Proxy(scope.session.settings.max_agent_body_bytes))
    link = Link(scope.session, hidden_calls=hidden_calls, media_urls=media_urls, preset=preset is not None, chat=name)
    try:
        async with AsyncExitStack() as stack:
            # It stays open, as rewards read the agent's work.
            box = sandbox or await stack.enter_async_context(scope.sandbox(_showing(preset), keep=True))
            url = await stack.enter_async_context(proxy_url(proxy, box, scope.shared.sandboxes.sockets))
            variables = {**(env or {}), **_variables(url, link.secret)}
            if tools := list(tools):
                from .offer import offer_tools

                link.mcp = await stack.enter_async_context(offer_tools(r, tools, partial(_stop, link)))
                variables["ROLLOUTD_MCP_URL"] = f"{url}/mcp"
            if preset:
                words, defaults = command(preset, ProxyAccess(url, link.agent_secret, bool(tools)))
                variables = defaults | variables
            await stack.enter_async_context(proxy.admit(link))
            stack.enter_context(scope.doing(Phase.AGENT, program))
            process = await box.start(
                ["sh", "-c", _LAUNCH, "run_agent", f"prompt-{secrets.token_hex(8)}", *words],
                env=variables,
                cwd=cwd,
                stdin=prompt if isinstance(prompt, str) else to_json(prompt),
            )
            started = scope.session.clock.now()
            result = await _wait(process, link, scope.session, timeout)
            # It may have given up on its calls, and exited as if it were done.
            if link.stalled and not (link.refused or r.stop_called):
                _check_engine(link, scope.session.clock.now() - started)
        if link.omitted_media:
            scope.trace.metrics["agent_omitted_media"] = 1
        if link.held > HELD_SECONDS and not (link.refused or r.stop_called or result.timed_out):
            cause = f"{program} gave up on a call that a pause, an outage or a limit held. Raise its own time-out."
            link.fault = link.fault or Failure(cause, phase=Phase.MODEL, code="model_unavailable", retryable=True)
        if not r.stop_called or scope.session.failure or link.fault:
            _conclude(scope, link, result, program, check=check, tunnelled=box.host.route == "tunnel")
    except Failure as failure:
        scope.fail(failure)  # Catching it must not turn it into a 0.
        raise
    return result


def _showing(preset: AgentPreset | None) -> SandboxSpec | None:
    """A spec that mounts a preset's folder. One that is not on this machine may be in the sandbox's image."""
    return SandboxSpec(mounts=[preset.folder]) if preset and os.path.isdir(preset.folder) else None


def _as_text(prompt: str | list[Message] | None, program: str) -> str:
    if prompt is None:
        raise ValueError(f"{program} needs a task to work on, and this task has no prompt. Pass prompt=TEXT.")
    if isinstance(prompt, str):
        return prompt
    if any(message.get("role") not in ("system", "developer", "user") or media_of(message) for message in prompt):
        raise ValueError(f"{program} takes its task as text, and this prompt holds replies or media. Pass prompt=TEXT.")
    return "\n\n".join(map(text_of, prompt))


def _stop(link: Link) -> None:
    link.revoked = True  # At once, so that no further model call starts.
    link.stop.set()


def _variables(url: str, secret: str) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_BASE": f"{url}/v1",  # The older name, which some agents still read.
        "OPENAI_API_KEY": secret,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": secret,
    }


async def _wait(process: Process, link: Link, session: Session, timeout: float | None) -> RunResult:
    """Wait for the agent to end, and kill it at its own time-out or at the rollout's `max_seconds`."""
    own_end = None if timeout is None else session.playtime.now() + timeout
    ends_at = min(filter(None, (own_end, session.ends_at)), default=None)
    ended, stop = asyncio.create_task(process.wait()), asyncio.create_task(link.stop.wait())
    try:
        with suppress(TimeoutError):
            async with session.playtime.timeout_at(ends_at):
                await asyncio.wait([ended, stop], return_when=asyncio.FIRST_COMPLETED)
        if ended.done():
            return ended.result()
        timed_out = not stop.done()
        if timed_out and ends_at != own_end:
            session.stop(MAX_SECONDS)
            link.refused = True
        elif timed_out and timeout:
            _check_engine(link, timeout)
        link.revoked = True  # Before the kill, so that the streams it breaks are not taken for faults.
        await process.kill()
        return replace(await ended, timed_out=timed_out)
    except asyncio.CancelledError:
        await process.kill()  # The sandbox may be the environment's, and stay open.
        raise
    finally:
        ended.cancel()
        stop.cancel()


def _check_engine(link: Link, seconds: float) -> None:
    """A stalled engine must not be scored as a slow or idle agent."""
    if link.fault is None and (waited := link.waiting) > seconds / 2:
        cause = f"the agent ended after waiting {waited:.1f} of its {seconds:.1f} s for an answer. Check the engine."
        link.fault = Failure(cause, phase=Phase.MODEL, code="model_unavailable", retryable=True)


def _conclude(scope: Scope, link: Link, result: RunResult, program: str, *, check: bool, tunnelled: bool) -> None:
    """Raise unless the rollout can be scored. A false 0 harms training more than a lost rollout does."""
    if failure := scope.session.failure or link.fault:
        raise failure
    if link.dropped:
        if tunnelled:
            cause = "a stream to the agent broke off midway, perhaps in the tunnel, and the agent did not ask again"
            raise Failure(cause, phase=Phase.AGENT, code="agent_stream_cut", retryable=True)
        if not link.answered:
            raise _failure(f"{program} read no reply to its end, so there is no turn", "agent_stream_cut", link, result)
        metrics = scope.trace.metrics
        metrics["agent_dropped_streams"] = metrics.get("agent_dropped_streams", 0) + len(link.dropped)
    if link.refused:
        return  # Agents often crash on the empty reply.
    if link.rejected:
        raise _failure(f"the proxy could not pass on the last model call of {program}", "agent_rejected", link, result)
    if link.stop.is_set():
        raise _failure(f"{program} was stopped, as it kept leaving calls unfinished", "agent_exit", link, result)
    if not link.answered and (result.timed_out or result.exit_code):
        ending = "timed out" if result.timed_out else f"exited with status {result.exit_code}"
        hint = " Is it in the sandbox's image or mounts, and executable?" if result.exit_code in (126, 127) else ""
        raise _failure(f"{program} {ending} before any model call was answered.{hint}", "agent_start", link, result)
    if result.timed_out:
        scope.trace.stop_condition, scope.trace.truncated = "agent_timeout", True
    elif result.exit_code and check and not link.cut_short:  # Agents give up on replies that were cut short.
        cause = f"{program} exited with status {result.exit_code}. To score such rollouts, pass check=False."
        raise _failure(cause, "agent_exit", link, result)


def _failure(cause: str, code: str, link: Link, result: RunResult) -> Failure:
    if link.last_rejection:
        cause += f"\nIts last rejected request: {link.last_rejection[:400]}"
    if output := result.stderr.strip() or result.stdout.strip():
        cause += "\nIts last output:\n" + redacted(output, link.secrets)[-_OUTPUT_IN_CAUSE:]
    return Failure(cause, phase=Phase.AGENT, code=code)
