"""Tells whether an exception among the tests is the tests' own bug. Runs inside the sandbox."""

from __future__ import annotations

import ast
import re
import traceback
from collections.abc import Iterator


def is_bug_of_tests(error: BaseException, sources: dict[str, str]) -> bool:
    """Whether no reply could pass: the tests lack a name or a module, on a path that every passing reply takes.

    A reply can cause any other exception by what it returns, and can choose a path that only failures take.
    `sources` has the tests' code by file name.
    """
    trees = {file: ast.parse(source) for file, source in sources.items()}
    missing = re.match(r"name '(\w+)' is not defined|module '[\w.]+' has no attribute '(\w+)'", str(error))
    if isinstance(error, (NameError, AttributeError)) and missing:
        name = missing[1] or missing[2]
        if missing[1] and any(name in bound_names(tree) for tree in trees.values()):
            return False  # As after a loop over the reply's empty result.
    elif isinstance(error, ModuleNotFoundError) or (isinstance(error, ImportError) and "cannot import" in str(error)):
        name = "import"
    else:
        return False
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in trees]
    # The name must stand in the tests' text, and not in a result that they pass to `eval` or `getattr`.
    if not frames or not any(_uses(node, name, frames[-1].lineno) for node in ast.walk(trees[frames[-1].filename])):
        return False
    for frame, used in zip(frames, [*(frame.name for frame in frames[1:]), name]):  # noqa: B905
        for node in (node for branch in _branches(trees[frame.filename]) for node in ast.walk(branch)):
            if _uses(node, used, frame.lineno) or (isinstance(node, ast.stmt) and _spans(node, frame.lineno)):
                return False
    return True


def _uses(node: ast.AST, name: str, line: int | None) -> bool:
    is_import = isinstance(node, (ast.Import, ast.ImportFrom))
    return name == ("import" if is_import else getattr(node, "id", getattr(node, "attr", None))) and _spans(node, line)


def _spans(node: ast.AST, line: int | None) -> bool:
    return getattr(node, "lineno", 0) <= (line or 0) <= getattr(node, "end_lineno", -1)


def bound_names(tree: ast.AST) -> set[str]:
    """Every name that the code assigns, defines or imports, in any scope."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler)) and node.name:
            names.add(node.name)
    return names


def _branches(tree: ast.AST) -> Iterator[ast.AST]:
    """The code that runs only under some condition."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.If, ast.While)):
            yield from node.body + node.orelse
        elif isinstance(node, ast.IfExp):
            yield from (node.body, node.orelse)
        elif isinstance(node, ast.Try):
            yield from node.handlers + node.orelse
            if node.handlers:  # An expected exception skips the rest of the body.
                yield from node.body[1:]
        elif isinstance(node, ast.For):
            yield from node.orelse
        elif isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or):
            yield from node.values[1:]
        elif isinstance(node, ast.Assert) and node.msg:
            yield node.msg
        if isinstance(body := getattr(node, "body", None), list):
            exits = [index for index, statement in enumerate(body) if _may_leave(statement)]
            yield from body[exits[0] + 1 :] if exits else ()


def _may_leave(statement: ast.stmt) -> bool:
    leaves = any(isinstance(node, (ast.Return, ast.Continue, ast.Break)) for node in ast.walk(statement))
    return leaves and not isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef))
