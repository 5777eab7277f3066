"""Ten thousand rollouts in flight against a slow model: the rate, the health check, and memory."""

import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

from rolloutd.clients import Client
from tests.daemon import until

from .figures import Figure, at_least, at_most, require, times_less
from .load import Load, NativeLoad, PoolLoad
from .servers import POOL, Daemon, Endpoint, Program, model_endpoint, stock_server

WAVES = 3


def health_seconds(address: str, duration: float) -> list[float]:
    seconds, end = [], time.monotonic() + duration
    with Client(address) as client:
        client.wait_ready()
        while (started := time.monotonic()) < end or not seconds:
            require(client.health().ready, "the daemon is not ready")
            seconds.append(time.monotonic() - started)
            time.sleep(0.01)
    return seconds


def rate_and_health(
    endpoint: Endpoint, in_flight: int, delay: float, release: bool = False
) -> tuple[list[float], list[float]]:
    """For each wave: its share of the ideal rate, and the 99th percentile of the health checks during it.

    The first wave comes as one burst to a pool of one worker. After it, a request is sent whenever one ends.
    """
    # Checks come from another process, so that they do not wait for this one's own work.
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as prober,
        Daemon("--slots", in_flight // 2, release=release) as daemon,
        NativeLoad(daemon, endpoint.url) as load,
    ):
        prober.submit(health_seconds, daemon.address, 0).result()
        checks = [prober.submit(health_seconds, daemon.address, 1.1 * delay) for _ in range(WAVES)]
        seconds = load.run(WAVES * in_flight, in_flight, delay)
        answers = [sorted(check.result()) for check in checks]
    # With a fixed number in flight, the rate is that number over the mean time of one.
    shares = [delay / fmean(seconds[start : start + in_flight]) for start in range(0, len(seconds), in_flight)]
    return shares, [each[math.ceil(0.99 * len(each)) - 1] for each in answers]


def held_bytes(server: Program, kind: type[Load], endpoint: Endpoint, steps: int, step: int) -> list[float]:
    """The growth of the tree for each rollout that waits for the model, as `step` more are added at a time."""
    grown = []
    with server, kind(server, endpoint.url) as load:
        load.run(min(step, 100), 8)
        for _ in range(steps):
            calls, memory = endpoint.calls(), server.memory()
            for _ in range(step):
                load.send(math.inf)
            until(lambda: endpoint.calls() == calls + step)  # noqa: B023
            grown.append((server.memory() - memory) / step)
    return grown


def sizes(quick: bool) -> tuple[int, float, int]:
    """Rollouts in flight, the model's seconds, and the steps in which memory is read."""
    return (100, 0.2, 1) if quick else (10_000, 10, 5)


def many_in_flight(quick: bool) -> list[Figure]:
    in_flight, delay, steps = sizes(quick)
    with model_endpoint() as endpoint:
        shares, health = rate_and_health(endpoint, in_flight, delay)
        daemon = Daemon("--workers", 2, "--slots", in_flight // 2)
        ours = held_bytes(daemon, NativeLoad, endpoint, steps, in_flight // steps)
        # Fewer, as each takes it three descriptors and over 10 ms.
        theirs = held_bytes(stock_server(POOL, "stock_taskset.py", 2), PoolLoad, endpoint, steps, 20 if quick else 400)
    crowd = f"{in_flight:,} in flight, {delay:g} s model"
    return [
        Figure(f"{crowd}: share of the ideal rate", "%", shares, at_least(90)),
        Figure(f"{crowd}: the same, for the first wave", "%", shares[:1], at_least(92)),
        Figure(f"{crowd}: health check at p99", "ms", health, at_most(50)),
        Figure("memory for a rollout that waits for the model", "KB", ours, times_less(2), f"verifiers {POOL}", theirs),
    ]
