"""Tests that are data: inputs with their outputs, or inputs for a reference solution. Runs inside the sandbox."""

from __future__ import annotations

import ast
import contextlib
import copy
import math
import re
from decimal import Decimal
from typing import Any

TOLERANCE = 1e-6
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")


def same_output(printed: str, expected: str) -> bool:
    """Line by line and word by word. Only a decimal fraction may differ, by the tolerance."""
    ours, theirs = ([line.split() for line in text.strip().split("\n")] for text in (printed, expected))
    if ours == theirs or list(map(len, ours)) != list(map(len, theirs)):
        return ours == theirs
    return all(map(_same_word, printed.split(), expected.split()))


def _same_word(word: str, expected: str) -> bool:
    if word == expected or "." not in word + expected or not (_NUMBER.fullmatch(word) and _NUMBER.fullmatch(expected)):
        return word == expected
    if "." not in expected:
        return Decimal(word) == Decimal(expected)
    return math.isclose(float(word), float(expected), abs_tol=TOLERANCE)


def same_value(value: Any, expected: Any, tolerance: float, *, from_json: bool = False) -> bool:
    """Equality, with a tolerance for floats at any depth. JSON has no tuples, so there one may stand for a list."""
    if isinstance(expected, float) and isinstance(value, (int, float)):
        both_nan = value != value and expected != expected
        return both_nan or math.isclose(value, expected, rel_tol=1e-7, abs_tol=tolerance or TOLERANCE)
    if isinstance(expected, (list, tuple)) and isinstance(value, (list, tuple)):
        if len(value) != len(expected) or not (from_json or isinstance(value, list) == isinstance(expected, list)):
            return False
        pairs = zip(value, expected)  # noqa: B905
        return value == expected or all(same_value(*pair, tolerance, from_json=from_json) for pair in pairs)
    if isinstance(expected, dict) and isinstance(value, dict) and value.keys() == expected.keys():
        return all(same_value(value[key], expected[key], tolerance, from_json=from_json) for key in expected)
    return bool(value == expected)


class ReferenceCases:
    """EvalPlus's tests: inputs, on which a reply must agree with the task's own solution."""

    def __init__(self, order: dict[str, Any], scope: dict[str, Any]) -> None:
        self._name, self._tolerance, self._scope = order["names"][0], order["atol"], scope
        self._as_sets = f"set({self._name}(" in order["test"]
        example = _example_arguments(order["test"], self._name) if not order["head"] else None
        self.inputs = [_shaped_like(arguments, example) for arguments in order["inputs"]]
        self._outputs = [scope[self._name](*copy.deepcopy(arguments)) for arguments in self.inputs]
        self._gives_matches = any(isinstance(output, re.Match) for output in self._outputs)

    def accepts(self, index: int, value: Any) -> bool:
        expected: Any = self._outputs[index]
        if self._name == "find_zero" and "poly" in self._scope:  # HumanEval/32, where any root is right.
            residuals = [abs(self._scope["poly"](*self.inputs[index], root)) for root in (value, expected)]
            return residuals[0] <= max(residuals[1], self._tolerance or TOLERANCE)
        if self._gives_matches:
            return bool(value) == bool(expected)
        return set(value) == set(expected) if self._as_sets else same_value(value, expected, self._tolerance)


def _example_arguments(test: str, name: str) -> list[Any] | None:
    for node in ast.walk(ast.parse(test)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == name:
            with contextlib.suppress(ValueError):
                return [ast.literal_eval(argument) for argument in node.args]
    return None


def _shaped_like(value: Any, example: Any) -> Any:
    """MBPP+ stores tuples and complex numbers as JSON's lists and text. An assertion shows what they were."""
    if isinstance(value, list) and isinstance(example, (list, tuple, set)):
        models = list(example) or [None]
        return type(example)(_shaped_like(item, models[min(i, len(models) - 1)]) for i, item in enumerate(value))
    if isinstance(value, dict) and isinstance(example, dict) and example:
        return {key: _shaped_like(item, next(iter(example.values()))) for key, item in value.items()}
    if isinstance(value, str) and isinstance(example, (int, float, complex)):
        with contextlib.suppress(ValueError):
            return complex(value) if "j" in value else float(value)
    return value
