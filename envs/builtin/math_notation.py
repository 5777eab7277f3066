"""Rewrites an answer as LaTeX that math-verify reads rightly. It is used for both the task and the reply."""

import re
import unicodedata
from typing import NamedTuple

SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}  # Powers of ten.
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")

# Each entry spells one unit. Two answers differ if they name different entries.
_SPELLINGS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, in inch inches, "
    "ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter millilitre, "
    "l liter litre, gal gallon, ms millisecond, s sec second, min minute, h hr hour, day, week, month, yr year, "
    "dollar usd, cent, euro, deg degree, rad radian, mph, kph, am, pm, bc bce, ad ce, north, south, east, west, "
    "left, right, increase, decrease, profit gain, loss"
)
_UNITS = {word: entry.split()[0] for entry in _SPELLINGS.split(", ") for word in entry.split()}
_PRODUCTS = {"am", "pm", "bc", "bce", "ad", "ce", "mg", "ms", "hr"}  # Outside \text, these may be variables.
_QUALIFIER = re.compile(
    r"\b(?:not|no|or|than|least|most|plus|minus|squared|cubed|factorial|half|halves|thirds?|fourths?|fifths?"
    r"|\w+enths?|\w+dths?|negative|pi|sqrt|sin|cos|tan|log|ln|if|unless|dozens?|lakhs?|crores?)\b|\btimes\s+\S|^[ei]$|[百千万亿]"
)

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "—": "-", "⁄": "/", "°": r"^\circ ", "~": " ", "€": "", "£": "", "¥": "", "\u200b": ""}
    | {"₹": "", "₩": "", "或": " or ", "和": " and ", "、": ",", "。": "."}
    | {
        symbol: f"\\{name} "
        for symbol, name in zip(
            "×·⋅÷±∓π∞≤≥≠≈∪∈∅θαβ",
            "times cdot cdot div pm mp pi infty le ge ne approx cup in emptyset theta alpha beta".split(),  # noqa: SIM905
            strict=True,
        )
    }
)
_TEXT = r"\\(?:text(?:rm|it|bf|sf|tt|normal)?|mbox|mathrm|operatorname)\s*"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\$) +([a-zA-Z])\.?$", r"\\text{ \1}"),  # A letter after the formula is no variable.
        (r"(?<!\\)\\[()\[\]]|\\?\$|\\(?:displaystyle|left|right|[bB]igg?[lr]?)(?![a-zA-Z])", ""),
        (r"\\(?:(?:text)?color|[hv]?phantom|hspace)\s*\{[^{}]*\}|\\(?:[lL]arge|LARGE|[hH]uge|small)(?![a-zA-Z])", ""),
        (r"\\(?:nice|s)frac", r"\\frac"),
        (r"\\begin\{cases\}(.*?)\\\\(.*?)\\end\{cases\}", lambda rows: _as_list(rows[0])),
        (r"(?<=[\d})])\*\*(?=[-\d(])", "^"),
        (r"([_^])(-?\d+)", r"\1{\2}"),
        (r"(\\[dt]?frac) *(\d) *(\d)", r"\1{\2}{\3}"),
        (r"(?<=\d)(?:\{,\}|,\\!|\\[,;: ]| )\s*(?=\d{3}(?!\d))", ""),  # Thousands.
        (r"(?<=\d)\{,\}(?=\d)", "."),
        (r"(?<!\\)\\(?:[,;:! ]|q?quad)|\s", " "),
        (r"(\.\d*?)(\d+?)\2{2,} *(?:\.\.\.|\\[lc]?dots)", r"\1\\overline{\2}"),  # 0.333...
        (r"\\dot *\{?(\d)\}?(?:(\d*)\\dot *\{?(\d)\}?)?", r"\\overline{\1\2\3}"),
        (r"^[\s*]+|[\s*.]+$", ""),
        (r"\*\*", "^"),
        (r"(?<=\d) +x +(?=10\^)", r"\\times "),
        (r"(?<=\d)" + _TEXT + r"\{([eE][-+]?)\}(?:\{([-+]?\d+)\}|([-+]?\d+))", r"\1\2\3"),
        (r"(?<=\d)(?:st|nd|rd|th|\^\{?" + _TEXT + r"\{(?:st|nd|rd|th)\}\}?)$", ""),
        (r"^" + _TEXT + r"\{[^{}\d]*(?:\bis|:|\bRs\.?|USD) *\}(?=.)", ""),  # A label, as in "Answer: 5".
        (r"(?i)^(\\text\{)? *(?:(?:the )?(?:final )?answer(?: is|:)|option|choice) +", r"\1"),
        (r"(?<=[\d}]) *\\Omega$", r"\\text{ ohm}"),
        (r"(?<=[\d}]) *\\mu *" + _TEXT + r"\{ *", r"\\text{ micro"),
        (r"\\langle(.*?)\\rangle", r"(\1)"),
        (r"\\varnothing|^\\\{ *\\\}$", r"\\emptyset"),
        (
            r"\\(?:math(?:bf|tt|sf|it)|boldsymbol|bm|boxed|fbox|underline)\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}",
            r"\1",
        ),
        (r"\\(?:bf|rm)(?![a-zA-Z])", ""),
        (_TEXT + r"\{(\s*(?:[^{}]*\d[^{}]*|,?\s*(?:and|or)|[,;ei%]|\\%|\(?[A-J]\))\s*)\}", r" \1 "),
        (_TEXT, r"\\text"),
        (r"√\s*(?:\(([^()]*)\)|\{([^{}]*)\}|([\d.]+|\w))", r"\\sqrt{\1\2\3}"),
        (r"∛\s*(?:\(([^()]*)\)|\{([^{}]*)\}|([\d.]+|\w))", r"\\sqrt[3]{\1\2\3}"),
        (r"\\sqrt\[([3579])\]\{-([\d.]+)\}", r"(-\\sqrt[\1]{\2})"),  # The real root.
        (r"(?<![\\a-zA-Z])(sqrt|pi|sin|cos|tan|ln|log)(?![a-zA-Z])", r"\\\1"),
        (r"\\sqrt\s*\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
        (r"(?<![\d.}^_])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # A mixed number.
        (r"(?<=[\d}]) *(?:\\text\{ *per ?cent *\}|per ?cent\b|\\?%)", r"\\%"),
        (r"(?<![\d.])\.(?=\d)", "0."),
        (r"(?<![\d.])(?<!\d,)0+(?=\d+\.\d)", ""),
    )
]
_SCALE = re.compile(rf"(?<=[\d}}])\s*(\\text\{{)?\s*({'|'.join(SCALES)})s?\b", re.IGNORECASE)
_REPEATING = re.compile(r"(\d+)\.(\d*)\\(?:overline|bar)\s*\{?(\d+)\}?")
_EXPONENT = re.compile(r"(?<![\w.^])(\d+(?:\.\d*)?)[eE]\+?(-?)0*(\d+)(?![\w.])")
_EULER = re.compile(r"(?<![\d.])\d+e[-+][1-9](?!\d)")  # 2e-1 may be 0.2, or twice Euler's number less one.
_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2}(?:,\d{3})+(?!\d)")
_CHOICE = re.compile(r"\(?([A-J])(?:\)|[.:] )\s*([\w\\$].*|-\d.*)")
_SEPARATOR = re.compile(r"\\[{}]|[(\[{}\])]|(?P<cut>[,;]|(?<![\\a-zA-Z])(?:and|or)(?![a-zA-Z]))")
_POWER = r"(?:\s*\^\s*\{?-?\d\}?)?"
_TEXT_UNIT = re.compile(rf"(?<=[\w}})\]!%])\s*((?:\\text\{{[^{{}}]*\}}{_POWER}\s*(?:/|\\cdot)?\s*)+)$")
_BARE_UNIT = re.compile(rf"(?:(?<=[\d}}%])|(?<=\\pi ))\s*([a-zA-Z][a-zA-Z./]+(?: +[a-zA-Z./]+)*{_POWER})$")
_DEGREES = re.compile(r"\s*(?:\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree)(?!\s*\d)(?:\s*[CF]$)?")


