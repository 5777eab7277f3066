"""How busy a trainer's loop keeps a simulated engine: `batches` beside a synchronous loop."""

import asyncio
import contextlib
import itertools
import json
import sys
import time
from collections.abc import AsyncGenerator, Callable

from rolloutd.clients import AsyncClient, Model
from rolloutd.protocol import Trace
from tests.daemon import free_port, until

from .figures import Figure, at_least, require
from .load import PATIENCE
from .servers import PROGRAMS, Daemon, Program, answers, get

SEATS, GROUPS, N = 64, 16, 8
STEP_TOKENS = 2000  # A training step takes as long as sampling this many, which is about 0.6 of a batch's sampling.
WARM_STEPS = 2

Batches = AsyncGenerator[list[list[Trace]]]


async def overlapped(client: AsyncClient, model: Model) -> Batches:
    async for batch in client.batches(groups=GROUPS, n=N, model=model):
        yield batch.groups


async def synchronous(client: AsyncClient, model: Model) -> Batches:
    for first in itertools.count(0, GROUPS):
        yield await asyncio.gather(*(client.run_group(first + each, n=N, model=model) for each in range(GROUPS)))


async def busy_shares(
    loop: Callable[[AsyncClient, Model], Batches], address: str, url: str, steps: int, step_seconds: float
) -> list[float]:
    """The share of the engine's seats in use, for each four steps."""
    readings = []
    async with AsyncClient(address) as client, contextlib.aclosing(loop(client, Model("policy", url))) as batches:
        await client.wait_ready(PATIENCE)
        for version in range(WARM_STEPS + steps + 1):
            await client.resume(policy_version=version)
            traces = [trace for group in await anext(batches) for trace in group]
            whole = sum(len(each.turns) == 3 and each.reward == each.usage.output_tokens for each in traces)
            require(whole == GROUPS * N, "a batch must hold every rollout whole", whole)
            readings.append((time.monotonic(), json.loads(get(url))))
            await asyncio.sleep(step_seconds)
            await client.pause()
    spans = itertools.pairwise(readings[WARM_STEPS::4])
    return [(busy - before) / (SEATS * (now - then)) for (then, before), (now, busy) in spans]


def engine_busy(quick: bool) -> list[Figure]:
    steps, token_seconds = (4, 0.00002) if quick else (12, 0.0005)
    figures = []
    for name, loop, goal in [("`batches`", overlapped, at_least(95)), ("a synchronous loop", synchronous, None)]:
        url = f"http://127.0.0.1:{(port := free_port())}/v1"
        engine = Program(sys.executable, PROGRAMS / "seated_engine.py", port, SEATS, token_seconds)
        with engine, Daemon(env=PROGRAMS / "seated_env.py") as daemon:
            until(lambda: answers(url))  # noqa: B023
            shares = asyncio.run(busy_shares(loop, daemon.address, url, steps, STEP_TOKENS * token_seconds))
        figures.append(Figure(f"share of a simulated engine that is busy, under {name}", "%", shares, goal))
    return figures
