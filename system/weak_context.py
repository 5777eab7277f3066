"""A context variable that does not keep its value alive."""

import weakref
from contextvars import Context, ContextVar, Token
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class WeakContextVar(Generic[T]):
    """For what belongs to one rollout. A pooled connection keeps the context that opened it for as long as it lasts."""

    def __init__(self, name: str) -> None:
        self._variable: ContextVar[weakref.ref[T] | None] = ContextVar(name, default=None)

    def get(self, context: Context | None = None) -> T | None:
        """The value in that context, or else in the current one. None if it is not set, or has been freed."""
        reference = self._variable.get() if context is None else context.get(self._variable)
        return None if reference is None else reference()

    def set(self, value: T) -> Token[Any]:
        return self._variable.set(weakref.ref(value))

    def reset(self, token: Token[Any]) -> None:
        self._variable.reset(token)
