"""Keeps groups running ahead of a trainer, and fills its batches from them."""

import asyncio
import logging
import math
import os
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Protocol

from ...protocol.codec import from_json, to_json
from ...protocol.errors import BadRequest, Cancelled, Draining, NoBatch, NotReady, Overloaded, Unreachable
from ...protocol.messages import EnvInfo
from ...protocol.trace import Trace
from ..options import task_in
from ..streaming import Cancels, is_cancelled
from .advantages import has_signal
from .batch import Batch, lacks_tokens
from .order import Draw, TaskOrder, deal, read_state
from .settings import BatchSettings
from .tally import Tally

log = logging.getLogger("rolloutd")

# An environment is given up after this many groups in a row were of no use. Where one group in twenty is kept, the
# first bound is reached by chance twice in a million groups.
DROPS_IN_A_ROW = 256
FAILURES_IN_A_ROW = 32  # Or two waves of requests if that is more, as one outage fails a whole wave.
REPORT_SECONDS = 60.0
RESEND_SECONDS = 1.0
_FIXES = {
    "no_signal": "had equal rewards (the last {}). Look at the rewards and the temperature, or pass need_signal=False",
    "keep": "were refused by `keep`",
    "stale": "were too stale. Raise max_staleness, or shorten the rollouts",
    "failed": "failed (the last with {})",
}


class Daemon(Protocol):
    """What a feed needs of its client."""

    wants_tokens: bool
    slots_per_group: int
    cancels: Cancels

    async def info(self, env: str | None) -> EnvInfo: ...
    async def run(self, env: str, task: Any, tag: str) -> list[Trace]: ...
    async def cancel(self, tag: str, older_than: int) -> None: ...

    def version(self) -> int | None:
        """The policy version now, if the trainer has given one."""

    def state(self) -> str | None:
        """One of "closed", "paused" and "disconnected", or None."""


@dataclass(slots=True, eq=False)
class _Group:
    source: "_Source"
    draw: Draw
    version: int  # When it was sent. Once it has finished, that of its oldest token.
    traces: list[Trace] = field(default_factory=list)
    cancels: dict[str | None, int | None] = field(default_factory=dict)  # The trainer's, since it was sent.


@dataclass(slots=True, eq=False)
class _Source:
    """One environment of the mix."""

    name: str
    weight: float
    tasks: Sequence[Any]
    order: TaskOrder
    running: int = 0
    ready: list[_Group] = field(default_factory=list)
    streak: Counter[str] = field(default_factory=Counter)  # Why groups were dropped, since one was last kept.
    details: dict[str, str] = field(default_factory=dict)  # Of the last drop for each reason.

    @property
    def open(self) -> int:
        return self.running + len(self.ready)

    def explain(self) -> str:
        reasons = [f"{count} {_FIXES[why].format(self.details[why])}" for why, count in self.streak.most_common()]
        return f"{self.name} has {self.running} groups running." + "".join(f" Lately, {each}." for each in reasons)


async def feed_batches(daemon: Daemon, mix: dict[str | None, float], settings: BatchSettings) -> AsyncGenerator[Batch]:
    infos = [(await daemon.info(env), weight) for env, weight in mix.items()]
    feed = _Feed(daemon, infos, settings)
    try:
        while batch := await feed.next_batch():
            yield batch
    finally:
        await feed.close()


