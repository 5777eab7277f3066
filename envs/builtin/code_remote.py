"""The tests' stand-in for an object that stays in the reply's process. Runs inside the sandbox."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class RemoteObject:
    """A function, a generator, or an instance of the reply's own class.

    Comparisons and arithmetic are not passed on, or the reply could answer the tests' questions itself.
    """

    __slots__ = ("_ask", "_handle")

    def __init__(self, ask: Callable[..., Any], handle: int | str) -> None:
        object.__setattr__(self, "_ask", ask)
        object.__setattr__(self, "_handle", handle)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._ask("call", self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":  # Libraries probe for hooks, such as __array_ufunc__.
            raise AttributeError(name)
        return self._ask("method", self, "getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("method", self, "setattr", name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._ask("method", self, "__getitem__", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._ask("method", self, "__setitem__", key, value)

    def __delitem__(self, key: Any) -> None:
        self._ask("method", self, "__delitem__", key)

    def __enter__(self) -> Any:
        return self._ask("method", self, "__enter__")

    def __exit__(self, *_: object) -> None:
        """The reply sees no exception, or it could swallow a failed assertion."""
        self._ask("method", self, "__exit__", None, None, None)

    def __repr__(self) -> str:
        return self._ask("method", self, "__repr__")

    def __bool__(self) -> bool:
        return self._ask("method", self, "bool")

    def __len__(self) -> int:
        return self._ask("method", self, "len")

    def __str__(self) -> str:
        return self._ask("method", self, "str")

    def __instancecheck__(self, value: Any) -> bool:
        return self._ask("is_instance", value, self)

    def __next__(self) -> Any:
        for item in self._ask("take", self, 1):
            return item
        raise StopIteration

    def __iter__(self) -> Any:
        iterator, taken = self._ask("method", self, "iter"), 0
        # One at a time at first, since the iterator may be endless, and in batches once it proves long.
        while items := self._ask("take", iterator, 1 + taken // 64):
            taken += len(items)
            yield from items

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, RemoteObject):
            return self is other
        state = self._ask("state", self)
        return bool(state[1]) and state == self._ask("state", other)

    def __hash__(self) -> int:
        return id(self)
