"""The engines and the trainer's connection, with the means to break each."""

import asyncio
import contextlib
import itertools
import sys
from collections.abc import AsyncIterator

import aiohttp
import msgspec

from tests.daemon import eventually, free_port
from tests.shared_data import ROOT

from ..programs.rough_engine import SERIALS, EngineSettings
from .audit import TokenLedger


class Engines:
    """Two stand-ins. The first reports `weight_versions`, and the second does not."""

    def __init__(self, tokenizer: str, ledger: TokenLedger, token_seconds: float) -> None:
        ports = free_port(), free_port()
        self.urls = [f"http://127.0.0.1:{port}/v1" for port in ports]
        self._settings = [
            EngineSettings(p, tokenizer, str(ledger.path), 0, token_seconds, p == ports[0]) for p in ports
        ]
        self._first_serials = itertools.count(1, SERIALS // 4)
        self._processes: dict[int, asyncio.subprocess.Process] = {}
        self._serving: set[int] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as self._http:
            try:
                for index in (0, 1):
                    await self.start(index)
                    await self.admit(index, 0)
                yield
            finally:
                for index in list(self._processes):
                    await self.kill(index)

    async def start(self, index: int) -> None:
        """The engine then refuses calls until it is admitted."""
        settings = msgspec.structs.replace(self._settings[index], first_serial=next(self._first_serials))
        command = [sys.executable, "-m", "benchmarks.programs.rough_engine", msgspec.json.encode(settings)]
        self._processes[index] = await asyncio.create_subprocess_exec(*command, cwd=ROOT)

        async def answers() -> bool:
            with contextlib.suppress(aiohttp.ClientConnectionError):
                await self._post(index, "pause")
                return True
            return False

        await eventually(answers)

    async def admit(self, index: int, version: int) -> None:
        await self._post(index, f"resume?version={version}")
        self._serving.add(index)

    async def kill(self, index: int) -> None:
        self._serving.discard(index)
        process = self._processes.pop(index)
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()

    async def pause(self) -> None:
        await asyncio.gather(*(self._post(index, "pause") for index in self._serving))

    async def resume(self, version: int) -> None:
        await asyncio.gather(*(self.admit(index, version) for index in self._serving))

    async def _post(self, index: int, path: str) -> None:
        async with self._http.post(self.urls[index].removesuffix("v1") + path) as response:
            response.raise_for_status()


class Cable:
    """A TCP relay between the trainer and the server. Cutting it drops the bytes on their way."""

    def __init__(self, server: str) -> None:
        self._near, self._far = free_port(), int(server.rpartition(":")[2])
        self.address = f"tcp://127.0.0.1:{self._near}"
        self._ends: list[asyncio.StreamWriter] = []

    async def plug(self) -> None:
        self._listener = await asyncio.start_server(self._relay, "127.0.0.1", self._near)

    def cut(self) -> None:
        self._listener.close()
        while self._ends:
            self._ends.pop().transport.abort()

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._ends.append(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._far)
            self._ends.append(far_writer)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while (data := await reader.read(2**16)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
