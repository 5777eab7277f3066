"""The tokens that end a model's turn, besides the one that its tokenizer names."""

from pathlib import Path
from typing import Any

from ...protocol.codec import from_json

# A checkpoint's folder often lacks generation_config.json. None of these has a place inside a turn, in any family.
_KNOWN = (
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>"),
    *("<|user|>", "<|observation|>"),  # GLM ends a turn by opening the next.
)


def end_ids(tokenizer: Any, offline: bool) -> list[int]:
    added = tokenizer.get_added_vocab()
    configured = _configured(tokenizer.name_or_path, offline)
    return list(dict.fromkeys([*configured, *(added[end] for end in _KNOWN if end in added)]))


def _configured(name: str, offline: bool) -> list[int]:
    """The ids at which vLLM and SGLang stop, unasked."""
    from transformers.utils.hub import cached_file

    try:
        path = cached_file(name, "generation_config.json", local_files_only=offline)
        ids = from_json(Path(path or "").read_bytes())["eos_token_id"]
    except Exception:  # The file is optional, and the Hub's client raises many kinds of error.
        return []
    return [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]
