"""The link between the broker and its workers. Both ends run one release, so this is not a public wire.

A worker sends [LINK, report, *frames for the client]. The broker sends [order, payload].
"""

from msgspec import Struct

from .frames import Header

LINK = b"rolloutd-worker/1"


class _Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Inquire(_Message):
    """A machine asks on what terms its workers may join. The answer is Terms, a Stop, or none while loading."""

    env: str


class Hello(_Message):
    """The worker has loaded the environment and takes work."""

    worker: str
    env: str
    pid: int
    host: str
    fingerprints: dict[str, str]


class Running(Struct, array_like=True):
    attempt: int
    phase: str


class Beat(_Message):
    """The worker's event loop turns. Counters are what was added since the last beat."""

    lag: float
    memory: int
    sandboxes: int
    tainted: str | None
    oldest: list[Running]
    phases: dict[str, int]  # Slots by the phase that they are in.
    seconds: dict[str, float]  # By phase.
    input_tokens: int
    output_tokens: int
    sent_at: float = 0.0  # On the worker's clock.


class Done(_Message):
    """An attempt is over, and its slots are free. The reply is `head`, then the frames after this."""

    attempt: int
    errors: tuple[str, ...] = ()  # The code of each failed rollout.
    refused: bool = False
    head: tuple[bytes, ...] = ()  # The reply's small frames, which the broker reads quicker here than one by one.


class Emit(_Message):
    """The frames after this go to the client, ahead of the reply."""

    attempt: int


class Acquire(_Message):
    permit: int
    action: str


class Release(_Message):
    """Gives a permit back, or withdraws the wish for it."""

    permit: int


Report = Inquire | Hello | Beat | Done | Emit | Acquire | Release


class Run(_Message):
    attempt: int
    header: Header
    dialect: str | None
    timeout: float
    attempts: int
    queued: float


class Abort(_Message):
    attempt: int


class Answer(_Message):
    """The payload is the client's answer to a `generate` message."""

    attempt: int


class Repeat(_Message):
    """The client has reconnected, and may have missed a `generate` message, or lost its answer on the way."""

    attempt: int


class Grant(_Message):
    permit: int


class Lease(_Message):
    """A worker on another machine must end its work unless it gets another of these in time."""

    until: float  # On the worker's clock, counted from its beat, so that a slow network cannot lengthen it.


class Terms(_Message):
    fingerprints: dict[str, str]
    settings: str  # JSON.


class Stop(_Message):
    refusal: str | None = None  # Why the worker may not join.


Order = Run | Abort | Answer | Repeat | Grant | Lease | Terms | Stop
