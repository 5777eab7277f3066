"""A chat endpoint that costs next to nothing, so that the cores are left to the server under test.

The model's name sets the delay: `after-0`, `after-10`, or `after-inf` for a call that is never answered.
GET gives how many calls have come so far. Usage: endpoint.py PORT
"""

import asyncio
import json
import re
import sys

import uvloop

COMPLETION = "Let me work through this one step at a time. " * 22 + "The answer is 42"
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_DELAY = re.compile(rb'"after-([\w.]+)"')


def response(value: object) -> bytes:
    body = json.dumps(value).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


ANSWER = response(
    {
        "id": "chatcmpl-0",
        "object": "chat.completion",
        "created": 0,
        "model": "bench",
        "choices": [{"index": 0, "message": {"role": "assistant", "content": COMPLETION}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 128, "completion_tokens": 256, "total_tokens": 384},
    }
)


class Connection(asyncio.Protocol):
    calls = 0

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.unread = b""

    def data_received(self, data: bytes) -> None:
        self.unread += data
        head, ended, body = self.unread.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if not ended or (length and len(body) < int(length[1])):
            return
        self.unread = b""
        if head.startswith(b"GET"):
            self.transport.write(response(Connection.calls))
            return
        Connection.calls += 1
        delay = float(_DELAY.search(body)[1])
        if not delay:
            self.answer()
        elif delay < float("inf"):
            asyncio.get_running_loop().call_later(delay, self.answer)

    def answer(self) -> None:
        if not self.transport.is_closing():
            self.transport.write(ANSWER)


async def serve(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=2**16)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1])))
