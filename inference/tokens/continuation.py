"""A turn that is sampled in parts, because the engine aborted its call to load new weights."""

from collections.abc import Callable
from typing import Any

from ...protocol.arrays import Arrays, clip
from ...protocol.tokens import VersionSpan, pack_ids, unpack_ids
from ..call import Settings
from ..completion import ABORT, Completion, Sampled
from .arrays import check_like, missing_in_part
from .rows import WIDTH, Earlier

# With one of these, the next token depends on which tokens were sampled and which were prompt. A second call would
# take its first part for prompt, and so sample from another distribution.
_READS_THE_OUTPUT = (
    *("presence_penalty", "frequency_penalty", "bad_words", "thinking_token_budget", "repetition_detection"),
    *("response_format", "structured_outputs", "json_schema", "regex", "ebnf", "grammar", "structural_tag"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "stop_regex"),
    *("logits_processors", "custom_logit_processor"),
)


def can_continue(settings: Settings, repetition_reads_prompt: bool) -> bool:
    """`repetition_reads_prompt` is whether the engine's repetition penalty counts the prompt's tokens too."""
    if settings.get("repetition_penalty", 1) != 1 and not repetition_reads_prompt:
        return False
    return not any(settings.get(name) for name in _READS_THE_OUTPUT)


class PartialTurn:
    def __init__(self, prompt_ids: bytes, earlier: Earlier | None = None) -> None:
        self.prompt_ids = prompt_ids
        self.ids: list[int] = []
        self.parts = 0
        self._logprobs = b""
        self._versions: list[VersionSpan] = []
        self._arrays: Arrays = {}
        self.like = earlier.arrays if earlier else {}  # The arrays that its next part must have.
        # The positions that it or its row has, in the arrays that cover prompts.
        self.covered = earlier.covered(prompt_ids) if earlier and earlier.arrays else 0

    def restore(self, saved: Completion) -> bool:
        """Go on from what an earlier attempt had sampled, if that was for this very prompt."""
        if isinstance(saved.tokens, Sampled) and saved.tokens.prompt_ids == self.prompt_ids:
            self.add(unpack_ids(saved.tokens.token_ids), saved.tokens.logprobs, saved.versions, saved.tokens.arrays)
        return bool(self.ids)

    def add(self, ids: list[int], logprobs: bytes, versions: list[VersionSpan], arrays: Arrays) -> None:
        """Raises, and keeps nothing, if the part's arrays would leave a gap."""
        before = len(self.ids)
        if ids and (arrays or self.like):
            self._add_arrays(arrays)
        self._versions += [(start + before, end + before, version) for start, end, version in versions]
        self.ids += ids
        self._logprobs += logprobs
        self.parts += 1

    def _add_arrays(self, arrays: Arrays) -> None:
        check_like(arrays, self.like)
        for name, pieces in arrays.items():
            if self.ids and name not in self._arrays and not pieces[0].covers_prompt:
                raise missing_in_part(name)
        for name, pieces in arrays.items():
            own = self._arrays.get(name, [])
            self._arrays[name] = own + clip(pieces, own[-1].end, pieces[-1].end) if own else pieces
        self.like = self._arrays
        self.covered = min((pieces[-1].end for pieces in arrays.values() if pieces[0].covers_prompt), default=0)

    def next_call(self, settings: Settings) -> tuple[bytes, Settings]:
        """The prompt and the settings that ask for the rest."""
        if not (done := len(self.ids)):
            return self.prompt_ids, settings
        rest = dict(settings)
        for name in ("max_tokens", "min_tokens"):
            if isinstance(rest.get(name), int):
                rest[name] = max(0, rest[name] - done)
        if isinstance(rest.get("seed"), int):  # Or the rest would draw the random numbers that the first part drew.
            rest["seed"] = (rest["seed"] + done * 1_000_003) % 2**31
        return self.prompt_ids + pack_ids(self.ids), rest

    def cut_at_stop(self, stops: list[str], decode: Callable[[list[int]], str]) -> bool:
        """End with the token that completes the first stop string. No call saw one that spans two parts."""

        def has_stop(length: int) -> bool:
            text = decode(self.ids[:length])
            return any(stop in text for stop in stops if stop)

        low, high = 1, len(self.ids)
        if not has_stop(high):
            return False
        while low < high:
            low, high = (low, middle) if has_stop(middle := (low + high) // 2) else (middle + 1, high)
        del self.ids[low:]
        self._logprobs = self._logprobs[: low * WIDTH]
        self._versions = [(start, min(end, low), version) for start, end, version in self._versions if start < low]
        end = len(self.prompt_ids) // WIDTH + low
        self._arrays = {name: clip(pieces, 0, end) for name, pieces in self._arrays.items()}
        return True

    def fill(self, completion: Completion | None = None) -> Completion:
        """Give a completion these tokens. By default it is an aborted one with no message, for the log of calls."""
        message: dict[str, Any] = {}
        completion = completion or Completion(message, ABORT)
        completion.input_tokens, completion.output_tokens = len(self.prompt_ids) // WIDTH, len(self.ids)
        completion.tokens = Sampled(self.prompt_ids, pack_ids(self.ids), self._logprobs, self._arrays.copy())
        completion.versions = self._versions.copy()
        return completion
