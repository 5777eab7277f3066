"""Anthropic's Messages API."""

from ...protocol.codec import to_json
from .anthropic_request import read_call
from .api import Answer, Exchange, Json, Rejected, arguments_of, new_id, sse

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}

# Clients drop a thinking block that has no signature. Nothing checks this one.
_SIGNATURE = "cm9sbG91dGQ="


def anthropic_error(error: Rejected) -> Json:
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class AnthropicExchange(Exchange):
    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self.call = read_call(body)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}
        self._index = -1
        self._open: str | None = None  # The type of the block being streamed.

    def whole(self, answer: Answer) -> Json:
        blocks = []
        if reasoning := answer.reasoning:
            blocks.append({"type": "thinking", "thinking": reasoning, "signature": _SIGNATURE})
        text, uses = answer.text, _tool_uses(answer)
        if text or not uses:  # Agents read content[0].text, so an empty reply has a block too.
            blocks.append({"type": "text", "text": text})
        return {**self._head, "content": blocks + uses, **_stop(answer), "usage": _usage(answer)}

    def begin(self) -> bytes:
        message = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(Answer())}
        return sse({"type": "message_start", "message": message})

    def delta(self, reasoning: str, text: str) -> bytes:
        events = b""
        if reasoning:
            if self._open != "thinking":
                events += self._start({"type": "thinking", "thinking": "", "signature": ""})
            events += self._add(type="thinking_delta", thinking=reasoning)
        if text:
            if self._open != "text":
                events += self._start({"type": "text", "text": ""})
            events += self._add(type="text_delta", text=text)
        return events

    def end(self, answer: Answer) -> bytes:
        events = b""
        uses = _tool_uses(answer)
        if not uses and not answer.text:
            events += self._start({"type": "text", "text": ""})
        for use in uses:
            events += self._start(use | {"input": {}})
            events += self._add(type="input_json_delta", partial_json=to_json(use["input"]).decode())
        events += self._close()
        events += sse({"type": "message_delta", "delta": _stop(answer), "usage": _usage(answer)})
        return events + sse({"type": "message_stop"})

    def abort(self, error: Rejected) -> bytes:
        return sse(anthropic_error(error))

    def _start(self, block: Json) -> bytes:
        closing = self._close()
        self._index += 1
        self._open = block["type"]
        return closing + sse({"type": "content_block_start", "index": self._index, "content_block": block})

    def _add(self, **delta: str) -> bytes:
        return sse({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _close(self) -> bytes:
        if self._open is None:
            return b""
        signature = self._add(type="signature_delta", signature=_SIGNATURE) if self._open == "thinking" else b""
        self._open = None
        return signature + sse({"type": "content_block_stop", "index": self._index})


def _tool_uses(answer: Answer) -> list[Json]:
    return [
        {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments_of(call)}
        for call in answer.tool_calls
    ]


def _stop(answer: Answer) -> Json:
    # Engines say "stop" after a forced tool call, so the calls decide.
    otherwise = "tool_use" if answer.tool_calls else "end_turn"
    reason = {"length": "max_tokens", "content_filter": "refusal"}.get(answer.finish_reason, otherwise)
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(answer: Answer) -> Json:
    return {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens}
