"""A simulated engine that samples for a fixed number of calls at once, and makes the others wait.

A reply's length is heavy-tailed, and its text is that length. GET gives the seconds that its seats have been in use,
added up. Usage: seated_engine.py PORT SEATS TOKEN_SECONDS
"""

import asyncio
import random
import sys
import time

import uvloop
from aiohttp import web


class Engine:
    def __init__(self, seats: int, token_seconds: float) -> None:
        self._seats, self._token_seconds = asyncio.Semaphore(seats), token_seconds
        self._lengths = random.Random(0)
        self._sampling, self._busy_seconds, self._counted_at = 0, 0.0, time.monotonic()

    def _count(self, change: int) -> float:
        now = time.monotonic()
        self._busy_seconds += self._sampling * (now - self._counted_at)
        self._sampling, self._counted_at = self._sampling + change, now
        return self._busy_seconds

    async def chat(self, _: web.Request) -> web.Response:
        tokens = min(int(200 * self._lengths.paretovariate(1.5)), 8192)
        async with self._seats:
            self._count(1)
            await asyncio.sleep(tokens * self._token_seconds)
            self._count(-1)
        choice = {"index": 0, "message": {"role": "assistant", "content": str(tokens)}, "finish_reason": "stop"}
        return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 8, "completion_tokens": tokens}})

    async def busy_seconds(self, _: web.Request) -> web.Response:
        return web.json_response(self._count(0))


if __name__ == "__main__":
    engine, app = Engine(int(sys.argv[2]), float(sys.argv[3])), web.Application()
    app.router.add_post("/v1/chat/completions", engine.chat)
    app.router.add_get("/v1", engine.busy_seconds)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, loop=uvloop.new_event_loop())
