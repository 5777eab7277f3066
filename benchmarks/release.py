"""This checkout beside the last release, on the rows that the release had. No row should be worse."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from . import crowd, growth, relay, rollouts
from .figures import Figure
from .load import NativeLoad
from .servers import RELEASE, Daemon, Endpoint, model_endpoint

SIDES = (False, True)  # Whether it is the release.
Samples = Sequence[list[float]]  # For each measure.


def _in_turn(measures: dict[str, str], rounds: int, sample: Callable[[bool], Samples]) -> list[Figure]:
    """A figure for each of `measures`, which gives its unit. Each side goes first in every other round."""
    found = {side: [[] for _ in measures] for side in SIDES}
    for number in range(rounds):
        for side in SIDES[:: -1 if number % 2 else 1]:
            for samples, more in zip(found[side], sample(side), strict=True):
                samples += more
    rows = zip(measures.items(), found[False], found[True], strict=True)
    return [Figure(measure, unit, ours, None, RELEASE, theirs) for (measure, unit), ours, theirs in rows]


def _single_turn(endpoint: Endpoint, quick: bool) -> list[Figure]:
    with ExitStack() as stack:
        daemons = [stack.enter_context(Daemon("--workers", rollouts.WORKERS, release=side)) for side in SIDES]
        loads = [stack.enter_context(NativeLoad(daemon, endpoint.url)) for daemon in daemons]
        size = 8 if quick else 3000
        for load in loads:
            load.run(size, rollouts.IN_FLIGHT)
        measure = {"CPU for a single-turn rollout, whole server": "ms"}
        return _in_turn(
            measure, 1 if quick else 12, lambda side: [[rollouts.cpu_per_rollout(loads[side], endpoint, size)]]
        )


def _broker(kilobytes: int, requests: int, quick: bool) -> list[Figure]:
    with ExitStack() as stack:
        relays = [stack.enter_context(relay.our_broker(1024 * kilobytes, side)) for side in SIDES]
        size = 300 if quick else requests
        for each in relays:
            each.cpu_per_request(size)
        measure = {f"broker CPU for a request, {kilobytes} KB replies": "µs"}
        return _in_turn(measure, 1 if quick else 8, lambda side: [[relays[side].cpu_per_request(size)]])


def _workers(endpoint: Endpoint, hosting: bool, quick: bool) -> list[Figure]:
    kind = ", hosting a verifiers environment" if hosting else ""
    measures = {f"time to a new worker's first rollout{kind}": "ms", f"memory for an added worker{kind}": "MB"}
    return _in_turn(measures, 1 if quick else 4, partial(growth.grow_daemon, endpoint, hosting, quick))


def _crowd(endpoint: Endpoint, quick: bool) -> list[Figure]:
    in_flight, delay, steps = crowd.sizes(quick)

    def sample(side: bool) -> Samples:
        shares, health = crowd.rate_and_health(endpoint, in_flight, delay, side)
        return [delay / share - delay for share in shares[:1]], [delay / share - delay for share in shares], health

    def held(side: bool) -> Samples:
        daemon = Daemon("--workers", 2, "--slots", in_flight // 2, release=side)
        return [crowd.held_bytes(daemon, NativeLoad, endpoint, steps, in_flight // steps)]

    names = "time beyond the model's, in the first wave", "the same, in any wave"
    measures = {f"{in_flight:,} in flight: {name}": "s" for name in names}
    measures[f"{in_flight:,} in flight: health check at p99"] = "ms"
    memory = {"memory for a rollout that waits for the model": "KB"}
    return _in_turn(measures, 1 if quick else 2, sample) + _in_turn(memory, 1, held)


def against_release(quick: bool) -> list[Figure]:
    with model_endpoint() as endpoint:
        return [
            *_single_turn(endpoint, quick),
            *_broker(1, 10_000, quick),
            *_broker(256, 3000, quick),
            *_workers(endpoint, False, quick),
            *_workers(endpoint, True, quick),
            *_crowd(endpoint, quick),
            *_in_turn({"CPU of an idle daemon, of one core": "%"}, 1, lambda side: [rollouts.idle_shares(quick, side)]),
        ]
