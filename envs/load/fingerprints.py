"""Digests of an environment's code, tasks and options. Paths, processes and machines do not change them."""

import hashlib
import json
from collections.abc import Iterable, Set
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python


def digest(parts: Iterable[bytes]) -> str:
    whole = hashlib.sha256()
    for part in parts:
        whole.update(b"%d:%b" % (len(part), part))
    return whole.hexdigest()[:16]


def of_code(class_name: str, sources: Iterable[bytes]) -> str:
    # Git may check the same commit out with either line ending.
    return digest([class_name.encode(), *sorted(source.replace(b"\r\n", b"\n") for source in sources)])


def of_models(models: Iterable[BaseModel]) -> str:
    return digest(_canonical(model.model_dump()) for model in models)


def _canonical(value: Any) -> bytes:
    try:
        return _encode(value).encode()
    except TypeError:  # Keys that JSON cannot take or sort.
        return _encode(to_jsonable_python(value, fallback=_simplify, bytes_mode="base64")).encode()


def _simplify(value: Any) -> Any:
    if isinstance(value, Set):  # A set's order differs from process to process.
        return sorted(_canonical(item).decode() for item in value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return to_jsonable_python(value, fallback=_name_of, bytes_mode="base64")


def _name_of(value: Any) -> str:
    """Not the repr, which may hold an address."""
    return getattr(value, "__qualname__", type(value).__qualname__)


_encode = json.JSONEncoder(sort_keys=True, default=_simplify).encode
