"""What tools cost: the start of a tool server, and the CPU of a rollout with function tools.

    python -m benchmarks.tools [--only start|cpu]

Exits with 1 if a forked server is not ready 20 times sooner than a fresh one, or if four turns with tools cost more
than 5 times the CPU of one turn without.
"""

import argparse
import asyncio
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import uvloop

from rolloutd.clients import AsyncClient, Model
from tests.daemon import Daemon
from tests.endpoint import ScriptedEndpoint, tool_call

MIN_START_RATIO = 20
MAX_CPU_RATIO = 5

# The servers load no data, which is the least favourable case for a fork.
PLAIN_SERVER = """
import threading

class Counter:
    def __init__(self, forkable=True):
        self.count = 0
        if not forkable:  # rolloutd then starts a new process for each rollout.
            threading.Thread(target=threading.Event().wait, daemon=True).start()

    def bump(self) -> int:
        self.count += 1
        return self.count
"""
SDK_SERVER = """
from mcp.server import MCPServer

server, count = MCPServer("counter", log_level="ERROR"), 0

@server.tool()
def bump() -> int:
    global count
    count += 1
    return count

if __name__ == "__main__":
    server.run()
"""
ENVIRONMENTS = '''
import sys, time
from pathlib import Path
from rolloutd.envs import Env, MCPTools, Task, ToolServer, reward

def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b

class OneTurn(Env[Task]):
    def tasks(self):
        return [Task(prompt="What is 2 + 3?")]

    @reward
    def correct(self, task, trace):
        return float(trace.completion == "5")

class FourTurns(OneTurn):
    tools = [add]

SERVERS = {
    "plain, forked": lambda: ToolServer("plain.py:Counter"),
    "plain, fresh": lambda: ToolServer("plain.py:Counter", options={"forkable": False}),
    "SDK, forked": lambda: ToolServer("sdk.py:server"),
    "SDK, fresh": lambda: MCPTools([sys.executable, Path(__file__).with_name("sdk.py")]),
}

class Starts(OneTurn):
    async def rollout(self, task, r):
        server = SERVERS[task.prompt]()
        started = time.perf_counter()
        assert await (await server.open(r)).call("bump") == 1
        r.metrics["ready"] = time.perf_counter() - started
'''


@contextmanager
def _environments() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, code in {"plain.py": PLAIN_SERVER, "sdk.py": SDK_SERVER, "tool_envs.py": ENVIRONMENTS}.items():
            Path(folder, name).write_text(code)
        yield Path(folder, "tool_envs.py")


async def start_samples(rounds: int = 15) -> dict[str, list[float]]:
    """Seconds from a rollout's asking for a server to the answer to its first call, timed inside a daemon's worker."""
    samples: dict[str, list[float]] = {f"{kind}, {how}": [] for kind in ("plain", "SDK") for how in ("forked", "fresh")}
    with _environments() as file, Daemon(f"{file}:Starts", "--workers", "1:1") as daemon:
        async with AsyncClient(daemon.address) as client:
            for _ in range(rounds + 1):
                for name, seconds in samples.items():
                    trace = await client.run_rollout({"prompt": name}, model=Model("toy"))
                    if trace.error:
                        raise RuntimeError(f"{name}: {trace.error.cause}")
                    seconds.append(trace.metrics["ready"])
    return {name: seconds[1:] for name, seconds in samples.items()}  # The first round loads the templates.


def _reply(body: dict[str, Any]) -> Any:
    calls = sum(message["role"] == "tool" for message in body["messages"])
    return tool_call("add", f"call_{calls}", a=2, b=3) if body.get("tools") and calls < 3 else "5"


def _cpu_seconds(daemon: Daemon) -> float:
    return sum(sum(process.cpu_times()[:4]) for process in (psutil.Process(daemon.pid), *daemon.descendants()))


async def _run(client: AsyncClient, model: Model, turns: int, rollouts: int, concurrency: int) -> None:
    remaining = iter(range(rollouts))

    async def work() -> None:
        for _ in remaining:
            trace = await client.run_rollout(0, model=model)
            answers = [message["content"] for message in trace.messages if message["role"] == "tool"]
            if trace.reward != 1 or answers != ["5"] * (turns - 1):
                raise RuntimeError(f"a rollout went wrong: {trace}")

    await asyncio.gather(*(work() for _ in range(concurrency)))


async def cpu_samples(rounds: int = 5, rollouts: int = 2000, concurrency: int = 64) -> dict[str, list[float]]:
    """CPU seconds for a rollout, over all of a daemon's processes. The endpoint and the client are not counted."""
    samples: dict[str, list[float]] = {"one turn": [], "four turns": []}
    with (
        _environments() as file,
        ScriptedEndpoint(_reply) as endpoint,
        Daemon(f"{file}:OneTurn", "--workers", "1:1") as one,
        Daemon(f"{file}:FourTurns", "--workers", "1:1") as four,
    ):
        model = Model("scripted", base_url=endpoint.url)
        for _ in range(rounds):  # In turn, so that a change in the machine's load touches both.
            for name, daemon, turns in [("one turn", one, 1), ("four turns", four, 4)]:
                async with AsyncClient(daemon.address) as client:
                    await _run(client, model, turns, 2 * concurrency, concurrency)
                    before = _cpu_seconds(daemon)
                    await _run(client, model, turns, rollouts, concurrency)
                    samples[name].append((_cpu_seconds(daemon) - before) / rollouts)
    return samples


def _report(samples: dict[str, list[float]], over: str, under: str) -> float:
    for name in (over, under):
        low, middle, high = (1000 * f(samples[name]) for f in (min, median, max))
        print(f"{name}: {middle:.2f} ms (from {low:.2f} to {high:.2f})")
    ratio = median(samples[over]) / median(samples[under])
    print(f"  ratio of medians: {ratio:.1f}", flush=True)
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["start", "cpu"])
    only, met = parser.parse_args().only, []
    if only != "cpu":
        samples = uvloop.run(start_samples())
        met += [_report(samples, f"{kind}, fresh", f"{kind}, forked") >= MIN_START_RATIO for kind in ("plain", "SDK")]
    if only != "start":
        met.append(_report(uvloop.run(cpu_samples()), "four turns", "one turn") <= MAX_CPU_RATIO)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
