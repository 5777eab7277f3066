"""Asks a daemon for the rollouts that a folder owes, and saves each as it arrives."""

import asyncio
import os
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing
from typing import Any, NoReturn, TypeVar

from ..clients import AsyncClient, Model
from ..protocol.errors import Refused, SetupError, Unreachable
from ..protocol.redaction import SHORTEST_IN_ERROR, SHORTEST_IN_SETTING
from ..protocol.seeds import member_sampling
from ..protocol.trace import Trace
from ..protocol.withholding import WITHHELD, withhold_text
from ..system.tasks import run_all
from .breaker import Breaker, Stopped
from .folder import Appender, Folder
from .plan import PlannedEnv, PlannedModel, env_differences
from .resume import Ledger
from .rows import encode_row
from .task_fields import TaskFields

T = TypeVar("T")

SYNC_SECONDS = 1.0  # The most that a power cut can take. A kill takes nothing.
WATCH_SECONDS = 1.0
SILENCE_SECONDS = 30  # Long enough for an operator to restart the daemon.


def read_key(model: PlannedModel, *, required: bool = True) -> str | None:
    if model.api_key_var is None:
        return None
    if (key := os.environ.get(model.api_key_var, "").strip()) or not required:
        return key or None
    # The name is not repeated, as it may be a key given by mistake.
    raise SetupError("--api-key-var takes the name of a variable that holds the key, and that one is unset or empty.")


def client_model(model: PlannedModel, key: str | None) -> Model:
    return Model(
        model.name,
        model.base_url,
        key,
        headers={name: value for name, value in model.headers.items() if value != WITHHELD},
        tokens=model.tokens,
        tokenizer=model.tokenizer,
        renderer=model.renderer,
        concurrency=model.concurrency,
        rate=model.rate,
    )


async def run_owed(
    client: AsyncClient, folder: Folder, ledger: Ledger, on_trace: Callable[[Trace], None], *, keep_going: bool = False
) -> None:
    """Raises Stopped, OSError if results cannot be saved, and the client's exceptions."""
    plan = ledger.plan
    key = read_key(plan.model)
    breaker = Breaker(plan.num_tasks, has_succeeded=ledger.kept > 0, enabled=not keep_going)
    tasks = TaskFields(client, plan.env.name)
    options: dict[str, Any] = {
        "model": client_model(plan.model, key),
        "sampling": plan.sampling,
        "env": plan.env.name,
        "timeout": plan.timeout,
        "budgets": plan.budgets or None,
    }

    async def settle(request: tuple[int, range]) -> None:
        task, numbers = request
        fields = await tasks.of(task)
        await breaker.admit()
        if plan.env.grouped:
            traces = await client.run_group(task, len(numbers), **options)
        else:
            seeded: dict[str, Any] = options | {"sampling": member_sampling(plan.sampling, numbers[0])}
            traces = [await client.run_rollout(task, **seeded)]
        for trace in traces:
            trace.task_idx, trace.task = task, fields
            redact_error(trace, key, plan.model)
        results.append(b"".join(encode_row(trace, number) for trace, number in zip(traces, numbers, strict=True)))
        for trace in traces:
            on_trace(trace)
        breaker.report(task, traces)

    async def keep_synced() -> None:
        while True:
            await asyncio.sleep(SYNC_SECONDS)
            await asyncio.to_thread(results.sync)

    with closing(Appender(folder.results)) as results:
        try:
            work = for_each(ledger.owed(), settle, plan.concurrent_requests)
            await run_all(work, keep_synced(), until=asyncio.FIRST_COMPLETED)
        finally:
            results.sync()


async def watching(client: AsyncClient, env: PlannedEnv, work: Coroutine[Any, Any, T]) -> T:
    """Stop `work` if the daemon is lost, which the client would wait out, or if a reload changes the environment."""

    async def watch() -> NoReturn:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            try:
                info = await client.info(env.name, timeout=SILENCE_SECONDS)
            except Refused:  # It is starting again.
                continue
            except Unreachable:
                raise Stopped(f"the daemon stopped answering at {client.address}.") from None
            if differences := env_differences(env, PlannedEnv.of(info)):
                raise Stopped(f"{'; '.join(differences)} during the run. The last few rows may come from the change.")

    return await run_all(work, watch(), until=asyncio.FIRST_COMPLETED)


def redact_error(trace: Trace, key: str | None, model: PlannedModel) -> None:
    """Take the key, and the headers' values, out of the error. An endpoint may have quoted them."""
    if error := trace.error:
        headers = [(value, SHORTEST_IN_SETTING) for value in model.headers.values()]
        for secret, shortest in (*headers, (key, SHORTEST_IN_ERROR)):
            error.cause = withhold_text(error.cause, secret, shortest)
            error.traceback = error.traceback and withhold_text(error.traceback, secret, shortest)


async def for_each(items: Iterator[T], handle: Callable[[T], Coroutine[Any, Any, None]], at_once: int) -> None:
    """Handle items in order, `at_once` at a time. The first exception cancels the rest."""
    room = asyncio.Semaphore(at_once)
    try:
        async with asyncio.TaskGroup() as group:
            for item in items:
                await room.acquire()
                group.create_task(handle(item)).add_done_callback(lambda _: room.release())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
