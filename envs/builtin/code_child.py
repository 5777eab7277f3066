"""The process that runs a reply's code, at the requests of the judge. It never holds the tests or their answers."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import types
from typing import Any

from .code_reply import define, whole_program
from .code_values import Transfer, attributes_of, describe_error, new_module, rebuild_error

MAX_PROGRAM_OUTPUT = 32 << 20


class ReplyServer:
    def __init__(self, requests: int, answers: int) -> None:
        self._requests, self._answers = open(requests, "rb"), open(answers, "w")  # noqa: SIM115
        self._order = json.loads(self._requests.readline())
        self._scope = new_module("solution")
        self._lent: dict[int, Any] = {}
        self._task_classes: list[str] = []
        self._loaded = False
        self._loop: Any = None
        with contextlib.suppress(ValueError):  # The sandbox's own limit is lower.
            resource.setrlimit(resource.RLIMIT_AS, (self._order["memory"], self._order["memory"]))

    def serve(self) -> dict[str, Any]:
        """Answer requests. Returns when the judge answers a callback."""
        while "do" in (request := json.loads(self._requests.readline())):
            self._task_classes = request["classes"]
            try:
                self._load()
                if any(entry[0] == "ndarray" for entry in request["with"][1]):
                    __import__("numpy")
                transfer = Transfer(self)
                answer = {"value": transfer.dump(getattr(self, f"do_{request['do']}")(*transfer.load(request["with"])))}
            except BaseException as error:
                answer = {**describe_error(error), "loaded": self._loaded}
            self._send(answer)
        return request

    def copies(self, kind: type) -> bool:
        return kind.__name__ in self._task_classes

    def find_class(self, name: str) -> Any:
        return found if isinstance(found := self._scope.get(name), type) else None

    def lend(self, value: Any) -> Any:
        self._lent[id(value)] = value
        return -id(value) if isinstance(value, types.CoroutineType) else id(value)

    def borrow(self, handle: Any) -> Any:
        if isinstance(handle, int):
            return self._lent[abs(handle)]
        if isinstance(handle, str):
            return self._find(handle)
        if "pickled" in handle:
            return pickle.loads(bytes.fromhex(handle["pickled"]))

        def call_back(*arguments: Any, **keywords: Any) -> Any:
            transfer = Transfer(self)
            self._send({"callback": handle["number"], "with": transfer.dump((arguments, keywords))})
            if "raised" in (answer := self.serve()):
                raise rebuild_error(answer, self)
            return transfer.load(answer["value"])

        async def wait() -> Any:
            return call_back()

        if handle["coroutine"]:
            return wait()
        return itertools.chain.from_iterable(iter(call_back, [])) if handle["iterator"] else call_back

    def do_call(self, function: Any, arguments: Any, keywords: Any) -> Any:
        return function(*arguments, **keywords)

    def do_method(self, value: Any, name: str, *arguments: Any) -> Any:
        built_in = {"bool": bool, "getattr": getattr, "iter": iter, "len": len, "setattr": setattr, "str": str}
        return built_in[name](value, *arguments) if name in built_in else getattr(value, name)(*arguments)

    def do_await(self, coroutine: Any) -> Any:
        self._loop = self._loop or __import__("asyncio").new_event_loop()  # Imported late, since it is slow.
        return self._loop.run_until_complete(coroutine)

    def do_take(self, iterator: Any, count: int) -> list[Any]:
        return list(itertools.islice(iterator, count))

    def do_state(self, value: Any) -> Any:
        return type(value).__name__, attributes_of(value)

    def do_is_instance(self, value: Any, kind: Any) -> bool:
        return isinstance(value, kind)

    def do_start(self, stdin: str) -> int:
        """Start the reply as a program. Its streams are files, as at a contest, so that neither side blocks."""
        self._stdout, self._stderr = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        with open("solution.py", "w", encoding="utf-8") as file:
            file.write(whole_program(self._order["reply"]))
        with tempfile.TemporaryFile() as given:
            given.write(stdin.encode(errors="replace"))
            given.seek(0)
            self._program = subprocess.Popen(
                [sys.executable, "-I", "-X", "utf8", "solution.py"],
                stdin=given,
                stdout=self._stdout,
                stderr=self._stderr,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_PROGRAM_OUTPUT, MAX_PROGRAM_OUTPUT)),
            )
        return self._program.pid

    def do_wait(self) -> tuple[int, str, str]:
        """The program's exit status, its output, and the end of its errors."""
        status = self._program.wait()
        with self._stdout, self._stderr:
            self._stdout.seek(0)
            self._stderr.seek(max(self._stderr.seek(0, os.SEEK_END) - 300, 0))
            return status, self._stdout.read().decode(errors="replace"), self._stderr.read().decode(errors="replace")

    def _load(self) -> None:
        order = self._order
        if not self._loaded and order["names"]:
            exec(compile(order["preamble"], "<prompt>", "exec", dont_inherit=True), self._scope)
            if not order["head"]:  # Or a missing method would be found among the imports.
                for name in order["names"]:
                    self._scope.pop(name, None)
            define(order["reply"], order["names"], order["head"], self._scope)
        self._loaded = True

    def _find(self, name: str) -> Any:
        if "Solution" in self._order["names"] and name != "Solution" and "Solution" in self._scope:
            return getattr(self._scope["Solution"](), name)
        if name not in self._scope:
            self._loaded = False  # No test may catch this.
            raise NameError(f"the reply does not define {name}")
        return self._scope[name]

    def _send(self, message: dict[str, Any]) -> None:
        print(json.dumps(message), file=self._answers, flush=True)
