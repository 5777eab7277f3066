"""Who made a call: the agent, a sub-agent of it, or something that is not the policy at work on the task."""

from collections.abc import Mapping

from ..call import Caller
from ..completion import Completion
from ..messages import text_of
from .api import AgentCall

_SUB_AGENT_HEADERS = ("X-Claude-Code-Agent-Id", "X-Parent-Session-Id")  # Claude Code's and OpenCode's.
_CODEX_SUB_AGENT = "collab_spawn"
_TITLE_PROMPT = "You are a title generator. You output ONLY a thread title."  # OpenCode's.
_CLAUDE_CODE = "claude-cli/"


class Callers:
    """Tells callers apart by what they send. A preset's commands are known by their key, before this is asked."""

    def __init__(self, *, guess_commands: bool) -> None:
        self._guess_commands = guess_commands
        self._clients: set[str] = set()  # The User-Agent of each trained call.
        self._offered_tools = False
        self._running: set[str] = set()  # The ids of tool calls whose results have not been sent.

    def identify(self, call: AgentCall, headers: Mapping[str, str]) -> Caller:
        client = headers.get("User-Agent", "")
        results = {message["tool_call_id"] for message in call.messages if message["role"] == "tool"}
        if self._is_chore(call, client) or (self.is_command(headers) and self._running.isdisjoint(results)):
            return Caller.SIDE
        self._clients.add(client)
        self._offered_tools |= bool(call.tools)
        self._running -= results
        named = any(name in headers for name in _SUB_AGENT_HEADERS)
        return Caller.SUB_AGENT if named or headers.get("X-OpenAI-Subagent") == _CODEX_SUB_AGENT else Caller.MAIN

    def is_command(self, headers: Mapping[str, str]) -> bool:
        """Whether this is another HTTP client than the agent's, while the agent is running a tool."""
        return self._guess_commands and bool(self._running) and headers.get("User-Agent", "") not in self._clients

    def answered(self, answer: Completion) -> None:
        self._running.update(call["id"] for call in answer.tool_calls)

    def _is_chore(self, call: AgentCall, client: str) -> bool:
        if call.tools:
            return False
        # Claude Code offers its tools even when it asks for a summary. Its other calls digest a page, or name things.
        if client.startswith(_CLAUDE_CODE) and self._offered_tools:
            return True
        return call.messages[0]["role"] == "system" and text_of(call.messages[0]).startswith(_TITLE_PROMPT)
