"""A conversation with the model, with its tool calls."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..inference.messages import text_of
from ..protocol.messages import ModelSpec
from ..protocol.trace import Message
from ..system.weak_context import WeakContextVar
from .scope.scope import Handle, must_await
from .tools.tool import Tool, ToolLike, answer_calls, resolve_tools

STOP_CALLED = "stop"


class Chat:
    """Made by `Rollout.chat`. `messages` is the history, in the OpenAI format, and may be edited between sends."""

    __slots__ = (
        *("_model", "_name", "_offered", "_r", "_refused_at", "_sampling", "_stopped", "_tools", "_trained"),
        *("__weakref__", "messages"),
    )

    def __init__(
        self,
        r: Handle,
        tools: Iterable[ToolLike],
        system: str | None,
        trained: bool,
        model: ModelSpec | None,
        sampling: dict[str, Any] | None,
        name: str | None = None,
    ) -> None:
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self._r = r
        self._name = name
        self._offered = tuple(tools)
        self._tools: dict[str, Tool] = {}
        self._trained = trained
        self._model = model
        self._sampling = sampling
        self._refused_at: int | None = None
        self._stopped = False

    @must_await
    async def send(self, content: str | Message | Iterable[Message] | None = None) -> str:
        """Add a user's text, or whole messages, and run tool calls until the model answers. Gives the answer's text.

        When a budget or the context window refuses a call, or after `r.stop()`, the answer is empty and `r.stopped`
        says why.
        A rollout that keeps sending after that is ended there, and scored.
        """
        self._add(content)
        if self._offered and not self._tools:
            self._tools = await resolve_tools(self._offered, self._r)
        schemas = [tool.schema for tool in self._tools.values()] or None
        while (message := await self._complete(schemas)) is not None:
            self.messages.append(message)
            if not (self._tools and (calls := message.get("tool_calls"))):
                return text_of(message)
            self._stopped = False
            token = _calling_chat.set(self)
            try:
                self.messages += await answer_calls(self._tools, calls, self._r.scope)
            finally:
                _calling_chat.reset(token)
            if self._stopped or (self._trained and self._r.stop_called):
                return text_of(message)
        return ""

    def _add(self, content: str | Message | Iterable[Message] | None) -> None:
        if isinstance(content, str):
            self.messages.append({"role": "user", "content": content})
        elif content is not None:
            added: list[Any] = (
                list(content) if isinstance(content, Iterable) and not isinstance(content, Mapping) else [content]
            )
            if not all(isinstance(message, Mapping) and "role" in message for message in added):
                raise TypeError(f"send() takes text, or messages with a `role`, not {content!r:.200}")
            if added and added[0]["role"] == "system" and [m["role"] for m in self.messages] == ["system"]:
                self.messages.clear()  # The task's system prompt wins: many chat templates refuse a second.
            self.messages += map(dict, added)

    async def _complete(self, schemas: list[dict[str, Any]] | None) -> Message | None:
        scope = self._r.scope
        refused = STOP_CALLED
        if not (self._trained and self._r.stop_called):
            completion = await scope.complete(
                self.messages.copy(),
                tools=schemas,
                trained=self._trained,
                model=self._model,
                sampling=self._sampling,
                chat=self._name,
            )
            if (refused := completion.refused) is None:
                self._refused_at = None
                return completion.message
        # One refusal gives an empty answer, so that code after the last send runs. A shorter history is a new try.
        repeated = self._refused_at is not None and len(self.messages) >= self._refused_at
        self._refused_at = len(self.messages)
        await scope.note_refusal(refused, repeated)
        return None


_calling_chat = WeakContextVar[Chat]("rolloutd_chat")  # The one whose tool is running.


def stop_chats(r: Handle) -> None:
    """End the rollout's trained chats, and the chat whose tool calls this, which may be a judge's."""
    r.stop_called = True
    if chat := _calling_chat.get():
        chat._stopped = True
