"""Where one broker ends: `python -m benchmarks.scale`. All figures are CPU time.

`simulate` drives the real scheduler on a simulated clock, with its ticks and every worker's beats. The `broker_`
functions run a real daemon over TCP, with CURVE on both legs. Its workers are stand-ins: real sockets that join, beat,
and answer at once.
"""

import contextlib
import itertools
import random
import resource
import statistics
import tempfile
import time
import tomllib
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil
import zmq

from rolloutd.pool import events as e
from rolloutd.pool.scheduler import Scheduler
from rolloutd.pool.state import Limits, Request
from rolloutd.protocol import link
from rolloutd.protocol.frames import SIGNATURE, reply_frames
from rolloutd.server.access.keys import Role, make_keys
from rolloutd.server.daemon import TICK
from tests.daemon import Daemon, free_port

RATE = 10_000  # Requests in a simulated second, near the most that a real broker passes.
CLIENTS = 4
_encode = msgspec.msgpack.encode
_decode_order = msgspec.msgpack.Decoder(link.Order).decode


class Simulation:
    """A steady state: each request that finishes is followed by a new one."""

    def __init__(self, workers: int, running: int, queued: int = 0, rate: float = RATE) -> None:
        slots = running // workers
        limits = Limits(workers, workers, slots=slots, max_slots=slots, max_queued=queued + 1)
        self._scheduler = Scheduler({"env": limits})
        self._step, self._now, self._next_tick = 1 / rate, 0.0, 0.0
        self._ids = itertools.count()
        self._running: list[e.Dispatch] = []
        self._random = random.Random(0)
        spawns = [c for c in self._scheduler.handle(e.Reload("env", 0), 0.0) if isinstance(c, e.Spawn)]
        self._beats = itertools.cycle([e.WorkerBeat(spawn.worker) for spawn in spawns])
        self._beats_a_tick, self._beats_owed = workers * TICK, 0.0
        for spawn in spawns:
            self._feed(e.WorkerReady(spawn.worker))
        for _ in range(running + queued):
            self._submit(self._random.uniform(0, running / rate))  # As if they had come over one rollout's time.
        self._state = running, queued, workers

    def cpu_per_request(self, requests: int) -> float:
        """Microseconds, with the making of events."""
        running, choose = self._running, self._random.random
        started = time.process_time()
        for _ in range(requests):
            self._now += self._step
            while self._now >= self._next_tick:
                self._tick()
            index = int(choose() * len(running))  # Rollouts end in no order.
            running[index], running[-1] = running[-1], running[index]
            done = running.pop()
            self._feed(e.Finished(done.worker, done.attempt))
            self._submit()
        spent = time.process_time() - started
        fleet = self._scheduler.fleets["env"]
        assert (fleet.placement.running, fleet.placement.queued, len(fleet.workers)) == self._state
        return spent / requests * 1e6

    def lose_all(self) -> float:
        """Seconds to give up on every worker in one tick, as when the broker's own link is cut."""
        started = time.process_time()
        commands = self._scheduler.handle(e.Tick(), self._now + Limits().stall_timeout + 2)
        assert sum(isinstance(command, e.Kill) for command in commands) == self._state[2]
        return time.process_time() - started

    def _tick(self) -> None:
        self._next_tick += TICK
        self._beats_owed += self._beats_a_tick
        while self._beats_owed >= 1:
            self._beats_owed -= 1
            self._feed(next(self._beats))
        self._feed(e.Tick())

    def _submit(self, age: float = 0.0) -> None:
        number = next(self._ids)
        self._feed(e.Submitted(Request(number % CLIENTS, str(number), "env", 1, self._now - age + 3600)))

    def _feed(self, event: e.Event) -> None:
        for command in self._scheduler.handle(event, self._now):
            if type(command) is e.Dispatch:
                self._running.append(command)


