"""The scheduler, scaling, and the starting and reaping of processes. Nothing here is public."""

__all__: list[str] = []
