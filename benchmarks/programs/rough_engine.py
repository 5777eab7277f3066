"""A stand-in for vLLM 0.35's token-in route, written from its source, which keeps a ledger of what it returns.

`/pause` ends each call in flight with its tokens so far and "abort". New calls then get 503 until `/resume`. A call
whose connection closes is dropped. A token's logprob is its serial number, negated and scaled, so that a trainer's rows
can be traced to the ledger. It starts paused. Its one argument is its settings, in JSON.
"""

import asyncio
import contextlib
import random
import sys
import time
import zlib
from array import array

import msgspec
import uvloop
from aiohttp import web
from tokenizers import Tokenizer

from .rough_work import turn_length

SERIALS = 2**24  # A 32-bit float holds every whole number up to this.
PAUSED = {"message": "Generation is paused. Please retry after it resumes.", "code": 503}


class EngineSettings(msgspec.Struct):
    port: int
    tokenizer: str
    ledger: str
    first_serial: int
    token_seconds: float
    reports_versions: bool


class LedgerLine(msgspec.Struct, array_like=True):
    """A line of the ledger. A 503 has no tokens, and "refused" as its finish reason."""

    seed: int
    innocent: bool
    finish_reason: str
    version: int
    prompt_digest: int
    first_serial: int
    token_ids: list[int]


class _Request(msgspec.Struct):
    token_ids: list[int]


def digest(token_ids: list[int], before: int = 0) -> int:
    return zlib.crc32(array("I", token_ids), before)


class Engine:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._tokenizer = Tokenizer.from_file(f"{settings.tokenizer}/tokenizer.json")
        self._open, self._close = map(self._tokenizer.token_to_id, ("<|im_start|>", "<|im_end|>"))
        self._letters = [*map(self._tokenizer.token_to_id, "abcdefghijklmnopqrstuvwxyz")]
        self._header = len(self._tokenizer.encode("<|im_start|>assistant\n").ids)
        self._ledger = open(settings.ledger, "ab", buffering=0)  # noqa: SIM115
        self._serial, self._version = settings.first_serial, 0
        self._paused = asyncio.Event()
        self._paused.set()

    async def generate(self, request: web.Request) -> web.Response:
        prompt = msgspec.json.decode(await request.read(), type=_Request).token_ids
        _, kind, seed = self._tokenizer.decode(prompt[:32]).partition(".")[0].split()
        answer = LedgerLine(int(seed), kind == "task", "refused", self._version, digest(prompt), self._serial, [])
        if self._paused.is_set():
            self._record(answer)
            return web.json_response({"error": PAUSED}, status=503)
        so_far = prompt[::-1].index(self._open) + 1 - self._header  # Of a turn that goes on after an abort.
        wanted = turn_length(answer.seed, prompt.count(self._open) // 2) - so_far
        began, pace = time.monotonic(), self._settings.token_seconds
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wanted * pace):
                await self._paused.wait()
        count = int((time.monotonic() - began) / pace) if self._paused.is_set() else wanted
        answer.token_ids = [*random.choices(self._letters, k=wanted - 1), self._close][:count]
        answer.finish_reason, answer.first_serial = "abort" if count < wanted else "stop", self._serial
        self._record(answer)
        return web.Response(body=self._reply(answer, len(prompt)), content_type="application/json")

    def _record(self, answer: LedgerLine) -> None:
        """Before the reply is sent, so a token that is lost on the way counts against the server under test."""
        self._ledger.write(msgspec.json.encode(answer) + b"\n")
        self._serial += len(answer.token_ids)

    def _reply(self, answer: LedgerLine, prompt_length: int) -> bytes:
        # verifiers 0.4.0 refuses an entry without `token`, which vLLM 0.35 has replaced with `token_id`.
        logprobs = [
            {"token_id": token, "token": f"token_id:{token}", "logprob": -serial / SERIALS}
            for serial, token in enumerate(answer.token_ids, answer.first_serial)
        ]
        choice = {"index": 0, "token_ids": answer.token_ids, "finish_reason": answer.finish_reason}
        choice["logprobs"] = {"content": logprobs}
        if self._settings.reports_versions and logprobs:
            choice["weight_versions"] = [{"version": str(answer.version), "start": 0, "end": len(logprobs)}]
        usage = {"prompt_tokens": prompt_length, "completion_tokens": len(logprobs)}
        return msgspec.json.encode({"request_id": str(answer.first_serial), "choices": [choice], "usage": usage})

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "policy", "owned_by": "vllm", "max_model_len": 32768}]})

    async def pause(self, _: web.Request) -> web.Response:
        self._paused.set()
        return web.Response()

    async def resume(self, request: web.Request) -> web.Response:
        """Also stands for the loading of weights."""
        self._version = int(request.query["version"])
        self._paused.clear()
        return web.Response()


async def serve(settings: EngineSettings) -> None:
    engine, app = Engine(settings), web.Application()
    app.router.add_post("/inference/v1/generate", engine.generate)
    app.router.add_post("/pause", engine.pause)
    app.router.add_post("/resume", engine.resume)
    app.router.add_get("/v1/models", engine.models)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", settings.port, backlog=2048).start()
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(serve(msgspec.json.decode(sys.argv[1], type=EngineSettings)))
