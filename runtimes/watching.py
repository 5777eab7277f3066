"""Lets a sandbox's owner time the calls on it."""

import functools
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

AsyncT = TypeVar("AsyncT", bound=Callable[..., Coroutine[Any, Any, Any]])
Watch = Callable[[str, Any], AbstractContextManager[Any]]  # Given the operation, and its command or path.


def unwatched(operation: str, subject: Any) -> AbstractContextManager[Any]:
    return nullcontext()


def watched(method: AsyncT) -> AsyncT:
    """Run a method of a sandbox inside that sandbox's `watch`."""

    @functools.wraps(method)
    async def call(sandbox: Any, /, *args: Any, **options: Any) -> Any:
        with sandbox.watch(method.__name__, args[0] if args else options.get("argv")):
            return await method(sandbox, *args, **options)

    return cast(AsyncT, call)
