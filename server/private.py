"""A daemon that belongs to one command, such as `rolloutd eval`, and runs as its helper process."""

import contextlib
import math
import signal
import sys
from collections.abc import AsyncIterator

from msgspec import Struct

from ..protocol.errors import SetupError
from ..system.helper import Helper, connect_to_parent, module_command
from ..system.linux import describe_exit
from .config import Config


class Started(Struct):
    address: str | None = None
    failure: str | None = None


@contextlib.asynccontextmanager
async def private_daemon(config: Config) -> AsyncIterator[str]:
    """Gives the address once the daemon is ready. Call from the main thread: the daemon ends when that does."""
    envs = {name: env.model_copy(update={"bind": None}) for name, env in config.envs.items()}
    quiet = {} if "log_level" in config.model_fields_set else {"log_level": "error"}
    daemon: Helper[Started] = Helper(module_command(__name__), Started)
    try:
        daemon.messages.post(config.model_copy(update={"envs": envs, "drain_timeout": 0.0} | quiet).model_dump_json())
        try:
            started = await daemon.messages.listen()
        except EOFError:
            raise SetupError(f"the daemon {describe_exit(await daemon.stop(None))}") from None
        if started.address is None:
            raise SetupError(started.failure)
        yield started.address
    finally:
        await daemon.stop(signal.SIGTERM, grace=math.inf)


if __name__ == "__main__":
    from .daemon import serve

    parent = connect_to_parent(str, signal.SIGTERM)
    try:
        serve(Config.model_validate_json(parent.receive()), lambda address: parent.send(Started(address)))
    except SetupError as error:
        parent.send(Started(failure=str(error)))
        sys.exit(2)
