"""Bodies and frames as stock clients send and expect them."""

import hashlib
import json
from collections.abc import Container
from typing import Annotated, Any, Literal
from urllib.parse import quote_from_bytes, unquote_to_bytes

import msgspec
from msgspec import Meta, Struct

from ...protocol import codec
from ...protocol.errors import BadRequest
from ...protocol.frames import check_nesting, parse_payload

V02, V03, V04 = "verifiers-0.2", "verifiers-0.3", "verifiers-0.4"

Record = dict[str, Any]


class StockClient(Struct):
    """The model endpoint that a request names. The options of verifiers' own HTTP client are not read."""

    type: Literal["eval", "train"] = "eval"
    base_url: str | None = None
    api_key_var: str | None = None
    headers: dict[str, str] = {}
    headers_from_env: dict[str, str] = {}
    renderer: Record | None = None
    renderer_model_name: str | None = None


class StockRequest(Struct):
    """The body of run_rollout, run_group or run."""

    client: Record
    model: Annotated[str, Meta(min_length=1)]
    sampling: Record = {}
    task_data: Record | None = None

    def endpoint(self) -> StockClient:
        try:
            return msgspec.convert(self.client, StockClient)
        except msgspec.ValidationError as error:
            raise BadRequest(f"bad `client`: {error}") from None

    def flat_sampling(self) -> Record:
        """What the engine is to get: `extra_body` merged in, and settings that were left unset out."""
        nested = self.sampling.get("extra_body") or {}
        if not isinstance(nested, dict):
            raise BadRequest(f"`sampling.extra_body` must be a map, not {type(nested).__name__}")
        merged = nested | {key: value for key, value in self.sampling.items() if value is not None}
        return {key: value for key, value in merged.items() if value is not None and key != "extra_body"}


def read_request(payload: bytes, dialect: str) -> StockRequest:
    request = parse_payload(payload, StockRequest)
    if dialect != V02 and request.task_data is None:
        raise BadRequest("`run` needs `task_data`: the whole task, as a map")
    for name in ("client", "sampling", "task_data"):
        check_nesting(getattr(request, name), name)
    return request


def is_after_040(task_fields: Container[str]) -> bool:
    """Whether a task is from a release after 0.4.0. Those speak its dialect, but 0.4.0 cannot read their traces."""
    return "network" in task_fields and "scoring" in task_fields and "network_allow" not in task_fields


def across_040(data: Record) -> Record:
    """A task from either side of 0.4.0, as the other side spells it. Left as it is, it would lose its network rules."""
    kept = {name: value for name, value in data.items() if name not in ("network", "network_allow", "network_block")}
    if not is_after_040(data):
        return kept | {"network": {"allow": data.get("network_allow", ["*"]), "block": data.get("network_block", [])}}
    network = data["network"] if isinstance(data["network"], dict) else {}
    del kept["scoring"]
    return kept | {"network_allow": network.get("allow", ["*"]), "network_block": network.get("block", [])}


def task_hash(data: Record) -> str:
    """The identity that a trainer computed for the task that it sent as `data`.

    That leaves out the null fields of pydantic models, but not the nulls in plain dicts. The wire does not tell
    the two apart, so the fields that every stock task has are taken as models, and any others as dicts.
    """
    models = ("prompt", "timeout", "resources", "artifacts", *(("scoring", "network") if is_after_040(data) else ()))
    kept = {key: _without_nulls(value) if key in models else value for key, value in data.items() if value is not None}
    try:
        return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()
    except (TypeError, ValueError) as error:
        raise BadRequest(f"`task_data` must hold JSON values only: {error}") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


_encode = msgspec.msgpack.Encoder().encode


def pack(body: Record) -> bytes:
    try:
        return _encode(body)
    except (UnicodeEncodeError, OverflowError):
        return _encode(readable(body))


def readable(value: Any) -> Any:
    """`value` without what a stock client cannot decode: lone surrogates, and integers past 64 bits."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {readable(key): readable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [readable(item) for item in value]
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value


def plain(free_form: Record) -> Record:
    """An environment's own values as JSON has them. One integer key would make a 0.2 or 0.3 client raise."""
    return codec.from_json(codec.to_json(free_form)) if free_form else {}


def succeeded(**fields: Any) -> Record:
    return {"success": True, "error": None, **fields}


def request_failed(kind: str, message: str) -> Record:
    return {"success": False, "error": f"{kind}: {message}"}


def id_text(request_id: bytes) -> str:
    """A stock id is any bytes, and ours goes into logs and HTTP headers."""
    return quote_from_bytes(request_id)


def reply_frames(dialect: str, request_id: str, body: bytes) -> list[bytes]:
    return [unquote_to_bytes(request_id), *([b"reply"] if dialect == V04 else []), body]


def delta_frames(request_id: str, body: bytes) -> list[bytes]:
    return [unquote_to_bytes(request_id), b"delta", body]