class _Feed:
    def __init__(self, daemon: Daemon, infos: list[tuple[EnvInfo, float]], settings: BatchSettings) -> None:
        self._daemon, self._settings = daemon, settings
        self._state = read_state(settings.state, settings.seed, settings.rank, settings.world_size)
        self._sources: dict[str, _Source] = {}
        own = settings.own_tasks([info.name for info, _ in infos])
        for info, weight in infos:
            if not len(tasks := own.pop(info.name, range(info.num_tasks))):
                raise BadRequest(f"{info.name} has no tasks. Give some in tasks=, or take it out of the mix.")
            order = TaskOrder(info.name, len(tasks), self._state, settings.epochs)
            self._sources[info.name] = _Source(info.name, weight, tasks, order)
        if own:
            raise BadRequest(f"tasks has {next(iter(own))!r}, and the mix only {', '.join(self._sources)}")
        slots = settings.max_slots
        self._max_running = 2 * settings.groups if slots is None else max(1, slots // daemon.slots_per_group)
        self._tag = f"batches-{os.urandom(4).hex()}"  # So that a cancel spares the client's other requests.
        self._running: dict[asyncio.Task[list[Trace]], _Group] = {}
        self._deal = lru_cache(8)(self._deal_places)  # Or each group would cost a deal of several batches.
        self._tally = Tally()
        self._changed = asyncio.Event()
        self._waiting = self._closed = False
        self._error: BaseException | None = None
        self._refusal: str | None = None  # Why the daemon takes no work just now.
        self._cutoff: int | None = None  # The oldest version that is not stale, when that was last checked.
        self._pace = 1  # Versions from one batch to the next, the last time.
        self._taken_at: int | None = None  # The version when the last batch was taken.

    async def next_batch(self) -> Batch | None:
        """None when the last epoch has ended."""
        loop = asyncio.get_running_loop()
        began, reports = loop.time(), 1
        self._waiting = True
        if self._taken_at is not None:
            self._pace = max(1, self._version() - self._taken_at)
        while True:
            self._changed.clear()
            await self._drop_stale()
            self._drop_ready(lambda group: bool(group.cancels) and is_cancelled(group.traces, group.cancels))
            self._refill()
            if self._error:
                raise self._error
            places, credits = self._places(1)
            lacking = [source for source in self._sources.values() if len(source.ready) < places[source.name]]
            if not places:
                if not self._state.batches and (useless := [s for s in self._sources.values() if s.streak]):
                    raise NoBatch(f"the last epoch ended before the first batch. {self._explain(useless)}")
                return None
            if not lacking:
                return self._take(places, credits, loop.time() - began)
            for source in lacking:
                if not source.running and self._is_stalled(source):
                    raise NoBatch(f"{source.streak.total()} groups in a row were of no use. {source.explain()}")
            waited = loop.time() - began
            if waited >= self._settings.max_wait:
                raise NoBatch(f"no batch in {waited:.0f} s (max_wait). {self._explain(lacking)}")
            if waited >= reports * REPORT_SECONDS:
                reports *= 2
                log.warning("rolloutd: no batch after %.0f s. %s", waited, self._explain(lacking))
            wake = loop.call_at(began + min(self._settings.max_wait, reports * REPORT_SECONDS), self._changed.set)
            try:
                await self._changed.wait()
            finally:
                wake.cancel()

    async def close(self) -> None:
        self._closed = True
        for request in self._running:
            request.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _version(self) -> int:
        """A trainer that gives no versions is taken to update once for each batch."""
        version = self._daemon.version()
        return self._state.batches - (not self._waiting) if version is None else version

    def _places(self, batches: int) -> tuple[Counter[str], dict[str, float]]:
        """How many groups each environment gives to the next batches."""
        ending = tuple((s.name, len(s.ready)) for s in self._sources.values() if not (s.running or s.order.has_more))
        return self._deal(self._state.batches, ending, batches)

    def _deal_places(
        self, _step: int, ending: tuple[tuple[str, int], ...], batches: int
    ) -> tuple[Counter[str], dict[str, float]]:
        """`_step` is for the cache: the credits change with each batch."""
        weights = {name: source.weight for name, source in self._sources.items()}
        credits = {name: source.order.credit for name, source in self._sources.items()}
        return deal(weights, credits, dict(ending), batches * self._settings.groups)

    def _refill(self) -> None:
        while len(self._running) < self._max_running and not self._error:
            if not (sources := [source for source in self._sources.values() if self._has_room(source)]):
                return
            source = min(sources, key=lambda source: source.open / source.weight)
            group = _Group(source, source.order.draw(), self._version())
            source.running += 1
            self._daemon.cancels.by_job[group] = group.cancels
            self._running[request := asyncio.create_task(self._run(group))] = group
            request.add_done_callback(self._on_end)

    def _has_room(self, source: _Source) -> bool:
        if not source.order.has_more or self._is_stalled(source):
            return False
        # With its part of the next batch ready, an environment leaves the pool to the slower ones.
        if len(source.ready) >= max(1, self._places(1)[0][source.name]):
            return False
        ahead = 4 * math.ceil(self._max_running / self._settings.groups)  # Or a rare one would take the idle pool.
        if (staleness := self._settings.max_staleness) is not None and (steps := staleness // self._pace) < ahead:
            ahead = steps + self._waiting  # A group that would be stale when its batch is due is never started.
        return source.open < self._places(ahead)[0][source.name]

    async def _run(self, group: _Group) -> list[Trace]:
        tasks, index = group.source.tasks, group.draw.index
        task = tasks[index] if isinstance(tasks, list | tuple) else task_in(tasks[index])
        while True:
            try:
                traces = await self._daemon.run(group.source.name, task, self._tag)
            except (Draining, NotReady, Overloaded, Unreachable) as error:  # As in a restart. No fault of the task's.
                self._refusal = str(error)
                await asyncio.sleep(RESEND_SECONDS)
                group.version = self._version()
            except BadRequest as error:
                raise BadRequest(f"task {index} of {group.source.name} was refused: {error}") from None
            else:
                self._refusal = None
                return traces

    def _on_end(self, request: asyncio.Task[list[Trace]]) -> None:
        """This runs while the trainer steps too, and so keeps the pool full."""
        group = self._running.pop(request)
        group.source.running -= 1
        error = None if request.cancelled() else request.exception()
        if self._closed:
            return
        try:
            if request.cancelled() or (isinstance(error, Cancelled) and self._daemon.state() != "closed"):
                self._drop(group, "stale")
            else:
                self._judge(group, request.result())
            self._refill()
        except Exception as raised:
            self._error = self._error or raised
        self._changed.set()

    def _judge(self, group: _Group, traces: list[Trace]) -> None:
        settings, source = self._settings, group.source
        self._tally.finished(source.name, traces)
        failed = []
        for trace in traces:
            trace.tags = tuple(tag for tag in trace.tags if tag != self._tag)
            unusable = trace.reward is None or (self._daemon.wants_tokens and lacks_tokens(trace))
            (failed if unusable else group.traces).append(trace)
        self._tally.wasted(failed)
        if self._daemon.version() is not None:
            labels = [trace.policy_version for trace in group.traces if trace.policy_version is not None]
            group.version = min(labels, default=group.version)
        if len(group.traces) < min(2, settings.n):
            error = failed[-1].error
            self._drop(
                group, "failed", f"{error.code}: {error.cause}" if error else f"no tokens: {failed[-1].no_tokens}"
            )
        elif settings.need_signal and not has_signal(group.traces):
            self._drop(group, "no_signal", f"all {group.traces[0].reward:g}")
        elif settings.keep and not settings.keep(group.traces):
            self._drop(group, "keep")
        elif self._cutoff is not None and group.version < self._cutoff:
            self._drop(group, "stale")
        else:
            source.ready.append(group)
            source.streak.clear()

    def _drop(self, group: _Group, why: str, detail: str = "") -> None:
        source, draw = group.source, group.draw
        del self._daemon.cancels.by_job[group]
        self._tally.dropped(why, group.traces)
        draw.tries += (deserves_another := why in ("stale", "failed"))
        if deserves_another and draw.tries < self._settings.max_tries:
            source.order.put_back(draw)
        else:
            source.order.settle(draw)
            if deserves_another:
                self._tally.gave_up()
        source.streak[why] += 1
        source.details[why] = detail

    def _is_stalled(self, source: _Source) -> bool:
        """Whether too many groups in a row were of no use. One that still runs may yet end the streak."""
        count, waves = source.streak.total(), 2 * self._max_running
        return count > max(DROPS_IN_A_ROW if source.streak["failed"] < count else FAILURES_IN_A_ROW, waves)

    async def _drop_stale(self) -> None:
        """Drop the ready groups that a new version has made stale, and cancel the running ones."""
        if (staleness := self._settings.max_staleness) is None or (
            cutoff := self._version() - staleness
        ) == self._cutoff:
            return
        self._cutoff = cutoff
        self._drop_ready(lambda group: group.version < cutoff)
        if old := [request for request, group in self._running.items() if group.version < cutoff]:
            if self._daemon.version() is None:
                for request in old:
                    request.cancel()
            else:  # The daemon knows which of them have sampled. One that is still queued is not stale.
                await self._daemon.cancel(self._tag, cutoff)

    def _drop_ready(self, is_stale: Callable[[_Group], bool]) -> None:
        for source in self._sources.values():
            for group in list(filter(is_stale, source.ready)):
                source.ready.remove(group)
                self._drop(group, "stale")

    def _take(self, places: Counter[str], credits: dict[str, float], waited: float) -> Batch:
        groups, version = [], self._version()
        gauges: dict[str, float] = {"seconds_waited": waited}
        for source in self._sources.values():
            source.ready.sort(key=lambda group: group.version)  # The oldest would be the next to go stale.
            taken, source.ready = source.ready[: places[source.name]], source.ready[places[source.name] :]
            for group in taken:
                source.order.settle(group.draw)
                del self._daemon.cancels.by_job[group]
                self._tally.delivered(source.name, group.traces, max(0, version - group.version))
                groups.append(group.traces)
            source.order.credit = credits[source.name]
            self._state.envs[source.name] = source.order.saved()
            gauges |= {f"groups/{source.name}": len(taken), f"epoch/{source.name}": source.order.epoch}
        self._state.batches += 1
        self._taken_at = version
        self._waiting = False
        self._refill()
        gauges |= {
            "running_groups": len(self._running),
            "ready_groups": sum(len(s.ready) for s in self._sources.values()),
        }
        tally, self._tally = self._tally, Tally()
        return Batch(groups, tally.metrics() | gauges, from_json(to_json(self._state)))

    def _explain(self, lacking: list[_Source]) -> str:
        causes = {"paused": "The client is paused: call resume().", "disconnected": "No daemon is connected."}
        known = [causes.get(self._daemon.state() or ""), self._refusal and f"The daemon says: {self._refusal}"]
        return " ".join([*filter(None, known), *(source.explain() for source in lacking)])
