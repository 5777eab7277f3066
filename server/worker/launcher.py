"""The broker's side of a template: starts it, asks it for workers, and hears of their exits."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from typing import Any, Protocol

from ...protocol.errors import SetupError
from ...system import linux as processes

OnExit = Callable[[str, str], None]  # A worker's id, and words that complete "the worker ...".

# Maths libraries start a thread for each core on import, after which a fork is unsafe.
_SINGLE_THREADED = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class Launcher(Protocol):
    """Starts workers on one generation of one environment's code, and reports the exit of each exactly once."""

    @property
    def alive(self) -> bool: ...

    def spawn(self, worker: str, mark: int) -> None: ...

    def kill(self, worker: str) -> None: ...

    async def close(self) -> None:
        """End every worker and all that they started."""


class Template:
    def __init__(self, mark: int, on_exit: OnExit, on_lost: Callable[[list[str]], None] = lambda _: None) -> None:
        """`on_lost` hears at once of all the workers that end with the template, before `on_exit` does of each."""
        self.alive = False
        self._on_lost = on_lost
        self._mark = mark
        self._on_exit = on_exit
        self._marks: dict[str, int] = {}

    async def start(self, command: list[str], spec: dict[str, Any]) -> dict[str, Any]:
        """Run `command FD`, and return what it says of the environment that it loaded."""
        ours, theirs = socket.socketpair()
        # systemd's variables are for the main process alone.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NOTIFY_", "WATCHDOG_"))}
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [*command, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=_SINGLE_THREADED | inherited,
                    start_new_session=True,  # Ctrl-C is for the broker, which drains.
                )
        except OSError as error:
            ours.close()
            raise SetupError(f"cannot run {command[0]}: {error.strerror}. Check the `python` setting.") from None
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours, limit=2**26)
        self._send(spec=spec, mark=self._mark, parent=os.getpid())
        try:
            answer = await self._receive()
        except asyncio.CancelledError:
            await self._reap()
            raise
        if answer is None or "failed" in answer:
            how = await self._reap()
            raise SetupError(answer["failed"] if answer else f"the process that was loading it {how}")
        self.alive = True
        self._listening = asyncio.create_task(self._listen())
        return answer["loaded"]

    def spawn(self, worker: str, mark: int) -> None:
        self._marks[worker] = mark
        self._send(spawn=worker, mark=mark)

    def kill(self, worker: str) -> None:
        self._send(kill=worker)

    async def close(self) -> None:
        self.alive = False
        self._writer.close()
        await asyncio.shield(self._listening)

    def _send(self, **order: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(order).encode() + b"\n")

    async def _receive(self) -> dict[str, Any] | None:
        with contextlib.suppress(ConnectionError):
            if (line := await self._reader.readline()).endswith(b"\n"):
                return json.loads(line)
        return None

    async def _listen(self) -> None:
        while report := await self._receive():
            del self._marks[report["exited"]]
            self._on_exit(report["exited"], report["cause"])
        self.alive = False
        self._on_lost(list(self._marks))
        how = await self._reap()
        for worker in self._marks:
            self._on_exit(worker, f"ended with its template, which {how}")

    async def _reap(self) -> str:
        self._writer.close()
        self._process.send_signal(signal.SIGHUP)
        for _ in range(300):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(0.01)
        self._process.kill()
        # A template that was killed has cleaned up nothing.
        processes.kill_marked({self._mark, *self._marks.values()}.__contains__)
        return processes.describe_exit(await asyncio.to_thread(self._process.wait))
