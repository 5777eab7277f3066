"""The payloads that clients and the daemon exchange. docs/wire.md says which method carries which."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from .arrays import TokenArray
from .trace import Trace, TraceError

Limit = Annotated[int, Meta(ge=1)] | None
PositiveNumber = Annotated[float, Meta(gt=0, le=1e9)] | None
PolicyVersion = Annotated[int, Meta(ge=0, le=2**63 - 1)] | None


class ModelSpec(Struct, omit_defaults=True):
    name: str
    base_url: str | list[str] | None = None  # One for each engine. None only for the toy model, and with `callback`.
    api_key: str | None = None
    headers: dict[str, str] = {}
    tokens: bool = False  # Record token ids and logprobs.
    tokenizer: str | None = None  # A name or folder. With one, turns go to the engine as token ids.
    renderer: dict[str, Any] | str | None = None  # A `renderers` name or config, when detection is not enough.
    engine: str | None = None  # Which engine's token routes to use, when detection is not enough.
    callback: bool = False  # The client generates.
    concurrency: Limit = None  # Calls in flight at each endpoint, from all workers.
    rate: PositiveNumber = None  # Calls a second, likewise.

    def sibling(self, name: str) -> "ModelSpec":
        """Another model at the same endpoints, under the same limits."""
        return ModelSpec(name, self.base_url, self.api_key, self.headers, concurrency=self.concurrency, rate=self.rate)

    def __repr__(self) -> str:  # Keeps keys out of logs and tracebacks.
        return f"ModelSpec({self.name!r})"


class Budgets(Struct, omit_defaults=True, frozen=True):
    max_turns: Limit = None
    max_input_tokens: Limit = None
    max_output_tokens: Limit = None
    max_total_tokens: Limit = None
    max_seconds: PositiveNumber = None


class RunRequest(Struct, omit_defaults=True):
    """For run_rollout, run_group and score."""

    model: ModelSpec
    sampling: dict[str, Any] = {}
    task: dict[str, Any] | None = None  # The task's fields, when the header has no index.
    budgets: Budgets | None = None
    traces: list[Trace] = []  # For score.


class TasksRequest(Struct):
    start: Annotated[int, Meta(ge=0)] = 0
    count: Annotated[int, Meta(ge=1, le=10_000)] = 1000


class CancelRequest(Struct, omit_defaults=True):
    """Selects those of the sender's requests that match every field given."""

    id: str | None = None
    tag: str | None = None
    older_than: int | None = None  # A request with no policy version is never older.

    def selects(self, request_id: str, tags: tuple[str, ...], version: int | None) -> bool:
        return (
            self.id in (None, request_id)
            and (self.tag is None or self.tag in tags)
            and (self.older_than is None or (version is not None and version < self.older_than))
        )


class PolicyState(Struct, frozen=True):
    """All that a client has said with `pause` and `resume`."""

    paused: bool = False
    policy_version: PolicyVersion = None


class SetPolicy(PolicyState, frozen=True):
    wait: bool = False  # Answer only when the client's calls in flight have ended.


class Refusal(Struct):
    code: str
    message: str
    retry_after: float | None = None


class Failed(Struct):
    """An accepted request ended without traces from a worker."""

    error: TraceError
    attempts: int
    env: str


class Generate(Struct):
    """A model call that a worker hands to the client."""

    call: str
    prompt_ids: bytes  # u32
    sampling: dict[str, Any]  # With `stop_token_ids`.
    covered: int = 0  # The positions for which the worker already has the arrays that cover the prompt.


class Generated(Struct):
    call: str
    token_ids: bytes = b""  # u32
    logprobs: bytes = b""  # f32
    finish_reason: str | None = None
    error: str | None = None
    policy_version: PolicyVersion = None  # The version in force when the function was called.
    arrays: dict[str, TokenArray] = {}


class Health(Struct):
    ready: bool
    boot: str  # Differs for each start of a broker.
    problem: str | None = None  # Why it is not ready.
    failed: bool = False  # The start has failed, and the daemon is about to exit.


class EnvInfo(Struct, kw_only=True):
    name: str
    num_tasks: int
    requires_group_scoring: bool = False
    fingerprint: str = ""  # Changes with any of `fingerprints`.
    fingerprints: dict[str, str] = {}  # Of `code`, `tasks`, `options` and any `system_prompt`.
    reward_weights: dict[str, float] = {}
    repeatable: bool = True  # False if a request must never run twice.
    dialect: str | None = None  # The verifiers dialect of a hosted stock environment.
