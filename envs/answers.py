"""Separates a reply's answer from its reasoning."""

import bisect
import re
from collections.abc import Iterator

from ..inference.messages import reasoning_of
from ..protocol.trace import Trace

_NAMES = r"(?:\w+:)?think|thinking|thoughts?|reasoning|scratchpad"
_REASONING_TAG = re.compile(
    rf"(?P<open><(?:{_NAMES})>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|START_THINKING\|>|<\|channel\|>analysis"
    r"|<\|channel>thought|<\|inner_prefix\|>)|<channel\|>|<\|inner_suffix\|>"
    rf"|</(?:{_NAMES})>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<\|END_THINKING\|>|<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)
_ANSWER_TAG = re.compile(r"(?P<open><answer>)|</answer>", re.IGNORECASE)
_FENCE = re.compile(r"`{3,}+(\w*+)")
_CONCLUSION = re.compile(r"\\(?:boxed|fbox)\s*\{[^\n]{0,300}\}|</answer>|\n *```[ \t]*\n")
_SELF_TALK = re.compile(
    r"\A\W*(?:ok|okay|alright|so|we need|we are|we have|the user|first, I|I need|let's see)\b"
    r"|\b(?:wait|hm+|maybe|perhaps|actually|alternatively|I think|I guess|not sure|start over|thinking process"
    r"|let(?: me|'s) (?:re\w+|try|think|see|check|double|verify))\b",
    re.IGNORECASE,
)
_DOUBT = re.compile(r"\b(?:but|however|no|wrong|mistake|unless)\b|\?", re.IGNORECASE)
_QUOTES = ("'", '"', "`")
_CODE_BEFORE_TAG = re.compile(r"\n(?:  |\t)[^\n]*(?:[(=\[,] ?r?['\"]|return r?['\"]|# )[^\n]*\Z")


def final_answer(reply: Trace | str) -> str:
    """The text that a reward should grade: what follows the reasoning, or the last `<answer>` tag's content there.

    It is empty if the reasoning never ended. Pass the trace where you have one: only a trace shows a cut-off reply.
    """
    return answer_with_indent(reply).strip()


def answer_with_indent(reply: Trace | str) -> str:
    """`final_answer` with its white space, which matters in code."""
    text = without_reasoning(reply)
    answer, start = text, None
    for tag in _Markup(text).tags(_ANSWER_TAG):
        if not tag["open"] and start is not None and text[start : tag.start()].strip():
            answer = text[start : tag.start()]
        start = tag.end() if tag["open"] else None
    # A stop sequence removes the closing tag.
    return text[start:] if start is not None and answer is text else answer


def without_reasoning(reply: Trace | str) -> str:
    """All that follows the reply's reasoning."""
    text = reply if isinstance(reply, str) else reply.completion
    markup, start = _Markup(text), 0
    for tag in markup.tags(_REASONING_TAG):
        markup.in_reasoning = bool(tag["open"])
        start = markup.start = tag.end()
    # Many chat templates open the reasoning in the prompt, so a cut-off reply with no tag at all may be a draft.
    if markup.in_reasoning or (not start and isinstance(reply, Trace) and _may_be_cut_reasoning(reply)):
        return ""
    return text[start:]


def _may_be_cut_reasoning(trace: Trace) -> bool:
    turn = next((turn for turn in reversed(trace.turns) if turn.trained), None)
    if turn is None or turn.finish_reason not in ("length", "repetition"):
        return False
    # If the engine has set the reasoning apart, the content came after it.
    if any(map(reasoning_of, trace.messages[turn.message : turn.message + 1])):
        return False
    return not _has_concluded(trace.completion)


def _has_concluded(text: str) -> bool:
    """Whether the text holds a finished answer, and none of the self-talk that marks reasoning."""
    if _SELF_TALK.search(text):
        return False
    ends = [conclusion.end() for conclusion in _CONCLUSION.finditer(text)]
    return bool(ends) and not _DOUBT.search(text, ends[-1])


class _Markup:
    """Finds a text's tags, except those that the text only mentions, in quotes or in code."""

    def __init__(self, text: str) -> None:
        self.start = 0  # Earlier code fences do not count, since a draft may leave one open.
        self.in_reasoning = False
        self._text = text
        self._fences = list(_FENCE.finditer(text))

    def tags(self, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        return (tag for tag in pattern.finditer(self._text) if not self._is_mentioned(tag))

    def _is_mentioned(self, tag: re.Match[str]) -> bool:
        before, after = self._text[max(tag.start() - 120, 0) : tag.start()], self._text[tag.end() : tag.end() + 1]
        if after in _QUOTES and before.endswith(after) and not before.endswith("```"):
            return True
        if self.in_reasoning:
            return False
        first, following = (bisect.bisect_left(self._fences, at, key=re.Match.start) for at in (self.start, tag.end()))
        if (following - first) % 2 and following < len(self._fences):
            return not self._fences[following][1]  # A fence that names a language opens a block, and closes none.
        return after not in ("", "\n") and bool(_CODE_BEFORE_TAG.search("\n" * (tag.start() <= 120) + before))
