"""Messages to prompt ids, and sampled ids to a message. Everything here blocks, and runs off the event loop."""

import inspect
from collections.abc import Iterable
from typing import Any

from ...protocol.trace import Message
from ...protocol.wording import describe
from ..call import Tools
from ..faults import ModelFailure
from ..messages import media_of
from ..repairs import with_object_arguments
from .appender import TurnAppender
from .arguments import xml_arguments
from .prompts import PromptBuilder, WindowCheck, encodable
from .rows import Earlier


class ChatTemplate:
    def __init__(self, tokenizer: Any, renderer: Any, end_ids: list[int]) -> None:
        self._renderer = renderer
        self._tokenizer = tokenizer
        self._name = tokenizer.name_or_path
        self._appender = None
        # A hosted verifiers 0.2.0 environment brings renderers 0.1.8, which parses without the prompt.
        self._parses_with_prompt = "prompt_ids" in inspect.signature(renderer.parse_response).parameters
        self.stop_ids: list[int] = list(renderer.get_stop_token_ids())
        if renderer.config.name == "default":
            self._appender = TurnAppender(tokenizer, renderer.config.model_extra or {})
            if self._appender.close_id not in (None, *self.stop_ids):
                self.stop_ids.append(self._appender.close_id)
        others = [token for token in end_ids if token not in self.stop_ids]
        self.stop_ids += others
        self._hidden_ids = self.stop_ids if self._appender else others  # The renderer would read these as text.
        self._prompts = PromptBuilder(tokenizer, renderer, self._appender)
        self._shows_tools = False  # Set once a prompt has shown them.

    def prompt(
        self, messages: list[Message], tools: Tools, earlier: Earlier | None = None, check: WindowCheck | None = None
    ) -> bytes:
        """A prompt's packed ids. `check` belongs to the conversation."""
        if tools and not getattr(self._renderer, "supports_tools", True):
            raise unusable(
                f"tool calls cannot be read from the tokens of {self._name!r}. Name its family, as in "
                "renderer='qwen3', or a parser, as in renderer={'name': 'default', 'tool_parser': 'qwen3'}"
            )
        if any(map(media_of, messages[earlier.depth if earlier else 0 :])):
            raise unusable("token-in prompts hold only text. For images or sound, leave out the tokenizer")
        tools = encodable(tools)
        try:
            try:
                ids = self._prompts.build(messages, tools, earlier, check or WindowCheck())
            except Exception:  # The model's own malformed call must not turn its rollout into an error.
                ids = self._prompts.render(with_object_arguments(messages), tools)
        except Exception as error:  # A template raises what it likes, as when roles do not alternate.
            raise unusable(f"the chat template of {self._name!r} refused the messages: {brief(error)}") from error
        if tools and not self._shows_tools:
            self._check_shows_tools(with_object_arguments(messages), tools)
        return ids

    def parse(self, prompt_ids: bytes, ids: list[int], tools: Tools, stop: Iterable[str]) -> Message:
        if ids and ids[-1] in self._hidden_ids:
            ids = ids[:-1]
        context = {"prompt_ids": self._prompts.last_turn(prompt_ids)} if self._parses_with_prompt else {}
        try:
            parsed = self._renderer.parse_response(ids, tools=tools, **context)
        except Exception as error:
            raise unusable(f"the tokenizer {self._name!r} cannot read the sampled ids: {brief(error)}") from error
        content, calls = parsed.content, []
        for call in parsed.tool_calls:
            readable = call.name and call.status in ("ok", "invalid_json")
            typed = xml_arguments(call.raw, call.name, tools) if readable else None
            if call.status == "ok" or typed is not None:
                calls.append({"id": call.id, "function": {"name": call.name, "arguments": typed or call.arguments}})
            else:  # As on a chat route, a malformed call is plain text.
                content += call.raw
        for text in filter(None, stop):
            content = content.partition(text)[0]
        return {"content": content, "reasoning_content": parsed.reasoning_content, "tool_calls": calls}

    def decode(self, ids: list[int], *, special: bool = False) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=not special)

    def _check_shows_tools(self, messages: list[Message], tools: Tools) -> None:
        try:
            ignores_tools = self._prompts.render(messages, tools) == self._prompts.render(messages, None)
        except Exception:  # A template that fails without the tools does read them.
            ignores_tools = False
        if ignores_tools:
            raise unusable(
                f"the chat template of {self._name!r} does not show tools, so the model would never see them. "
                "Name its family, as in renderer='qwen3', or save a template that reads `tools` in the tokenizer"
            )
        self._shows_tools = True


def brief(error: Exception) -> str:
    return " ".join(describe(error).split())[:400]


def unusable(cause: str) -> ModelFailure:
    return ModelFailure(cause, "model_tokenizer")
