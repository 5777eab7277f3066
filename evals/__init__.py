"""Eval runs: their folders, resuming, summaries and pages. The public surface is the `rolloutd` command."""

__all__: list[str] = []
