"""A file in which a worker marks the attempts whose code is executing, so that its death can be traced to them.

The file is mapped into memory, so a mark costs one store and survives any kind of death.
"""

import asyncio
import contextlib
import contextvars
import functools
import mmap
import os
import re
import signal
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

# The file's cells, each with an attempt's number or 0: the event loop's, the caller of an exit, then the threads'.
_LOOP, _EXIT, _THREADS, _CELLS = 0, 1, 2, 4096
_NOBODY = -1

current_attempt: contextvars.ContextVar[int] = contextvars.ContextVar("rolloutd_attempt", default=0)
_cells = memoryview(bytearray(8 * _CELLS)).cast("q")
_free_cells = list(range(_THREADS, _CELLS))


def install_marker(file: Path, loop: asyncio.AbstractEventLoop) -> None:
    """Call once in a worker, before its loop runs."""
    global _cells
    private = _cells
    with file.open("w+b") as opened:
        opened.write(private)  # Not a sparse file, where a store would crash on a full disk.
        opened.flush()
        _cells = memoryview(mmap.mmap(opened.fileno(), 0)).cast("q")
    os.register_at_fork(after_in_child=lambda: globals().update(_cells=private))
    loop.set_task_factory(_create_task)
    _mark_executors()
    _mark_exit("_exit", lambda *_: True)
    _mark_exit("abort", lambda: True)
    _mark_exit("kill", lambda pid, number: pid == os.getpid() and number == signal.SIGKILL)


def read_marker(file: Path, stalled: bool, stack: str) -> tuple[tuple[int, ...], bool]:
    """The attempts that were executing, and whether the worker ended itself by a call.

    `stack` is that of the thread that crashed, if one did.
    """
    with contextlib.suppress(OSError, TypeError, IndexError):
        cells = memoryview(file.read_bytes()).cast("q")
        if cells[_EXIT]:
            return (() if cells[_EXIT] == _NOBODY else (cells[_EXIT],)), True
        if (frame := re.search(r" in thread_call_(\d+)$", stack, re.MULTILINE)) and cells[int(frame[1])]:
            return (cells[int(frame[1])],), False
        if (stalled or stack) and cells[_LOOP]:
            return (cells[_LOOP],), False
        return tuple(set(cells) - {0}), False
    return (), False


def attempt_on_loop() -> int:
    """The attempt whose code the event loop is executing, or 0."""
    return _cells[_LOOP]


def tasks_of(attempt: int, loop: asyncio.AbstractEventLoop) -> list[asyncio.Task[Any]]:
    coroutines = ((task, task.get_coro()) for task in asyncio.all_tasks(loop))
    return [task for task, coro in coroutines if isinstance(coro, _MarkedCoroutine) and coro._attempt == attempt]


def marked(coro: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
    """The coroutine for a task, marked as the current attempt's during each step."""
    attempt = current_attempt.get()
    return _MarkedCoroutine(coro, attempt) if attempt else coro


def start_marked(coro: Coroutine[Any, Any, T], attempt: int, loop: asyncio.AbstractEventLoop) -> asyncio.Task[T]:
    """Start an attempt's first task. The tasks and thread calls that descend from it are marked too."""
    context = contextvars.copy_context()
    context.run(current_attempt.set, attempt)
    return asyncio.Task(_MarkedCoroutine(coro, attempt), loop=loop, context=context)


def call_marked(attempt: int, function: Callable[..., T], /, *args: Any, **options: Any) -> T:
    """Call a function in a thread, marked as this attempt's."""
    try:
        cell = _free_cells.pop()
    except IndexError:
        return function(*args, **options)
    _cells[cell], token = attempt, current_attempt.set(attempt)
    try:
        return _caller_named_for(cell)(function, args, options)
    finally:
        current_attempt.reset(token)
        _cells[cell] = 0
        _free_cells.append(cell)


@functools.cache
def _caller_named_for(cell: int) -> Callable[..., Any]:
    """A crash dump does not say which thread crashed, so a frame's name has to."""

    def call(function: Callable[..., Any], args: Any, options: Any) -> Any:
        return function(*args, **options)

    call.__code__ = call.__code__.replace(co_name=f"thread_call_{cell}")
    return call


class _MarkedCoroutine(Coroutine[Any, Any, Any]):
    __slots__ = ("_attempt", "_coro")

    def __init__(self, coro: Coroutine[Any, Any, Any], attempt: int) -> None:
        self._coro, self._attempt = coro, attempt

    def send(self, value: Any = None) -> Any:
        _cells[_LOOP] = self._attempt
        try:
            return self._coro.send(value)
        finally:
            _cells[_LOOP] = 0

    __next__ = send  # A task calls this one with no lookup by name.

    def throw(self, *error: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        _cells[_LOOP] = self._attempt
        try:
            return self._coro.throw(*error)
        finally:
            _cells[_LOOP] = 0

    def close(self) -> None:
        self._coro.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._coro.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coro, name)  # anyio and stack dumps read cr_frame and the like.


def _create_task(loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> asyncio.Task[Any]:
    if options.get("eager_start") is None:  # uvloop passes it on Pythons whose Task does not take it.
        options.pop("eager_start", None)
    context = options.get("context")
    attempt = current_attempt.get() if context is None else context.get(current_attempt)
    if attempt and asyncio.iscoroutine(coro):
        coro = _MarkedCoroutine(coro, attempt)  # pyright: ignore[reportArgumentType]
    return asyncio.Task(coro, loop=loop, **options)


def _mark_executors() -> None:
    """Cover `asyncio.to_thread`, and the thread pools that libraries such as verifiers make."""
    submit = ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def submit_marked(executor: ThreadPoolExecutor, function: Any, /, *args: Any, **options: Any) -> Any:
        return submit(executor, call_marked, current_attempt.get(), function, *args, **options)

    ThreadPoolExecutor.submit = submit_marked  # pyright: ignore[reportAttributeAccessIssue]


def _mark_exit(name: str, is_fatal: Callable[..., bool]) -> None:
    """Name the one caller among many threads. This also tells a worker's own SIGKILL from one sent from outside."""
    function = getattr(os, name)

    @functools.wraps(function)
    def mark_and_call(*args: Any, **options: Any) -> Any:
        if not is_fatal(*args):
            return function(*args, **options)
        _cells[_EXIT] = current_attempt.get() or _NOBODY
        try:
            return function(*args, **options)
        finally:
            _cells[_EXIT] = 0

    mark_and_call.__module__ = "os"  # So that it can still be pickled.
    setattr(os, name, mark_and_call)
