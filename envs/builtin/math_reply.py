"""Finds the stated answer in a reply to a math problem: its boxes, or failing those, its last result."""

import re

from .math_notation import SCALES, closing_brace, is_unit

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*(?:(\{)|([^\s$]+))")
_PLACEHOLDER = re.compile(
    r"(?:\\text\w*|\\[lc]?dots|\\[,;! ]|your|final|answer|here|q\.?e\.?d|\\checkmark"
    r"|\\(?:black)?square|[\s{}<>.…?_✓])*+",
    re.IGNORECASE,
)

# These read the text between two boxes.
_LAYOUT = re.compile(r"\\(?:text\w*|q?quad|[()\[\],;! \\])|[${}*]|^\s*(?:[-•]|\d+[.)])(?=\s)", re.MULTILINE)
_LISTING = re.compile(r"[\s,;/&(，、或和]*+(?:and\s*+)?|\s*+(?:[,;]|,?\s*+and)\s*+\w+\s*=\s*")
_ALTERNATIVE = re.compile(
    r"^\W*(?:\w+\W+){0,2}?(?:or|otherwise|alternatively|unless)\b"
    r"|\b(?:or|otherwise|else|alternatively|maybe|perhaps|possibly|(?:could|might|may)(?: also)? be)"
    r"(?:\W+(?:it|is|s|the|answer|be|even|\w\s*=))*\W*$"
)
_OTHER_READING = re.compile(r"\W*(?:or|alternatively|otherwise),? (?:if|assuming)\b")
_CORRECTION = re.compile(r"\b(?:wait|no|actually|rather|wrong|mistake|incorrect|instead|should|sorry|correct\w*)\b")

_MARKER = re.compile(
    r"^ *A:(?=.*\s*\Z)|(?<!#)####(?=\s*[-−$\\\d])|答案[是为：:]+"
    r"|(?<!(?:find|heck|rify) the )\banswer\b[*_\" ]*(?:(?:to (?:\w+ ){1,4})?is\b[*_ ]*:?|[:=]|$)",
    re.IGNORECASE | re.MULTILINE,
)
_FORMULA = re.compile(
    r"\$\$(.{1,500}?)\$\$|\\\[(.{1,500}?)\\\]|\\\((.{1,500}?)\\\)|(?<![\\\d])\$([^$\n]+)\$(?!\d)", re.S
)
_BOLD = re.compile(r"(?<![\w)])\*\*([^*\n]+)\*\*")
_WORD = re.compile(r"\W*([^\W\d_π]+(?:['’./-][^\W\d_]+)*)\W*")
_OPERATOR = re.compile(r"[-+*/=<>^−×≤≥]+|\\(?:times|cdot|[lg]eq?|in|pm)")
_MATH_WORDS = {"or", "and", "percent", "pi", "sqrt", "sin", "cos", "tan", "ln", "log", *SCALES}
_JOINT = "\ue000"  # Stands for a space inside a formula, while a line is split into words.


def box_groups(reply: str) -> list[list[str]]:
    """The content of each complete box, in order. Boxes that form a list or a choice are one group."""
    groups: list[list[str]] = []
    position = previous_end = 0
    reply = reply.replace("<|begin_of_box|>", r"\boxed{").replace("<|end_of_box|>", "}")  # GLM's box.
    while box := _BOX.search(reply, position):
        position = box.end()
        if box[1]:
            if (end := closing_brace(reply, box.start(1))) is None:
                continue
            content, position = reply[box.end() : end], end + 1
        else:
            content = box[2] if re.search(r"\d", box[2]) else ""
        if _PLACEHOLDER.fullmatch(content):
            continue
        if not (groups and _joins(reply[previous_end : box.start()])):
            groups.append([])
        groups[-1].append(content)
        previous_end = position
    return groups


def _joins(between: str) -> bool:
    words = " ".join(_LAYOUT.sub(" ", between).lower().split()) if len(between) < 300 else "."
    if _LISTING.fullmatch(words):
        return True
    is_choice = (len(words) < 80 and _ALTERNATIVE.search(words)) or _OTHER_READING.match(words)
    return bool(is_choice) and not _CORRECTION.search(words)


def unboxed_answer(reply: str, in_words: bool) -> str:
    """What follows the last "Answer:" or the like, or else the last result. `in_words` says that a word is expected."""
    reply = _FORMULA.sub(_as_one_word, re.sub(r"<<[^<>\n]*>>|<\|\w+\|>", "", reply).replace("。", ". "))
    for marker in reversed(list(_MARKER.finditer(reply))):
        line = reply[marker.end() :].lstrip("*_: \t\r\n").partition("\n")[0]
        sentence = re.split(r"(?<![ap]\.m)\.\s", line)[0].replace("**", "^" if re.search(r"\w\*\*\d", line) else "")
        sentence = re.split(r",? (?:because|since|as|which)\b", sentence)[0].replace("`", "")
        sentence = sentence if "{" in sentence else sentence.rstrip('}"').lstrip('"')  # As in JSON.
        if in_words or re.fullmatch(r"\W*[A-Za-z]\W*", sentence):
            return sentence.replace(_JOINT, " ")
        if results := _results(sentence):
            # In "the answer is 3 rows of 7 = 21", the first number is only an operand.
            return results[-1] if "=" in results[-1] and results[0][:1].isdigit() else results[0]
    for line in reversed(reply.strip().splitlines()):
        bold = [text for text in _BOLD.findall(line) if not text.endswith(":")]
        if in_words:
            return (bold[-1] if bold else line).replace(_JOINT, " ")
        if results := _results(" then ".join(bold)) or _results(line.replace("**", "")):
            return results[-1]
    return ""


def _as_one_word(formula: re.Match[str]) -> str:
    content = formula[formula.lastindex or 0]
    if formula[4] and re.match(r"[\d.,]+ [a-z]{2,}", content):  # Two prices, as in "$5 each and $".
        return formula[0]
    return "$" + re.sub(r"\s+", _JOINT, content.strip()) + "$"


def _results(sentence: str) -> list[str]:
    """The runs of mathematics between a sentence's words, each with its unit or its negation."""
    tokens = sentence.split()
    runs: list[list[str]] = [[]]
    for index, token in enumerate(tokens):
        word = None if re.search(r"[$\\]", token) else _WORD.fullmatch(token)
        name = word[1].lower() if word else ""
        is_variable = len(name) == 1 and any(map(_OPERATOR.fullmatch, tokens[max(index - 1, 0) : index + 2]))
        is_variable |= len(name) == 1 and bool(_OPERATOR.search(token))
        if not word or is_variable or name in _MATH_WORDS:
            runs[-1].append(token)
        elif runs[-1] and is_unit(name):
            runs[-1].append(rf"\text{{ {name}}}")
        else:
            runs.append([r"\text{not}"] if name in ("not", "isn't", "never") else [])
        if token.endswith((".", ":", "?")):
            runs.append([])
    texts = [re.sub(r"^(?:and|or) |(?:,? (?:and|or|\([^)]*))+$", "", " ".join(run)).strip(",;:?") for run in runs]
    return [text.replace(_JOINT, " ") for text in texts if re.search(r"[\d$π]|\\(?!text)", text)]
