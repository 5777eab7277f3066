"""The CPU of a whole server: for a single-turn rollout with and without a recording, and while idle."""

import tempfile
import time
from contextlib import ExitStack

from rolloutd.clients import load_traces
from tests.daemon import until

from .figures import Figure, at_most, require, times_less, within
from .load import ClassicLoad, Load, NativeLoad, PoolLoad
from .programs.endpoint import COMPLETION
from .servers import CLASSIC, NEWEST, POOL, Daemon, Endpoint, model_endpoint, stock_server

IN_FLIGHT = 128
WORKERS = 2


def cpu_per_rollout(load: Load, endpoint: Endpoint, rollouts: int) -> float:
    calls, cpu = endpoint.calls(), load.server.cpu()
    load.run(rollouts, IN_FLIGHT)
    cpu = load.server.cpu() - cpu
    require(endpoint.calls() - calls == rollouts, "each rollout must call the model once")
    return cpu / rollouts


def single_turn(quick: bool) -> list[Figure]:
    with ExitStack() as stack:
        endpoint = stack.enter_context(model_endpoint())
        daemon = stack.enter_context(Daemon("--workers", WORKERS))
        classic = stack.enter_context(stock_server(CLASSIC, "stock_classic.py", WORKERS))
        pool, newest = (stack.enter_context(stock_server(each, "stock_taskset.py", WORKERS)) for each in (POOL, NEWEST))
        # A few seconds of work for each.
        sizes = {
            stack.enter_context(kind(server, endpoint.url)): 8 if quick else rollouts
            for kind, server, rollouts in [
                (NativeLoad, daemon, 6000),
                (ClassicLoad, classic, 1000),
                (PoolLoad, pool, 500),
                (PoolLoad, newest, 500),
            ]
        }
        # In turn, so that a change in the machine's load touches all. The first round warms them up.
        rounds = [
            [cpu_per_rollout(load, endpoint, size) for load, size in sizes.items()] for _ in range(2 if quick else 6)
        ]
        counted = sum(float(line.split()[-1]) for line in daemon.metrics().splitlines() if _counts_rollouts(line))
        require(counted == next(iter(sizes)).sent, "the metrics must count every rollout", counted)
    ours, of_classic, of_pool, of_newest = map(list, zip(*rounds[1:], strict=True))
    measure = "CPU for a single-turn rollout, whole server"
    return [
        Figure(measure, "ms", ours, times_less(15), f"verifiers {CLASSIC}, classic", of_classic),
        Figure(measure, "ms", ours, None, f"verifiers {POOL}, in-process harness", of_pool),
        Figure(measure, "ms", ours, None, f"verifiers {NEWEST}, likewise", of_newest),
    ]


def recorded(quick: bool) -> list[Figure]:
    with ExitStack() as stack:
        endpoint = stack.enter_context(model_endpoint())
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp"))
        daemons = [stack.enter_context(Daemon("--workers", WORKERS, *flags)) for flags in (["--record", folder], [])]
        loads = [stack.enter_context(NativeLoad(daemon, endpoint.url)) for daemon in daemons]
        size = 8 if quick else 3000
        rounds = [[cpu_per_rollout(load, endpoint, size) for load in loads] for _ in range(2 if quick else 10)]
        until(lambda: f"rolloutd_recorded_total {loads[0].sent}.0" in daemons[0].metrics())
        whole = sum(trace.completion == COMPLETION and bool(trace.task) for trace in load_traces(folder))
        require(whole == loads[0].sent, "every rollout must be recorded", whole)
    ours, without = map(list, zip(*rounds[1:], strict=True))
    return [Figure("CPU for a single-turn rollout, all recorded", "ms", ours, within(1.25), "not recorded", without)]


def _counts_rollouts(line: str) -> bool:
    return line.startswith("rolloutd_rollouts_total") and "completed" in line


def idle(quick: bool) -> list[Figure]:
    return [Figure("CPU of an idle daemon, of one core", "%", idle_shares(quick), at_most(1))]


def idle_shares(quick: bool, release: bool = False) -> list[float]:
    shares = []
    with model_endpoint() as endpoint, Daemon(release=release) as daemon, NativeLoad(daemon, endpoint.url) as load:
        load.run(8, 8)
        for _ in range(1 if quick else 5):
            cpu, started = daemon.cpu(), time.monotonic()
            time.sleep(0.1 if quick else 2)
            shares.append((daemon.cpu() - cpu) / (time.monotonic() - started))
    return shares
