"""A command's standard streams, on the worker's event loop."""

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


class Input(Pipe):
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


class Output(Pipe):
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
