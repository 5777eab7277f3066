"""What a trainer uses. Importing it loads no server or environment code."""

from ..protocol import (
    BadRequest,
    Budgets,
    Cancelled,
    Draining,
    EnvInfo,
    Forbidden,
    NotReady,
    Overloaded,
    Refused,
    RolloutdError,
    Trace,
    Unreachable,
)
from .asynchronous import AsyncClient
from .blocking import Client
from .model import Model

__all__ = [
    "AsyncClient",
    "BadRequest",
    "Budgets",
    "Cancelled",
    "Client",
    "Draining",
    "EnvInfo",
    "Forbidden",
    "Model",
    "NotReady",
    "Overloaded",
    "Refused",
    "RolloutdError",
    "Trace",
    "Unreachable",
]
