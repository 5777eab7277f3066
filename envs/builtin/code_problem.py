"""A coding task, in the columns of HumanEval, HumanEval+, MBPP, MBPP+, LiveCodeBench or APPS."""

import ast
import base64
import builtins
import json
import keyword
import pickletools
import sys
import warnings
import zlib
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, TypeAdapter, field_validator, model_validator

from ..env import Task
from .code_blame import bound_names

# LeetCode's starter code, and its solutions, use these without importing them.
_LEETCODE = """\
import bisect, collections, functools, heapq, itertools, math, operator, random, re, string, sys
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
from operator import *
from string import *
from typing import *
from builtins import *
from collections import Counter, OrderedDict
sys.setrecursionlimit(50_000)
"""
_OTHER_NAMES = {"prompt": ("text", "question_content"), "task_id": ("question_id",), "canonical_solution": ("code",)}


class CodeCase(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    input: str
    output: str
    testtype: str = "stdin"  # Or "functional": the input has a line of JSON for each argument, and the output is JSON.


class Problem(Task):
    prompt: str  # pyright: ignore[reportIncompatibleVariableOverride]
    entry_point: str = ""
    test: str = ""
    task_id: str | None = None
    canonical_solution: str = ""
    # EvalPlus
    base_input: list[list[Any]] = []
    plus_input: list[list[Any]] = []
    atol: NonNegativeFloat = 0
    assertion: str = ""
    # MBPP
    test_list: list[str] = []
    challenge_test_list: list[str] = []
    test_imports: list[str] = []
    test_setup_code: str = ""
    # LiveCodeBench
    public_test_cases: list[CodeCase] = []
    private_test_cases: list[CodeCase] | str = []  # Text stays compressed until it is needed: one row can hold 100 MB.
    starter_code: str = ""

    @model_validator(mode="before")
    @classmethod
    def _from_columns(cls, row: Any) -> Any:
        if not isinstance(row, dict):
            return row
        row = dict(row)
        for field, columns in _OTHER_NAMES.items():
            for column in columns:
                if row.get(column) and not row.get(field):
                    row[field] = row.pop(column)
        if row.get("public_test_cases") and not row.get("entry_point"):
            row["entry_point"] = _from_json(row.pop("metadata", None) or {}).get("func_name") or ""
        if pairs := _from_json(row.pop("input_output", None) or {}):
            if pairs.get("fn_name"):
                raise ValueError("input_output with fn_name is not read. Give the tests as public_test_cases")
            texts = [list(map(_as_lines, pairs[key])) for key in ("inputs", "outputs")]
            row["public_test_cases"] = [{"input": a, "output": b} for a, b in zip(*texts, strict=True)]
        if row.get("plus_input") in ({}, "{}"):  # As in one row of MBPP+.
            row["plus_input"] = []
        return row

    @field_validator("entry_point")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        if (name := name.strip()) and (not name.isidentifier() or keyword.iskeyword(name)):
            raise ValueError(f"{name!r} is not the name of a function")
        return name

    @field_validator("private_test_cases", mode="before")
    @classmethod
    def _unless_compressed(cls, cases: object) -> object:
        return json.loads(cases) if isinstance(cases, str) and cases.lstrip().startswith("[") else cases

    @model_validator(mode="after")
    def _can_be_tested(self) -> Self:
        # Found now, a broken test stops the start. Found later, it fails rollouts whose tokens are spent.
        if self.has_cases:
            if self.test or self.test_list:
                raise ValueError("it has both test cases and test code. Keep one of them")
            if not self.entry_point and any(case.testtype == "functional" for case in self.public_test_cases):
                raise ValueError("functional tests need an entry_point, or a func_name in metadata")
            return self
        if not (self.test_code().strip() or self.base_input or self.plus_input):
            raise ValueError(
                "it has no tests. Give it `test`, `test_list` or `public_test_cases`, "
                "or name their column, as in --column test=COLUMN"
            )
        try:
            tests = _parse(self.test_code())
        except SyntaxError as error:
            raise ValueError(f"the test is not valid Python: {error.msg}, in its line {error.lineno}") from None
        if (self.base_input or self.plus_input) and not (self.canonical_solution and self.entry_point):
            raise ValueError("base_input and plus_input need an entry_point, and a canonical_solution for the outputs")
        if not self.is_completion:
            if not self.reply_names():
                raise ValueError("the tests call no function that a reply could define")
        elif not self.entry_point:
            raise ValueError("it has no entry_point, the function's name. Use --column entry_point=COLUMN")
        elif self.test and "check" not in _definitions(tests):
            raise ValueError("the test must define `def check(candidate)`")
        elif self.entry_point not in (functions := _definitions(_parse(self.preamble()))):
            found = ", ".join(functions) or "no function"
            raise ValueError(f"entry_point is {self.entry_point!r}, but the prompt defines {found}")
        return self

    @property
    def has_cases(self) -> bool:
        return bool(self.public_test_cases or self.private_test_cases)

    @property
    def is_completion(self) -> bool:
        """Whether the prompt is Python that ends in the head of the function to write."""
        return not (self.has_cases or self.test_list or self.assertion)

    def question(self) -> str:
        """What the model is asked. A prompt in prose does not give the function's name, so a test or a stub follows."""
        if self.test_list:
            example = "\n".join(filter(None, [self.test_setup_code.strip(), self.test_list[0]]))
            return f"{self.prompt}\nYour code should pass tests such as this one:\n```python\n{example}\n```"
        if self.has_cases and self.starter_code.strip():
            return f"{self.prompt}\n\nComplete this Python code:\n```python\n{self.starter_code.rstrip()}\n```"
        if self.has_cases:
            what = (
                f"function `{self.entry_point}`" if self.entry_point else "program that reads stdin and writes stdout"
            )
            return f"{self.prompt}\n\nAnswer with a Python {what}, in a code block."
        return self.prompt

    def reference(self) -> str:
        """The task's own solution, as a whole module. Empty if it has none."""
        if not (self.is_completion and self.canonical_solution):
            return self.canonical_solution
        head = self.prompt if self.canonical_solution[0].isspace() else self.preamble()
        return head.removesuffix("\n") + "\n" + self.canonical_solution

    def preamble(self) -> str:
        """The imports and helpers that tests and replies both use."""
        if not self.is_completion:
            return _LEETCODE if self.has_cases else "\n".join(self.test_imports)
        try:
            _parse(self.prompt)
        except SyntaxError as error:
            try:
                _parse(stubbed := f"{self.prompt}\n    pass\n")
            except SyntaxError:
                raise ValueError(
                    f"the prompt must be Python that ends in a function's head: {error.msg}, in its line {error.lineno}"
                ) from None
            return stubbed
        return self.prompt

    def test_code(self) -> str:
        if self.is_completion or self.has_cases:
            return self.test
        parts = [self.test_setup_code, *self.test_list, *self.challenge_test_list, self.assertion, self.test]
        return "\n".join(part.strip() for part in parts if part)

    def reply_names(self) -> list[str]:
        """The names that the tests take from the reply. The reply cannot replace any other, such as `abs` or `math`."""
        if self.has_cases:
            return [self.entry_point, "Solution"] if self.entry_point else []
        if self.is_completion:
            return [self.entry_point]
        # MBPP+'s long test only calls the function that the short ones call, and is slow to parse.
        tests = _parse("\n".join(map(str.strip, [self.test_setup_code, *self.test_list, self.assertion])))
        used = dict.fromkeys(node.id for node in ast.walk(tests) if isinstance(node, ast.Name))
        bound = bound_names(tests) | bound_names(_parse(self.preamble()))
        try:
            defined = _definitions(_parse(self.canonical_solution))
        except SyntaxError:
            defined = []
        called = {getattr(node.func, "id", "") for node in ast.walk(tests) if isinstance(node, ast.Call)}
        free = [name for name in used if name not in bound and name in called]
        names = [name for name in free if name in defined] or [name for name in free if not hasattr(builtins, name)]
        return list(dict.fromkeys(filter(None, [self.entry_point, *names])))

    def test_modules(self) -> list[str]:
        """The standard modules that MBPP's tests use and leave to the solution to import."""
        nodes = ast.walk(_parse("\n".join(map(str.strip, [*self.test_list, self.assertion]))))
        used = {getattr(node.value, "id", "") for node in nodes if isinstance(node, ast.Attribute)}
        return sorted(used & sys.stdlib_module_names)

    def cases(self) -> list[CodeCase]:
        private = self.private_test_cases
        if isinstance(private, str):
            # LiveCodeBench pickles one string of JSON. Reading the pickle's opcodes runs none of them.
            opcodes = pickletools.genops(zlib.decompress(base64.b64decode(private))) if private else ()
            text = next((argument for _, argument, _ in opcodes if isinstance(argument, str)), "" if private else "[]")
            private = TypeAdapter(list[CodeCase]).validate_json(text)
        return self.public_test_cases + private


def _as_lines(value: Any) -> Any:
    return "\n".join(map(str, value)) if isinstance(value, list) else value


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Docstrings in public data hold escapes such as \d.
        return ast.parse(source)


def _definitions(module: ast.Module) -> list[str]:
    return [
        node.name for node in module.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    ]
