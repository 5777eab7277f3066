"""The daemon: frontend, workers, settings, access and metrics. Its public face is the command line and the wire."""

__all__: list[str] = []
