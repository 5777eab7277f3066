"""The reply to `inspect`: a request that has not ended, and what each of its rollouts is doing."""

from typing import Any

from msgspec import Struct

from .trace import Message, Phase


class InspectRequest(Struct, omit_defaults=True):
    """For inspect and abort."""

    id: str  # A request's. For `inspect` also a member's, which is the request's and "-NUMBER".


class Wait(Struct):
    """Something that a rollout is waiting for."""

    phase: str
    seconds: float  # So far.
    name: str | None = None  # Of the model, the tool, the reward or the sandbox's operation.
    detail: Any = None  # A tool's arguments, a sandbox's command or path, or what holds a model call back.


class RunningRollout(Struct, kw_only=True):
    member: int
    phase: str
    waits: list[Wait] = []  # Oldest first.
    messages: list[Message] = []  # The newest trained conversation so far.
    chats: dict[str, list[Message]] = {}  # The newest conversation of each other chat.
    left_out: int = 0  # Old messages that did not fit in the reply.
    turns: int = 0  # Trained, and answered.
    stack: str | None = None  # The environment's own frames.


class BlockedWorker(Struct):
    """A worker whose event loop does not turn, so that none of its rollouts advances."""

    seconds: float
    by: str | None = None  # The request whose code is executing, if known and if the asker may see it.
    stack: str | None = None


class Inspection(Struct, kw_only=True):
    id: str
    env: str
    task_idx: int | None
    n: int
    tags: tuple[str, ...] = ()
    age: float  # Seconds since it arrived.
    seconds_left: float  # To its deadline.
    attempts: int
    paused: bool = False  # Its client has paused.
    worker: str | None = None  # None while it is queued.
    host: str | None = None
    pid: int | None = None
    phase: str = Phase.QUEUE  # As in `status`.
    finished: list[int] = []  # Members whose traces are final.
    members: list[RunningRollout] = []  # Those that hold a slot. Empty if the worker could not answer.
    stack: str | None = None  # Of a hosted environment, whose tasks cannot be told apart by member.
    blocked: BlockedWorker | None = None
