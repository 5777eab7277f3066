"""Copies values between the tests' process and the reply's, as JSON. Runs inside the sandbox, on Python 3.8 or later.

Only data crosses. Each side rebuilds a value from its own classes, so no method of the reply's runs among the tests.
"""

from __future__ import annotations

import array
import builtins
import collections
import datetime
import decimal
import enum
import fractions
import pathlib
import sys
import types
import uuid
from typing import Any, Protocol

_SCALARS = {type(None), bool, float, str}
_TYPES = {kind.__name__: kind for kind in (int, float, complex, bool, str, bytes, list, tuple, set, frozenset, dict)}
# A subclass comes before its base.
_CONTAINERS = (
    collections.Counter,
    collections.OrderedDict,
    collections.defaultdict,
    dict,
    collections.deque,
    list,
    set,
)

# For each class without identity: the plain data that describes a value, and the function that takes that data.
_BY_VALUE: dict[type, tuple[Any, Any]] = {
    bytes: (lambda value: [value.hex()], bytes.fromhex),
    complex: (lambda value: [value.real, value.imag], complex),
    range: (lambda value: [value.start, value.stop, value.step], range),
    slice: (lambda value: [value.start, value.stop, value.step], slice),
    frozenset: (lambda value: [tuple(value)], frozenset),
    decimal.Decimal: (lambda value: [str(value)], decimal.Decimal),
    fractions.Fraction: (lambda value: [value.numerator, value.denominator], fractions.Fraction),
    pathlib.Path: (lambda value: [str(value)], pathlib.Path),
    uuid.UUID: (lambda value: [str(value)], uuid.UUID),
    datetime.datetime: (lambda value: [value.isoformat()], datetime.datetime.fromisoformat),
    datetime.date: (lambda value: [value.isoformat()], datetime.date.fromisoformat),
    datetime.time: (lambda value: [value.isoformat()], datetime.time.fromisoformat),
    datetime.timedelta: (lambda value: [value.days, value.seconds, value.microseconds], datetime.timedelta),
    type({}.keys()): (lambda value: [tuple(value)], lambda keys: dict.fromkeys(keys).keys()),
    type({}.values()): (lambda value: [tuple(value)], lambda values: dict(enumerate(values)).values()),
    type({}.items()): (lambda value: [tuple(value)], lambda items: dict(items).items()),
}
_MAKERS = {kind.__name__: make for kind, (_, make) in _BY_VALUE.items()}


class Side(Protocol):
    """What differs between the two processes."""

    def copies(self, kind: type) -> bool:
        """Whether instances of this class cross as their attributes."""
        ...

    def find_class(self, name: str) -> Any:
        """This side's class of that name, or None."""
        ...

    def lend(self, value: Any) -> Any:
        """The handle for a value that cannot be copied."""
        ...

    def borrow(self, handle: Any) -> Any: ...


