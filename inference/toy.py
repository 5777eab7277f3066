"""The toy: a stand-in for a model, for a first run with no GPU or key. It follows rules, and slips on purpose."""

import operator
import random
import re
from functools import partial
from typing import Any

from aiohttp import web

from ..protocol.codec import DecodeError, from_json, to_json
from ..protocol.trace import Message
from ..system.http import LoopbackServer
from .completion import completion_of
from .messages import text_of
from .proxy.chat import chat_refusal, chat_response

ACCURACY = 0.7
MAX_TOOL_CALLS = 12

_NUMBER = r"(?<![\w)])-?\d{1,18}"
_SUM = re.compile(rf"({_NUMBER}) ?([-+*]) ?\(?(-?\d{{1,18}})")
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_GO_UP = re.compile(r"higher|larger|greater|too (low|small)", re.IGNORECASE)
_GO_DOWN = re.compile(r"lower|smaller|too (high|big|large)", re.IGNORECASE)
_EMPTY = {"boolean": False, "array": [], "object": {}}


def toy_server() -> LoopbackServer:
    return LoopbackServer(partial(_serve, random.Random()))


async def _serve(dice: random.Random, request: web.Request) -> web.Response:
    try:
        body = from_json(await request.read())
        message = answer(body["messages"], body.get("tools") or [], dice)
        finish_reason = "tool_calls" if "tool_calls" in message else "stop"
        # The toy's tokens are bytes.
        if (limit := body.get("max_tokens")) is not None and len(whole := _spell(message)) > limit:
            message, finish_reason = {"content": whole[:limit].decode(errors="ignore")}, "length"
        completion = completion_of(message, finish_reason, None)
        prompt = b"".join(b"\n" + _spell(message) for message in body["messages"]) + b"\n"
    except (DecodeError, LookupError, TypeError, AttributeError):
        return chat_refusal("the toy answers only chat completions")
    sampled = _spell(completion.message)
    completion.input_tokens, completion.output_tokens = len(prompt), len(sampled)
    if not body.get("return_token_ids"):
        return chat_response(completion, body)
    logprobs = {"content": [{"logprob": -1.0}] * len(sampled)}
    return chat_response(completion, body, prompt_token_ids=list(prompt), token_ids=list(sampled), logprobs=logprobs)


def _spell(message: Message) -> bytes:
    calls = (to_json(call.get("function")) for call in message.get("tool_calls") or ())
    return text_of(message).encode(errors="replace") + b"".join(calls)


def answer(messages: list[Message], tools: list[dict[str, Any]], dice: random.Random) -> Message:
    asked = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    question = text_of(messages[asked])
    results = [text_of(message) for message in messages[asked:] if message["role"] == "tool"]
    slip = 0 if dice.random() < ACCURACY else dice.choice((-2, -1, 1, 2))
    hinted = bool(results) and bool(_GO_UP.search(results[-1]) or _GO_DOWN.search(results[-1]))
    if tools and (not results or hinted) and len(results) < MAX_TOOL_CALLS:
        return _tool_call(tools[0]["function"], question, messages, slip, dice)
    if results:
        numbers = _numbers(results[-1])
        return {"content": str(numbers[-1] + slip) if numbers else "Done."}
    if found := _SUM.search(question):
        return {"content": str(_OPERATORS[found[2]](int(found[1]), int(found[3])) + slip)}
    return {"content": f"I am only a toy, so I guess {dice.randint(0, 100)}."}


def _tool_call(
    function: dict[str, Any], question: str, messages: list[Message], slip: int, dice: random.Random
) -> Message:
    schema = function.get("parameters") or {}
    fields = {name: schema.get("properties", {}).get(name, {}) for name in schema.get("required", ())}
    numeric = [name for name, field in fields.items() if field.get("type") in ("integer", "number")]
    numbers = [_guess(messages, slip, dice)] if len(numeric) == 1 else _numbers(question)
    arguments = dict(zip(numeric, numbers + [1] * len(numeric), strict=False))
    for name, field in fields.items():
        plain = _EMPTY.get(str(field.get("type")), question)
        arguments.setdefault(name, dice.choice(field["enum"]) if field.get("enum") else plain)
    return {"tool_calls": [{"function": {"name": function["name"], "arguments": arguments}}]}


def _guess(messages: list[Message], slip: int, dice: random.Random) -> int:
    """Halve the range that the prompt and the hints leave, or on a slip pick anywhere in it."""
    stated = [n for message in messages if message["role"] in ("system", "user") for n in _numbers(text_of(message))]
    low, high = min(stated, default=1), max(stated, default=100)
    last = low
    for message in messages:
        for call in message.get("tool_calls") or ():
            last = next(iter(_numbers(call["function"]["arguments"])), last)
        if message["role"] == "tool":
            if _GO_UP.search(text_of(message)):
                low = last + 1
            elif _GO_DOWN.search(text_of(message)):
                high = last - 1
    return dice.randint(low, high) if slip and low <= high else (low + high) // 2


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(_NUMBER, text)]
