"""Finds a check that no work of the model could pass.

The search runs before the model's first turn. Afterwards, the model could have deleted a program or forged status 127.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from shlex import quote

from ...runtimes import Sandbox

_SUBSTITUTION = r"\$\((?!\()([^()]*)\)"
_TOKEN = re.compile(
    r"#[^\n]*|(?P<end>&&|\|\||[;|\n]|&(?!>))|(?P<redirect>\d*(?:<(?![<(])|&?>>?)&?[ \t]*[^\s;&|()]+)"
    rf"""|(?P<word>(?:{_SUBSTITUTION}|'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;&|()<>'"`\\])+)|(?P<other>\S)""",
    re.DOTALL,
)
_PLAIN = re.compile(r"[\w./+-]+")
_SHEBANG = re.compile(r"#! *(?:/usr/bin/env +)?([\w./+-]+\r?)")
_INTERPRETER = re.compile(r"(?:ba)?sh|python[\d.]*|pytest|node|perl|ruby")
_NAME_OF_A_CHECK = re.compile(r"(?<![a-z])(?:check|test|verif|grade|validat)|^(?:/usr)?/bin/")
# What follows one of these may not run, or may find its commands elsewhere.
_ENDS_THE_SEARCH = {"if", "case", "while", "until", "for", "function", "{", "[[", "exit", "source", ".", "eval"}
_CAN_INSTALL = 'can_install() ( IFS=:; for d in $PATH; do [ -w "$d" ] && exit 0; done; exit 1 )'
_HAS_PYTEST = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('pytest'))"
_COMPILES = "import sys; compile(sys.stdin.buffer.read(), sys.argv[1], 'exec')"


class CheckProbe:
    """A script that prints what is wrong with a check, and runs no part of it.

    `described` is the text that the model can read. What it names may be the model's to make or to install.
    """

    def __init__(self, check: str, check_files: Mapping[str, str], described: str, has_network: bool) -> None:
        self._files = {PurePosixPath(path).name: text for path, text in check_files.items()}
        self._described, self._has_network = described, has_network
        self._scripts, self._lines = [check], [_CAN_INSTALL]
        for script in self._scripts:  # The list grows by the shell scripts that the check runs.
            # With extglob, which a script may switch on as it runs.
            self._require(f'[ -z "$BASH" ] || printf %s {quote(script)} | "$BASH" -O extglob -n 2>&1', "")
            for program, *arguments in _required_commands(script):
                self._add_command(program, arguments)

    async def find_fault(self, box: Sandbox) -> str:
        script = "\n".join(self._lines) + "\n"
        result = await box.run("command -v bash > /dev/null && exec bash; exec sh", stdin=script, timeout=60)
        return result.stdout.strip()[-500:]

    def _require(self, test: str, fault: str) -> None:
        self._lines.append(f'said=$({test}) || {{ echo {quote(fault)} "$said"; exit; }}')

    def _add_command(self, program: str, arguments: list[str]) -> None:
        if "/" in program:
            self._add_file(program, None)
        else:
            excuse = " || can_install" * (self._has_network or self._is_described(program))
            self._require(f"command -v -- {program}{excuse}", f"{program}: command not found")
        if program.startswith("python") and arguments[:2] == ["-m", "pytest"] and not self._has_network:
            self._require(f"{program} -c {quote(_HAS_PYTEST)} < /dev/null", f"{program} has no pytest")
        operands = [word for word in arguments if not re.fullmatch(r"-[a-bd-ln-zA-Z]+", word)]  # Not -c or -m.
        is_script = operands and "." in operands[0] and _PLAIN.fullmatch(operands[0])
        if is_script and _INTERPRETER.fullmatch(PurePosixPath(program).name):
            self._add_file(operands[0], program)

    def _add_file(self, path: str, interpreter: str | None) -> None:
        name, scripts = PurePosixPath(path).name, "\n".join(self._scripts)
        if (text := self._files.get(name)) is None:
            may_be_made = self._is_described(name) or re.search(r"\b(?:cd|make)\b", scripts) or scripts.count(name) > 1
            if _NAME_OF_A_CHECK.search(path) and not may_be_made:
                self._require(f"[ -e {path} ]", f"{path} is in neither files nor check_files")
            return
        if interpreter is None:
            if not (shebang := _SHEBANG.match(text)):
                if not text.startswith("#!") and "chmod" not in scripts:
                    self._require("false", f"{path} is not executable, since it does not start with #!")
                return
            interpreter = str(shebang[1])
            self._require(f"command -v -- {quote(interpreter)}", f"{path} needs {interpreter!r}")
        if re.fullmatch(r"(?:.*/)?(?:ba)?sh", interpreter) and text not in self._scripts:
            self._scripts.append(text)
        elif re.fullmatch(r"(?:/.*/)?python[\d.]*", interpreter):
            compiles = f"printf %s {quote(text)} | {interpreter} -c {quote(_COMPILES)} {path} 2>&1"
            self._require(f"! command -v {interpreter} > /dev/null || {compiles}", f"{path} is not valid Python:")

    def _is_described(self, name: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", self._described))


def _required_commands(script: str) -> Iterator[list[str]]:
    """The words of the simple commands that every passing run of the script reaches."""
    script = script.replace("\\\n", " ") + "\n"
    words: list[str] = []
    inner: list[str] = []  # The command's substitutions.
    for token in _TOKEN.finditer(script):
        if token["other"]:  # A subshell, a function or a here-document.
            return
        if word := token["word"]:
            if word.startswith("PATH=") or (not words and word in _ENDS_THE_SEARCH):
                return
            inner += re.findall(_SUBSTITUTION, word) if "'" not in word.partition("$(")[0] else []
            if words or not re.match(r"\w+=|(?:!|exec|time)$", word):
                words.append(word)
        elif end := token["end"]:
            has_fallback = end == "||" and not re.match(r"\s*exit +[1-9]", script[token.end() :])
            if not has_fallback:
                yield from (command for text in inner for command in _required_commands(text))
                yield from [words] if words and _PLAIN.fullmatch(words[0]) else []
            if end == "||":
                return
            words, inner = [], []
