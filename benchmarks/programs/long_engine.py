"""A stand-in for vLLM 0.35 that answers at once, on its token-in route and its chat route. Usage: PORT TOKENIZER

The model's name sets the reply: `tools` calls a tool, `users` only talks, and `thinks` reasons first.
`GET /last` gives the number of calls, and the length and text of the last token-in prompt.
"""

import sys
from typing import Any

import msgspec
from aiohttp import web
from long_work import WORDS_A_MESSAGE, passage
from tokenizers import Tokenizer

CALL = '\n<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
MODELS = ("tools", "users", "thinks")


class _Request(msgspec.Struct):
    model: str
    token_ids: msgspec.Raw = msgspec.Raw(b"[]")
    stream: bool = False


class Engine:
    def __init__(self, tokenizer: str) -> None:
        self._tokenizer = Tokenizer.from_file(f"{tokenizer}/tokenizer.json")
        self._calls, self._prompt = 0, b"[]"

    async def _read(self, request: web.Request) -> _Request:
        self._calls += 1
        return msgspec.json.decode(await request.read(), type=_Request)

    async def generate(self, request: web.Request) -> web.Response:
        asked = await self._read(request)
        self._prompt, text = bytes(asked.token_ids), passage(self._calls)
        if asked.model == "thinks":
            text = f"<think>\n{passage(self._calls, WORDS_A_MESSAGE // 2)}\n</think>\n\n{text}"
        ids = self._tokenizer.encode(text + CALL * (asked.model == "tools") + "<|im_end|>").ids
        # verifiers 0.4.0 refuses an entry without `token`, which vLLM 0.35 has replaced with `token_id`.
        logprobs = [{"token_id": token, "token": f"token_id:{token}", "logprob": -0.5} for token in ids]
        choice = {"index": 0, "token_ids": ids, "finish_reason": "stop", "logprobs": {"content": logprobs}}
        usage = {"prompt_tokens": self._prompt.count(b",") + 1, "completion_tokens": len(ids)}
        return _json({"request_id": str(self._calls), "choices": [choice], "usage": usage})

    async def chat(self, request: web.Request) -> web.StreamResponse:
        """A stream has one write for each word."""
        asked = await self._read(request)
        if not asked.stream:
            message = {"role": "assistant", "content": passage(self._calls)}
            return _json({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})
        head = {"id": f"chatcmpl-{self._calls}", "object": "chat.completion.chunk", "created": 0, "model": asked.model}
        function = {"name": "look", "arguments": "{}"}
        call = {"index": 0, "id": f"call_{self._calls}", "type": "function", "function": function}
        words = ({"content": f"{word} "} for word in passage(self._calls).split())
        deltas = [{"role": "assistant", "content": ""}, *words, {"tool_calls": [call]}]
        chunks: list[Any] = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]})
        chunks.append({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 200, "total_tokens": 201}})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for chunk in chunks:
            await response.write(b"data: %b\n\n" % msgspec.json.encode(head | chunk))
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def models(self, _: web.Request) -> web.Response:
        return _json({"data": [{"id": name, "owned_by": "vllm", "max_model_len": 1 << 20} for name in MODELS]})

    async def last(self, _: web.Request) -> web.Response:
        ids = msgspec.json.decode(self._prompt)
        return _json([self._calls, len(ids), self._tokenizer.decode(ids, skip_special_tokens=False)])


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


if __name__ == "__main__":
    engine, app = Engine(sys.argv[2]), web.Application(client_max_size=1 << 30)
    app.router.add_post("/inference/v1/generate", engine.generate)
    app.router.add_post("/v1/chat/completions", engine.chat)
    app.router.add_get("/v1/models", engine.models)
    app.router.add_get("/last", engine.last)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None)
