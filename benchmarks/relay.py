"""The CPU of a broker alone: one client on TCP, and two workers on Unix sockets that answer at once."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rolloutd.protocol.codec import unpack
from tests.daemon import until

from .figures import Figure, require, times_less, within
from .load import Load, NativeLoad, PoolLoad, native_call
from .servers import POOL, PROGRAMS, Daemon, Program, new_address, rolloutd_command, stock_server

IN_FLIGHT = 256
RELAYS = (sys.executable, PROGRAMS / "relays.py")
# What rolloutd's broker sets for itself. Its peers get the same, as it speeds up large messages.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(32 * 2**20), "MALLOC_MMAP_THRESHOLD_": str(4 * 2**20)}


@dataclass
class Relay:
    load: Load
    reply_bytes: int
    number_of: Callable[[list[bytes]], int]  # Of the request that a reply answers.

    def cpu_per_request(self, requests: int) -> float:
        load, waiting = self.load, set()
        last, cpu = load.sent + requests, load.server.own_cpu()
        for _ in range(requests):
            while len(waiting) < IN_FLIGHT and load.sent < last:
                waiting.add(load.send())
            frames = load.receive()
            require(len(frames[-1]) == self.reply_bytes, "a reply is not the worker's", frames)
            waiting.remove(self.number_of(frames))
        return (load.server.own_cpu() - cpu) / requests


@contextmanager
def our_broker(reply_bytes: int, release: bool = False) -> Iterator[Relay]:
    with Daemon("--workers", "0:0", release=release) as daemon, _NoWorkersYet(daemon) as load:
        info = msgspec.json.encode(load.call("info")).decode()
        link = load.call("status")["control"].removesuffix("control") + "workers"
        worker = rolloutd_command(release)[0], RELAYS[1], "worker", link, reply_bytes, info
        with Program(*worker), Program(*worker):
            until(lambda: len(load.call("status")["workers"]) == 2)
            yield Relay(load, reply_bytes, lambda frames: int(unpack(frames[1])["id"]))
            require(load.call("status")["completed"] == load.sent, "the broker must count every request")


class _NoWorkersYet(NativeLoad):
    GREETING, READY = native_call("info"), "name"


@contextmanager
def stock_broker(reply_bytes: int) -> Iterator[Relay]:
    with stock_server(POOL, "stock_relay.py", reply_bytes, variables=ALLOCATOR) as server, PoolLoad(server) as load:
        yield Relay(load, reply_bytes, lambda frames: int(frames[0]))


@contextmanager
def c_proxy(reply_bytes: int) -> Iterator[Relay]:
    with ExitStack() as stack:
        front, back = new_address(), f"ipc://{stack.enter_context(tempfile.TemporaryDirectory())}/workers"
        server = stack.enter_context(Program(*RELAYS, "proxy", front, back, address=front, variables=ALLOCATOR))
        for _ in range(2):
            stack.enter_context(Program(*RELAYS, "echo", back, reply_bytes))
        yield Relay(stack.enter_context(PoolLoad(server)), reply_bytes, lambda frames: int(frames[0]))


def _make_io_threads_patient(server: Program) -> None:
    """As rolloutd's broker does for itself."""
    threads = Path(f"/proc/{server.tree()[0].pid}/task").iterdir()
    found = [int(thread.name) for thread in threads if (thread / "comm").read_text().startswith("ZMQbg")]
    require(found, "a peer has no thread of libzmq's")
    for thread in found:
        os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


def _compare(reply_bytes: int, requests: int, quick: bool) -> list[list[float]]:
    """Samples for rolloutd, verifiers and zmq.proxy."""
    with our_broker(reply_bytes) as ours, stock_broker(reply_bytes) as stock, c_proxy(reply_bytes) as proxy:
        for peer in (stock, proxy):
            _make_io_threads_patient(peer.load.server)
        rounds = [
            [relay.cpu_per_request(300 if quick else requests) for relay in (ours, stock, proxy)]
            for _ in range(2 if quick else 8)
        ]
    return [list(samples) for samples in zip(*rounds[1:], strict=True)]  # The first round warms them up.


def small_replies(quick: bool) -> list[Figure]:
    ours, stock, proxy = _compare(1024, 10_000, quick)
    measure = "broker CPU for a request, 1 KB replies"
    return [
        Figure(measure, "µs", ours, times_less(5), f"verifiers {POOL}", stock),
        Figure(measure, "µs", ours, None, "zmq.proxy", proxy),
    ]


def large_replies(quick: bool) -> list[Figure]:
    ours, stock, proxy = _compare(256 * 1024, 3000, quick)
    measure = "broker CPU for a request, 256 KB replies"
    return [
        Figure(measure, "µs", ours, within(1.3), "zmq.proxy", proxy),
        Figure(measure, "µs", ours, None, f"verifiers {POOL}", stock),
    ]
