"""Refuses what a stock server would obey: a request that names code, files or variables of the daemon's machine."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import pydantic
import structlog

from ...inference.endpoint import lies_under, parse_url
from ...inference.tokens.routes import VLLM_NATIVE
from ...protocol.codec import to_json
from ...protocol.errors import BadRequest, Forbidden
from ...protocol.messages import ModelSpec
from .wire import Record, StockClient, StockRequest

CODE_KEYS = {"import_path", "chat_template"}
PATH_FIELDS = {"skills", "artifacts"}
log = structlog.get_logger()

MAX_WARNINGS = 64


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


class Secrets:
    """The variables that a request may use: only those that the operator listed, and only at their URLs."""

    def __init__(self, listed: Mapping[str, Sequence[str]], run_dir: Path | None = None) -> None:
        """Workers that share `run_dir` give each warning once between them."""
        self._listed = {variable: [parse_url(url) for url in urls] for variable, urls in listed.items()}
        self._run_dir = run_dir
        self._warned: set[str] = set()

    def model_of(self, request: StockRequest) -> ModelSpec:
        client = request.endpoint()
        if not client.base_url:
            raise BadRequest("`client.base_url` is missing. verifiers would use a hosted service; name the endpoint.")
        headers = {name.lower(): (name, value) for name, value in client.headers.items()}
        for name, variable in client.headers_from_env.items():
            if (value := self._read(variable, "headers_from_env", client)) is not None:
                headers[name.lower()] = name, value
        spec = ModelSpec(request.model, client.base_url, headers=dict(headers.values()))
        if client.api_key_var:
            spec.api_key = self._read(client.api_key_var, "api_key_var", client) or None
        if client.type == "train":
            spec.tokens, spec.engine = True, VLLM_NATIVE
            spec.tokenizer = client.renderer_model_name or request.model
            spec.renderer = client.renderer
        return spec

    def _read(self, variable: str, field: str, client: StockClient) -> str | None:
        if urls := self._listed.get(variable):
            try:
                target = parse_url(client.base_url or "")
            except ValueError as error:
                raise BadRequest(str(error)) from None
            if any(lies_under(target, url) for url in urls):
                return os.environ.get(variable)
        if self._is_first_warning(variable):
            log.warning(
                f"a request's `{field}` names a variable that may not be sent to its `base_url`, so it counts as unset."
                ' To allow it, list it in the config file, under [secrets]: VARIABLE = ["URL"]',
                variable=variable[:100],
            )
        return None

    def _is_first_warning(self, variable: str) -> bool:
        if variable in self._warned or len(self._warned) >= MAX_WARNINGS:
            return False
        self._warned.add(variable)
        if self._run_dir is not None:
            name = hashlib.sha256(variable.encode(errors="replace")).hexdigest()[:16]
            try:
                (self._run_dir / f"warned-{name}").touch(exist_ok=False)
            except OSError as error:
                return not isinstance(error, FileExistsError)
        return True
