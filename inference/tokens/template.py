"""Messages to prompt ids, and sampled ids to a message. Everything here blocks, and runs off the event loop."""

import inspect
import re
import threading
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from ...protocol.codec import DecodeError, from_json
from ...protocol.errors import missing_extra
from ...protocol.tokens import unpack_ids
from ...protocol.trace import Message
from ...protocol.wording import describe
from ..call import Tools
from ..faults import ModelFailure
from ..messages import media_of, reasoning_of, text_of
from ..repairs import with_object_arguments
from .arguments import xml_arguments
from .ends import end_ids
from .rows import Earlier

_SURROGATE = re.compile("[\ud800-\udfff]")
_importing = threading.Lock()  # The lazy imports of transformers fail when two threads run them at once.
_MARK = "rolloutd0mark"


class ChatTemplate:
    def __init__(self, tokenizer: Any, renderer: Any) -> None:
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
        others = [token for token in end_ids(tokenizer) if token not in self.stop_ids]
        self.stop_ids += others
        self._hidden_ids = self.stop_ids if self._appender else others  # The renderer would read these as text.
        self._shows_tools = False  # Set once a prompt has shown them.

    def prompt(self, messages: list[Message], tools: Tools, earlier: Earlier | None) -> list[int]:
        """The earlier turn's ids and then the new messages alone, or where that is not safe, all of them anew."""
        if tools and not getattr(self._renderer, "supports_tools", True):
            raise _unusable(
                f"tool calls cannot be read from the tokens of {self._name!r}. Name its family, as in "
                "renderer='qwen3', or a parser, as in renderer={'name': 'default', 'tool_parser': 'qwen3'}"
            )
        messages, tools = [_for_template(message) for message in messages], _encodable(tools)
        try:
            try:
                ids = self._prompt(messages, tools, earlier)
            except Exception:  # The model's own malformed call must not turn its rollout into an error.
                ids = self._prompt(with_object_arguments(messages), tools, None)
        except Exception as error:  # A template raises what it likes, as when roles do not alternate.
            raise _unusable(f"the chat template of {self._name!r} refused the messages: {_brief(error)}") from error
        if tools and not self._shows_tools:
            self._check_shows_tools(with_object_arguments(messages), tools)
        return ids

    def parse(self, prompt_ids: list[int], ids: list[int], tools: Tools, stop: Iterable[str]) -> Message:
        if ids and ids[-1] in self._hidden_ids:
            ids = ids[:-1]
        context = {"prompt_ids": prompt_ids} if self._parses_with_prompt else {}
        try:
            parsed = self._renderer.parse_response(ids, tools=tools, **context)
        except Exception as error:
            raise _unusable(f"the tokenizer {self._name!r} cannot read the sampled ids: {_brief(error)}") from error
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

    @cached_property
    def _keeping(self) -> Any:
        """The same renderer, but keeping all reasoning, if it can."""
        config = self._renderer.config
        try:
            return type(self._renderer)(self._tokenizer, config.model_copy(update={"thinking_retention": "all"}))
        except ValueError:
            return None

    def _prompt(self, messages: list[Message], tools: Tools, earlier: Earlier | None) -> list[int]:
        return (earlier and self._extend(earlier, messages, tools)) or self._render(messages, tools)

    def _check_shows_tools(self, messages: list[Message], tools: Tools) -> None:
        try:
            ignores_tools = self._render(messages, tools) == self._render(messages, None)
        except Exception:  # A template that fails without the tools does read them.
            ignores_tools = False
        if ignores_tools:
            raise _unusable(
                f"the chat template of {self._name!r} does not show tools, so the model would never see them. "
                "Name its family, as in renderer='qwen3', or save a template that reads `tools` in the tokenizer"
            )
        self._shows_tools = True

    def _render(self, messages: list[Message], tools: Tools) -> list[int]:
        return list(self._renderer.render_ids(messages, tools=tools, add_generation_prompt=True))

    def _extend(self, earlier: Earlier, messages: list[Message], tools: Tools) -> list[int] | None:
        prompt, sampled = unpack_ids(earlier.prompt_ids), unpack_ids(earlier.token_ids)
        new = messages[earlier.depth :]
        if not new:
            return None
        if self._appender is None:
            if bridged := self._renderer.bridge_to_next_turn(prompt, sampled, new, tools=tools):
                return list(bridged.token_ids)
            # A renderer that drops old reasoning refuses at every user message, even with none to drop.
            kept = self._keeping and self._keeping.bridge_to_next_turn(prompt, sampled, new, tools=tools)
            rendered, decode = self._render(messages, tools), self._tokenizer.decode
            return list(kept.token_ids) if kept and decode(kept.token_ids) == decode(rendered) else rendered
        # The reply as it was sampled: with an echo that lacks its reasoning, dropping it would look like appending.
        tail = self._appender.tail([*messages[: earlier.depth - 1], _for_template(earlier.reply)], new, tools)
        if tail is None:
            return None
        # A turn that was cut by length gets its closing token here, untrained.
        return prompt + sampled + (tail[1:] if sampled[-1:] == tail[:1] else tail)


