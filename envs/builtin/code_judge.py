"""Runs inside the sandbox, on any Python from 3.8, and tests a reply's function without trusting it.

The tests run in this process, the judge. The reply runs in a child, forked before the judge has read the tests or the
word that means "passed". Calls go to the child, and only plain data comes back. So no exit status, printed text, object
or frame of the reply's can pass for a result.
"""

from __future__ import annotations

import builtins
import contextlib
import json
import os
import pickle
import resource
import select
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

MAX_OUTPUT = 1 << 20
MAX_VALUE = 64 << 20
SET_DUMPABLE = 4
COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


class Opaque:
    """Stands for a value that is not plain data. It equals nothing."""

    def __init__(self, truth: bool) -> None:
        self.truth = truth

    def __bool__(self) -> bool:
        return self.truth


def encode(value: Any) -> Any:
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, (bool, float, str)):
        return value
    if isinstance(value, int):
        return value if abs(value) < 1 << 63 else ["int", hex(value)]  # Decimal text has a limit on digits.
    if isinstance(value, dict):
        return ["dict", [[encode(key), encode(item)] for key, item in value.items()]]
    for name, kind in COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encode(item) for item in value]]
    if isinstance(value, (bytes, bytearray)):
        return ["bytes", value.hex()]
    if isinstance(value, complex) or type(value).__name__ in ("Decimal", "Fraction"):
        return [type(value).__name__, str(value)]
    if isinstance(value, Iterator):
        return ["iterator", [encode(item) for item in value]]
    if type(value).__name__ in ("range", "deque", "dict_keys", "dict_values", "dict_items"):
        return ["iterator", [encode(item) for item in value]]
    return ["opaque", bool(value)]


def decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    kind, content = data
    if kind in COLLECTIONS:
        return COLLECTIONS[kind](map(decode, content))
    if kind == "dict":
        return {decode(key): decode(item) for key, item in content}
    if kind in ("Decimal", "Fraction"):
        return getattr(__import__("decimal" if kind == "Decimal" else "fractions"), kind)(content)
    if kind == "iterator":
        return iter([decode(item) for item in content])
    if kind == "int":
        return int(content, 16)
    if kind == "bytes":
        return bytes.fromhex(content)
    return complex(content) if kind == "complex" else Opaque(bool(content))


def new_module(name: str) -> dict[str, Any]:
    sys.modules[name] = module = type(sys)(name)  # Dataclasses and pickle look their module up.
    return vars(module)


def load(programs: list[list[str]], name: str) -> Any:
    faults = []
    for sources in programs:
        try:
            compiled = [compile(source, "<reply>", "exec", dont_inherit=True) for source in sources]
        except (SyntaxError, ValueError) as error:
            faults.append(error)
            continue
        names = new_module("solution")
        for code in compiled:
            exec(code, names)
        return names[name]
    raise faults[0]


def serve(calls_fd: int, answers_fd: int) -> None:
    """The child: load the reply, then answer calls with a line of JSON each."""
    with open(calls_fd, "rb") as calls, open(answers_fd, "w") as answers:
        programs, name, memory = pickle.load(calls)
        with contextlib.suppress(ValueError):  # The sandbox's own limit is lower.
            resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        function = None
        while True:
            arguments, keywords = pickle.load(calls)
            try:
                function = function or load(programs, name)
                answer = {"value": encode(function(*arguments, **keywords))}
                answer["arguments"] = [
                    encode(given) if type(given) in (list, dict, set) else None for given in arguments
                ]
            except BaseException as error:
                kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                answer = {"raised": kind.__name__, "text": str(error)[:300], "loaded": function is not None}
            print(json.dumps(answer), file=answers, flush=True)


