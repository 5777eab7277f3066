"""Limits on concurrency and rate that hold across all of a daemon's workers."""

import contextvars
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from ..protocol.link import Quota
from .scope.scope import current_scope, current_shared
from .scope.shared import Shared

Permit = AbstractAsyncContextManager[None]

# The permits that the current task or thread holds, innermost last.
_held: contextvars.ContextVar[tuple[Permit, ...]] = contextvars.ContextVar("rolloutd_limits", default=())


class Limit:
    """At most `concurrency` blocks at once, and at most `rate` begun a second, for a service that rollouts share.

    Use it as `async with limit:`, or as `with limit:` in a plain tool or reward. Limits with one `name` are one limit,
    across environments too. The wait counts against the deadline, and against no other time limit.
    """

    def __init__(self, name: str, *, concurrency: int | None = None, rate: float | None = None) -> None:
        example = 'as in Limit("search", concurrency=8, rate=20)'
        if not (isinstance(name, str) and name) or (concurrency is None and rate is None):
            raise ValueError(f"a Limit needs a name, and a concurrency or a rate, {example}")
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise ValueError(f"a Limit's concurrency is a whole number above 0, {example}, not {concurrency!r}")
        if rate is not None and not (isinstance(rate, int | float) and rate > 0):
            raise ValueError(f"a Limit's rate is a number of uses a second above 0, {example}, not {rate!r}")
        self._quota = Quota(f"env {name}", concurrency, None if rate is None else float(rate))

    async def __aenter__(self) -> None:
        _held.set((*_held.get(), await self._acquire()))

    async def __aexit__(self, *_: object) -> None:
        await _innermost().__aexit__(None, None, None)

    def __enter__(self) -> None:
        threads = _shared().threads
        if threads.on_event_loop():
            raise RuntimeError(
                "in an `async def`, write `async with` for a Limit. A plain `with` would block the worker."
            )
        _held.set((*_held.get(), threads.wait_for(self._acquire())))

    def __exit__(self, *_: object) -> None:
        release: Coroutine[Any, Any, Any] = _innermost().__aexit__(None, None, None)  # type: ignore[assignment]
        _shared().threads.wait_for(release)

    async def _acquire(self) -> Permit:
        permit = _shared().inference.pool.gate(self._quota)
        scope = current_scope.get()  # None in a library's task or a thread that has outlived its rollout.
        with scope.session.clock.stopped() if scope else nullcontext():
            await permit.__aenter__()
        return permit


def _shared() -> Shared:
    if (shared := current_shared.get()) is None:
        raise RuntimeError("a Limit works only in a rollout, a reward or a function tool, and not in a tool server")
    return shared


def _innermost() -> Permit:
    *outer, permit = _held.get()
    _held.set(tuple(outer))
    return permit
