"""The three servers, each with the trainer's end of its wire, set up to lose as little as it can."""

import asyncio
import contextlib
import itertools
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import msgpack
import psutil
import zmq.asyncio

from rolloutd.clients import AsyncClient, Model
from rolloutd.protocol.codec import pack
from rolloutd.protocol.errors import RolloutdError
from rolloutd.protocol.tokens import Sequence
from tests.daemon import alive, eventually
from tests.shared_data import ROOT

from ..figures import require
from ..load import KEY_VARIABLE, PATIENCE, PoolLoad
from ..programs.rough_work import prompt
from ..servers import POOL, PROGRAMS, Program, new_address, stock_server
from .audit import Assignment, Delivery

WORKERS = 4  # verifiers replaces no worker, and the day kills three.
RENDERER = {"name": "qwen3", "thinking_retention": "all"}
SILENCE = 60  # Seconds without a turn, after which a rollout on verifiers' server is taken for lost.


@dataclass
class ServedPolicy:
    urls: list[str]
    tokenizer: str
    version: int = 0


class Side(ABC):
    name: str

    def __init__(self, policy: ServedPolicy) -> None:
        self.policy = policy
        self.server = self.program()

    @abstractmethod
    def program(self) -> Program: ...

    @abstractmethod
    def connected(self, address: str) -> contextlib.AbstractAsyncContextManager[None]:
        """Entering waits until the server is ready. `address` leads to it through the connection that is cut."""

    @abstractmethod
    async def run(self, task: Assignment) -> Delivery: ...

    @abstractmethod
    async def busy_workers(self) -> list[psutil.Process]: ...

    async def pause(self, wait: bool) -> None:  # noqa: B027
        """The peers cannot."""

    async def resume(self) -> None:  # noqa: B027
        """The peers cannot."""

    async def kill_worker(self, rng: random.Random) -> None:
        worker = rng.choice(await eventually(self.busy_workers))
        with contextlib.suppress(psutil.NoSuchProcess):  # The poison task may be quicker.
            worker.kill()


def fields(task: Assignment) -> dict[str, Any]:
    return {"prompt": prompt(task.seed, task.poison), **task._asdict()}


class Today(Side):
    name = "rolloutd"

    def program(self) -> Program:
        return self.daemon(sys.executable, {})

    def daemon(self, python: object, variables: dict[str, str]) -> Program:
        address = new_address()
        serve = ["serve", PROGRAMS / "rough_env.py", "--bind", address, "--workers", WORKERS]
        return Program(python, "-P", "-m", "rolloutd.cli", *serve, address=address, variables=variables)

    @contextlib.asynccontextmanager
    async def connected(self, address: str) -> AsyncIterator[None]:
        async with AsyncClient(address) as self.client, AsyncClient(self.server.address) as self.operator:
            await self.client.wait_ready(PATIENCE)
            yield

    def model(self, base_url: str | list[str]) -> Model:
        tokens = {"tokenizer": self.policy.tokenizer, "renderer": RENDERER, "engine": "vllm-native"}
        return Model("policy", base_url, tokens=True, **tokens)

    async def run(self, task: Assignment) -> Delivery:
        return await self.request(task, model=self.model(self.policy.urls))

    async def request(self, task: Assignment, **options: Any) -> Delivery:
        try:
            trace = await self.client.run_rollout(fields(task), **options)
        except RolloutdError as error:
            return Delivery(type(error).__name__)
        if trace.error:
            return Delivery(trace.error.code or trace.error.cause)
        return Delivery(None, trace.reward, trace.sequences())

    async def busy_workers(self) -> list[psutil.Process]:
        workers = (await self.operator.status(timeout=60)).workers
        most = max((worker.slots for worker in workers), default=0)
        with contextlib.suppress(psutil.NoSuchProcess):
            return [psutil.Process(worker.pid) for worker in workers if worker.slots == most > 0]
        return []

    async def pause(self, wait: bool) -> None:
        await self.client.pause(wait=wait)

    async def resume(self) -> None:
        await self.client.resume(policy_version=self.policy.version)


