"""Finding the code in a reply."""

import re
import textwrap

_FENCE = re.compile(r"([ \t]*+)(`{3,}+|~{3,}+)[ \t]*+([\w+-]*+)[^`]*+")  # Possessive, so linear on any line.
_PYTHON = ("", "py", "python", "python3")
_DEFINITION = re.compile(r"^(?:def|class|import|from) ", re.MULTILINE)


def programs_in(reply: str, prompt: str, preamble: str, name: str) -> list[list[str]]:
    """Readings of the reply, likeliest first, each a list of sources to run in order.

    The sandbox takes the first that compiles: compiling a model's text can take any amount of time and memory.
    """
    reply = reply.rpartition("</think>")[2].replace("\r\n", "\n")
    before, blocks = _split(reply)
    head = re.compile(rf"^def\s+{re.escape(name)}\s*\(", re.MULTILINE)
    if whole := [index for index, block in enumerate(blocks) if head.search(block)]:
        code = blocks[whole[-1]]  # The last, as a reply may quote the prompt or correct itself.
        helpers = [block for block in blocks[: whole[-1]] if _DEFINITION.match(block.lstrip("\n"))]
        helpers = [block for block in helpers if not head.search(block)]
        return [[preamble, *helpers, code], [preamble, code]] if helpers else [[preamble, code]]
    if head.search(before):
        return [[preamble, before], [preamble, _without_prose(before)]]
    # Text before a fence is the body if the model took itself to be inside a block, which that fence closes.
    bodies = [body for body in (*blocks[:1], before) if body.strip()] or [""]
    prompt = prompt if prompt.endswith("\n") else f"{prompt}\n"
    return [
        [prompt + indented]
        for body in bodies
        # As it is; with another indent or none; with its first line stripped, as some servers send it.
        for indented in (body, textwrap.indent(textwrap.dedent(body), "    "), f"    {body.lstrip()}")
    ]


def _split(reply: str) -> tuple[str, list[str]]:
    """The text before the first fence, and the Python blocks. The last may lack its closing fence."""
    before: list[str] = []
    blocks: list[list[str]] = []
    lines, opening = before, None
    for line in reply.split("\n"):
        fence = _FENCE.fullmatch(line)
        if fence and not opening:
            lines, opening = [], fence
            if fence[3].lower() in _PYTHON:
                blocks.append(lines)
        elif fence and opening and fence[2].startswith(opening[2]) and len(fence[1]) < len(opening[1]) + 4:
            lines, opening = [], None
        else:
            lines.append(line.removeprefix(opening[1]) if opening else line)
    return "\n".join(before), ["\n".join(block) for block in blocks]


def _without_prose(text: str) -> str:
    lines = text.split("\n")
    return "\n".join(line for line in lines if not line[:1].strip() or _DEFINITION.match(line) or line[0] in "@)")
