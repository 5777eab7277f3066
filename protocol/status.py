"""The reply to `status`."""

from msgspec import Struct


class WorkerStatus(Struct, kw_only=True):
    id: str
    env: str
    pid: int | None  # None until it has started.
    host: str
    state: str  # starting, ready, draining or stopping
    slots: int  # In use.
    served: int
    lag: float  # Seconds that its event loop runs late.
    memory: int  # Resident bytes.
    sandboxes: int


class RunningRequest(Struct, kw_only=True):
    id: str
    env: str
    worker: str
    task_idx: int | None
    slots: int
    age: float
    attempts: int
    phase: str


class OutageStatus(Struct):
    """A model endpoint that fails every call."""

    endpoint: str
    seconds: float  # So far.
    waiting: int  # Calls.
    cause: str


class EnvStatus(Struct, kw_only=True):
    """Counts are of rollouts, since the broker started."""

    name: str
    ready: bool
    problem: str | None
    queued: int
    running: int
    capacity: int  # Ready workers times `slots`.
    completed: int
    failed: int
    cancelled: int
    refused: int
    retried: int
    restarts: int  # Workers that died or were killed.
    errors: dict[str, int]  # `failed`, by code.
    phases: dict[str, int]  # `running`, by phase.
    seconds: dict[str, float]  # Spent so far, by phase.
    input_tokens: int
    output_tokens: int
    replayed_tokens: int = 0
    discarded_tokens: int = 0
    dropped: int = 0  # Spare members.
    model_retries: int = 0  # Model calls that were sent again.
    outages: list[OutageStatus] = []
    scored: int = 0  # As workers report them, once a second. It is the count for the next two.
    reward_sum: float = 0.0
    truncated: int = 0
    tool_errors: int = 0
    tool_seconds: dict[str, float] = {}  # By tool.
    reward_seconds: dict[str, float] = {}  # By reward.


class RecordingStatus(Struct, kw_only=True):
    """Counts are of rollouts, since the broker started."""

    folder: str
    recorded: int
    waiting: int  # For the disk.
    lost: int  # They were served, and could not be written.
    bytes: int
    problem: str | None


class Status(Struct, kw_only=True):
    ready: bool
    problem: str | None
    draining: bool
    queued: int  # Slots.
    running: int
    completed: int
    failed: int
    cancelled: int
    sandboxes: int
    clients: int  # With requests outstanding.
    workers: list[WorkerStatus]
    envs: list[EnvStatus]
    oldest: list[RunningRequest]
    pid: int
    boot: str
    control: str  # The local socket, which only the daemon's user can open.
    uptime: float
    version: str
    paused_clients: int = 0
    recording: RecordingStatus | None = None