class FirstRelease(Today):
    """It takes one engine for a request, and names one version: the one at which the request was sent."""

    name = "rolloutd 0.1.0"
    pause, resume = Side.pause, Side.resume

    def program(self) -> Program:
        python = ROOT / ".peers" / "release" / "bin" / "python"
        require(python.with_name("transformers").exists(), "the release is not installed. Run tests/rigs/release.sh")
        return self.daemon(python, {"ROLLOUTD_MODEL__RETRIES": "1000", "ROLLOUTD_MODEL__MAX_BACKOFF": "1"})

    async def run(self, task: Assignment) -> Delivery:
        version = self.policy.version
        result = await self.request(task, model=self.model(self.policy.urls[task.seed % 2]), policy_version=version)
        for row in result.rows:
            row.versions = [version] * len(row.mask)
        return result


class Verifiers(Side):
    """It takes one engine for a request, names no version, and sends a trace in parts."""

    name = f"verifiers {POOL}"

    def program(self) -> Program:
        return stock_server(POOL, "rough_taskset.py", WORKERS)

    @contextlib.asynccontextmanager
    async def connected(self, address: str) -> AsyncIterator[None]:
        self._inboxes: dict[bytes, asyncio.Queue[tuple[bytes, bytes]]] = {}
        self._numbers = itertools.count()
        with PoolLoad(self.server), zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as self._socket:
            # Its own client sets no id, and would get no reply to any request from before a cut.
            self._socket.routing_id = b"trainer"
            self._socket.sndhwm = self._socket.rcvhwm = self._socket.linger = 0
            self._socket.connect(address)
            receiver = asyncio.create_task(self._receive())
            try:
                yield
            finally:
                receiver.cancel()
        late = sum(not inbox.empty() for inbox in self._inboxes.values())
        require(not late, f"{late} rollouts that were taken for lost were only slow. Try a quieter machine")

    async def _receive(self) -> None:
        while True:
            request, kind, body = await self._socket.recv_multipart()
            self._inboxes[request].put_nowait((kind, body))

    async def run(self, task: Assignment) -> Delivery:
        client = {"type": "train", "base_url": self.policy.urls[task.seed % 2], "api_key_var": KEY_VARIABLE}
        client |= {"renderer": RENDERER, "renderer_model_name": self.policy.tokenizer}
        request = {"task_data": fields(task), "client": client, "model": "policy", "sampling": {}}
        inbox = self._inboxes[number := b"%d" % next(self._numbers)] = asyncio.Queue()
        await self._socket.send_multipart([number, b"run", pack(request)])
        nodes, trace = [], {}
        while True:
            try:
                kind, data = await asyncio.wait_for(inbox.get(), SILENCE if self.policy.version else PATIENCE)
            except TimeoutError:
                return Delivery("no reply")
            body = msgpack.unpackb(data, strict_map_key=False)
            if kind != b"delta":
                break
            nodes += body.get("nodes", ())
            trace |= body.get("set", {})
        if not (body["success"] and body["head"]["ok"]):
            return Delivery(str(body["error"] or body["head"]["errors"] or "failed")[:200])
        if len(nodes) != body["traces"][0]["nodes"]:
            return Delivery("turns missing")  # Its own client raises here.
        return Delivery(None, trace["rewards"]["turns"]["score"], _rows(nodes))

    async def busy_workers(self) -> list[psutil.Process]:
        return [process for process in self.server.tree() if alive(process) and "spawn_main" in str(process.cmdline())]


def _rows(nodes: list[dict[str, Any]]) -> list[Sequence]:
    """One row for each path through verifiers' graph of messages. A node is trained in the first that has it."""
    rows, trained = [], set()
    for leaf in sorted(set(range(len(nodes))) - {node.get("parent") for node in nodes}):
        path = [leaf]
        while (parent := nodes[path[-1]].get("parent")) is not None:
            path.append(parent)
        ids, mask, logprobs = [], [], []
        for index in reversed(path):
            node, values = nodes[index], iter(nodes[index]["logprobs"])
            ids += node["token_ids"]
            mask += [sampled and index not in trained for sampled in node["mask"]]
            logprobs += [next(values) if sampled else 0 for sampled in node["mask"]]
        trained.update(path)
        rows.append(Sequence(ids, mask, logprobs))
    return rows


SIDES = {"rolloutd": Today, "release": FirstRelease, "verifiers": Verifiers}
