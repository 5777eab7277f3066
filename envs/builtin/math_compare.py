"""Decides with math-verify whether a reply states a task's answer. Only a checker process imports this module."""

import functools
import re
from decimal import Decimal
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig, normalize_latex
from math_verify import grader, verify

from .math_notation import Part, closing_brace, in_words, readings, split
from .math_reply import box_groups, unboxed_answer

ROUNDED_DIGITS = 6  # A decimal with this many significant digits may be a rounding. A shorter one is exact.

# Its own removal of units takes the b of 3a+2b, so math_notation.py removes them.
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_NAMED = re.compile(r"([a-zA-Z](?:_\{?\w+\}?)?)\s*=")
# The parser takes any two numbers side by side for a mixed number, so that 2(3) would be 5.
_FACTOR = re.compile(
    r"(?:(?<![\d.^_])\d+|\)|\\binom\{\d+\}\{\d+\}) *(?=\\binom|\((?:\\frac|[^()a-zA-Z,])+\))"
    r"|(?:\)|\\binom\{\d+\}\{\d+\}) *(?=\d|\\frac)"
)
# A time is no ratio, and a date no difference.
_TIME = re.compile(r"[012]?\d:[0-5]\d|[012]?\d:[0-5]\d:[0-5]\d")
_DATE = re.compile(r"\d{4}-\d\d?-\d\d?|\d\d?/\d\d?/\d{4}")


def read_answer(answer: str) -> list[list[Part]]:
    """The readings of a task's answer. There are none if it is broken."""
    if groups := box_groups(answer):
        answer = ", ".join(groups[-1])
    elif re.search(r"\banswer\b", answer, re.IGNORECASE):
        answer = unboxed_answer(answer, in_words=False) or answer
    if closing_brace(f"{{{answer} }}", 0) != len(answer) + 2:
        return []
    found = readings(answer)
    for part in found[0] if found else ():
        _parse(part.latex, True, True)  # Now, so that an answer that is too slow to read is not blamed on the reply.
    return found


def states(reply: str, expected: list[list[Part]]) -> bool:
    is_text = all(in_words(part.latex) for part in expected[0])
    groups = box_groups(reply) or [[unboxed_answer(reply, is_text)]]
    return any(_same_parts(gold, given) for gold in expected for given in _given(groups, len(gold)))


def _given(groups: list[list[str]], count: int) -> list[list[Part]]:
    """The readings of the last group of boxes, joined by earlier groups for as long as parts are missing."""
    last = readings(groups[-1][0]) if len(groups[-1]) == 1 else []
    if any(len(parts) >= count for parts in last):
        return last
    listed: list[Part] = []
    distinct: list[Part] = []
    for group in reversed(groups):
        parts = [part for box in group for reading in readings(box)[:1] for part in reading]
        listed, distinct = parts + listed, _distinct(parts + distinct, count + 4)
        if len(distinct) >= count:
            break
    return [listed, distinct]


def _distinct(parts: list[Part], limit: int) -> list[Part]:
    kept: list[Part] = []
    for part in parts:
        if len(kept) < limit and not any(_same(other, part) for other in kept):
            kept.append(part)
    return kept


def _same_parts(gold: list[Part], given: list[Part]) -> bool:
    if len(gold) == 1 < len(given):
        if len(intervals := gold[0].latex.split(r"\cup")) > 1:  # As "x < 2 or x > 3".
            return _same_parts([Part(interval) for interval in intervals], given)
        return _same_in_order(_coordinates(gold[0]), given)
    if len(given) == 1 < len(gold):
        return _same_in_order(gold, _coordinates(given[0]))
    if len(_names(gold)) > 1 and not _names(given):
        return _same_in_order(gold, given)
    if len(gold) != len(given):
        return False
    unmatched = given.copy()
    for part in gold:
        if (match := next((other for other in unmatched if _same(part, other)), None)) is None:
            return False
        unmatched.remove(match)
    return True


def _same_in_order(gold: list[Part], given: list[Part]) -> bool:
    if any(part.in_set and not _NAMED.match(part.latex) for part in gold + given):
        return False
    if len(_names(given)) == len(given) and not _names(gold):  # (x, y), whichever the reply names first.
        given = sorted(given)
    elif len(_names(given)) == 1 and not _names(gold):  # "x = 1 or x = 2" is no point and no interval.
        return False
    return len(gold) == len(given) and all(map(_same, gold, given))


def _names(parts: list[Part]) -> set[str]:
    return {named[1] for part in parts if (named := _NAMED.match(part.latex))}


def _coordinates(part: Part) -> list[Part]:
    inside = re.fullmatch(r"(?:\([a-z, ]+\)\s*=\s*)?\((.*)\)", part.latex)
    return [Part(latex) for latex in split(inside[1])] if inside else []


