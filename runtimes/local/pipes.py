"""The worker's ends of a command's standard streams."""

import asyncio
import os

_CHUNK = 1 << 20  # No pipe holds more, so one read empties it.


class Pipe:
    """`theirs` is the command's end, which the caller closes once it is sent."""

    def __init__(self, outward: bool) -> None:
        read, write = os.pipe()
        self._fd, self.theirs = (write, read) if outward else (read, write)
        self._loop = asyncio.get_running_loop()
        self.closed = False
        os.fchmod(self._fd, 0o666)  # So that a command run as another user can open /dev/stderr.
        os.set_blocking(self._fd, False)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            os.close(self._fd)


class InputPipe(Pipe):
    def __init__(self, data: bytes) -> None:
        super().__init__(outward=True)
        self._rest = memoryview(data)
        self._feed()
        if not self.closed:
            self._loop.add_writer(self._fd, self._feed)

    def _feed(self) -> None:
        try:
            self._rest = self._rest[os.write(self._fd, self._rest) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._rest = memoryview(b"")
        if not self._rest:
            self.close()


class OutputPipe(Pipe):
    """Keeps the first `limit` bytes, and reads on to the end so that no writer blocks or gets SIGPIPE."""

    def __init__(self, limit: int) -> None:
        super().__init__(outward=False)
        self._room = limit
        self._kept = bytearray()
        self.truncated = False
        self._resume()

    def take(self) -> str:
        """All that has been written by now. What comes later is dropped."""
        if not self.closed:
            self._read()
        kept, self._kept, self._room = self._kept, bytearray(), 0
        return kept.decode(errors="replace")

    def _read(self) -> None:
        try:
            data = os.read(self._fd, _CHUNK)
        except BlockingIOError:
            return
        if not data:
            self.close()
        elif len(data) > self._room:
            self.truncated = True
            self._loop.remove_reader(self._fd)  # A pause, or a flood would take the whole worker's CPU.
            self._loop.call_later(0.002, self._resume)
        self._kept += data[: self._room]
        self._room = max(self._room - len(data), 0)

    def _resume(self) -> None:
        if not self.closed:
            self._loop.add_reader(self._fd, self._read)


class StreamedInput(Pipe):
    def __init__(self) -> None:
        super().__init__(outward=True)
        self._ready = asyncio.Event()

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest and not self.closed:
            try:
                rest = rest[os.write(self._fd, rest) :]
            except BrokenPipeError:
                self.close()
            except BlockingIOError:
                self._ready.clear()
                self._loop.add_writer(self._fd, self._on_writable)
                await self._ready.wait()

    def close(self) -> None:
        super().close()
        self._ready.set()

    def _on_writable(self) -> None:
        self._loop.remove_writer(self._fd)
        self._ready.set()


class StreamedOutput(OutputPipe):
    """Is read only when a chunk is asked for, until the command ends."""

    def __init__(self) -> None:
        self._ended = False
        self._ready = asyncio.Event()
        super().__init__(_CHUNK)

    async def receive(self) -> bytes:
        while not self._kept and not self._ended:
            self._ready.clear()
            self._resume()
            await self._ready.wait()
        chunk, self._kept = bytes(self._kept), bytearray()
        return chunk

    def take(self) -> str:
        """Keep what has been written by now for `receive`. What comes later is dropped."""
        if not self.closed:
            self._read()
        self.end()
        return ""

    def end(self) -> None:
        self._ended, self._room = True, 0
        self._ready.set()
        self._resume()

    def _read(self) -> None:
        if self._ended:
            return super()._read()
        self._room = _CHUNK
        super()._read()
        if not self.closed:
            self._loop.remove_reader(self._fd)
        return self._ready.set()