class Transfer:
    """The values of one call. Mutable ones are numbered, so that cycles, identity and changes in place all survive."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}

    def dump(self, value: Any) -> list[Any]:
        root = self._encode(value)
        # The list grows during the loop, so a long chain of nodes needs no recursion.
        return [root, [self._describe(each) for each in self._objects]]

    def load(self, data: list[Any]) -> Any:
        root, table = data
        for kind, head, _ in table[len(self._objects) :]:
            self._number(self._create(kind, head))
        # Sets and dicts come last, because they hash what they hold.
        numbers = sorted(range(len(table)), key=lambda each: (isinstance(self._objects[each], (set, dict)), -each))
        for number in numbers:
            self._fill(self._objects[number], self._decode_all(table[number][2]))
        return self._decode(root)

    def _number(self, value: Any) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._objects)
            self._objects.append(value)
        return self._numbers[id(value)]

    def _encode_all(self, values: Any) -> list[Any]:
        return [
            value
            if type(value) in _SCALARS or (type(value) is int and value.bit_length() < 64)
            else self._encode(value)
            for value in values
        ]

    def _encode(self, value: Any) -> Any:
        numpy: Any = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic):
            value = value.item()
        kind: Any = type(value)
        if isinstance(value, enum.Enum) and self._side.copies(kind):
            return ["enum", [kind.__name__, value.name, self._encode(value.value)]]
        if value is None or isinstance(value, (bool, float, str)):
            return value
        if isinstance(value, int):
            return value if abs(value) < 1 << 63 else ["int", hex(value)]  # Decimal text has a limit on digits.
        if isinstance(value, tuple):
            if fields := getattr(kind, "_fields", None):
                return ["namedtuple", [kind.__name__, list(fields), self._encode_all(value)]]
            return ["tuple", self._encode_all(value)]
        for base, (describe, _) in _BY_VALUE.items():
            if isinstance(value, base):
                return [base.__name__, self._encode_all(describe(value))]
        if isinstance(value, type) and _TYPES.get(value.__name__) is value:
            return ["type", value.__name__]
        if (
            isinstance(value, (*_CONTAINERS, bytearray, array.array, types.SimpleNamespace))
            or (numpy and isinstance(value, numpy.ndarray))
            or id(value) in self._numbers
            or self._side.copies(kind)
        ):
            return ["object", self._number(value)]
        return ["handle", self._side.lend(value)]

    def _decode_all(self, items: list[Any]) -> list[Any]:
        return [self._decode(item) if type(item) in (list, dict) else item for item in items]

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, (list, dict)):
            return data
        kind, content = data
        if kind == "object":
            return self._objects[content]
        if kind == "tuple":
            return tuple(self._decode_all(content))
        if kind == "int":
            return int(content, 16)
        if kind == "type":
            return _TYPES[content]
        if kind == "handle":
            return self._side.borrow(content)
        if kind == "enum":
            known = self._side.find_class(content[0])
            return known[content[1]] if isinstance(known, enum.EnumMeta) else self._decode(content[2])
        if kind == "namedtuple":
            known = self._side.find_class(content[0])
            if not (known and issubclass(known, tuple)):
                known = collections.namedtuple(content[0], content[1], rename=True)  # pyright: ignore
            return tuple.__new__(known, self._decode_all(content[2]))
        return _MAKERS[kind](*self._decode_all(content))

    def _describe(self, value: Any) -> list[Any]:
        """An object's kind, what `_create` needs, and what `_fill` needs."""
        if _is_ndarray(value):
            return ["ndarray", [value.shape, value.dtype.str], self._encode_all(value.ravel().tolist())]
        for kind in (*_CONTAINERS, bytearray, array.array):
            if isinstance(value, kind) and isinstance(value, dict):
                factory = getattr(getattr(value, "default_factory", None), "__name__", None)
                return [kind.__name__, factory, self._encode_all(each for pair in value.items() for each in pair)]
            if isinstance(value, kind):
                head = getattr(value, "maxlen", getattr(value, "typecode", None))
                return [kind.__name__, head, self._encode_all(value)]
        pairs = attributes_of(value).items()
        return ["instance", type(value).__name__, self._encode_all(each for pair in pairs for each in pair)]

    def _create(self, kind: str, head: Any) -> Any:
        if kind == "instance":
            known = self._side.find_class(head)
            return object.__new__(known) if known else types.SimpleNamespace()
        if kind == "ndarray":
            return sys.modules["numpy"].zeros(*head)
        if kind == "array":
            return array.array(head)
        if kind == "deque":
            return collections.deque(maxlen=head)
        if kind == "defaultdict":
            return collections.defaultdict(_TYPES.get(head))
        return {each.__name__: each for each in (*_CONTAINERS, bytearray)}[kind]()

    def _fill(self, target: Any, items: list[Any]) -> None:
        if isinstance(target, dict):
            target.clear()
            for key, item in zip(items[::2], items[1::2]):  # noqa: B905
                target[key] = item
        elif isinstance(target, (set, collections.deque)):
            target.clear()
            target.update(items) if isinstance(target, set) else target.extend(items)
        elif isinstance(target, array.array):
            target[:] = array.array(target.typecode, items)
        elif isinstance(target, (list, bytearray)):
            target[:] = items
        elif _is_ndarray(target):
            if target.flags.writeable:
                target.flat[:] = items
        else:
            getattr(target, "__dict__", {}).clear()
            for name, item in zip(items[::2], items[1::2]):  # noqa: B905
                if not name.startswith("__"):
                    object.__setattr__(target, name, item)


def attributes_of(value: Any) -> dict[str, Any]:
    members = [each for kind in type(value).__mro__[:-1] for each in vars(kind).values()]
    slots = [each.__name__ for each in members if isinstance(each, types.MemberDescriptorType)]
    found = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return {**found, **getattr(value, "__dict__", {})}


def describe_error(error: BaseException) -> dict[str, Any]:
    """An exception's class names, nearest first, and its text."""
    return {"raised": [kind.__name__ for kind in type(error).__mro__], "text": str(error)[:300]}


def rebuild_error(message: dict[str, Any], side: Side) -> BaseException:
    kinds = (getattr(builtins, name, None) or side.find_class(name) for name in message["raised"])
    kind = next(kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseException))
    error = kind.__new__(kind)
    error.args = (str(message["text"]),)
    return error


def new_module(name: str) -> dict[str, Any]:
    sys.modules[name] = module = types.ModuleType(name)  # Dataclasses and pickle look their module up.
    return vars(module)


def _is_ndarray(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)
