"""Drives a scheduler as a broker would, with a clock of its own."""

import itertools

from rolloutd.pool import events as e
from rolloutd.pool.scheduler import Scheduler
from rolloutd.pool.state import Limits, Request, WorkerState

OUTCOMES = (e.Deliver, e.Fail, e.Refuse, e.ConfirmCancel)


class Harness:
    def __init__(self, auto_ready=True, **limits):
        self.scheduler = Scheduler({"env": Limits(**limits)})
        self.fleet = self.scheduler.fleets["env"]
        self.now = 0.0
        self.auto_ready = auto_ready
        self.commands = []
        self._ids = itertools.count()
        self.feed(e.Tick())

    def feed(self, event):
        commands = self.scheduler.handle(event, self.now)
        self.commands += commands
        for command in list(commands):
            if isinstance(command, e.Spawn) and self.auto_ready:
                commands += self.feed(e.WorkerReady(command.worker))
            elif isinstance(command, e.Retire) and self.auto_ready:
                commands += self.feed(e.WorkerExited(command.worker, "exited with status 0"))
        return commands

    def submit(self, slots=1, client="a", timeout=3600.0, **fields):
        request = Request(client, f"r{next(self._ids)}", "env", slots, self.now + timeout, **fields)
        self.feed(e.Submitted(request))
        return request

    def finish(self, request):
        return self.feed(e.Finished(request.worker.id, request.attempt))

    def ready_all(self):
        for worker in [worker for worker in self.fleet.workers.values() if worker.state is WorkerState.STARTING]:
            self.feed(e.WorkerReady(worker.id))

    def kill(self, worker):
        return self.feed(e.WorkerExited(worker.id, "was killed by SIGKILL"))

    def crash(self, request, *also_executing):
        evidence = e.Evidence(tuple(each.attempt for each in (request, *also_executing)), crashed=True)
        return self.feed(e.WorkerExited(request.worker.id, "was killed by SIGSEGV", evidence))

    def wait(self, seconds, silent=(), lag=0.0):
        commands = []
        for _ in range(round(seconds * 2)):
            self.now += 0.5
            for worker in self.fleet.workers.keys() - set(silent):
                commands += self.feed(e.WorkerBeat(worker, lag=lag))
            commands += self.feed(e.Tick())
        return commands

    def loads(self):
        return [worker.load for worker in self.fleet.workers.values() if worker in self.fleet.ready_workers()]

    def running(self):
        return [r for worker in self.fleet.workers.values() for r in worker.running.values() if not r.ended]

    def outcome(self, request):
        found = [c for c in self.commands if isinstance(c, OUTCOMES) and c.request is request]
        assert len(found) <= 1
        return found[0] if found else None

    def start_order(self):
        """Finish everything, and give the requests in the order in which they started."""
        while running := self.running():
            self.finish(running[0])
        return [command.request for command in self.commands if isinstance(command, e.Dispatch)]