class Candidate:
    """The judge's handle on the child."""

    def __init__(self) -> None:
        calls, self.calls = os.pipe()
        self.answers, answers = os.pipe()
        self.output, output = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setsid()
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(output, 1)
                os.dup2(output, 2)
                for fd in (self.calls, self.answers, self.output, output):
                    os.close(fd)
                serve(calls, answers)
            finally:
                os._exit(0)
        for fd in (calls, answers, output):
            os.close(fd)
        os.set_blocking(self.calls, False)
        self.order: dict[str, Any] = {}
        self.start: tuple[float, float] | None = None
        self.printed = 0

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        try:
            request = pickle.dumps((arguments, keywords))
        except Exception as error:
            self.finish(f"the tests pass an argument that cannot be pickled: {error}")
        if self.start is None:
            os.write(1, self.order["started"].encode())
            request = pickle.dumps([self.order[key] for key in ("programs", "entry_point", "memory")]) + request
            self.start = self.clocks()
            signal.signal(signal.SIGALRM, self.check_time)
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        try:
            answer = json.loads(self.exchange(request))
            if "raised" not in answer:
                for given, after in zip(arguments, answer["arguments"]):  # noqa: B905
                    copy_back(given, decode(after))
                return decode(answer["value"])
            kind, text = getattr(builtins, answer["raised"]), str(answer["text"])
            # StopIteration would quietly end a test's loop over `map(candidate, ...)`.
            if not (answer["loaded"] and issubclass(kind, Exception)) or kind in (MemoryError, StopIteration):
                self.finish(f"{kind.__name__}: {text}")
            error = kind.__new__(kind)
            error.args = (text,)
        except Exception:
            self.finish("the code broke the channel to the tests")
        raise error

    def exchange(self, request: bytes) -> bytearray:
        answer = bytearray()
        while not answer.endswith(b"\n"):
            readable, writable, _ = select.select([self.answers, self.output], [self.calls] * bool(request), [])
            if writable:
                request = request[os.write(self.calls, request) :]
            if self.output in readable:
                self.printed += len(os.read(self.output, 1 << 16))
            if self.answers in readable:
                answer += (more := os.read(self.answers, 1 << 16))
                if not more:
                    self.finish("the code ended before the tests did")
            if self.printed > MAX_OUTPUT or len(answer) > MAX_VALUE:
                self.finish("too much output")
        return answer

    def clocks(self) -> tuple[float, float]:
        """Time without waits for a CPU, so that a busy machine fails no good answer, and time spent on a CPU."""
        now, running = time.monotonic(), 0.0
        for pid in ("self", self.pid):
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/schedstat") as file:
                ran, waited = file.read().split()[:2]
                now, running = now - int(waited) / 1e9, running + int(ran) / 1e9
        return now, running

    def check_time(self, *_: object) -> None:
        # Either clock will do: when both processes wait at once, the first loses that time twice.
        spent = max(now - start for now, start in zip(self.clocks(), self.start or ()))  # noqa: B905
        if spent > self.order["timeout"]:
            self.finish(f"timed out after {self.order['timeout']:g} s")

    def finish(self, fault: str | None) -> NoReturn:
        """Exits, and does not raise, since tests may catch anything."""
        try:
            os.write(2 if fault else 1, (fault or self.order["passed"]).encode(errors="replace"))
            os.kill(self.pid, signal.SIGKILL)
        finally:
            os._exit(1 if fault else 0)


def copy_back(given: Any, after: Any) -> None:
    """Tests may look at an argument that the function changed in place."""
    if type(given) is type(after) and isinstance(given, (list, dict, set)) and given != after and is_plain(after):
        given.clear()
        given.extend(after) if isinstance(given, list) else given.update(after)


def is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.items())
    return all(map(is_plain, value)) if isinstance(value, (list, tuple, set)) else not isinstance(value, Opaque)


def main() -> None:
    # Now the child, though the same user, can reach neither our memory nor our descriptors.
    with contextlib.suppress(ImportError):
        import ctypes

        ctypes.CDLL(None).prctl(SET_DUMPABLE, 0, 0, 0, 0)
    if any(os.access(folder, os.W_OK) for folder in sys.path):  # The child could rewrite what `decode` imports.
        __import__("decimal")
        __import__("fractions")
    candidate = Candidate()
    order = candidate.order = json.load(sys.stdin)
    with contextlib.suppress(OSError):  # Some runtimes keep the input in a file.
        os.truncate("/proc/self/fd/0", 0)

    def function(*arguments: Any, **keywords: Any) -> Any:
        return candidate.call(arguments, keywords)

    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    names = new_module("solution")
    try:
        exec(compile(order["preamble"], "<prompt>", "exec", dont_inherit=True), names)
        names[order["entry_point"]] = function
        exec(compile(order["test"], "<test>", "exec", dont_inherit=True), names)
        names["check"](function)
    except BaseException as error:
        candidate.finish(f"{type(error).__name__}: {error}"[:500].rstrip(": "))
    candidate.finish(None if candidate.start is not None else "the tests never call the function")


if __name__ == "__main__":
    main()