class Part(NamedTuple):
    """One value of an answer."""

    latex: str
    unit: str = ""  # Empty if there is none, or one that is not known, such as "apples".
    in_set: bool = False  # Whether it stands between a set's braces, and so has no place in an order.


def readings(answer: str) -> list[list[Part]]:
    """The ways to read an answer, each as a list of its parts. "100,200" is one number or two."""
    text = _tidy(answer)
    texts = list(choice.groups()) if (choice := _CHOICE.fullmatch(text)) else [text]
    texts = [_EXPONENT.sub(r"\1\\times 10^{\2\3}", each) for each in texts] + [text] * bool(_EULER.search(text))
    texts = [
        reading
        for each in texts
        for reading in (
            _THOUSANDS.sub(lambda number: number[0].replace(",", ""), each),
            _THOUSANDS.sub(lambda number: number[0].replace(",", "" if ",0" in number[0] else ", "), each),
        )
    ]
    return [parts for each in dict.fromkeys(texts) if (parts := _parts(each))]


def split(latex: str) -> list[str]:
    """Split at each comma, "and" and "or" that is outside brackets."""
    pieces, depth, start = [], 0, 0
    for token in _SEPARATOR.finditer(latex):
        if not token["cut"]:
            depth += 1 if token[0] in ("(", "[", "{", r"\{") else -1
        elif not depth:
            pieces.append(latex[start : token.start()])
            start = token.end()
    return [piece.strip() for piece in (*pieces, latex[start:]) if piece.strip()]


def closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for token in re.compile(r"\\.|[{}]").finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return token.start()
    return None


def is_unit(word: str) -> bool:
    return word != "in" and bool(_known_unit(word.replace(".", "")))


