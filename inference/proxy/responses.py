"""OpenAI's Responses API."""

import time
from typing import Any

from .api import (
    Answer,
    Call,
    Exchange,
    Json,
    Rejected,
    arguments_of,
    get,
    new_id,
    openai_error,
    present,
    sse,
)
from .responses_request import Declared, Stored, read_messages, read_settings, read_tools

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponsesExchange(Exchange):
    def __init__(self, body: Json, stored: Stored) -> None:
        super().__init__(body)
        for name in ("background", "conversation", "prompt"):
            if body.get(name):
                raise Rejected(f"`{name}` is not supported. Send the history in `input`, or a previous_response_id.")
        given = get(body, "input", (str, list), [])
        self._input = [{"role": "user", "content": given}] if isinstance(given, str) else [*map(stored.resolve, given)]
        self._previous = get(body, "previous_response_id", str, None)
        self._stored = stored if get(body, "store", bool, True) else None
        self._tools = read_tools(get(body, "tools", list, []))
        messages = read_messages(get(body, "instructions", str, ""), stored.history(self._previous) + self._input)
        self.call = Call(messages, [tool.schema for tool in self._tools.values()], read_settings(body))
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "error": None,
            "incomplete_details": None,
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            **{name: body.get(name) for name in ("instructions", "metadata", "previous_response_id")},
        }
        self._output: list[Json] = []
        self._open: Json | None = None  # The message or reasoning item being streamed.
        self._pieces: list[str] = []  # Its text so far.
        self._sequence = -1

    def whole(self, answer: Answer) -> Json:
        if reasoning := answer.reasoning:
            self._output.append(_filled(_new_item("reasoning"), reasoning))
        text, calls = answer.text, self._call_items(answer)
        if text or not calls:
            self._output.append(_filled(_new_item("message"), text))
        self._output += calls
        return self._finish(answer)

    def begin(self) -> bytes:
        response = self._head | {"status": "in_progress", "output": []}
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def delta(self, reasoning: str, text: str) -> bytes:
        events = b""
        for kind, piece in (("reasoning", reasoning), ("message", text)):
            if piece:
                if self._open is None or self._open["type"] != kind:
                    events += self._start(kind)
                self._pieces.append(piece)
                events += self._text_event("delta", delta=piece)
        return events

    def end(self, answer: Answer) -> bytes:
        calls = self._call_items(answer)
        events = b"" if calls or answer.text else self._start("message")
        events += self._close()
        for item in calls:
            key = "input" if "input" in item else "arguments"
            name = f"{item['type']}_{key}"
            where = {"item_id": item["id"], "output_index": len(self._output)}
            events += self._added(item | {key: "", "status": "in_progress"})
            events += self._event(f"{name}.delta", **where, delta=item[key])
            events += self._event(f"{name}.done", **where, **{"name": item["name"], key: item[key]})
            events += self._done(item)
        response = self._finish(answer)
        return events + self._event(response["status"], response=response)

    def abort(self, error: Rejected) -> bytes:
        detail = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        response = self._head | {"status": "failed", "output": self._output, "error": detail}
        # The SDKs raise only on an event with a top-level `error`.
        return self._event("failed", response=response, **openai_error(error))

    def _finish(self, answer: Answer) -> Json:
        if self._stored is not None and not answer.refused:
            self._stored.responses[self._head["id"]] = (self._previous, self._input + self._output)
            self._stored.items.update((item["id"], item) for item in self._output)
        usage = {
            "input_tokens": answer.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.input_tokens + answer.output_tokens,
        }
        response = self._head | {"status": "completed", "output": self._output, "usage": usage}
        if reason := _INCOMPLETE.get(answer.finish_reason):
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return response

    def _call_items(self, answer: Answer) -> list[Json]:
        items = []
        for call in answer.tool_calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            tool = self._tools.get(name) or Declared(name)
            item = present(call_id=call["id"], name=tool.name, namespace=tool.namespace, status="completed")
            if tool.free_text:
                text = arguments_of(call).get("input")
                text = text if isinstance(text, str) else arguments
                items.append(item | {"type": "custom_tool_call", "id": new_id("ctc_"), "input": text})
            else:
                items.append(item | {"type": "function_call", "id": new_id("fc_"), "arguments": arguments})
        return items

    def _start(self, kind: str) -> bytes:
        events = self._close()
        self._open = item = _new_item(kind)
        return events + self._added(item) + self._part_event("added", _filled(item, ""))

    def _close(self) -> bytes:
        if self._open is None:
            return b""
        text = "".join(self._pieces)
        item = _filled(self._open, text)
        events = self._text_event("done", text=text) + self._part_event("done", item) + self._done(item)
        self._open, self._pieces = None, []
        return events

    def _added(self, item: Json) -> bytes:
        return self._event("output_item.added", output_index=len(self._output), item=item)

    def _done(self, item: Json) -> bytes:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _part_event(self, stage: str, item: Json) -> bytes:
        return self._event(f"content_part.{stage}", **self._place(item), part=item["content"][0])

    def _text_event(self, stage: str, **fields: str) -> bytes:
        assert self._open is not None
        if self._open["type"] == "reasoning":
            return self._event(f"reasoning_text.{stage}", **self._place(self._open), **fields)
        return self._event(f"output_text.{stage}", **self._place(self._open), **fields, logprobs=[])

    def _place(self, item: Json) -> Json:
        return {"item_id": item["id"], "output_index": len(self._output), "content_index": 0}

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        self._sequence += 1
        return sse({"type": f"response.{kind}", "sequence_number": self._sequence, **fields})


def _new_item(kind: str) -> Json:
    own = {"id": new_id("rs_"), "summary": []} if kind == "reasoning" else {"id": new_id("msg_"), "role": "assistant"}
    return {"type": kind, "status": "in_progress", "content": [], **own}


def _filled(item: Json, text: str) -> Json:
    part = {"type": "reasoning_text"} if item["type"] == "reasoning" else {"type": "output_text", "annotations": []}
    return item | {"status": "completed", "content": [part | {"text": text}]}
