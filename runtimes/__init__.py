"""Sandboxes for model-written code, and the interface that a runtime implements."""

from .errors import SandboxError, SandboxGone, SandboxUnsupported
from .owner import Owner
from .process import Process, RunResult, StreamedProcess
from .runtime import Runtime
from .sandbox import Command, HostAccess, Sandbox
from .spec import SandboxSpec

__all__ = [
    "Command",
    "HostAccess",
    "Owner",
    "Process",
    "RunResult",
    "Runtime",
    "Sandbox",
    "SandboxError",
    "SandboxGone",
    "SandboxSpec",
    "SandboxUnsupported",
    "StreamedProcess",
]