def _same(gold: Part, given: Part) -> bool:
    if gold.unit and given.unit and gold.unit != given.unit:
        return False
    a, b = (re.sub(r"\\text|\s", "", part.latex) for part in (gold, given))
    if a == b and not re.search(r"\d\s+\d", given.latex):
        return True
    if words := in_words(gold.latex):
        return words == in_words(rf"\text{{{given.latex}}}")
    if {gold.unit, given.unit} & {"am", "pm"} or (_TIME.fullmatch(a) and ":" in b) or _DATE.fullmatch(a):
        return a.lstrip("0").removesuffix(":00") == b.lstrip("0").removesuffix(":00")
    if re.search(r"\d\s+\d", given.latex):  # The parser would add or multiply the two numbers.
        return False
    if max(a.count(":"), b.count(":")) > 1:  # The parser would divide twice, and make 1:2:3 equal 1:6.
        return a.count(":") == b.count(":") and all(map(_same, _ratios(gold), _ratios(given)))
    # Both sides get the same settings, or their variables would differ.
    is_real = not grader.should_treat_as_complex(f"{gold.latex} {given.latex}")
    letters = set(re.findall("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+", "", gold.latex)))
    ignore_case = len(letters) == len({letter.lower() for letter in letters})
    left, right = (_parse(part.latex, is_real, ignore_case) for part in (gold, given))
    if left is None or right is None:
        return False
    if isinstance(left, sympy.Eq) and isinstance(left.lhs, sympy.Add) and left.rhs == 0 and "=" not in b:
        return False  # The plane x + y + z = 0 is not the number 0.
    return verify(left, right, allow_set_relation_comp=True, timeout_seconds=0)


def _ratios(part: Part) -> list[Part]:
    first, *others = part.latex.split(":")
    return [Part(rf"\frac{{{other}}}{{{first}}}") for other in others]


@functools.lru_cache(maxsize=256)
def _parse(latex: str, is_real: bool, ignore_case: bool) -> Any:
    try:
        normal = normalize_latex(latex.removeprefix("+"), _NORMALIZATION)
        normal = _FACTOR.sub(r"\g<0>\\cdot ", normal)
        conversion = ConversionConfig(lowercase_symbols=ignore_case)
        return latex2sympy(normal, is_real=is_real, normalization_config=None, conversion_config=conversion)
    except Exception:
        _, equals, result = latex.rpartition("=")
        return _parse(result, is_real, ignore_case) if equals and not re.search(r"[<>!]=", latex) else None


def _numbers_agree(gold: Any, given: Any, *_: int) -> bool:
    """math-verify's comparison of two values, with a relative tolerance."""
    if isinstance(gold, sympy.MatrixBase | sympy.MatrixExpr) or isinstance(given, sympy.MatrixBase | sympy.MatrixExpr):
        gold, given = gold.doit(), given.doit()
        is_alike = getattr(gold, "shape", None) == getattr(given, "shape", None)
        return is_alike and all(map(_numbers_agree, gold.flat(), given.flat()))
    if not (isinstance(gold, sympy.Expr) and isinstance(given, sympy.Expr)):
        return False
    # One side may leave out the percent sign. But 0.25% is not the fraction 0.25.
    gold_percent, given_percent = (_percentage(value) for value in (gold, given))
    if gold_percent is not None and given_percent is None and _close(gold_percent, given):
        return True
    if given_percent is not None and gold_percent is None and abs(given_percent) >= 1 and _close(gold, given_percent):
        return True
    return _close(gold, given)


def _difference(equation: Any) -> sympy.Expr:
    return equation.lhs - equation.rhs


def _solutions_agree(gold: Any, given: Any, *precision: int) -> bool:
    """math-verify's comparison of two relations by their solutions, but for equations that have none."""
    if isinstance(gold, sympy.Eq) and isinstance(given, sympy.Eq) and not sympy.solve(gold, gold.free_symbols):
        factor = sympy.simplify(_difference(gold) / _difference(given))
        return bool(gold.free_symbols and factor.is_number and factor.is_finite and factor != 0)
    return _solve_and_compare(gold, given, *precision)


def _percentage(value: Any) -> Any:
    return value.doit() * 100 if value.has(sympy.UnevaluatedExpr) and not value.free_symbols else None


def _close(a: Any, b: Any) -> bool:
    decimals = {number: Decimal(str(number)) for number in a.atoms(sympy.Float) | b.atoms(sympy.Float)}
    exact = {number: sympy.Rational(*decimal.as_integer_ratio()) for number, decimal in decimals.items()}
    a, b = a.xreplace(exact).doit(), b.xreplace(exact).doit()
    if a == b or a.free_symbols or b.free_symbols:
        return a == b or (bool(decimals) and sympy.expand(a - b) == 0)
    if not decimals and a.is_Rational and b.is_Rational:
        return False
    tolerance = max(map(_relative_error, decimals.values()), default=1e-80)
    error = abs((a - b).evalf(30, maxn=200)) / abs(a.evalf(30))
    return bool(error.is_comparable and error <= tolerance)


def _relative_error(decimal: Decimal) -> float:
    """How far the value that was rounded to this decimal may lie from it."""
    _, digits, exponent = decimal.normalize().as_tuple()
    if len(digits) < ROUNDED_DIGITS or int(exponent) >= 0:
        return 1e-15
    return max(0.50001 / int("".join(map(str, digits))), 1e-15)


# math-verify rounds to six decimal places, so that all tiny numbers are equal, and has no setting for a relative
# tolerance. Its comparisons of sets, intervals, matrices and equations all end in this one function.
grader.sympy_numeric_eq = _numbers_agree
_solve_and_compare, grader.sympy_solve_and_compare = grader.sympy_solve_and_compare, _solutions_agree
