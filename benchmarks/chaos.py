"""A daemon under every fault at once: `python -m benchmarks.chaos [--rollouts N] [--seed N]`.

All broker kills come in the first tenth, so that one broker serves the rest and a leak has time to show.
The seed fixes the requests and the faults, but not how they interleave.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import signal
import sys
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import uvloop
from aiohttp import web

from rolloutd.clients import AsyncClient, Model, Trace
from rolloutd.clients.connection import Connection
from rolloutd.protocol.codec import unpack
from tests.daemon import Daemon, alive, eventually, free_port
from tests.endpoint import ScriptedEndpoint

CLIENTS, LANES = 4, 24  # Each lane has one request in flight.
MEMORY_GROWTH = 1.1


@dataclass
class Plan:
    number: int
    n: int
    turns: int
    kind: str  # plain, strays, cancelled, deadly or rejected


def plans(rollouts: int, rng: random.Random) -> Iterator[Plan]:
    number = 0
    while rollouts > 0:
        number += 1
        kind = rng.choices(["plain", "cancelled", "rejected", "strays"], [960, 30, 8, 2])[0]
        plan = Plan(number, rng.choice([1, 1, 1, 2, 4, 8]), rng.choice([1, 1, 1, 3]), kind)
        plan.kind = "deadly" if number % 5000 == 400 else kind
        rollouts -= plan.n
        yield plan


class FaultyModel:
    """Echoes a task's number, after faults that a retry should mend."""

    def __init__(self, rng: random.Random) -> None:
        self.faults: Counter[str] = Counter()
        self._rng = rng

    async def __call__(self, body: dict[str, Any]) -> Any:
        number, kind = body["messages"][-1]["content"].split()
        if kind == "rejected":
            return web.json_response({"error": {"message": "no"}}, status=422)
        roll = self._rng.random()
        if roll < 0.02 and self.faults[number] < 2:
            self.faults[number] += 1
            if roll < 0.005:
                raise ConnectionResetError
            return web.Response(status=self._rng.choice([408, 429, 500, 503]), headers={"Retry-After": "0"})
        if roll > 0.9:
            await asyncio.sleep(roll - 0.9)
        return number


@contextlib.contextmanager
def counting_wire() -> Iterator[Counter[str]]:
    """For each request, its final replies less its sends. The client hides a second reply, so we look below it."""
    surplus: Counter[str] = Counter()
    notify, on_message = Connection.notify, Connection._on_message

    def sending(self: Connection, header: Any, payload: bytes) -> None:
        surplus[header.id] -= 1
        notify(self, header, payload)

    def receiving(self: Connection, frames: Any) -> None:
        header = unpack(frames[1].bytes)
        surplus[header["id"]] += header["kind"] != "probe"
        on_message(self, frames)

    Connection.notify, Connection._on_message = sending, receiving
    try:
        yield surplus
    finally:
        Connection.notify, Connection._on_message = notify, on_message


class Run:
    def __init__(self, daemon: Daemon, url: str, args: argparse.Namespace) -> None:
        self.counts: Counter[str] = Counter({"lost": 0, "wrong_rewards": 0})
        self._daemon, self._args = daemon, args
        self._model = Model("faulty", url)
        self._plans = plans(args.rollouts, random.Random(args.seed))
        self._rng = random.Random(args.seed + 1)
        self._limit = 0.0  # Traffic waits here for the faults that are due, however fast the machine is.
        self._raised = asyncio.Condition()

    async def until(self, rollouts: float, operator: AsyncClient, faults: list[str]) -> None:
        """Serve up to that many rollouts, with the faults spread among them."""
        self._rng.shuffle(faults)
        start, step = self._limit, (rollouts - self._limit) / (len(faults) + 1)
        for index, fault in enumerate(faults, 1):
            await self._allow(start + (index + 1) * step)
            await eventually(lambda due=start + index * step: self.counts["sent"] >= due, timeout=300)
            await self._inflict(fault, operator)
            self.counts[fault] += 1
        await self._allow(rollouts)
        await eventually(lambda: self.counts["ended"] == self.counts["sent"] >= rollouts, timeout=700)

    async def lane(self, client: AsyncClient) -> None:
        while True:
            async with self._raised:
                await self._raised.wait_for(lambda: self.counts["sent"] < self._limit)
            if (plan := next(self._plans, None)) is None:
                return
            self.counts["sent"] += plan.n
            await self._request(client, plan)
            self.counts["ended"] += plan.n

    async def _allow(self, limit: float) -> None:
        async with self._raised:
            self._limit = min(limit, self._args.rollouts)
            self._raised.notify_all()

    async def _inflict(self, fault: str, operator: AsyncClient) -> None:
        if fault == "broker_kills":
            descendants, loop = self._daemon.descendants(), asyncio.get_running_loop()
            killed_at = loop.time()
            self._daemon.kill()
            await eventually(lambda: not any(map(alive, descendants)))
            self.counts["slowest_cleanup_ms"] = max(
                self.counts["slowest_cleanup_ms"], int(1e3 * (loop.time() - killed_at))
            )
            await asyncio.to_thread(self._daemon.start)
        elif fault == "reloads":
            self._daemon.process.send_signal(signal.SIGHUP)
        else:

            async def hit() -> bool:
                workers = [worker for worker in (await operator.status(timeout=60)).workers if worker.state == "ready"]
                with contextlib.suppress(psutil.NoSuchProcess):
                    for worker in sorted(workers, key=lambda worker: -worker.slots):
                        process = psutil.Process(worker.pid)
                        if process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                            process.send_signal(signal.SIGKILL if fault == "worker_kills" else signal.SIGSTOP)
                            return True
                return False

            await eventually(hit)

    async def _request(self, client: AsyncClient, plan: Plan) -> None:
        fields = {"prompt": f"{plan.number} {plan.kind}", "turns": plan.turns}
        fields |= {plan.kind: True} if plan.kind in ("deadly", "strays") else {}
        work = asyncio.create_task(client.run_group(fields, plan.n, model=self._model, timeout=600))
        if plan.kind == "cancelled":
            asyncio.get_running_loop().call_later(plan.number % 50 / 1000, work.cancel)
        await asyncio.wait([work])
        if work.cancelled():
            self.counts["cancelled"] += plan.n
        elif work.exception() or len(work.result()) != plan.n:
            self._report("lost", plan, work.exception(), plan.n)
        else:
            for trace in work.result():
                self._judge(plan, trace)

    def _judge(self, plan: Plan, trace: Trace) -> None:
        self.counts["ran_again"] += trace.attempts > 1
        expected = {"deadly": "worker_died", "rejected": "model_rejected"}.get(plan.kind)
        if trace.reward != (None if expected or trace.error else plan.number * plan.turns):
            self._report("wrong_rewards", plan, trace.reward)
        elif (trace.error and trace.error.code) != expected:
            self._report("lost", plan, trace.error)
        else:
            self.counts["failed_as_planned" if expected else "scored"] += 1

    def _report(self, what: str, plan: Plan, detail: object, rollouts: int = 1) -> None:
        self.counts[what] += rollouts
        print(what, plan, repr(detail)[:500], file=sys.stderr)


