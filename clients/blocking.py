"""The client for trainers that do not use asyncio."""

import asyncio
import atexit
import functools
import os
import queue
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from ..protocol.errors import Cancelled
from ..protocol.frames import DEFAULT_ADDRESS
from ..protocol.trace import Trace
from .asynchronous import AsyncClient, BatchesOptions, Mix
from .batches.batch import Batch
from .model import Model
from .options import RunOptions, TaskRef

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @functools.wraps(method)
    def call(self: "Client", *args: P.args, **kwargs: P.kwargs) -> T:
        return self._wait(method(self._client, *args, **kwargs))

    return call


class Client:
    """AsyncClient's methods, blocking. It has a thread of its own, so any thread or notebook can call it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        key: str | os.PathLike[str] | None = None,
        retry_overloaded: bool = True,
    ) -> None:
        self._client = AsyncClient(address, key=key, retry_overloaded=retry_overloaded)
        self.address = self._client.address
        self._lock = threading.RLock()
        self._closed = False
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=_serve, args=(self._loop, self._client), name="rolloutd-client", daemon=True
        )
        self._thread.start()
        # Also for a client that is dropped unclosed, or a loop that makes one each step would run out of descriptors.
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)
        self._stop.atexit = False
        _open_clients.add(self)

    health = _blocking(AsyncClient.health)
    wait_ready = _blocking(AsyncClient.wait_ready)
    info = _blocking(AsyncClient.info)
    status = _blocking(AsyncClient.status)
    inspect = _blocking(AsyncClient.inspect)
    tasks = _blocking(AsyncClient.tasks)
    run_rollout = _blocking(AsyncClient.run_rollout)
    run_group = _blocking(AsyncClient.run_group)
    score = _blocking(AsyncClient.score)
    cancel = _blocking(AsyncClient.cancel)
    pause = _blocking(AsyncClient.pause)
    resume = _blocking(AsyncClient.resume)

    def stream(
        self, tasks: Iterable[TaskRef], n: int = 8, *, model: Model, max_slots: int = 512, **options: Unpack[RunOptions]
    ) -> Generator[list[Trace], None, None]:
        """Groups as they finish, with up to `max_slots` rollouts in flight. Leaving the loop cancels the rest."""
        yield from self._iterate(
            self._client.stream(_off_the_loop(tasks), n, model=model, max_slots=max_slots, **options)
        )

    def batches(
        self, mix: Mix = None, groups: int = 64, n: int = 8, *, model: Model, **options: Unpack[BatchesOptions]
    ) -> Generator[Batch, None, None]:
        """Training batches of `groups` groups, from a weighted mix of environments. See docs/training.md.

        Groups run ahead while the trainer steps. Leaving the loop cancels them.
        """
        return self._iterate(self._client.batches(mix, groups, n, model=model, **options))

    def _iterate(self, items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        stepping = asyncio.Lock()  # After Ctrl-C, the close must wait for the cancelled step to unwind.

        async def step(close: bool) -> T | None:
            async with stepping:
                return await (items.aclose() if close else anext(items, None))

        try:
            while (item := self._wait(step(close=False))) is not None:
                yield item
        finally:
            with self._lock:
                if not self._closed and self._stop.alive:
                    # Not awaited: a collector may run this on any thread, ours too.
                    asyncio.run_coroutine_threadsafe(step(close=True), self._loop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels what is outstanding."""
        self._stop_and_wait(None)

    def _stop_and_wait(self, timeout: float | None) -> None:
        with self._lock:
            if self._closed or self._pid != os.getpid():
                return
            self._closed = True
        self._stop.detach()  # At exit, calling it would do nothing.
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(timeout)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self._closed or self._pid != os.getpid():
                work.close()
                if self._closed:
                    raise Cancelled("the client was closed")
                raise RuntimeError("this Client was made before a fork. Make a new one in each process.")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, this cancels the rollout.


_open_clients: weakref.WeakSet[Client] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A daemon cannot tell an exit from a cut connection, and would go on with the work for its `reconnect_timeout`."""
    for client in list(_open_clients):
        if client._pid == os.getpid():
            client._stop_and_wait(1.0)


def _serve(loop: asyncio.AbstractEventLoop, client: AsyncClient) -> None:
    loop.run_forever()
    loop.run_until_complete(_shut_down(client))
    loop.close()


async def _shut_down(client: AsyncClient) -> None:
    await client.close()
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        _, left = await asyncio.wait(others, timeout=0.2)
        for task in left:
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)


async def _off_the_loop(tasks: Iterable[TaskRef]) -> AsyncIterator[Any]:
    """Read a trainer's iterator in a thread, since it may block or call this client.

    The thread is a daemon. An exit would wait for one of an executor, and so for an iterator that never yields.
    """
    iterator, end = iter(tasks), object()
    wanted: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()

    def read() -> None:
        while (future := wanted.get()) and future.set_running_or_notify_cancel():
            try:
                future.set_result(next(iterator, end))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=read, name="rolloutd-tasks", daemon=True).start()
    try:
        while True:
            wanted.put(future := Future())
            if (task := await asyncio.wrap_future(future)) is end:
                return
            yield task
    finally:
        wanted.put(None)
