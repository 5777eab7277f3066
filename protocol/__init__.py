"""Frames, messages, traces and errors. Nothing here does I/O."""

from .errors import (
    BadRequest,
    Cancelled,
    Draining,
    Forbidden,
    NoBatch,
    NotReady,
    Overloaded,
    Refused,
    RolloutdError,
    SetupError,
    Unreachable,
)
from .messages import Budgets, EnvInfo
from .tokens import Sequence
from .trace import Trace, TraceError

__all__ = [
    "BadRequest",
    "Budgets",
    "Cancelled",
    "Draining",
    "EnvInfo",
    "Forbidden",
    "NoBatch",
    "NotReady",
    "Overloaded",
    "Refused",
    "RolloutdError",
    "Sequence",
    "SetupError",
    "Trace",
    "TraceError",
    "Unreachable",
]
