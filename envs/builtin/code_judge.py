"""Runs inside the sandbox, on any Python from 3.8, and tests a reply's code without trusting it.

The tests run in this process, the judge. The reply runs in a child, forked before the judge has read the tests or the
word that means "passed". Calls go to the child, and only data comes back. So no exit status, printed text, object
or frame of the reply's can pass for a result.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import itertools
import json
import os
import pickle
import select
import signal
import sys
import time
import traceback
from collections.abc import Coroutine, Iterator
from typing import Any, NoReturn

from .code_blame import is_bug_of_tests
from .code_cases import ReferenceCases, same_output, same_value
from .code_child import ReplyServer
from .code_remote import RemoteObject
from .code_values import Transfer, describe_error, new_module, rebuild_error

MAX_OUTPUT = 1 << 20
MAX_VALUE = 64 << 20
SET_DUMPABLE = 4
REFERENCE_TIMES = 4  # On EvalPlus's inputs, a reply also gets this many times what the reference took.


class UnsendableValue(Exception):
    pass


class Candidate:
    """The judge's handle on the child."""

    program: int | None = None  # The pid of the reply, while it runs as a program.
    last_times: dict[Any, list[float]] = {}  # By pid. A program that has ended has no file in /proc.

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
                ReplyServer(calls, answers).serve()
            finally:
                os._exit(0)
        for fd in (calls, answers, output):
            os.close(fd)
        os.set_blocking(self.calls, False)
        self.order: dict[str, Any] = {}
        self.start: tuple[float, float] | None = None
        self.printed = 0
        self.scope: dict[str, Any] = {}  # The tests' globals.
        self.callbacks: list[Any] = []
        self.borrowed: dict[int | str, RemoteObject] = {}

    def ask(self, action: str, *arguments: Any) -> Any:
        """Have the child run its method `do_<action>`. What the reply raises is raised here."""
        transfer = Transfer(self)
        classes = [name for name, value in self.scope.items() if isinstance(value, type) and self.find_class(name)]
        request = _line({"do": action, "with": transfer.dump(arguments), "classes": classes})
        if self.start is None:
            os.write(1, self.order["started"].encode())
            request = (
                _line({key: self.order[key] for key in ("reply", "names", "head", "preamble", "memory")}) + request
            )
            self.start = self.clocks()
            signal.signal(signal.SIGALRM, self.check_time)
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        try:
            while "callback" in (answer := json.loads(self.exchange(request))):
                request = _line(self.call_back(answer))
            if "raised" not in answer:
                return transfer.load(answer["value"])
            error = rebuild_error(answer, self)
            # StopIteration would quietly end a test's loop over `map(candidate, ...)`.
            if not (answer["loaded"] and isinstance(error, Exception)) or type(error) in (MemoryError, StopIteration):
                self.finish(f"{type(error).__name__}: {answer['text']}")
            vars(error)["from_reply"] = True
        except Exception:
            self.finish("the code broke the channel to the tests")
        raise error

    def call_back(self, request: dict[str, Any]) -> dict[str, Any]:
        transfer = Transfer(self)
        arguments, keywords = transfer.load(request["with"])
        try:
            return {"value": transfer.dump(self.callbacks[request["callback"]](*arguments, **keywords))}
        except Exception as error:
            return describe_error(error)

    def copies(self, kind: type) -> bool:
        return kind.__module__ == "solution"

    def find_class(self, name: str) -> Any:
        found = self.scope.get(name)
        return found if isinstance(found, type) and self.copies(found) else None

    def lend(self, value: Any) -> Any:
        """The reply may call a function of the tests, or read an iterator. Its attributes would lead to the answers."""
        if isinstance(value, RemoteObject):
            return value._handle
        if isinstance(value, type) and self.copies(value):
            return value.__name__
        is_iterator, is_coroutine = isinstance(value, Iterator), isinstance(value, Coroutine)
        if is_coroutine:
            value = functools.partial(_run_coroutine, value)
        if not (is_iterator or callable(value)):
            try:
                return {"pickled": pickle.dumps(value).hex()}  # Safe in this direction only.
            except Exception as error:
                raise UnsendableValue(f"the tests pass an argument that cannot be pickled: {error}") from None
        self.callbacks.append((lambda: list(itertools.islice(value, 1))) if isinstance(value, Iterator) else value)
        return {"number": len(self.callbacks) - 1, "iterator": is_iterator, "coroutine": is_coroutine}

    def borrow(self, handle: Any) -> Any:
        remote = self.borrowed.setdefault(handle, RemoteObject(self.ask, handle))

        async def wait() -> Any:
            return self.ask("await", remote)

        return wait() if isinstance(handle, int) and handle < 0 else remote  # A coroutine's handle is negative.

    def restart_clock(self, program: int | None = None) -> None:
        if self.start is not None:
            self.start = (float("inf"), float("inf"))  # The timer may fire between these lines.
            self.program = program
            self.start = self.clocks()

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
        for pid in ("self", self.program or self.pid):
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/schedstat") as file:
                self.last_times[pid] = [int(field) / 1e9 for field in file.read().split()]
            ran, waited = (self.last_times.get(pid) or [0, 0])[:2]
            now, running = now - waited, running + ran
        return now, running

    def check_time(self, *_: object) -> None:
        # Either clock will do: when both processes wait at once, the first loses that time twice.
        spent = max(now - start for now, start in zip(self.clocks(), self.start or ()))  # noqa: B905
        if spent > self.order["timeout"]:
            self.finish(f"timed out after {self.order['timeout']:g} s")

    def finish(self, fault: str | None, verdict: str | None = None) -> NoReturn:
        """Exits, and does not raise, since tests may catch anything."""
        try:
            os.write(2, (fault or "").encode(errors="replace"))
            os.write(1, self.order.get(verdict or "", "").encode())
            os.killpg(self.pid, signal.SIGKILL)
        finally:
            os._exit(1 if fault else 0)


