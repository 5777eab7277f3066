"""Generation by callback: gathers workers' model calls into batches for the trainer's function."""

import asyncio
import inspect
from collections.abc import Hashable, Mapping
from typing import Any

from ..protocol.codec import pack, unpack
from ..protocol.frames import MAX_REQUEST_BYTES, Header
from ..protocol.messages import Generate, Generated
from ..protocol.tokens import pack_ids, pack_logprobs, unpack_ids
from ..protocol.wording import format_traceback
from ..system.tasks import BackgroundTasks
from .connection import Connection, Pending
from .model import GenerateFunction

QUIET_SECONDS = 0.02  # A batch closes when no call has come for this long,
MAX_WAITS = 25  # or after this many such waits.

Call = tuple[Pending, Generate]
Outcome = list[Any] | str  # A function's results, or its traceback.


class Batcher:
    """A plain function gets one batch at a time, on a thread. Batches for an `async def` may overlap."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._waiting: dict[Hashable, list[Call]] = {}
        self._unanswered: set[str] = set()  # After a reconnect, the daemon asks for these again.
        self._running: set[asyncio.Future[None]] = set()  # One for each call of a function, done when it ends.
        self._tasks = BackgroundTasks()

    def add(self, generate: GenerateFunction, pending: Pending, payload: Any) -> None:
        call, key = (pending, unpack(payload, Generate)), _identity(generate)
        if call[1].call in self._unanswered:
            return
        self._unanswered.add(call[1].call)
        if key not in self._waiting:
            self._waiting[key] = []
            self._tasks.add(asyncio.create_task(self._serve(generate, key)))
        self._waiting[key].append(call)

    async def wait_for_calls(self, timeout: float) -> bool:
        """Say whether the running functions ended in time. A thread runs on after its requests have ended."""
        return not self._running or not (await asyncio.wait(self._running, timeout=timeout))[1]

    def close(self) -> None:
        if not self._connection.loop.is_closed():
            self._tasks.cancel()

    async def _serve(self, generate: GenerateFunction, key: Hashable) -> None:
        waiting = self._waiting[key]
        while waiting:
            for _ in range(MAX_WAITS):
                count = len(waiting)
                await asyncio.sleep(QUIET_SECONDS)
                if len(waiting) == count:
                    break
            batches: dict[bytes, list[Call]] = {}
            for call in waiting:
                batches.setdefault(pack(sorted(call[1].sampling.items())), []).append(call)
            waiting.clear()
            for batch in batches.values():
                if _is_async(generate):
                    _cancel_when_unwanted(self._tasks.add(asyncio.create_task(self._answer(generate, batch))), batch)
                else:
                    await self._answer(generate, batch)
        del self._waiting[key]

    async def _answer(self, generate: GenerateFunction, batch: list[Call]) -> None:
        self._running.add(ended := self._connection.loop.create_future())
        try:
            if (policy := self._connection.policy) and policy.paused:  # The function must not start during a pause.
                for pending, wanted in batch:
                    self._send(pending, Generated(wanted.call, finish_reason="abort"))
            elif wanted_calls := [call for call in batch if not call[0].outcome.done()]:
                await self._generate(generate, wanted_calls, policy and policy.policy_version)
        finally:
            self._running.remove(ended)
            if not self._connection.loop.is_closed():
                ended.set_result(None)
            self._unanswered.difference_update(wanted.call for _, wanted in batch)

    def _send(self, pending: Pending, answer: Generated) -> None:
        self._connection.notify(Header(pending.header.id, "generated"), pack(answer))

    async def _generate(self, generate: GenerateFunction, batch: list[Call], version: int | None) -> None:
        outcome = await _call(generate, [unpack_ids(wanted.prompt_ids) for _, wanted in batch], batch[0][1].sampling)
        if isinstance(outcome, list) and len(outcome) != len(batch):
            outcome = f"it was given {len(batch)} prompts, and returned {len(outcome)} results"
        for index, (pending, wanted) in enumerate(batch):
            if not pending.outcome.done():
                failed = isinstance(outcome, str)
                answer = Generated(wanted.call, error=outcome) if failed else _read(wanted, outcome[index])
                answer.policy_version = version
                self._send(pending, answer)


def _identity(generate: GenerateFunction) -> Hashable:
    """Each mention of a method is a new object, and a callable need not be hashable."""
    return (id(generate.__self__), id(generate.__func__)) if inspect.ismethod(generate) else id(generate)


def _is_async(generate: GenerateFunction) -> bool:
    return inspect.iscoroutinefunction(generate) or inspect.iscoroutinefunction(type(generate).__call__)


def _cancel_when_unwanted(task: asyncio.Task[None], batch: list[Call]) -> None:
    """Once all of a batch's requests have ended, the engine should stop working on it."""
    outcomes = {pending.outcome for pending, _ in batch}

    def on_request_end(outcome: asyncio.Future[Any]) -> None:
        outcomes.discard(outcome)
        if not outcomes:
            task.cancel()

    def let_go(_: object) -> None:  # Or a long rollout would hold every batch that it was in.
        for outcome in outcomes:
            outcome.remove_done_callback(on_request_end)

    for outcome in outcomes:
        outcome.add_done_callback(on_request_end)
    task.add_done_callback(let_go)


async def _call(generate: GenerateFunction, prompts: list[list[int]], sampling: dict[str, Any]) -> Outcome:
    def call_plain() -> Any:
        try:
            results = generate(prompts, sampling)
            return results if inspect.isawaitable(results) else list(results)  # A generator works here too.
        except BaseException as error:  # Caught here, since a future cannot carry StopIteration and would never end.
            return format_traceback(error)

    try:
        results: Any = generate(prompts, sampling) if _is_async(generate) else await asyncio.to_thread(call_plain)
        return list(await results) if inspect.isawaitable(results) else results
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return format_traceback(error)


def _read(wanted: Generate, result: Any) -> Generated:
    call = wanted.call
    try:
        padded: list[Any] = [*result, *[None] * min(4 - len(result), 2)]
        token_ids, logprobs, reason, arrays = padded
        ids, values = (each.tolist() if hasattr(each, "tolist") else each for each in (token_ids, logprobs))
        answer = Generated(call, pack_ids(ids), pack_logprobs(values), str(reason) if reason else None)
    except Exception as error:
        return Generated(call, error=f"a result must be (token_ids, logprobs), not {result!r:.200} ({error})")
    if isinstance(reason, Mapping):
        return Generated(call, error="arrays are a result's fourth item, after a finish reason, which may be None")
    try:
        if arrays:
            from .callback_arrays import pack_arrays

            answer.arrays = pack_arrays(arrays, len(wanted.prompt_ids) // 4, len(ids), wanted.covered)
    except Exception as error:
        return Generated(call, error=f"a result's fourth item must be a dict of arrays of numbers ({error})")
    if arrays and (size := len(pack(answer))) > MAX_REQUEST_BYTES:
        return Generated(call, error=f"a result has {size} bytes with its arrays, and the limit is {MAX_REQUEST_BYTES}")
    return answer
