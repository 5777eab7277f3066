"""What a worker costs that a pool adds under load: the time to its first rollout, and its memory.

Calls that the endpoint never answers keep the older workers full, so every rollout that ends is the new worker's.
"""

import math
import time

from tests.daemon import until

from .figures import Figure, require, times_less
from .load import Load, NativeLoad, PoolLoad
from .servers import NEWEST, POOL, Daemon, Endpoint, Program, model_endpoint, stock_python, stock_server

SLOTS = 10  # Both pools grow when 9 slots for each worker are in use.
ROLLOUTS = 100  # That a worker serves before its memory is read. A fork copies pages as it touches them.


def grow(server: Program, kind: type[Load], endpoint: Endpoint, added: int, rollouts: int) -> tuple[list, list]:
    """Seconds from the request that sets off growth to the new worker's first reply, and bytes added to the tree."""
    seconds, sizes, held = [], [], 0
    with server, kind(server, endpoint.url) as load:
        load.send()
        known = {load.finish()[1]["pid"]}
        load.run(rollouts, 1)
        for workers in range(1, added + 1):
            calls = endpoint.calls()
            for _ in range(just_below := max(0, 9 * workers - 1 - held)):
                load.send(math.inf)
            until(lambda: endpoint.calls() == calls + just_below)  # noqa: B023
            memory, started = server.memory(), time.monotonic()
            for _ in range(SLOTS * workers - held - just_below):
                load.send(math.inf)
            held = SLOTS * workers
            load.send()
            pid = load.finish()[1]["pid"]
            seconds.append(time.monotonic() - started)
            require(pid not in known, "the rollout did not run on a new worker")
            known.add(pid)
            load.run(rollouts, 1)
            sizes.append(server.memory() - memory)
    return seconds, sizes


def grow_daemon(endpoint: Endpoint, hosting: bool, quick: bool, release: bool = False) -> tuple[list, list]:
    added, rollouts = _sizes(quick)
    flags = ("--workers", f"1:{added + 1}", "--slots", SLOTS, "--max-slots", SLOTS)
    if not hosting:
        return grow(Daemon(*flags, release=release), NativeLoad, endpoint, added, rollouts)
    daemon = Daemon(*flags, "--python", stock_python(POOL), env="verifiers:stock_taskset", release=release)
    return grow(daemon, PoolLoad, endpoint, added, rollouts)


def _sizes(quick: bool) -> tuple[int, int]:
    return (1, 2) if quick else (5, ROLLOUTS)


def new_workers(quick: bool) -> list[Figure]:
    added, rollouts = _sizes(quick)
    with model_endpoint() as endpoint:
        native, hosted = (grow_daemon(endpoint, hosting, quick) for hosting in (False, True))
        stock, newest = (
            grow(stock_server(release, "stock_taskset.py", added + 1, SLOTS), PoolLoad, endpoint, added, rollouts)
            for release in (POOL, NEWEST)
        )
    peer, first, memory = f"verifiers {POOL}", "time to a new worker's first rollout", "memory for an added worker"
    return [
        Figure(first, "ms", native[0], times_less(100), peer, stock[0]),
        Figure(first, "ms", native[0], None, f"verifiers {NEWEST}", newest[0]),
        Figure(f"{first}, hosting a verifiers environment", "ms", hosted[0], times_less(30), peer, stock[0]),
        Figure(memory, "MB", native[1], times_less(10), peer, stock[1]),
        Figure(memory, "MB", native[1], None, f"verifiers {NEWEST}", newest[1]),
        Figure(f"{memory}, hosting a verifiers environment", "MB", hosted[1], times_less(4), peer, stock[1]),
    ]
