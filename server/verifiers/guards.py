"""Refuses what a stock server would obey: a request that names code, files or variables of the daemon's machine."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import Any

import pydantic

from ...protocol.codec import to_json
from ...protocol.errors import Forbidden
from .wire import Record

CODE_KEYS = {"import_path", "chat_template"}
PATH_FIELDS = {"skills", "artifacts"}


def check_sampling(sampling: Record) -> None:
    if any("extra_headers" in layer for layer in _layers(sampling)):  # A classic client would send them unchecked.
        raise Forbidden("`sampling` cannot hold `extra_headers`. Give them as the client's `headers`.")


def check_renderer(client: Record, sampling: Record) -> None:
    """Merely validating a custom renderer's config imports the module or file that it names."""
    for config in (client.get("renderer"), *(layer.get("chat_template_kwargs") for layer in _layers(sampling))):
        if isinstance(config, dict) and (config.get("name") == "custom" or config.keys() & CODE_KEYS):
            raise Forbidden(
                "a request cannot bring a custom renderer or a chat template. "
                "The operator can give the environment a client that has one, in its option `agent.client`."
            )


def _layers(sampling: Record) -> list[Record]:
    return [layer for layer in (sampling, sampling.get("extra_body")) if isinstance(layer, dict)]


class TaskGuard:
    """A request may bring any task, but may reach only for what the daemon's own tasks reach for."""

    def __init__(self, own: Sequence[pydantic.BaseModel]) -> None:
        self._own = own

    def check(self, data: pydantic.BaseModel) -> None:
        for name, value in _references(data):
            if (name, value) not in self._own_references:
                raise Forbidden(
                    f"the task's `{name}` can name files, URLs or variables of the daemon, and no task that the daemon "
                    "loaded has this value. Give the daemon the same taskset options as the trainer."
                )

    @cached_property
    def _own_references(self) -> set[tuple[str, bytes]]:
        return {reference for data in self._own for reference in _references(data)}


def _references(data: pydantic.BaseModel) -> Iterator[tuple[str, bytes]]:
    reaching = PATH_FIELDS | _harbor_fields(type(data))
    for name, value in data:
        if value and (name in reaching or _reaches(value)):
            yield name, to_json(data.model_dump(mode="json", include={name}))


def _harbor_fields(kind: type[pydantic.BaseModel]) -> set[str]:
    """Harbor's tasks name folders as plain text, and `${NAME}` in them is filled from this process's variables."""
    harbor = [base for base in kind.__mro__ if base.__module__.startswith("verifiers.v1.tasksets.harbor")]
    return {name for base in harbor for name in vars(base).get("__annotations__", ())}


def _reaches(value: Any) -> bool:
    """Whether it holds a path, or an image that a renderer would fetch."""
    if isinstance(value, pydantic.BaseModel):
        value = dict(value)
    if isinstance(value, dict):
        if value.get("type") == "image_url" and isinstance(image := value.get("image_url"), dict | pydantic.BaseModel):
            return not str(dict(image).get("url")).startswith("data:")
        value = list(value.values())
    return any(map(_reaches, value)) if isinstance(value, list | tuple | set) else isinstance(value, PurePath)
