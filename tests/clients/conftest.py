from tests.server.conftest import client, daemon, stage

__all__ = ["client", "daemon", "stage"]