def in_words(latex: str) -> str | None:
    """The answer as lower-case text, if it is words or a choice's letter and no formula."""
    text = " ".join(re.sub(r"\\text|[{}()]", " ", latex).split()).strip(".!\"'")
    if not re.fullmatch(r"[^\W\d_]+(?:[ '’-][^\W\d_]+)*", text) or ("-" in text and r"\text" not in latex):
        return None
    is_text = r"\text" in latex or re.fullmatch(r"[A-E]|(?i:yes|no|odd)", text) or any(map(_is_word, text.split()))
    return text.casefold() if is_text else None


def _tidy(text: str) -> str:
    text = re.sub("[⁰¹²³⁴-⁹⁻]+", r"^{\g<0>}", re.sub("[₀-₉]+", r"_{\g<0>}", re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)))
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    if (word := re.sub(r"\\text|[{} ]", "", text).lower()) in _NUMBERS and (len(word) > 3 or "text" in text):
        return str(_NUMBERS.index(word))
    text = _SCALE.sub(lambda scale: rf"\times 10^{{{SCALES[scale[2].lower()]}}}{scale[1] or ''}", text)
    return _REPEATING.sub(_as_fraction, re.sub(r"\\text\{\s*\}", "", text)).strip()


def _as_list(cases: str) -> str:
    """A system of equations as a list. A function in pieces stays as it is."""
    rows = cases.removeprefix(r"\begin{cases}").removesuffix(r"\end{cases}").split("\\\\")
    return ", ".join(rows) if all(re.fullmatch(r"[^&]*&?=[^&]*|\s*", row) for row in rows) else cases


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, period = decimal.groups()
    return rf"\frac{{{whole}{fixed}{period}-{whole}{fixed}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def _parts(text: str) -> list[Part]:
    if members := re.fullmatch(r"(?:\w\s*\\in\s*)?\\?\{((?:(?!\\[{}]|\\mid|[|:]).)+?)\\?\}", text):
        is_set = text.endswith(r"\}") or closing_brace(text, text.index("{")) == len(text) - 1
        text = members[1] if is_set else text
    parts = []
    for piece in split(text):
        exact, _, rounded = piece.partition(r"\approx")
        part = _without_unit((rounded if rounded and re.fullmatch(r"\s*\\?[a-zA-Z]*\s*", exact) else exact).strip())
        if len(re.findall(sign := r"\\(?:pm|mp)(?![a-zA-Z])", part.latex)) == 1:
            parts += [Part(re.sub(sign, each, part.latex), part.unit) for each in "+-"]
        else:
            parts.append(part)
    return [part._replace(in_set=True) for part in parts] if members and members[0].endswith(r"\}") else parts


def _without_unit(latex: str) -> Part:
    if base := re.fullmatch(r"(\d[\dA-F.]*)_\{?\(?(\d+)\)?\}?", latex):
        return Part(base[1], f"base {base[2]}")
    unit = ""
    if not in_words(latex) and (found := _TEXT_UNIT.search(latex) or _BARE_UNIT.search(latex)):
        name = re.sub(r"\\text|\\cdot|[{}.]", "", found[1]).lower().strip()
        first = re.split(r"[ /^]", name)[0]
        is_named = (len(first) > 1 and _known_unit(first) and first not in _PRODUCTS) or _is_word(first)
        is_certain = found.re is _TEXT_UNIT or is_named or first == "sq" or ":" in latex or re.search("[./]", found[1])
        # A lone letter is a variable if the formula has others, or if no unit is written so.
        others = re.search("[a-zA-Z]", re.sub(r"\\[a-zA-Z]+|^\w *=", "", latex[: found.start()]))
        if len(name) == 1 and (others or name not in "acfghjklmnstvw") and " " not in found[1]:
            return Part(latex[: found.start()] + " " + re.sub(r"\\text|[{}]", "", found[1]))
        if is_certain and not _QUALIFIER.search(name) and not re.fullmatch(r"[a-z]+/(?![sh]\b)[a-z]", found[1]):
            latex, unit = latex[: found.start()].strip(), _known_unit(name)
    if _DEGREES.search(latex) and not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", latex):
        latex, unit = _DEGREES.sub("", latex).strip(), "deg"
    return Part(latex, unit)


def _known_unit(name: str) -> str:
    powers = {"square": "2", "sq": "2", "cubic": "3"}
    words = re.findall(r"[a-z]+|\d", name)
    units = [_UNITS.get(word) or _UNITS.get(word.removesuffix("s")) for word in words if word.isalpha()]
    if len(known := [unit for unit in units if unit]) != 1:  # A rate has too many spellings to compare.
        return ""
    return known[0] + "".join(powers.get(word) or word for word in words if word in powers or word.isdigit())


def _is_word(letters: str) -> bool:
    """Whether the letters are a word, and not a product such as abcd or a polygon such as ACBD."""
    is_sorted = list(letters) == sorted(letters)
    return len(letters) > 3 and not is_sorted and bool(re.search("[aeiou]", letters[1:]) or letters.istitle())
