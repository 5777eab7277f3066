"""What a trainer uses. Importing it loads no server or environment code."""

from ..protocol import (
    BadRequest,
    Budgets,
    Cancelled,
    Draining,
    EnvInfo,
    Forbidden,
    NoBatch,
    NotReady,
    Overloaded,
    Refused,
    RolloutdError,
    Trace,
    Unreachable,
)
from .asynchronous import AsyncClient
from .batches.batch import Batch
from .blocking import Client
from .model import Model
from .saved import load_traces, save_traces

__all__ = [
    "AsyncClient",
    "BadRequest",
    "Batch",
    "Budgets",
    "Cancelled",
    "Client",
    "Draining",
    "EnvInfo",
    "Forbidden",
    "Model",
    "NoBatch",
    "NotReady",
    "Overloaded",
    "Refused",
    "RolloutdError",
    "Trace",
    "Unreachable",
    "load_traces",
    "save_traces",
]
