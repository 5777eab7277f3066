"""Work that verifiers leaves for its first rollout. Done in the template, it costs a new worker no time or memory."""

import importlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pydantic

LATE_IMPORTS = ("httpcore", "anyio._backends._asyncio", f"{__package__}.dialects")


def warm_up() -> None:
    for name in LATE_IMPORTS:
        with suppress(ImportError):
            importlib.import_module(name)
    for model in _subclasses(pydantic.BaseModel):
        if model.__module__.startswith("verifiers."):  # Those that extend OpenAI's are built at their first use.
            model.model_rebuild(raise_errors=False)
    _skip_signatures_of_builtins()


def _subclasses(base: type[pydantic.BaseModel]) -> Iterator[type[pydantic.BaseModel]]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)


def _skip_signatures_of_builtins() -> None:
    """Tell pydantic that `default_factory=list` takes no argument. `model_construct` asks at every call.

    To find out, `inspect` copies `sys.modules`. That writes to every module, so each worker would copy 12 MB of pages.
    """
    with suppress(ImportError, AttributeError):  # Private, so a release may lack it.
        fields: Any = importlib.import_module("pydantic._internal._fields")
        ask = fields.takes_validated_data_argument
        fields.takes_validated_data_argument = lambda factory: factory not in (list, dict, set) and ask(factory)