def load_template(name: str, renderer: dict[str, Any] | str | None, options: dict[str, Any] | None) -> ChatTemplate:
    """All three come from a request, so none of them may bring code."""
    try:
        with _importing:
            import renderers
            from transformers import AutoTokenizer
    except ImportError:
        raise _unusable(str(missing_extra("A model with a tokenizer", "tokens"))) from None
    from pydantic import TypeAdapter

    config = dict(renderer) if isinstance(renderer, dict) else {"name": renderer}
    config["name"] = config.get("name") or "auto"
    options = options or {}
    if config["name"] == "custom" or "chat_template" in config or "chat_template" in options:
        raise _unusable("a request cannot bring a custom renderer or a chat template. Save the template in a tokenizer")
    try:
        # Not renderers.load_tokenizer, which runs the remote code of some models.
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        fix = "Give a model's name on the Hugging Face Hub, or a folder on the daemon's machine"
        raise _unusable(f"cannot load the tokenizer {name!r} ({_brief(error)}). {fix}") from error
    try:
        if config["name"] == "auto" and tokenizer.name_or_path not in renderers.base.MODEL_RENDERER_MAP:
            config = {key: value for key, value in config.items() if value is not None} | {"name": "default"}
        if config["name"] == "default" and not config.get("tool_parser"):
            config["tool_parser"] = _tool_parser(tokenizer)
        typed = TypeAdapter(renderers.RendererConfig).validate_python(config)
        return ChatTemplate(tokenizer, renderers.create_renderer(tokenizer, typed, chat_template_kwargs=options))
    except Exception as error:
        raise _unusable(f"cannot use the renderer {config['name']!r} with {name!r}: {_brief(error)}") from error


def _tool_parser(tokenizer: Any) -> str | None:
    """Fine-tunes are not known by name, but most keep the tool-call format of Qwen, which their template shows."""
    template = str(tokenizer.chat_template)
    if "<tool_call>" not in template or "<tool_call>" not in tokenizer.get_added_vocab():
        return None
    if "<arg_key>" in template:
        return "glm"
    return "qwen3.5" if "<function=" in template else "qwen3"


def _for_template(message: Message) -> Message:
    if media_of(message):
        raise _unusable("token-in prompts hold only text. For images or sound, leave out the tokenizer")
    plain = {name: value for name, value in message.items() if value is not None and name != "reasoning"}
    plain["content"] = text_of(message)
    if plain.get("role") == "developer":
        plain["role"] = "system"
    if reasoning := reasoning_of(message):
        plain["reasoning_content"] = reasoning
    return _encodable(plain)


def _encodable(value: Any) -> Any:
    """Tokenizers refuse lone surrogates."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {key: _encodable(item) for key, item in value.items()}
    return [_encodable(item) for item in value] if isinstance(value, list) else value


def _brief(error: Exception) -> str:
    return " ".join(describe(error).split())[:400]


def _unusable(cause: str) -> ModelFailure:
    return ModelFailure(cause, "model_tokenizer")


class TurnAppender:
    """Extends a sampled turn by a Jinja chat template, for models that `renderers` has no code for."""

    def __init__(self, tokenizer: Any, template_options: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = template_options
        # The token that closes an assistant's turn. It need not be the tokenizer's end-of-sequence token.
        probe = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}], None, False)
        after = probe.partition(_MARK)[2].lstrip()
        added: dict[str, int] = tokenizer.get_added_vocab()
        self._close = max((token for token in added if after.startswith(token)), key=len, default="")
        self.close_id = added.get(self._close)

    def tail(self, history: list[Message], new: list[Message], tools: Tools) -> list[int] | None:
        """The ids from the token that closes the last turn of `history` to the end of the next prompt.

        None unless the template shows, on this very conversation, that it only appends: the prompt that was answered,
        the answered turn and the next prompt must each open with the one before. A template that drops old reasoning,
        moves the system prompt or closes the last turn in another way fails that.
        """
        if self.close_id is None or any(message.get("role") == "assistant" for message in new):
            return None
        asked = self._render(history[:-1], tools, True)
        answered = self._render(history, tools, False)
        end = answered.rfind(self._close)
        if end < len(asked) or not answered.startswith(asked):
            return None
        following = self._render(history + new, tools, True)
        if not following.startswith(answered[:end] + self._close):
            return None
        # The closing token is never merged with its neighbours, so the tail's ids do not depend on what came before.
        ids = self._tokenizer.encode(following[end:], add_special_tokens=False)
        return ids if ids[0] == self.close_id else None

    def _render(self, messages: list[Message], tools: Tools, ask: bool) -> str:
        messages = [_with_parsed_arguments(message) for message in messages]
        options = {**self._options, "tools": tools, "add_generation_prompt": ask, "tokenize": False}
        return self._tokenizer.apply_chat_template(messages, **options)


def _with_parsed_arguments(message: Message) -> Message:
    """Templates expect a tool call's arguments as a mapping."""
    if not message.get("tool_calls"):
        return message
    try:
        calls = [
            {**call, "function": {**call["function"], "arguments": from_json(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    except DecodeError:
        return message
    return {**message, "tool_calls": calls}
