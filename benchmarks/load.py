"""Sends the same single-turn work in each server's own wire, on a plain socket, and checks every answer.

A task's prompt has 0.5 KB and the model's answer 1 KB. The answer is right for even tasks and wrong for odd ones.
"""

import contextlib
import time
from abc import ABC, abstractmethod
from typing import Any, Self

import msgpack
import zmq

from rolloutd.protocol.codec import pack, unpack
from rolloutd.protocol.frames import SIGNATURE, Header
from rolloutd.protocol.messages import ModelSpec, RunRequest

from .figures import WrongWork, require
from .programs.endpoint import COMPLETION
from .servers import Program

PROMPT = "Read the question with care, and show your work. " * 10 + "What is 6 * 7?"
PATIENCE = 180
KEY_VARIABLE, KEY = "BENCH_KEY", "bench-0123456789"

Outcome = tuple[int, float | None, str, dict[str, float]]  # A request's number, reward, completion and metrics.


class Load(ABC):
    """One client's socket. Entering waits until the server is ready."""

    GREETING: tuple[bytes, ...]
    READY = "success"  # The field of the answer that says so.

    def __init__(self, server: Program, url: str = "") -> None:
        self.server = server
        self.url = url
        self.sent = 0

    @abstractmethod
    def request(self, number: int, answer: str, model: str) -> list[bytes]: ...

    @abstractmethod
    def outcome(self, frames: list[bytes]) -> Outcome | None:
        """None for a message that comes ahead of a reply."""

    def __enter__(self) -> Self:
        # A greeting may be answered late or never, so greetings have a socket of their own.
        self.socket, self._greeter = _dealer(self.server.address), _dealer(self.server.address)
        give_up = time.monotonic() + PATIENCE
        while self.server.running and time.monotonic() < give_up:
            self._greeter.send_multipart(self.GREETING)
            if self._greeter.poll(1000) and unpack(self._greeter.recv_multipart()[-1])[self.READY]:
                return self
            time.sleep(0.05)
        raise WrongWork("a server did not become ready")

    def __exit__(self, *_: object) -> None:
        self.socket.close()
        self._greeter.close()

    def send(self, delay: float = 0) -> int:
        """Ask for a rollout whose model call takes `delay` seconds. Gives the request's number."""
        number, self.sent = self.sent, self.sent + 1
        self.socket.send_multipart(self.request(number, "41" if number % 2 else "42", f"after-{delay:g}"))
        return number

    def finish(self) -> tuple[int, dict[str, float]]:
        """The number and the metrics of the next rollout to end."""
        while (outcome := self.outcome(self.receive())) is None:
            pass
        number, reward, completion, metrics = outcome
        require((reward, completion) == (1 - number % 2, COMPLETION), "a rollout went wrong", outcome)
        return number, metrics

    def run(self, rollouts: int, in_flight: int, delay: float = 0) -> list[float]:
        """Gives the seconds that each took, in the order of sending."""
        first, started, seconds = self.sent, {}, [0.0] * rollouts
        for done in range(rollouts):
            while self.sent - first < min(rollouts, done + in_flight):
                started[self.send(delay)] = time.monotonic()
            number, _ = self.finish()
            seconds[number - first] = time.monotonic() - started.pop(number)
        return seconds

    def receive(self) -> list[bytes]:
        with contextlib.suppress(zmq.Again):
            return self.socket.recv_multipart(zmq.NOBLOCK)
        give_up = time.monotonic() + PATIENCE
        while not self.socket.poll(1000):
            require(self.server.running and time.monotonic() < give_up, "a server has ended, or is silent")
        return self.socket.recv_multipart()


def _dealer(address: str) -> zmq.Socket:
    socket = zmq.Context.instance().socket(zmq.DEALER)
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    socket.connect(address)
    return socket


def native_call(method: str) -> tuple[bytes, ...]:
    return SIGNATURE, pack(Header(method, method)), b""


class NativeLoad(Load):
    GREETING, READY = native_call("health"), "ready"

    def request(self, number: int, answer: str, model: str) -> list[bytes]:
        payload = RunRequest(ModelSpec(model, self.url, KEY), task={"prompt": PROMPT, "answer": answer})
        return [SIGNATURE, pack(Header(str(number), "run_rollout")), pack(payload)]

    def outcome(self, frames: list[bytes]) -> Outcome:
        header, reply = unpack(frames[1]), unpack(frames[2])
        require(header["kind"] == "ok" and not reply[0]["error"], "a request failed", reply)
        [trace] = reply
        return int(header["id"]), trace["reward"], trace["completion"], trace["metrics"]

    def call(self, method: str) -> Any:
        self.socket.send_multipart(native_call(method))
        return unpack(self.receive()[-1])


class ClassicLoad(Load):
    GREETING = (b"health", b"ping")

    def request(self, number: int, answer: str, model: str) -> list[bytes]:
        request = {
            "request_type": "run_rollout",
            "input": {"prompt": [{"role": "user", "content": PROMPT}], "answer": answer, "example_id": 0},
            "client_config": {"api_base_url": self.url, "api_key_var": KEY_VARIABLE},
            "model": model,
            "sampling_args": {},
            "max_retries": 0,
            "state_columns": None,
        }
        return [b"%d" % number, pack(request)]

    def outcome(self, frames: list[bytes]) -> Outcome:
        reply = unpack(frames[1])
        require(reply["success"] and not reply["output"].get("error"), "a request failed", reply)
        output = reply["output"]
        return int(frames[0]), output["reward"], output["completion"][-1]["content"], output["metrics"]


class PoolLoad(Load):
    """verifiers 0.4's wire, in which a trace comes in parts."""

    GREETING = (b"health", b"health", pack({}))

    def __init__(self, server: Program, url: str = "") -> None:
        super().__init__(server, url)
        self._traces: dict[int, dict[str, Any]] = {}

    def request(self, number: int, answer: str, model: str) -> list[bytes]:
        client = {"type": "eval", "base_url": self.url, "api_key_var": KEY_VARIABLE}
        request = {"task_data": {"prompt": PROMPT, "answer": answer}, "client": client, "model": model, "sampling": {}}
        return [b"%d" % number, b"run", pack(request)]

    def outcome(self, frames: list[bytes]) -> Outcome | None:
        number, body = int(frames[0]), msgpack.unpackb(frames[2], strict_map_key=False)
        trace = self._traces.setdefault(number, {})
        if frames[1] == b"delta":
            trace.update(body.get("set", {}))
            for node in body.get("nodes", ()):
                trace["completion"] = node["message"]["content"]
            return None
        require(body["success"] and body["head"]["ok"], "a request failed", body)
        del self._traces[number]
        return number, trace["rewards"]["correct"]["score"], trace["completion"], trace["metrics"]
