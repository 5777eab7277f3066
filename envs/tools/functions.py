"""Reads a tool's schema from a function's name, docstring and type hints."""

import functools
import inspect
import re
import typing
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from ...protocol.wording import explain
from ...runtimes import Sandbox
from ..scope.scope import Handle

MAX_CACHED = 1024


class ToolError(Exception):
    """Its message goes to the model, without the exception's name."""


class BadArguments(ToolError):
    """The model's call does not fit the tool, so the tool did not run."""


class ServerToolError(ToolError):
    """An error of a tool in another process, with the name of its exception and its traceback, where known."""

    def __init__(self, message: str, kind: str = "", traceback: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.traceback = traceback


@dataclass(frozen=True, slots=True)
class Signature:
    name: str
    description: str
    parameters: dict[str, Any]  # The JSON schema.
    model: type[BaseModel]
    names: dict[str, str]  # From the model's fields to the function's parameters.
    field_defaults: frozenset[str]  # Fields whose default is a `Field(...)`, which the function must not receive.
    supplied: dict[str, type]  # Parameters that take the Rollout or its Sandbox, hidden from the model.
    is_async: bool

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The function's keyword arguments, from the model's."""
        try:
            values = self.model.model_validate(arguments)
        except ValidationError as error:
            raise BadArguments(f"bad arguments for {self.name}: {explain(error)}") from None
        given = values.model_fields_set | self.field_defaults
        return {self.names[field]: getattr(values, field) for field in given}


_signatures: dict[Hashable, Signature] = {}


def signature_of(function: Callable[..., Any]) -> Signature:
    """Cached by code, not by identity: a schema costs a millisecond, and closures are made anew for each rollout."""
    key = _cache_key(function)
    try:
        return _signatures[key]
    except TypeError:  # An unhashable annotation.
        return _read_signature(function)
    except KeyError:
        if len(_signatures) >= MAX_CACHED:
            _signatures.clear()
        return _signatures.setdefault(key, _read_signature(function))


def _cache_key(function: Any) -> Hashable:
    if isinstance(function, functools.partial):
        return _cache_key(function.func), len(function.args), tuple(function.keywords), vars(function).get("__name__")
    if not hasattr(function, "__code__") or hasattr(function, "__signature__"):
        return function
    inner = inspect.unwrap(function)
    return (
        function.__code__,
        getattr(inner, "__code__", inner),
        id(function.__globals__),
        inspect.ismethod(function),
        function.__name__,
        function.__doc__,
        tuple(function.__annotations__.values()),
        repr((getattr(inner, "__defaults__", None), getattr(inner, "__kwdefaults__", None))),
    )


def _read_signature(function: Callable[..., Any]) -> Signature:
    if not callable(function):
        raise TypeError(f"a tool is a function or a Tool, not {function!r:.200}")
    inner, bound = (function.func, function.keywords) if isinstance(function, functools.partial) else (function, {})
    name = getattr(function, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise TypeError(f"{name!r} cannot name a tool. Write it with `def`, named in ASCII letters, digits and _.")
    body = inner if inspect.isroutine(inner) else type(inner).__call__
    hints = type_hints(body)
    fields: dict[str, Any] = {}
    names, supplied, field_defaults = {}, {}, set()
    for parameter in inspect.signature(function).parameters.values():
        hint = hints.get(parameter.name, Any)
        if parameter.name in bound or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError(f"tool {name}: `{parameter.name}` is positional-only, but the model names its arguments")
        if hint is Sandbox or Handle in getattr(hint, "__mro__", ()):
            supplied[parameter.name] = hint
            continue
        # Aliases, because parameters may be called `schema` or `_id`, and pydantic's fields may not.
        field = f"field {len(fields)}"
        names[field] = parameter.name
        notes = [Field(description=note) for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[field] = (Annotated[(hint, *notes, Field(alias=parameter.name))], default)
        if isinstance(default, FieldInfo):
            field_defaults.add(field)
    try:
        model = create_model(name, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)
        schema = model.model_json_schema(schema_generator=_Untitled)
    except PydanticUserError as error:
        raise TypeError(f"tool {name} has a parameter whose type the model cannot write as JSON") from error
    del schema["title"]
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(body)
    description = inspect.getdoc(inner) or ""
    return Signature(name, description, schema, model, names, frozenset(field_defaults), supplied, is_async)


class _Untitled(GenerateJsonSchema):
    """Titles repeat the names, and cost tokens in every call."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """Also resolves the two types that authors often import only under TYPE_CHECKING."""
    annotations = {name: hint for name, hint in getattr(function, "__annotations__", {}).items() if name != "return"}
    namespace = {"Rollout": Handle, "Sandbox": Sandbox} | getattr(inspect.unwrap(function), "__globals__", {})
    holder = type("Hints", (), {"__annotations__": annotations})
    return typing.get_type_hints(holder, namespace, {}, include_extras=True)
