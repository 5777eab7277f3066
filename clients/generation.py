"""Generation by callback: gathers workers' model calls into batches for the trainer's function."""

import asyncio
import inspect
import traceback
from typing import Any

from ..protocol.codec import pack, unpack
from ..protocol.frames import Header
from ..protocol.messages import Generate, Generated
from ..protocol.tokens import pack_ids, pack_logprobs, unpack_ids
from .connection import Connection, Pending
from .model import GenerateFunction

QUIET_SECONDS = 0.02  # A batch closes when no call has come for this long,
MAX_WAITS = 25  # or after this many such waits.

Call = tuple[Pending, Generate]


class Batcher:
    """A plain function gets one batch at a time, on a thread. Batches for an `async def` may overlap."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._waiting: dict[GenerateFunction, list[Call]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def add(self, generate: GenerateFunction, pending: Pending, payload: Any) -> None:
        call = pending, unpack(payload, Generate)
        if generate not in self._waiting:
            self._waiting[generate] = []
            self._start(self._serve(generate))
        self._waiting[generate].append(call)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, generate: GenerateFunction) -> None:
        waiting = self._waiting[generate]
        while waiting:
            for _ in range(MAX_WAITS):
                count = len(waiting)
                await asyncio.sleep(QUIET_SECONDS)
                if len(waiting) == count:
                    break
            batches: dict[bytes, list[Call]] = {}
            for call in waiting:
                batches.setdefault(pack(call[1].sampling), []).append(call)
            waiting.clear()
            for batch in batches.values():
                if inspect.iscoroutinefunction(generate):
                    self._start(self._answer(generate, batch))
                else:
                    await self._answer(generate, batch)
        del self._waiting[generate]

    async def _answer(self, generate: GenerateFunction, batch: list[Call]) -> None:
        batch = [(pending, wanted) for pending, wanted in batch if not pending.outcome.done()]
        if not batch:
            return
        try:
            results = await _call(
                generate, [unpack_ids(wanted.prompt_ids) for _, wanted in batch], batch[0][1].sampling
            )
            if len(results) != len(batch):
                raise ValueError(f"generate was given {len(batch)} prompts, and returned {len(results)} results")
            answers = [_packed(wanted.call, *result) for (_, wanted), result in zip(batch, results, strict=True)]
        except Exception:
            answers = [pack(Generated(wanted.call, error=traceback.format_exc())) for _, wanted in batch]
        for (pending, _), answer in zip(batch, answers, strict=True):
            self._connection.notify(Header(pending.header.id, "generated"), answer)


async def _call(generate: GenerateFunction, prompts: list[list[int]], sampling: dict[str, Any]) -> list[Any]:
    if inspect.iscoroutinefunction(generate):
        return list(await generate(prompts, sampling))
    results = await asyncio.to_thread(generate, prompts, sampling)
    return list(await results if inspect.isawaitable(results) else results)


def _packed(call: str, token_ids: Any, logprobs: Any, finish_reason: str | None = None) -> bytes:
    ids, values = (each.tolist() if hasattr(each, "tolist") else each for each in (token_ids, logprobs))
    return pack(Generated(call, pack_ids(ids), pack_logprobs(values), finish_reason and str(finish_reason)))