def simulate(cases: dict[str, Simulation], repeats: int = 7, requests: int = 30_000) -> dict[str, list[float]]:
    """Microseconds a request. The cases take turns, so that a busy spell on the machine falls on them all."""
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(1 + repeats):
        for name, case in cases.items():
            samples[name].append(case.cpu_per_request(requests))
    return {name: values[1:] for name, values in samples.items()}  # The first round warms up.


def by_queue(**options: int) -> dict[str, list[float]]:
    return simulate({f"{n:,} queued": Simulation(8, 1024, queued=n) for n in (1_000, 100_000)}, **options)


def by_workers(**options: int) -> dict[str, list[float]]:
    return simulate({f"{n} workers": Simulation(n, n * 128, queued=1_000) for n in (2, 200)}, **options)


def by_workers_alone(**options: int) -> dict[str, list[float]]:
    """With as many requests running on each side, and so the same demand on the CPU's cache."""
    return simulate({f"{n} workers, 400 running": Simulation(n, 400, queued=1_000) for n in (2, 200)}, **options)


def at_scale(**options: int) -> dict[str, list[float]]:
    """1,000 workers and 100,000 slots, by the seconds that a rollout takes."""
    return simulate({f"{s}": Simulation(1_000, 100_000, rate=100_000 / s) for s in (10, 60, 300)}, **options)


