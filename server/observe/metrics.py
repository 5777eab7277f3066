"""The broker's state as Prometheus metrics, read when they are scraped. No label names a worker, client or task."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from ...pool.state import WorkerState
from ...protocol.status import EnvStatus, Status, WorkerStatus
from .counters import SECONDS_BUCKETS, Counters, Histogram


class Observed(Protocol):
    def problem(self) -> str | None: ...

    def status(self) -> Status: ...

    def queue_bytes(self, env: str) -> int: ...


class BrokerCollector(Collector):
    def __init__(self, broker: Observed, counters: Mapping[str, Counters]) -> None:
        self._broker = broker
        self._counters = counters

    def collect(self) -> Iterable[Metric]:
        status, counters = self._broker.status(), self._counters

        def workers(env: EnvStatus) -> list[WorkerStatus]:
            return [worker for worker in status.workers if worker.env == env.name]

        def each_env(
            kind: type[GaugeMetricFamily | CounterMetricFamily],
            name: str,
            text: str,
            read: Callable[[EnvStatus], float | Mapping[str, float]],
            label: str | None = None,
        ) -> Metric:
            family = kind(f"rolloutd_{name}", text, labels=["env", label] if label else ["env"])
            for env in status.envs:
                value = read(env)
                if isinstance(value, Mapping):
                    for key, part in value.items():
                        family.add_metric([env.name, key], part)
                else:
                    family.add_metric([env.name], value)
            return family

        def worst(field: str) -> Callable[[EnvStatus], float]:
            return lambda env: max((getattr(worker, field) for worker in workers(env)), default=0)

        def states(env: EnvStatus) -> dict[str, int]:
            counts = Counter(worker.state for worker in workers(env))
            return {state.value: counts[state.value] for state in WorkerState}

        def outcomes(env: EnvStatus) -> dict[str, int]:
            return {name: getattr(env, name) for name in ("completed", "failed", "cancelled", "refused", "dropped")}

        def phases(env: EnvStatus) -> dict[str, float]:
            return {phase: seconds for phase, seconds in env.seconds.items() if phase != "total"}

        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield GaugeMetricFamily("rolloutd_clients", "Clients with requests outstanding.", value=status.clients)
        yield GaugeMetricFamily("rolloutd_clients_paused", "Clients that have paused.", value=status.paused_clients)
        yield each_env(gauge, "ready", "1 while the environment takes work.", lambda env: env.ready)
        yield each_env(gauge, "slots_running", "Slots in use.", lambda env: env.running)
        yield each_env(gauge, "slots_queued", "Slots waiting in the broker.", lambda env: env.queued)
        yield each_env(gauge, "slots_target", "Ready workers times their slots.", lambda env: env.capacity)
        yield each_env(gauge, "slots_in_phase", "Slots in use, by what they wait for.", lambda env: env.phases, "phase")
        yield each_env(gauge, "queue_bytes", "Size of the queue.", lambda env: self._broker.queue_bytes(env.name))
        yield each_env(gauge, "workers", "Workers, by state.", states, "state")
        yield each_env(gauge, "sandboxes", "Open sandboxes.", lambda env: sum(w.sandboxes for w in workers(env)))
        yield each_env(gauge, "loop_lag_seconds", "How late the latest worker's event loop runs.", worst("lag"))
        yield each_env(gauge, "worker_memory_bytes", "Resident memory of the largest worker.", worst("memory"))
        yield each_env(counter, "worker_restarts", "Workers that died or were killed.", lambda env: env.restarts)
        yield each_env(counter, "rollouts", "Rollouts that ended, by outcome.", outcomes, "outcome")
        yield each_env(counter, "rollout_errors", "Failed rollouts, by cause.", lambda env: env.errors, "cause")
        yield each_env(counter, "tool_errors", "Tool calls that raised.", lambda env: counters[env.name].tool_errors)
        yield each_env(counter, "refusals", "Refused rollouts.", lambda env: counters[env.name].refusals, "cause")
        yield each_env(counter, "retries", "Rollouts that ran again after a worker's death.", lambda env: env.retried)
        yield each_env(counter, "phase_seconds", "Time that rollouts spent, by phase.", phases, "phase")
        yield each_env(
            counter,
            "tokens",
            "Tokens of trained turns.",
            lambda env: {kind: getattr(env, f"{kind}_tokens") for kind in ("input", "output", "replayed", "discarded")},
            "kind",
        )
        yield each_env(counter, "model_retries", "Model calls that were sent again.", lambda env: env.model_retries)
        yield each_env(gauge, "model_outages", "Model endpoints that fail every call.", lambda env: len(env.outages))
        yield each_env(
            gauge,
            "model_calls_waiting",
            "Model calls that wait for an outage to end.",
            lambda env: sum(outage.waiting for outage in env.outages),
        )
        yield each_env(counter, "tool_seconds", "Time in tools, by tool.", lambda env: env.tool_seconds, "tool")
        yield each_env(
            counter, "reward_seconds", "Time in scoring, by reward.", lambda env: env.reward_seconds, "reward"
        )
        yield each_env(counter, "truncated", "Scored rollouts that a limit cut short.", lambda env: env.truncated)
        yield from _rewards(counters)
        waits = {env: each.queue_wait for env, each in counters.items()}
        yield _histograms("queue_wait_seconds", "From a request's arrival to its first start.", waits)
        durations = {env: each.duration for env, each in counters.items()}
        yield _histograms("request_seconds", "From a request's arrival to its reply.", durations)


def _rewards(counters: Mapping[str, Counters]) -> Iterable[Metric]:
    whole = SummaryMetricFamily("rolloutd_reward", "The rewards of scored rollouts.", labels=["env"])
    parts = SummaryMetricFamily("rolloutd_reward_part", "Each reward, before weighting.", labels=["env", "reward"])
    for env, each in counters.items():
        whole.add_metric([env], each.totals.scored, each.totals.reward)
        for name, count in each.totals.reward_counts.items():
            parts.add_metric([env, name], int(count), each.totals.reward_sums[name])
    return whole, parts


def _histograms(name: str, text: str, by_env: dict[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(f"rolloutd_{name}", text, labels=["env"])
    bounds = [*map(str, SECONDS_BUCKETS), "+Inf"]
    for env, histogram in by_env.items():
        family.add_metric([env], list(zip(bounds, itertools.accumulate(histogram.counts), strict=True)), histogram.sum)
    return family
