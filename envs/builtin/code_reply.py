"""Finds the code in a reply. Runs inside the sandbox, since parsing a model's text can take any time and memory."""

from __future__ import annotations

import ast
import contextlib
import keyword
import re
import textwrap
from typing import Any

_OPENING = re.compile(r"([ \t]*)(`{3,}|~{3,})[ \t]*([\w+-]*)[^`]*|().*?(`{3,})([\w+-]*)[ \t]*")
_ONE_LINE = re.compile(r"```(?:(?i:python3?|py)\s+)?([^`]+)```")
_PYTHON = re.compile(r"(?i)(?:(?:python|py|pypy)[\d.]*|code)?")
_PLAIN_TEXT = re.compile(r"(?i)te?xt|plain(?:text)?|markdown|md")
_CODE = re.compile(r"^\s*(?:def|class|return) |\bprint\(", re.MULTILINE)
_QUOTED_BLOCK = re.compile(r"^> *```.*(?:\n>.*)*", re.MULTILINE)
# What may stand round bare code: a byte order mark, a label, a tag, or single backticks.
_WRAPPER = re.compile(
    r"\A\ufeff|\A\s*\w+: (?=def )|\A\s*`(?=def )|(?<![`])`\s*\Z|^<(?:code|solution)>|</(?:code|solution)>$"
    r"|^\[/?PYTHON\]$",
    re.MULTILINE,
)
_DEFINITION = re.compile(r"(?:async def|def|class) \w+ *[(:]|import \w|from [\w.]+ import |@\w|\w+ = ")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_HELPERS = (*_FUNCTIONS, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)


def define(reply: str, names: list[str], head: str, scope: dict[str, Any]) -> None:
    """Run the reply's code in `scope`. It should define `names`, or be the body for the function that ends `head`."""
    before, blocks = _split(reply)
    pieces = [_unindent(piece) for piece in (before, *blocks)]
    wanted = "|".join(map(re.escape, names))
    defines = re.compile(rf"^(?:(?:async +)?def|class) +(?:{wanted})\b|^(?:{wanted}) *= *\S", re.MULTILINE)
    found = [index for index, piece in enumerate(pieces) if defines.search(piece) and not _is_quote(piece, names)]
    if not found:
        if not head:
            raise NameError(f"the reply does not define {' or '.join(names)}")
        # Text before a fence is the body if the model took itself to be inside a block, which that fence closes.
        bodies = [block for block in blocks if re.search(r"\b(?:return|yield)\b", block)] or blocks
        _run(_with_body(head, [*bodies[:1], before]).body, scope)
        return
    last = found[-1]  # The last, as a reply may correct itself.
    code = _parse(pieces[last]) if last else _parse_amid_prose(pieces[0])
    earlier, later = _helpers(pieces[1:last]), _helpers(pieces[last + 1 :])
    for statement in earlier + later:
        with contextlib.suppress(Exception):  # It may belong to an example of use.
            _run([statement], scope)
    _run(code.body, scope)
    for statement in later:
        if isinstance(statement, _FUNCTIONS):
            with contextlib.suppress(Exception):
                _run([statement], scope)


def whole_program(reply: str) -> str:
    """The last block that both reads and prints, since an explanation may quote lines. Or else one that does either."""
    before, blocks = _split(reply)
    reads, prints = r"\binput\b|\bstdin\b|\bopen\(0|\bread\(0|fileinput", r"\bprint\b|\bstdout\b|\bwrite\(1"
    for signs in ((reads, prints), (reads,), (prints,)):
        for block in reversed(blocks):
            if all(re.search(sign, block) for sign in signs) and "(" in block:
                return _unindent(block)
    return _without_prose(_unindent(before), "")


def _run(statements: list[ast.stmt], scope: dict[str, Any]) -> None:
    exec(compile(ast.Module(statements, []), "<reply>", "exec", dont_inherit=True), scope)


def _parse(source: str) -> ast.Module:
    compile(source, "<reply>", "exec", dont_inherit=True)  # Parsing alone lets a stray `return` through.
    return ast.parse(source)