class StandIns:
    def __init__(self, daemon: Daemon, keys: Path, workers: int, context: zmq.Context) -> None:
        def connect(holder: str) -> zmq.Socket:
            key, dealer = tomllib.loads((keys / f"{holder}.key").read_text()), context.socket(zmq.DEALER)
            dealer.curve_publickey, dealer.curve_secretkey = key["public_key"].encode(), key["secret_key"].encode()
            dealer.curve_serverkey = key["server_key"].encode()
            dealer.sndhwm = dealer.rcvhwm = 0
            dealer.rcvtimeo = 60_000
            dealer.connect(daemon.address)
            return dealer

        self._client, self._workers = connect("client"), [connect("worker") for _ in range(workers)]
        self._workers[0].send_multipart((link.LINK, _encode(link.Inquire("arithmetic"))))
        terms = _decode_order(self._workers[0].recv())
        self._poller = zmq.Poller()
        for number, worker in enumerate(self._workers):
            hello = link.Hello(f"00000000-w{number}", "arithmetic", 0, "stand-in", terms.fingerprints)
            worker.send_multipart((link.LINK, _encode(hello)))
            self._poller.register(worker, zmq.POLLIN)
        self._poller.register(self._client, zmq.POLLIN)
        self._beat = link.LINK, _encode(link.Beat(0, 0, 0, None, [link.Running(1, "model")] * 20, {}, {}, 0, 0))
        self._beats = deque((time.monotonic() + n / workers, worker) for n, worker in enumerate(self._workers))
        self._ids = itertools.count()
        self.beats = 0

    def submit(self, count: int) -> None:
        for _ in range(count):
            header = {"id": str(next(self._ids)), "method": "run_rollout", "task": 0}
            self._client.send_multipart((SIGNATURE, _encode(header), bytes(1024)))

    def turn(self, reply: bytes | None = None) -> tuple[int, int]:
        """Beat, and answer orders unless `reply` is None. Counts the orders that came, and the client's replies."""
        now = time.monotonic()
        while self._beats[0][0] <= now:
            _, worker = self._beats.popleft()
            worker.send_multipart(self._beat)
            self._beats.append((now + 1, worker))  # As a real worker does: a late beat is not made up for.
            self.beats += 1
        orders = replies = 0
        for socket, _ in self._poller.poll(10):
            while socket.get(zmq.EVENTS) & zmq.POLLIN:
                frames = socket.recv_multipart(copy=False)
                if socket is self._client:
                    assert len(frames[2]) == len(reply or b""), frames[2].bytes[:200]
                    replies += 1
                elif isinstance(order := _decode_order(frames[0].bytes), link.Run):
                    orders += 1
                    if reply is not None:
                        done = link.LINK, _encode(link.Done(order.attempt))
                        socket.send_multipart((*done, *reply_frames(order.header.id, "ok", reply)), copy=False)
        return orders, replies

    def pass_through(self, requests: int, reply: bytes, in_flight: int = 256) -> None:
        sent = done = 0
        while done < requests:
            more = min(requests, done + in_flight) - sent
            self.submit(more)
            sent += more
            done += self.turn(reply)[1]

    def idle(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self.turn()


@contextlib.contextmanager
def _cluster(workers: int) -> Iterator[tuple[psutil.Process, StandIns]]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        keys = Path(folder)
        make_keys(keys, {"client": Role.CLIENT, "worker": Role.WORKER})
        args = "arithmetic", "--workers", "0:0", "--keys", keys, "--drain-timeout", "0", "--log-level", "error"
        daemon = Daemon(*args, address=f"tcp://127.0.0.1:{free_port()}", key=keys / "client.key", wait=False)
        stack.enter_context(daemon)
        while "loading" in daemon.status(timeout=120)["problem"]:
            time.sleep(0.05)
        context = zmq.Context()
        stack.callback(context.destroy, 0)
        context.max_sockets = workers + 16
        stand_ins = StandIns(daemon, keys, workers, context)
        while len(daemon.workers()) < workers:
            stand_ins.idle(1)
        yield psutil.Process(daemon.pid), stand_ins


def broker_per_request(workers: int, reply_bytes: int, requests: int, repeats: int = 5) -> list[float]:
    """Microseconds of the whole broker process, with libzmq's thread and the beats, at 256 in flight."""
    samples = []
    with _cluster(workers) as (broker, stand_ins):
        for _ in range(1 + repeats):
            before = _cpu(broker)
            stand_ins.pass_through(requests, bytes(reply_bytes))
            samples.append((_cpu(broker) - before) / requests * 1e6)
    return samples[1:]


def broker_when_full(workers: int = 1_000, running: int = 100_000, seconds: float = 5) -> tuple[float, int]:
    """Its share of a core for beats and ticks alone, and its resident bytes, while it holds requests of 1 KB."""
    with _cluster(workers) as (broker, stand_ins):
        for _ in range(running // 5_000):
            stand_ins.submit(owed := 5_000)
            while owed:
                owed -= stand_ins.turn()[0]
        before, stand_ins.beats = _cpu(broker), 0
        stand_ins.idle(seconds)
        # By beats and not by the clock, or stand-ins that lack CPU would make the broker look cheap.
        return (_cpu(broker) - before) / (stand_ins.beats / workers), broker.memory_info().rss


def _cpu(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def _spread(samples: list[float]) -> str:
    return f"{statistics.median(samples):.1f} µs ({min(samples):.1f} to {max(samples):.1f})"


def main() -> None:
    for measure in (by_queue, by_workers):
        (small, few), (large, many) = measure().items()
        ratio = statistics.median(b / a for a, b in zip(few, many, strict=True))
        print(f"scheduler, {small}: {_spread(few)}; {large}: {_spread(many)}; ratio {ratio:.2f}, goal 1.3 at most")
    for seconds, samples in at_scale(repeats=5, requests=10_000).items():
        share = statistics.median(samples) / 1e6 * 100_000 / int(seconds)
        print(
            f"scheduler, 1,000 workers, 100,000 slots, {seconds} s rollouts: {_spread(samples)}, {share:.1%} of a core"
        )
    print(f"scheduler, losing 1,000 full workers at once: {Simulation(1_000, 100_000).lose_all():.2f} s")
    for size, requests in ((2**10, 5_000), (2**18, 500)):
        # Few workers, or the time that the stand-ins take would decide how many beats each request pays for.
        print(f"broker, 16 workers, {size >> 10} KB replies: {_spread(broker_per_request(16, size, requests))}")
    share, resident = broker_when_full()
    print(f"broker, 1,000 workers, 100,000 running: {share:.1%} of a core between requests, {resident >> 20} MiB")


if __name__ == "__main__":
    main()
