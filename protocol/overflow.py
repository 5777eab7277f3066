"""How engines say that a prompt or a length limit does not fit, and the numbers that they give."""

import re

_WORDINGS = re.compile(
    r"maximum context length|context length is only"  # vLLM, SGLang, OpenAI
    r"|maximum model length|fills or exceeds max_model_len|cannot be greater than max_model_len"  # vLLM
    r"|max_tokens must be at least 1, got (-\d|0)"  # vLLM, which has subtracted the prompt from the window
    r"|longer than the model's context length|exceeds the maximum (allowed length|number of tokens)"  # SGLang, Gemini
    r"|max_(completion_)?tokens\W* is too large"  # SGLang, OpenAI
    r"|exceed_context_size_error|exceeds the available context size|larger than the max context size"  # llama.cpp
    r"|prompt is too long|exceed context limit|maximum allowed number of output tokens"  # Anthropic
    r"|context_length_exceeded|exceeds the context window|ContextWindowExceeded",  # OpenAI, and gateways
    re.IGNORECASE,
)
_WINDOW = re.compile(
    r"(?:context length (?:is only|is|of) |context length \(|model length of |max_model_len[=( ]+(?:max_total_tokens=)?"
    r"|allowed length \(|\d > )(\d{1,12})\b(?!, which is the maximum allowed)"
)
# Not "at least N input tokens", nor "You passed N": vLLM stops counting at the first token that does not fit.
_PROMPT = re.compile(
    r"(\d{1,12}) (?:tokens from the input|in the messages|in your prompt|\+ \d+ >)|request has (\d{1,12}) input"
    r"|(?:Input length|The input) \((\d{1,12})|prompt contains (?:at least )?(\d{1,12}) input tokens, which exceeds"
)
_LONGEST_REPLY = re.compile(r"at most (\d{1,12}) completion tokens|> (\d{1,12}), which is the maximum allowed")


class ContextOverflow(Exception):
    """The prompt, or the prompt and the length limit together, do not fit the model's context window."""

    @property
    def window(self) -> int | None:
        return _number(_WINDOW, str(self))

    def room(self, prompt_length: int | None = None) -> int | None:
        """The longest reply that the refusal allows, if its numbers tell. Under 1, the prompt itself is too long."""
        said = str(self)
        # The engine's own count comes first, as it includes the tokens reserved for speculative decoding.
        window, prompt = self.window, _number(_PROMPT, said) or prompt_length
        if window is not None and prompt is not None:
            return window - prompt
        return _number(_LONGEST_REPLY, said)


def is_overflow(said: str) -> bool:
    return bool(_WORDINGS.search(said))


def _number(pattern: re.Pattern[str], said: str) -> int | None:
    return int(found[found.lastindex or 0]) if (found := pattern.search(said)) else None
