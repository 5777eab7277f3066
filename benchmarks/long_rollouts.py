"""Rollouts of hundreds of turns: their CPU and memory, an agent's turns, and a new worker's first tokens."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

import psutil

from tests.daemon import until

from .figures import Figure, times_less, within
from .long_sides import LongEngine, Native, Stock, Work, long_engine, native, stock
from .servers import NEWEST, POOL, RELEASE, cpu_seconds

RENDERERS = {"qwen3": "Qwen3's renderer", "default": "a Jinja template"}


def sizes(quick: bool) -> tuple[int, int, int]:
    """The turns of a short rollout and of a long one, and the rounds."""
    return (3, 12, 1) if quick else (30, 300, 3)


def cpu(side: Native | Stock, engine: LongEngine, work: Work) -> float:
    with engine.checking(work):
        before = side.server.cpu()
        side.run(work)
        return side.server.cpu() - before


def warm(side: Native | Stock, engine: LongEngine, work: Work) -> None:
    """The template's own load of the tokenizer is no part of a rollout either, and a new worker makes sure of it."""
    cpu(side, engine, replace(work, turns=2))
    if isinstance(side, Native):
        replace_worker(side)
        cpu(side, engine, replace(work, turns=2))


def replace_worker(side: Native) -> int:
    [old] = side.client.status().workers
    os.kill(old.pid, signal.SIGKILL)
    [pid] = until(
        lambda: [new.pid for new in side.client.status().workers if new.id != old.id and new.state == "ready"]
    )
    return pid


def extended_rows(quick: bool) -> list[Figure]:
    few, many, rounds = sizes(quick)
    by_turn, whole = [], []
    with long_engine() as engine, native(engine) as ours, ExitStack() as stack:
        peers = {release: stack.enter_context(stock(engine, release)) for release in (POOL, NEWEST)}
        for renderer, by in RENDERERS.items():
            warm(ours, engine, Work("users", 2, renderer))
            for model in ("tools", "users"):
                work, case = Work(model, many, renderer), f"{model[:-1]} turns, {by}"
                short = [cpu(ours, engine, replace(work, turns=few)) / few for _ in range(3 * rounds)]
                long = [cpu(ours, engine, work) for _ in range(rounds)]
                measure = f"CPU for a token-in turn at {many} turns: {case}"
                by_turn.append(Figure(measure, "ms", [each / many for each in long], within(2), f"at {few}", short))
                # verifiers tokenizes every opening of the history at each turn of a Jinja template: too slow to run.
                for release, peer in peers.items() if renderer == "qwen3" else ():
                    warm(peer, engine, work)
                    measure, theirs = f"CPU for a rollout of {many} turns: {case}", [cpu(peer, engine, work)]
                    whole.append(Figure(measure, "s", long, times_less(10), f"verifiers {release}", theirs))
    return by_turn + whole


def peak_bytes(side: Native, engine: LongEngine, work: Work, n: int) -> float:
    """What a group adds to a new worker's private memory, at the most.

    Not its resident size, which stands still while it fills the free room in pages that it has from the template.
    """
    worker = psutil.Process(replace_worker(side))
    side.run(replace(work, turns=2))
    sizes = [worker.memory_full_info().uss]
    with engine.checking(work, n), ThreadPoolExecutor(1) as thread:
        group = thread.submit(side.run, work, n)
        while not group.done():
            time.sleep(0.02)
            sizes.append(worker.memory_full_info().uss)
        group.result()
    return max(sizes) - sizes[0]


def broken_rows(quick: bool) -> list[Figure]:
    few, many, rounds = sizes(quick)
    work, n = Work("thinks", many, "qwen3"), 16
    with long_engine() as engine, native(engine) as ours, native(engine, release=True) as old:
        for side in (ours, old):
            warm(side, engine, work)
        now, before = [cpu(ours, engine, work) for _ in range(rounds)], [cpu(old, engine, work)]
        small, large = (peak_bytes(ours, engine, replace(work, turns=turns), n) for turns in (few, many))
    memory = f"peak memory of a group of {n} whose every turn breaks, at {many} turns"
    return [
        Figure(
            f"CPU for a rollout of {many} turns that each rewrite history", "s", now, times_less(5), RELEASE, before
        ),
        Figure(memory, "MB", [large], within(12), f"at {few}", [max(small, 1)]),
    ]


def first_tokens(quick: bool) -> list[Figure]:
    text, tokens = Work("users", 1), Work("users", 1, "qwen3")

    def first_rollout(side: Native, work: Work) -> tuple[float, int]:
        pid = replace_worker(side)
        side.run(work)
        return cpu_seconds(pid), psutil.Process(pid).memory_full_info().uss

    extras = []
    with long_engine() as engine:
        for release in (False, True):
            with native(engine, release) as side:
                side.run(tokens)
                plain, token_in = (
                    [first_rollout(side, work) for _ in range(1 if quick else 5)] for work in (text, tokens)
                )
            usual = [median(column) for column in zip(*plain, strict=True)]
            extras.append([[sample[column] - usual[column] for sample in token_in] for column in (0, 1)])
    (seconds, size), (old_seconds, old_size) = extras
    more = "of a new worker's first token-in rollout, over a text one"
    return [
        Figure(f"CPU {more}", "ms", seconds, times_less(10), RELEASE, old_seconds),
        Figure(f"memory {more}", "MB", size, times_less(10), RELEASE, old_size),
    ]


def agent_turns(quick: bool) -> list[Figure]:
    work = Work("tools", 3 if quick else 100, agent=True)
    with long_engine() as engine, ExitStack() as stack:
        sides = [stack.enter_context(side) for side in (native(engine), stock(engine, POOL), stock(engine, NEWEST))]
        rounds = [[cpu(side, engine, work) / work.turns for side in sides] for _ in range(2 if quick else 4)]
    ours, *theirs = map(list, zip(*rounds[1:], strict=True))
    measure = f"CPU for an agent's streamed turn through the proxy, at {work.turns} turns"
    peers = zip((POOL, NEWEST), theirs, strict=True)
    return [Figure(measure, "ms", ours, times_less(5), f"verifiers {release}", each) for release, each in peers]
