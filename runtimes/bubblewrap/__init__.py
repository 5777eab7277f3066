"""Sandboxes as Linux namespaces, made by bubblewrap."""

from .plan import MEMORY, PROCESSES, BubblewrapOptions, view_arguments
from .runtime import BubblewrapRuntime

__all__ = ["MEMORY", "PROCESSES", "BubblewrapOptions", "BubblewrapRuntime", "view_arguments"]
