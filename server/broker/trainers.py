"""Each client's pause and policy version, and their delivery to the workers that run its requests."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ...pool import events as e
from ...pool.scheduler import Scheduler
from ...protocol import link
from ...protocol.messages import PolicyState, SetPolicy
from .router import Peer
from .supervisor import Feed


@dataclass(slots=True)
class _Change:
    workers: set[str]  # Those that have yet to apply it.
    on_applied: Callable[[], None]


class Trainers:
    def __init__(self, scheduler: Scheduler, feed: Feed, send: Callable[[str, link.Order], None]) -> None:
        self.policies: dict[Peer, PolicyState] = {}
        self._scheduler, self._feed, self._send = scheduler, feed, send
        self._changes: dict[int, _Change] = {}
        self._serials = itertools.count()

    def set_policy(self, peer: Peer, wanted: SetPolicy, on_applied: Callable[[], None]) -> None:
        """A request that is dispatched from now on takes the new state with it."""
        policy = self.policies[peer] = PolicyState(wanted.paused, wanted.policy_version)
        self._feed(e.ClientPaused(peer, policy.paused))
        requests = self._scheduler.requests.get(peer, {}).values()
        if not (workers := {request.worker.id for request in requests if request.worker}):
            on_applied()
            return
        self._changes[serial := next(self._serials)] = _Change(workers, on_applied)
        for worker in workers:
            self._send(worker, link.ApplyPolicy(peer.number, policy, serial, wanted.wait))

    def on_applied(self, worker: str, serial: int) -> None:
        if change := self._changes.get(serial):
            change.workers.discard(worker)
            if not change.workers:
                self._changes.pop(serial).on_applied()

    def on_worker_lost(self, worker: str) -> None:
        for serial in list(self._changes):
            self.on_applied(worker, serial)

    def forget(self, peer: Peer) -> None:
        self.policies.pop(peer, None)
