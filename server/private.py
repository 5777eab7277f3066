"""A daemon that belongs to one command, such as `rolloutd eval`. As a program, it reads its config from stdin."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator

from ..protocol.errors import SetupError
from ..system.linux import describe_exit, signal_on_parent_death
from .config import Config


@contextlib.asynccontextmanager
async def private_daemon(config: Config) -> AsyncIterator[str]:
    """Gives the address once the daemon is ready. Call from the main thread: the daemon ends when that does."""
    envs = {name: env.model_copy(update={"bind": None}) for name, env in config.envs.items()}
    quiet = {} if "log_level" in config.model_fields_set else {"log_level": "error"}
    config = config.model_copy(update={"envs": envs} | quiet)
    ours, theirs = os.pipe()
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(os.getpid()), str(theirs)],
        stdin=subprocess.PIPE,
        pass_fds=[theirs],
        start_new_session=True,  # Ctrl-C is for the command, which then stops us.
    )
    os.close(theirs)
    try:
        assert process.stdin
        with process.stdin:
            process.stdin.write(config.model_dump_json().encode())
        said = await _read_to_end(ours)
        if not said.startswith("ipc://"):
            raise SetupError(said or f"the daemon {describe_exit(await asyncio.to_thread(process.wait))}")
        yield said
    finally:
        process.terminate()
        while process.poll() is None:  # No thread: an exit would join it, and a second Ctrl-C must not wait.
            await asyncio.sleep(0.01)


async def _read_to_end(fd: int) -> str:
    reader = asyncio.StreamReader()
    pipe = os.fdopen(fd, "rb", buffering=0)
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    with contextlib.closing(transport):
        return (await reader.read()).decode()


def _main(parent: int, report: int) -> None:
    from .daemon import serve

    signal_on_parent_death(signal.SIGTERM, parent)
    os.set_inheritable(report, False)
    config = Config.model_validate_json(sys.stdin.buffer.read())
    with open(report, "w", errors="backslashreplace") as out:

        def on_ready(address: str) -> None:
            out.write(address)
            out.close()

        try:
            serve(config.model_copy(update={"drain_timeout": 0.0}), on_private_ready=on_ready)
        except SetupError as error:
            out.write(str(error))
            sys.exit(2)


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]))
