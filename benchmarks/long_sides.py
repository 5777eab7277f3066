"""The servers that run long rollouts, and their engine."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgpack

from rolloutd.clients import Client, Model
from rolloutd.protocol.codec import pack
from rolloutd.protocol.trace import Trace
from tests.daemon import free_port, until
from tests.shared_data import ROOT

from .figures import require
from .load import KEY_VARIABLE, PATIENCE, PoolLoad
from .programs.long_work import passage
from .servers import PROGRAMS, Program, answers, get, new_address, rolloutd_command, stock_server


@dataclass(frozen=True)
class Work:
    model: str  # One of long_engine.py's.
    turns: int
    renderer: str | None = None  # None for text on the chat route.
    agent: bool = False

    @property
    def task(self) -> dict[str, Any]:
        return {"prompt": "Begin.", "turns": self.turns, "tools": self.model == "tools", "agent": self.agent}


@dataclass(frozen=True)
class LongEngine:
    root: str
    tokenizer: str

    @contextlib.contextmanager
    def checking(self, work: Work, rollouts: int = 1) -> Iterator[None]:
        """Each turn must call the engine once, and the last prompt must hold the whole conversation."""
        before = self.last()[0]
        yield
        calls, _, text = self.last()
        require(calls - before == work.turns * rollouts, "each turn must call the model once", calls - before)
        if work.renderer:
            require(all(passage(turn) in text for turn in range(work.turns - 1)), "a prompt lacks a message")
            require("<think>" not in text, "a prompt has kept old reasoning")

    def last(self) -> list[Any]:
        return json.loads(get(f"{self.root}/last"))


@contextlib.contextmanager
def long_engine() -> Iterator[LongEngine]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp") as folder:
        subprocess.run([sys.executable, "-m", "benchmarks.programs.long_work", folder], cwd=ROOT, check=True)
        engine = LongEngine(f"http://127.0.0.1:{(port := free_port())}", folder)
        with Program(sys.executable, PROGRAMS / "long_engine.py", port, folder):
            until(lambda: answers(f"{engine.root}/last"))
            yield engine


class Native:
    def __init__(self, server: Program, client: Client, engine: LongEngine) -> None:
        self.server, self.client, self._engine = server, client, engine

    def run(self, work: Work, n: int = 1) -> list[Trace]:
        tokens = {
            "tokens": True,
            "tokenizer": self._engine.tokenizer,
            "renderer": work.renderer,
            "engine": "vllm-native",
        }
        model = Model(work.model, f"{self._engine.root}/v1", **(tokens if work.renderer else {}))
        traces = self.client.run_group(work.task, n=n, model=model, budgets={"max_turns": work.turns})
        for trace in traces:
            require(trace.reward == work.turns, "a rollout went wrong", trace.error, trace.reward)
            rows = 0 if not work.renderer else work.turns if work.model == "thinks" else 1
            require(len(trace.token_rows) == rows, f"a rollout must have {rows} rows", len(trace.token_rows))
        return traces


@contextlib.contextmanager
def native(engine: LongEngine, release: bool = False) -> Iterator[Native]:
    address = new_address()
    serve = ["serve", PROGRAMS / "long_env.py", "--bind", address, "--workers", 1, "--runtime", "subprocess"]
    with Program(*rolloutd_command(release), *serve, address=address) as server, Client(address) as client:
        client.wait_ready(PATIENCE)
        yield Native(server, client, engine)


class Stock:
    def __init__(self, load: PoolLoad, engine: LongEngine) -> None:
        self.server, self._load, self._engine = load.server, load, engine

    def run(self, work: Work) -> None:
        client = {"type": "eval", "base_url": f"{self._engine.root}/v1", "api_key_var": KEY_VARIABLE}
        if work.renderer:
            client |= {
                "type": "train",
                "renderer": {"name": work.renderer},
                "renderer_model_name": self._engine.tokenizer,
            }
        request = {"task_data": work.task, "client": client, "model": work.model, "sampling": {}}
        self._load.socket.send_multipart([b"long", b"run", pack(request)])
        trace = {}
        while (frames := self._load.receive())[1] == b"delta":
            trace |= msgpack.unpackb(frames[2], strict_map_key=False).get("set", {})
        body = msgpack.unpackb(frames[2], strict_map_key=False)
        require(body["success"] and body["head"]["ok"], "a request failed", body, trace)
        require(trace["rewards"]["turns"]["score"] == work.turns, "a rollout went wrong", trace["rewards"])


@contextlib.contextmanager
def stock(engine: LongEngine, release: str) -> Iterator[Stock]:
    with stock_server(release, "long_taskset.py") as server, PoolLoad(server) as load:
        yield Stock(load, engine)