def _split(reply: str) -> tuple[str, list[str]]:
    """The text before the first fence, and the Python blocks. The last may lack its closing fence."""
    before: list[str] = []
    blocks: list[list[str]] = []
    plain: list[list[str]] = []
    lines, indent, fence = before, "", ""
    reply = _QUOTED_BLOCK.sub(lambda quote: re.sub(r"(?m)^> ?", "", quote[0]), reply.replace("\r\n", "\n"))
    for line in _WRAPPER.sub("", reply).split("\n"):
        if fence:
            text = line.strip()
            in_string = fence in line and any("\n".join(lines).count(quotes) % 2 for quotes in ('"""', "'''"))
            if text.startswith(fence) and not in_string:
                lines, fence = [], ""
                if not re.fullmatch(r"[`~]+\w+", text):  # With a language, it also opens the next block.
                    continue
            else:
                line = line[len(indent) :] if line.startswith(indent) else line
                code, closing, prose = line.partition(fence)
                # The fence may close on the last line of code. In a string or a comment it is text.
                closes = closing and not re.search("['\"#]", prose) and (not prose or not re.search("['\"#]", code))
                closes = closes and not in_string and code.strip() and "#" not in code
                lines.append(code if closes else line)
                if closes:
                    lines, fence = [], ""
                continue
        if (short := _ONE_LINE.search(line)) and not line.startswith("    "):
            blocks.append([short[1]])
        elif ("```" in line or "~~~" in line) and (opening := _OPENING.fullmatch(line)):
            indent, fence, language = opening.groups()[:3] if opening[2] else opening.groups()[3:]
            lines.append(line[: opening.start(5)] if opening[5] else "")
            lines = []
            if _PYTHON.fullmatch(language):
                blocks.append(lines)
            elif _PLAIN_TEXT.fullmatch(language):
                plain.append(lines)
        else:
            lines.append(line)
    if not any(map(_CODE.search, before + [line for block in blocks for line in block])):
        blocks += [block for block in plain if any(map(_CODE.search, block))]  # Or else it is output or pseudocode.
    return "\n".join(before), ["\n".join(block) for block in blocks]


def _unindent(code: str) -> str:
    """Remove the indent of the whole text, or the one space with which some tokenizers start a reply."""
    code = textwrap.dedent(code).lstrip("\n")
    return code[1:] if re.match(r" \S", code) else code


def _is_quote(code: str, names: list[str]) -> bool:
    """Whether the code only repeats a signature."""
    for ending in ("", "\n        pass", ": pass"):
        with contextlib.suppress(SyntaxError, ValueError):
            nodes = ast.walk(ast.parse(code.rstrip() + ending))
            bodies = [node.body for node in nodes if isinstance(node, _FUNCTIONS) and node.name in names]
            return bool(bodies) and all(_does_nothing(statement) for body in bodies for statement in body)
    return False


def _does_nothing(statement: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, (ast.Constant, ast.Name))
    return is_constant or isinstance(statement, ast.Pass)


def _helpers(blocks: list[str]) -> list[ast.stmt]:
    """The imports and definitions in the reply's other blocks."""
    statements: list[ast.stmt] = []
    for block in blocks:
        with contextlib.suppress(SyntaxError, ValueError):
            statements += [each for each in ast.parse(block).body if isinstance(each, _HELPERS)]
    return [each for each in statements if not (isinstance(each, _FUNCTIONS) and all(map(_does_nothing, each.body)))]


def _with_body(head: str, bodies: list[str]) -> ast.Module:
    head = head if head.endswith("\n") else f"{head}\n"
    faults = []
    for body in [body for body in bodies if body.strip()] or [""]:
        # As it is; with another indent or none; with its first line stripped, as some servers send it.
        readings = [body, textwrap.indent(textwrap.dedent(body), "    "), f"    {body.lstrip()}"]
        for indented in (*readings, re.sub(r"\A\s*[A-Z].*\n+", "", body)):  # Or after a line of prose.
            try:
                return _parse_amid_prose(indented, head) if indented[:1].isspace() else _parse(head + indented)
            except (SyntaxError, ValueError) as error:
                faults.append(error)
    raise faults[0]


def _parse_amid_prose(text: str, head: str = "") -> ast.Module:
    module = _parse(head + _without_prose(text, head))
    # "Done" and "Note: this" are valid Python.
    module.body = [
        each
        for each in module.body
        if not (_does_nothing(each) or (isinstance(each, ast.AnnAssign) and not each.value))
    ]
    return module


def _without_prose(text: str, head: str) -> str:
    """Remove each unindented line that is no Python, with what follows it up to the next definition."""
    lines = text.split("\n")
    while True:
        try:
            ast.parse(head + "\n".join(lines))
        except SyntaxError as error:
            start = end = (error.lineno or 0) - 1 - head.count("\n")
            line = lines[start] if 0 <= start < len(lines) else ""
            opens_block = "".join(lines[start + 1 : start + 2])[:1].isspace()
            if not line[:1].strip() or (opens_block and keyword.iskeyword(line.split()[0])) or _DEFINITION.match(line):
                raise
            while end < len(lines) and not _DEFINITION.match(lines[end]):
                end += 1
            del lines[start:end]
        else:
            return "\n".join(lines)
