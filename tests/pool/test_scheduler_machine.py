"""The scheduler under any order of events, beside a model that knows only the commands that it was given."""

import itertools
from collections import Counter

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from rolloutd.pool import events as e
from rolloutd.pool.isolation import EXTRA_WORKERS
from rolloutd.pool.scaling import HOLD_SECONDS
from rolloutd.pool.scheduler import Scheduler
from rolloutd.pool.state import Limits, Request
from tests.pool.harness import OUTCOMES

CAP, MAX_QUEUED, MAX_BYTES = 6, 20, 200
NEVER = 1e9
clients = st.sampled_from("abc")
envs = st.sampled_from(["x", "y"])
picks = st.integers(0, 1000)


def pick(items, number):
    items = list(items)
    return items[number % len(items)]


class Machine(RuleBasedStateMachine):
    @initialize(workers=st.sampled_from([(1, 1), (1, 3), (2, 3), (3, 3)]), recycle_after=st.sampled_from([None, 2, 7]))
    def start(self, workers, recycle_after):
        limits = Limits(*workers, 3, CAP, MAX_QUEUED, MAX_BYTES, 2, 20, 50, 5, recycle_after, 100)
        self.scheduler = Scheduler({"x": limits, "y": limits})
        self.now = 0.0
        self.requests, self.outcomes, self.starts = [], {}, Counter()
        self.env_of, self.starting, self.retiring, self.killed = {}, {}, {}, {}
        self.live = {}  # worker: {attempt: request}
        self.reported = {}  # attempt: the fewest slots that its worker has said it holds
        self.held = {}  # attempt: slots
        self.lost_attempts = []
        self.numbers = itertools.count(1)
        self.exits = 0
        self.recycle_after, self.unfit, self.doomed = recycle_after, set(), set()
        self.feed(e.Tick())

    def feed(self, event):
        before = self.ready()
        commands = self.scheduler.handle(event, self.now)
        self.check_draining(event, before, commands)
        for command in commands:
            match command:
                case e.Spawn():
                    self.starting[command.worker] = self.env_of[command.worker] = command.env
                case e.Dispatch(worker, request, attempt):
                    assert worker not in self.retiring.keys() | self.doomed
                    assert request.env == self.env_of[worker]
                    assert request not in self.outcomes
                    assert not any(request in running.values() for running in self.live.values())
                    self.live[worker][attempt] = request
                    self.held[attempt] = self.reported[attempt] = request.slots
                    self.starts[request] += 1
                    assert request.repeatable or self.starts[request] == 1
                case e.AbortAttempt(worker, attempt):
                    assert attempt in self.live[worker]
                case e.Retire(worker):
                    assert not self.live.get(worker)
                    self.retiring[worker] = None
                case e.Kill(worker):
                    self.forget(worker)
                    self.killed[worker] = None
                case e.Exit():
                    assert len(self.outcomes) == len(self.requests)
                    self.exits += 1
                case _ if isinstance(command, OUTCOMES):
                    assert command.request not in self.outcomes
                    self.outcomes[command.request] = command

    def ready(self):
        fleets = self.scheduler.fleets.items()
        return {env: {w for w in fleet.ready_workers() if w.generation is not None} for env, fleet in fleets}

    def check_draining(self, event, before, commands):
        for env, after in self.ready().items():
            fleet = self.scheduler.fleets[env]
            drained = {w for w in before[env] - after if w.id in fleet.workers and w.id not in self.doomed}
            if drained:
                assert after, "draining left no ready worker"
                assert not fleet.crashes.count or len(after) >= fleet.target.workers
            for worker in after - before[env]:
                if event != e.WorkerReady(worker.id):  # It was taken back.
                    assert worker.id not in self.unfit | self.doomed
                    assert worker.generation == fleet.generation
                    assert worker.served - self.just_dispatched(worker, commands) < (self.recycle_after or NEVER)

    @staticmethod
    def just_dispatched(worker, commands):
        return sum(c.request.slots for c in commands if isinstance(c, e.Dispatch) and c.worker == worker.id)

    def forget(self, worker):
        self.lost_attempts += [(worker, attempt) for attempt in self.live.pop(worker, {})]
        for workers in (self.starting, self.retiring, self.killed):
            workers.pop(worker, None)

    def attempts(self):
        return [(worker, attempt) for worker, running in self.live.items() for attempt in running]

    @rule(
        client=clients,
        env=envs,
        sizes=st.lists(st.sampled_from([1, 1, 1, 2, 5, 9]), min_size=1, max_size=8),
        priority=st.integers(0, 1),
        timeout=st.sampled_from([3, NEVER, NEVER]),
        size=st.sampled_from([1, 60]),
        repeatable=st.sampled_from([True, True, False]),
    )
    def submit(self, client, env, sizes, priority, timeout, size, repeatable):
        for slots in sizes:
            request = Request(
                client, str(len(self.requests)), env, slots, self.now + timeout, priority, size, repeatable
            )
            self.requests.append(request)
            self.feed(e.Submitted(request))

    @precondition(lambda self: self.starting)
    @rule()
    def workers_become_ready(self):
        for worker in list(self.starting):
            del self.starting[worker]
            self.live[worker] = {}
            self.feed(e.WorkerReady(worker))

    @rule(env=envs)
    def worker_joins(self, env):
        worker = f"joined-{next(self.numbers)}"
        self.live[worker], self.env_of[worker] = {}, env
        self.feed(e.WorkerJoined(worker, env))

    @precondition(lambda self: self.attempts())
    @rule(number=picks, held=st.sampled_from([0, 0, 0, 1, 3]))
    def finish(self, number, held=0):
        worker, attempt = pick(self.attempts(), number)
        request = self.lower(worker, attempt, held, ended=True)
        self.feed(e.Finished(worker, attempt, held=held))
        assert request in self.outcomes

    @precondition(lambda self: self.attempts())
    @rule(number=picks, held=st.integers(-1, 6))
    def free_slots(self, number, held):
        worker, attempt = pick(self.attempts(), number)
        self.lower(worker, attempt, held, ended=self.live[worker][attempt] in self.outcomes)
        self.feed(e.SlotsFreed(worker, attempt, held))

    def lower(self, worker, attempt, held, ended):
        self.reported[attempt] = min(self.reported[attempt], held)
        self.held[attempt] = max(self.reported[attempt], 0 if ended else 1)
        return self.live[worker][attempt] if self.held[attempt] else self.live[worker].pop(attempt)

    @precondition(lambda self: self.lost_attempts)
    @rule(number=picks)
    def late_reply(self, number):
        assert self.scheduler.handle(e.Finished(*pick(self.lost_attempts, number)), self.now) == []

    @precondition(lambda self: self.live or self.starting or self.killed)
    @rule(number=picks)
    def worker_exits(self, number):
        self.exit(pick([*self.live, *self.starting, *self.killed], number))

    @precondition(lambda self: self.attempts())
    @rule(number=picks, named=st.integers(0, 3), crashed=st.booleans())
    def worker_dies_while_executing(self, number, named, crashed):
        worker, attempt = pick(self.attempts(), number)
        self.exit(worker, e.Evidence(tuple(range(attempt, attempt + named)), crashed))

    def exit(self, worker, evidence=None):
        self.forget(worker)
        self.feed(e.WorkerExited(worker, "died", evidence or e.Evidence()))

    @precondition(lambda self: self.live)
    @rule(number=picks)
    def worker_swells(self, number):
        worker = pick(self.live, number)
        if self.scheduler.worker(worker).served:
            self.unfit.add(worker)
        self.feed(e.WorkerBeat(worker, lag=1.0, memory=101))

    @precondition(lambda self: self.live)
    @rule(number=picks, tainted=st.booleans())
    def recycle(self, number, tainted):
        self.unfit.add(worker := pick(self.live, number))
        self.feed(e.WorkerBeat(worker, tainted="a hung thread") if tainted else e.RecycleWorker(worker))

    @precondition(lambda self: self.live)
    @rule(number=picks)
    def template_dies(self, number):
        self.doomed.add(worker := pick(self.live, number))
        self.feed(e.TemplateLost([worker]))
        self.time_passes(0.1, beats=False)
        self.exit(worker)

    @rule(env=envs, rounds=st.integers(2, 6), reloading=st.booleans())
    def stragglers_pile_up(self, env, rounds, reloading):
        for _ in range(rounds):
            self.submit("a", env, [1, 1, 1], 0, NEVER, 1, True)
            if reloading:
                self.reload(env)
            else:
                for worker in sorted(worker.id for worker in self.ready()[env]):
                    self.unfit.add(worker)
                    self.feed(e.RecycleWorker(worker))
            self.workers_become_ready()

    @precondition(lambda self: self.requests)
    @rule(number=picks)
    def cancel(self, number):
        request = pick(self.requests, number)
        self.feed(e.CancelRequested(request.client, request.id))
        assert request in self.outcomes

    @rule(client=clients, what=st.sampled_from(["stalls", "reads", "reads", "goes"]))
    def client_changes(self, client, what):
        self.feed(e.ClientGone(client) if what == "goes" else e.ClientStalled(client, what == "stalls"))

    @rule(env=envs)
    def reload(self, env):
        generation, known = next(self.numbers), set(self.env_of)
        self.feed(e.Reload(env, generation))
        assert generation in {self.scheduler.worker(worker).generation for worker in self.env_of.keys() - known}

    @precondition(lambda self: len(self.requests) > 40)
    @rule()
    def drain(self):
        self.feed(e.Drain(30))

    @rule(seconds=st.sampled_from([0.1, 2, 8, 31]), beats=st.booleans())
    def time_passes(self, seconds, beats):
        self.now += seconds
        for worker in list(self.live) if beats else ():
            self.feed(e.WorkerBeat(worker))
        paused = [worker for workers in self.ready().values() for worker in workers if worker.paused]
        self.feed(e.Tick())
        for worker in paused:
            fleet = self.scheduler.fleets[worker.env]
            if worker.paused and worker in fleet.ready_workers():  # Only a replacement is worth pausing for.
                assert not fleet.crashes.count
                assert any(other.state in ("starting", "stopping") for other in fleet.workers.values())
        for fleet in self.scheduler.fleets.values():
            young = [w for w in fleet.workers.values() if w.state == "starting" and self.now - w.since < HOLD_SECONDS]
            assert fleet.placement.awaited <= (0 if fleet.crashes.count else len(young))

    @invariant()
    def slots_are_conserved(self):
        for worker, running in self.live.items():
            assert self.scheduler.worker(worker).running == running
            assert all(request.held == self.held[attempt] for attempt, request in running.items())
        for env, fleet in self.scheduler.fleets.items():
            running = [r for attempts in self.live.values() for r in attempts.values() if r.env == env]
            waiting = [r for r in self.requests if r.env == env and r not in self.outcomes and r not in running]
            assert fleet.placement.running == sum(request.held for request in running)
            assert fleet.placement.queued == sum(request.slots for request in waiting)
            assert set(fleet.placement.waiting()) == set(waiting)

    @invariant()
    def caps_hold(self):
        for running in self.live.values():
            assert len(running) == 1 or sum(request.held for request in running.values()) <= CAP
        for fleet in self.scheduler.fleets.values():
            fresh = [request for request in fleet.placement.queue if not request.attempts]
            assert sum(request.slots for request in fresh) <= MAX_QUEUED
            assert sum(request.size for request in fresh) <= MAX_BYTES
            assert sum(worker.extra for worker in fleet.workers.values()) <= EXTRA_WORKERS
            own = [worker for worker in fleet.workers.values() if worker.generation is not None and not worker.extra]
            most = fleet.limits.max_workers
            assert len(own) <= 3 * most + len({worker.generation for worker in own} - {fleet.generation})
            active = [worker for worker in own if worker.state in ("starting", "ready")]
            assert sum(worker.generation == fleet.generation and not worker.unfit for worker in active) <= most
        assert self.exits <= 1

    def teardown(self):
        """No starvation: once faults stop, all that waits gets to run, though small urgent requests keep coming."""
        if not hasattr(self, "scheduler"):
            return
        for client in "abc":
            self.feed(e.ClientStalled(client, False))
        owed = [request for request in self.requests if request not in self.outcomes]
        for _ in range(500):
            if all(request in self.outcomes for request in owed):
                return
            for env in "xy":
                self.submit("newcomer", env, [1], 5, NEVER, 0, True)
            self.time_passes(8, beats=True)
            self.workers_become_ready()
            for worker in list(self.retiring):
                self.exit(worker)
            for worker in [worker for worker, running in self.live.items() if running]:
                self.finish(self.attempts().index((worker, min(self.live[worker]))))
        raise AssertionError(f"starved: {[request for request in owed if request not in self.outcomes]}")


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=150,
    stateful_step_count=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
