"""The model that a stock request names. It may use only the variables that the operator listed, at their URLs."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import structlog

from ...inference.tokens.routes import VLLM_NATIVE
from ...inference.urls import lies_under, parse_url
from ...protocol.errors import BadRequest
from ...protocol.messages import ModelSpec
from .wire import StockClient, StockRequest

log = structlog.get_logger()

MAX_WARNINGS = 64


class Secrets:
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
