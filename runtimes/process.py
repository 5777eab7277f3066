"""Running commands, and their results."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class RunResult:
    """How a command ended. As in a shell: 128 + N for signal N, 127 if not found, 126 if it could not be run."""

    exit_code: int  # 137 after a timeout
    stdout: str = ""  # UTF-8, with U+FFFD for other bytes
    stderr: str = ""
    timed_out: bool = False
    truncated: bool = False  # A stream passed `max_output`, and only its start is here.


class Process(ABC):
    """A command that runs on while the sandbox is used for other things. It ends with the sandbox at the latest."""

    @abstractmethod
    async def wait(self) -> RunResult:
        """Wait for the command itself, not for what it left in the background. Cancelling this ends only the wait."""

    @abstractmethod
    async def kill(self) -> None:
        """End the command and all of its descendants. `wait` then gives the output so far. Safe to repeat."""


class StreamedProcess(Process):
    """A process whose input is sent, and whose standard output is received, while it runs.

    It blocks while its output is not received, as in a pipe. `wait` gives its status and its standard error.
    """

    @abstractmethod
    async def send(self, data: bytes | str) -> None:
        """Add to its input. What it can no longer read is dropped."""

    @abstractmethod
    async def end_input(self) -> None:
        """Give it end of file."""

    @abstractmethod
    async def receive(self) -> bytes:
        """The next output, as soon as there is any. Empty once the command has ended. A cancel loses nothing."""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self.receive():
            yield chunk
