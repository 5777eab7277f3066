"""Loading a tokenizer and its renderer. It blocks for seconds."""

import threading
from typing import Any

from ...protocol.errors import missing_extra
from .ends import end_ids
from .template import ChatTemplate, brief, unusable

_importing = threading.Lock()  # The lazy imports of transformers fail when two threads run them at once.


def load_template(
    name: str, renderer: dict[str, Any] | str | None, options: dict[str, Any] | None, offline: bool = False
) -> ChatTemplate:
    """The first three come from a request, so none of them may bring code."""
    try:
        with _importing:
            import renderers
            from transformers import AutoTokenizer
    except ImportError:
        raise unusable(str(missing_extra("A model with a tokenizer", "tokens"))) from None
    from pydantic import TypeAdapter

    config = dict(renderer) if isinstance(renderer, dict) else {"name": renderer}
    config["name"] = config.get("name") or "auto"
    options = options or {}
    if config["name"] == "custom" or "chat_template" in config or "chat_template" in options:
        raise unusable("a request cannot bring a custom renderer or a chat template. Save the template in a tokenizer")
    try:
        # Not renderers.load_tokenizer, which runs the remote code of some models.
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, local_files_only=offline)
    except Exception as error:
        fix = "Give a model's name on the Hugging Face Hub, or a folder on the daemon's machine"
        raise unusable(f"cannot load the tokenizer {name!r} ({brief(error)}). {fix}") from error
    try:
        if config["name"] == "auto" and tokenizer.name_or_path not in renderers.base.MODEL_RENDERER_MAP:
            config = {key: value for key, value in config.items() if value is not None} | {"name": "default"}
        if config["name"] == "default" and not config.get("tool_parser"):
            config["tool_parser"] = _tool_parser(tokenizer)
        typed = TypeAdapter(renderers.RendererConfig).validate_python(config)
        made = renderers.create_renderer(tokenizer, typed, chat_template_kwargs=options)
        return ChatTemplate(tokenizer, made, end_ids(tokenizer, offline))
    except Exception as error:
        raise unusable(f"cannot use the renderer {config['name']!r} with {name!r}: {brief(error)}") from error


def _tool_parser(tokenizer: Any) -> str | None:
    """Fine-tunes are not known by name, but most keep the tool-call format of Qwen, which their template shows."""
    template = str(tokenizer.chat_template)
    if "<tool_call>" not in template or "<tool_call>" not in tokenizer.get_added_vocab():
        return None
    if "<arg_key>" in template:
        return "glm"
    return "qwen3.5" if "<function=" in template else "qwen3"
