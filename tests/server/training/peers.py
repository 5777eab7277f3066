"""Stand-ins for an engine that is held, refuses or aborts, and a TCP link that can be cut."""

import asyncio
import contextlib
import itertools
import time

from aiohttp import web

from tests.endpoint import ScriptedEndpoint
from tests.inference.engines import VLLM


class Held(ScriptedEndpoint):
    """Gives each call an answer of two words, and no two the same. A call for which `holds` is true waits."""

    def __init__(self, holds=lambda prompt: False, port=0):
        super().__init__(self._reply, port)
        self.holds = holds
        self.refuses = lambda prompt: None  # Or a status.
        self.holding = 0
        self.accepted = []  # The time of each call that was not refused.
        self.answered = []  # Prompts.
        self._numbers = itertools.count()

    async def _reply(self, body):
        prompt = body["messages"][-1]["content"]
        if status := self.refuses(prompt):
            return web.json_response({"error": {"message": "not now"}}, status=status)
        self.accepted.append(time.monotonic())
        self.holding += 1
        try:
            while self.holds(prompt):
                await asyncio.sleep(0.01)
        finally:
            self.holding -= 1
        self.answered.append(prompt)
        return f"answer {next(self._numbers)}"


class Aborting(VLLM):
    """vLLM while its weights are replaced. A scripted part that ends in None is aborted after its tokens."""

    def __init__(self, tokenizer, script, labels=None, **options):
        super().__init__(tokenizer, script, **options)
        self.labels = iter(labels or ())  # Each call's `weight_versions`.
        self.holds_from = None  # The number of the first call that waits.

    async def handle(self, request, body):
        while body and self.holds_from is not None and len(self.sampled) >= self.holds_from:
            await asyncio.sleep(0.01)
        return await super().handle(request, body)

    def sample(self, prompt, max_tokens):
        part = next(self.script)
        aborted = part[-1:] == [None]
        script, self.script = self.script, iter([part[:-1] if aborted else part])
        ids, choice, reply = super().sample(prompt, max_tokens)
        self.script = script
        if aborted:
            choice["finish_reason"] = "abort"
        if self.requests[-1].get("return_weight_versions"):
            default = [{"version": "default", "start": 0, "end": len(ids)}]
            choice["weight_versions"] = next(self.labels, default)
        return ids, choice, reply


class Wire:
    """Carries TCP to a port. While `lossy` it swallows what comes back, and while `is_cut` it carries nothing."""

    def __init__(self, port):
        self._port, self._writers = port, []
        self.is_cut = self.lossy = False
        self.swallowed = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._carry, "127.0.0.1")
        self.address = f"tcp://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self.cut()
        self._server.close()

    def cut(self):
        self.is_cut, self.lossy = True, False
        while self._writers:
            self._writers.pop().transport.abort()

    async def _carry(self, reader, writer):
        if self.is_cut:
            return writer.close()
        back, onward = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += writer, onward
        await asyncio.gather(self._copy(reader, onward, False), self._copy(back, writer, True))
        return None

    async def _copy(self, reader, writer, is_back):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                if is_back and self.lossy:
                    self.swallowed += len(data)
                else:
                    writer.write(data)
