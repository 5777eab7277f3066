"""Streamed input and output for a runtime that can only run whole commands.

The process reads and writes FIFOs in the sandbox. Each `send` and `receive` is one more command.
"""

import asyncio
import base64
import os
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ..system.tasks import BackgroundTasks
from .process import Process, RunResult, StreamedProcess

# Two holders keep the FIFOs open between calls. The first goes at the end of input, the second when all is received.
_WRAP = """
folder=$1; shift
mkdir -p "$folder" && mkfifo "$folder/in" "$folder/out" "$folder/hold" || exit 126
(exec 3<> "$folder/in" 4<> "$folder/hold"; read _ <&4) > /dev/null 2>&1 &
echo $! > "$folder/input"
(exec 3<> "$folder/out" 4<> "$folder/hold"; read _ <&4) > /dev/null 2>&1 &
echo $! > "$folder/output"
exec < "$folder/in" > "$folder/out"
: > "$folder/ready"
exec "$@"
"""
_AWAIT_READY = 'for _ in $(seq 3000); do [ -e "$1/ready" ] && exit; sleep 0.01; done'
_SEND = '[ -p "$1/in" ] && exec cat 1<> "$1/in"'
_END_INPUT = 'kill $(cat "$1/input"); rm -f "$1/input"'
_RECEIVE = '[ -p "$1/out" ] || exit; dd bs=65536 count=1 0<> "$1/out" 2> /dev/null | base64'
_WAKE = '[ -p "$1/out" ] && exec cat 1<> "$1/out"'
_CLEAR = 'kill $(cat "$1/input" "$1/output"); rm -rf "$1"'

_tasks = BackgroundTasks(quiet=True)
Script = Callable[[str, str, bytes], Coroutine[Any, Any, RunResult]]  # Runs shell text, with an argument and input.


class RelayedProcess(StreamedProcess):
    MAX_REPLY = 1 << 17

    def __init__(self, process: Process, script: Script, folder: str) -> None:
        self._process, self._script, self._folder = process, script, folder
        self._end = os.urandom(16).hex().encode()  # Written after the process's last output.
        self._exit = _tasks.start(self._await_exit())
        self._reading: asyncio.Task[RunResult] | None = None
        self._ended = False

    @classmethod
    async def start(cls, start: Callable[[tuple[str, ...]], Awaitable[Process]], script: Script) -> "RelayedProcess":
        """`start` starts the command with these words before it."""
        folder = f"/tmp/.stream-{os.urandom(8).hex()}"
        process = await start(("sh", "-c", _WRAP, "sh", folder))
        try:
            await _until(_tasks.start(process.wait()), script(_AWAIT_READY, folder, b""))
        except BaseException:
            _tasks.start(process.kill())
            raise
        return cls(process, script, folder)

    async def wait(self) -> RunResult:
        return await asyncio.shield(self._exit)

    async def kill(self) -> None:
        await self._process.kill()

    async def send(self, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if not self._exit.done():
            await _until(_tasks.start(self.wait()), self._script(_SEND, self._folder, data))

    async def end_input(self) -> None:
        await self._script(_END_INPUT, self._folder, b"")

    async def receive(self) -> bytes:
        if self._ended:
            return b""
        self._reading = self._reading or _tasks.start(self._script(_RECEIVE, self._folder, b""))
        await asyncio.wait([self._reading, self._exit], return_when=asyncio.FIRST_COMPLETED)
        if not self._reading.done():
            await self.wait()
            await asyncio.wait([self._reading], timeout=30)  # The FIFO may have been removed, with the reader on it.
        reading, self._reading = self._reading, None
        try:
            chunk = base64.b64decode(reading.result().stdout) if reading.done() else b""
        except ValueError:  # The reader was killed halfway.
            chunk = b""
        chunk, end, _ = chunk.partition(self._end)
        if end or not chunk:
            self._ended = True
            reading.cancel()
            await self._script(_CLEAR, self._folder, b"")
        return chunk

    async def _await_exit(self) -> RunResult:
        result = await self._process.wait()
        _tasks.start(self._mark_end())
        return result

    async def _mark_end(self) -> None:
        # A kill takes the holders too, and then a mark is lost unless a reader has the FIFO open.
        while not self._ended:
            await self._script(_WAKE, self._folder, self._end)
            await asyncio.sleep(1)


async def _until(ended: asyncio.Task[RunResult], work: Coroutine[Any, Any, RunResult]) -> None:
    """Run `work`, but no longer than the process does."""
    task = _tasks.start(work)
    try:
        done, _ = await asyncio.wait([task, ended], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        task.cancel()
        ended.cancel()
