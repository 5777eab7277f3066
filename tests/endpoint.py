"""A scripted chat endpoint on loopback, standing in for a model."""

import asyncio
import inspect
import json
import threading

from aiohttp import web


def echo(body):
    return body["messages"][-1]["content"]


def tool_call(name, call_id="call_1", **arguments):
    """An assistant message that calls one tool."""
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


class LoopbackServer:
    """Serves `handle(request)` on a thread of its own, so that blocking tests and child processes can use it."""

    def __init__(self, port=0):
        self.port = port
        self.requests = []  # Bodies.
        self.headers = []
        self.paths = []
        self.open = 0  # Calls in flight.
        self.disconnects = 0  # Calls whose client left before the answer's end.

    async def handle(self, request, body):
        raise NotImplementedError

    def __enter__(self):
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self.loop).result()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _start(self):
        app = web.Application(client_max_size=1 << 31)
        app.router.add_route("*", "/{path:.*}", self._serve)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
        self.port = self._runner.addresses[0][1]

    async def _stop(self):
        await self._runner.cleanup()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, request):
        body = None
        if request.method == "POST":
            body = json.loads(await request.read())
            self.requests.append(body)
            self.headers.append(request.headers)
            self.paths.append(request.path)
        self.open += 1
        try:
            return await self.handle(request, body)
        except (asyncio.CancelledError, ConnectionError):
            self.disconnects += 1
            raise asyncio.CancelledError from None
        finally:
            self.open -= 1


class ScriptedEndpoint(LoopbackServer):
    """`reply(body)`, a def or an async def, gives one of these:

    - text, or a message, which may hold `finish_reason` and `usage`. Usage is otherwise a count of words;
    - an aiohttp Response;
    - an async generator of deltas, to pace a stream. A delta may hold `finish_reason`, and bytes are sent as they are.
      If the generator raises, the connection is cut.
    """

    def __init__(self, reply=echo, port=0):
        super().__init__(port)
        self.reply = reply

    async def handle(self, request, body):
        if request.path != "/v1/chat/completions" or body is None:
            return web.json_response({"detail": "Not Found"}, status=404)
        reply = self.reply(body)
        if inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, web.StreamResponse):
            return reply
        if inspect.isasyncgen(reply):
            return await _stream(request, body, reply, _usage(body, {}))
        message = {"role": "assistant", **(reply if isinstance(reply, dict) else {"content": reply})}
        finish_reason = message.pop("finish_reason", "tool_calls" if message.get("tool_calls") else "stop")
        usage = message.pop("usage", _usage(body, message))
        if body.get("stream"):
            return await _stream(request, body, _deltas(message, finish_reason), usage)
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        return web.json_response({**_head(body, "chat.completion"), "choices": [choice], "usage": usage})


def _head(body, kind):
    return {"id": "chatcmpl-1", "object": kind, "created": 0, "model": body.get("model")}


def _usage(body, message):
    prompt = sum(len(str(sent.get("content") or "").split()) for sent in body["messages"])
    completion = len(str(message.get("content") or "").split()) + len(message.get("tool_calls") or ())
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


async def _deltas(message, finish_reason):
    yield {"role": "assistant"}
    for field in ("reasoning", "reasoning_content", "content"):
        for half in _halves(message.get(field) or ""):
            if half:
                yield {field: half}
    for index, call in enumerate(message.get("tool_calls") or ()):
        yield {"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]}
        for half in _halves(call["function"]["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": half}}]}
    yield {"finish_reason": finish_reason}


async def _stream(request, body, deltas, usage):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)

    async def send(**fields):
        await response.write(f"data: {json.dumps(_head(body, 'chat.completion.chunk') | fields)}\n\n".encode())

    while True:
        try:
            delta = await anext(deltas)
        except StopAsyncIteration:
            break
        except Exception:
            request.transport.close()
            return response
        if isinstance(delta, bytes):
            await response.write(delta)
        else:
            delta = dict(delta)
            finish_reason = delta.pop("finish_reason", None)
            await send(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])
    if usage and (body.get("stream_options") or {}).get("include_usage"):
        await send(choices=[], usage=usage)
    await response.write(b"data: [DONE]\n\n")
    return response