def _line(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _run_coroutine(coroutine: Any) -> Any:
    """In a thread, since the tests' own event loop may be waiting for the reply."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def run_test_code(candidate: Candidate, order: dict[str, Any]) -> None:
    scope = candidate.scope
    scope.update({name: importlib.import_module(name) for name in order["modules"]})
    exec(compile(order["preamble"], "<prompt>", "exec", dont_inherit=True), scope)
    scope.update({name: candidate.borrow(name) for name in order["names"]})
    if "unittest" in order["test"]:
        raise_unittest_faults(candidate)
    try:
        exec(compile(order["test"], "<test>", "exec", dont_inherit=True), scope)
        if order["head"] and order["test"]:
            result = scope["check"](candidate.borrow(order["names"][0]))
            if isinstance(result, Coroutine):
                result = importlib.import_module("asyncio").run(result)
            if result is False:
                candidate.finish("check returned False")
    except SystemExit as ending:
        # The tests may end so, but not a result of the reply's that they evaluate.
        if ending.code or any(frame.filename == "<string>" for frame in _frames(ending)):
            raise


def raise_unittest_faults(candidate: Candidate) -> None:
    """A runner of unittest only records a failure, and the tests need not look at its result."""
    result = importlib.import_module("unittest").TestResult
    result.addError = result.addFailure = lambda _, test, fault: report(candidate, fault[1])
    result.addSubTest = lambda _, test, subtest, fault: fault and report(candidate, fault[1])


def _frames(error: BaseException) -> traceback.StackSummary:
    return traceback.extract_tb(error.__traceback__)


def run_with_reference(candidate: Candidate, order: dict[str, Any]) -> None:
    # The reference runs before the reply does, so its faults are errors whatever the reply.
    started, scope = time.process_time(), new_module("reference")
    exec(compile(order["reference"], "<reference>", "exec", dont_inherit=True), scope)
    cases = ReferenceCases(order, scope)
    order["timeout"] += REFERENCE_TIMES * (time.process_time() - started)
    run_test_code(candidate, order)
    for index, arguments in enumerate(cases.inputs):
        if not cases.accepts(
            index, candidate.ask("call", candidate.borrow(order["names"][0]), copy.deepcopy(arguments), {})
        ):
            candidate.finish(f"wrong result for input {index + 1} of {len(cases.inputs)}")


def run_function_cases(candidate: Candidate, order: dict[str, Any]) -> None:
    cases = [
        ([json.loads(line) for line in given.split("\n") if line.strip()], json.loads(expected))
        for given, expected in order["cases"]
    ]
    for number, (arguments, expected) in enumerate(cases, 1):
        candidate.restart_clock()
        if not same_value(candidate.borrow(order["names"][0])(*arguments), expected, 0, from_json=True):
            candidate.finish(f"wrong result in test {number} of {len(cases)}")


def run_program_cases(candidate: Candidate, order: dict[str, Any]) -> None:
    for number, (given, expected) in enumerate(order["cases"], 1):
        candidate.restart_clock()
        candidate.restart_clock(candidate.ask("start", given))
        status, printed, errors = candidate.ask("wait")
        candidate.restart_clock()
        if status or not same_output(printed, expected):
            fault = f"exit status {status}" if status else "wrong output"
            candidate.finish(f"{fault} in test {number} of {len(order['cases'])}. {errors}")


def report(candidate: Candidate, error: BaseException) -> NoReturn:
    signal.setitimer(signal.ITIMER_REAL, 0)
    text = f"{type(error).__name__}: {error}"[:500].rstrip(": ")
    if isinstance(error, AssertionError) or hasattr(error, "from_reply"):
        candidate.finish(text)
    lines = [frame.lineno for frame in _frames(error) if frame.filename == "<test>"]
    sources = {"<test>": candidate.order["test"], "<prompt>": candidate.order["preamble"]}
    is_broken = isinstance(error, UnsendableValue) or is_bug_of_tests(error, sources)
    candidate.finish(
        text + (f", in line {lines[-1]} of the test" if lines else ""), "broken" if is_broken else "raised"
    )


def main() -> None:
    # Now the child, though the same user, can reach neither our memory nor our descriptors.
    with contextlib.suppress(ImportError):
        import ctypes

        ctypes.CDLL(None).prctl(SET_DUMPABLE, 0, 0, 0, 0)
    candidate = Candidate()
    order = candidate.order = json.load(sys.stdin)
    with contextlib.suppress(OSError):  # Some runtimes keep the input in a file.
        os.truncate("/proc/self/fd/0", 0)
    if "numpy" in order["reply"]:  # Now, before the reply could rewrite it.
        with contextlib.suppress(ImportError):
            importlib.import_module("numpy")
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    candidate.scope = new_module("solution")
    if order["cases"]:
        run = run_function_cases if order["names"] else run_program_cases
    else:
        run = run_with_reference if order["inputs"] else run_test_code
    try:
        run(candidate, order)
    except BaseException as error:
        report(candidate, error)
    if candidate.start is None:
        candidate.finish("the tests never call the function")
    candidate.finish(None, "passed")
