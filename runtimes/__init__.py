"""Sandboxes for model-written code, and the interface that a runtime implements."""

from .errors import SandboxError, SandboxGone, SandboxStartError, SandboxUnsupported
from .owner import Owner
from .runtime import Runtime, RuntimeOptions
from .sandbox import Command, HostAccess, Process, RunResult, Sandbox
from .spec import Mount, SandboxSpec

__all__ = [
    "Command",
    "HostAccess",
    "Mount",
    "Owner",
    "Process",
    "RunResult",
    "Runtime",
    "RuntimeOptions",
    "Sandbox",
    "SandboxError",
    "SandboxGone",
    "SandboxSpec",
    "SandboxStartError",
    "SandboxUnsupported",
]