def _survivors(token: str) -> int:
    """Processes that inherited the daemon's environment, wherever they now hang in the tree."""
    processes = psutil.process_iter(["environ", "status"])
    return sum(token in (p.info["environ"] or {}).values() and p.info["status"] != "zombie" for p in processes)


async def chaos(args: argparse.Namespace) -> dict[str, Any]:
    token, model = uuid.uuid4().hex, FaultyModel(random.Random(args.seed + 2))
    flags = ["--workers", "3:4", "--slots", "32", "--max-slots", "48", "--max-queued", "64", "--stall-timeout", "3"]
    stops = args.worker_faults // 5
    faults = ["worker_kills"] * (args.worker_faults - stops) + ["worker_stops"] * stops + ["reloads"] * args.reloads
    daemon = Daemon(
        Path(__file__).with_name("chaos_env.py"),
        *flags,
        address=f"tcp://127.0.0.1:{free_port()}",
        env={"CHAOS_RUN": token},
    )
    samples = []
    with counting_wire() as surplus, ScriptedEndpoint(model) as endpoint, daemon:
        run = Run(daemon, endpoint.url, args)
        async with contextlib.AsyncExitStack() as stack:
            operator, *clients = [
                await stack.enter_async_context(AsyncClient(daemon.address)) for _ in range(CLIENTS + 1)
            ]
            lanes = [asyncio.create_task(run.lane(client)) for client in clients for _ in range(LANES)]
            for rollouts, due in (
                (args.rollouts / 20, ["broker_kills"] * args.broker_kills),
                (args.rollouts / 10, []),
                (args.rollouts, faults),
            ):
                await run.until(rollouts, operator, due)
                await eventually(lambda: _settled(daemon))
                broker = psutil.Process(daemon.pid)
                # Each worker has a socket to the broker, and the pool is elastic.
                samples.append((broker.memory_info().rss, broker.num_fds() - len(daemon.workers())))
            for lane in lanes:
                lane.cancel()
        daemon.process.terminate()
        await asyncio.to_thread(daemon.process.wait)
        folders = len(os.listdir(daemon.state_dir))
    (memory_early, descriptors_early), (memory_late, descriptors_late) = samples[1:]
    return dict(run.counts) | {
        "endpoint_faults": model.faults.total(),
        "delivered_twice": sum(count > 0 for count in surplus.values()),
        "processes_left": _survivors(token),
        "descriptors_left": max(0, descriptors_late - descriptors_early),
        "folders_left": folders,
        "broker_mib_at_a_tenth": round(memory_early / 2**20, 1),
        "broker_mib_at_the_end": round(memory_late / 2**20, 1),
    }


def _settled(daemon: Daemon) -> bool:
    status = daemon.status()
    workers = status["workers"]
    if status["running"] or any(worker["state"] != "ready" for worker in workers):
        return False
    with contextlib.suppress(psutil.NoSuchProcess):
        stopped = any(psutil.Process(worker["pid"]).status() == psutil.STATUS_STOPPED for worker in workers)
        return not stopped and len(psutil.Process(daemon.pid).children()) == 1
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (
        ("rollouts", 100_000),
        ("worker-faults", 125),
        ("broker-kills", 5),
        ("reloads", 10),
        ("seed", 0),
    ):
        parser.add_argument(f"--{flag}", type=int, default=default)
    report = uvloop.run(chaos(parser.parse_args()))
    print(json.dumps(report, indent=2))
    checks = ("lost", "delivered_twice", "wrong_rewards", "processes_left", "descriptors_left", "folders_left")
    grew = report["broker_mib_at_the_end"] > MEMORY_GROWTH * report["broker_mib_at_a_tenth"]
    return int(grew or any(report[check] for check in checks))


if __name__ == "__main__":
    sys.exit(main())
