"""A native trace, as the traces and episodes of each dialect."""

import math
import uuid
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ...inference.messages import reasoning_of, text_of
from ...protocol.codec import to_json
from ...protocol.tokens import Sequence
from ...protocol.trace import Message, Trace, TraceError, Turn
from .wire import V03, Record, pack, plain, succeeded

ERROR_TYPES = {"model": "ProviderError", "sandbox": "SandboxError", "agent": "HarnessError", "scoring": "TaskError"}
# A stock trace counts as truncated by the name of its stop condition. None stands for the context window, or for time.
STOPS = {"completed": "agent_completed", "max_turns_reached": "max_turns"}
STOPS |= dict.fromkeys(("context_overflow", "max_seconds", "agent_timeout"), "max_total_tokens")


class Tree:
    """The trained turns as nodes. A trainer makes one sample of each path from a root to a leaf.

    Each sequence becomes a chain of its own, in which what it shares with another is context and not sampled. No
    token is then trained twice, whether or not the trainer looks for nodes that paths have in common.
    """

    def __init__(self, trace: Trace) -> None:
        self.nodes: list[Record] = []
        self.calls: list[Record] = []
        self._tip: int | None = None
        conversations, sequences = trace.conversations(), trace.sequences()
        chains: dict[tuple[int | None, int | None], list[Turn]] = {}
        for turn in trace.turns:
            if turn.trained:
                key = (turn.row, turn.conversation if turn.row is None else None)
                chains[key] = [*chains.pop(key, ()), turn]  # Moved to the end: stock code reads the last chain as main.
        for (row, _), turns in chains.items():
            self._add_chain(turns, conversations, None if row is None else sequences[row])
        if not chains:
            self._add_context(trace.messages)
        elif (last := next(reversed(chains.values()))[-1]).conversation == 0:
            self._add_context(trace.messages[last.message + 1 :])

    def _add_chain(self, turns: list[Turn], conversations: list[list[Message]], sequence: Sequence | None) -> None:
        self._tip = None
        messages_added = tokens_added = 0
        for turn in turns:
            conversation = conversations[turn.conversation]
            self._add_context(conversation[messages_added : turn.message])
            node = self._add(conversation[turn.message], sampled=True)
            if sequence is not None:
                # The engine does not say where each message starts, so a reply holds all the tokens since the last.
                node["token_ids"] = sequence.token_ids[tokens_added : turn.end]
                node["mask"] = [False] * (turn.start - tokens_added) + [True] * (turn.end - turn.start)
                node["logprobs"] = sequence.logprobs[turn.start : turn.end]
            messages_added, tokens_added = turn.message + 1, turn.end
            finish = turn.finish_reason if turn.finish_reason in ("stop", "length", "tool_calls") else None
            self.calls.append({"node": self._tip, "finish_reason": finish, "usage": _usage(turn)})

    def _add_context(self, messages: list[Message]) -> None:
        for message in messages:
            self._add(message, sampled=False)

    def _add(self, message: Message, *, sampled: bool) -> Record:
        node = {"parent": self._tip, "message": stock_message(message), "sampled": sampled}
        self._tip = len(self.nodes)
        self.nodes.append(node)
        return node


def trace_02(trace: Trace, task: Record, weights: Mapping[str, float]) -> Record:
    tree = Tree(trace)
    for call in tree.calls:
        tree.nodes[call.pop("node")].update(call)
    scored = replace(trace, reward=trace.reward_of(next(iter(_players(trace))))) if trace.chats else trace
    rewards = {name: reward["score"] * reward["weight"] for name, reward in _rewards(scored, weights).items()}
    own = {"id": trace.id or uuid.uuid4().hex, "task": task, "nodes": tree.nodes, "rewards": rewards}
    return own | _common(trace, "generation")


def episode_bodies(
    dialect: str, trace: Trace, task: Record, weights: Mapping[str, float], model: str | None
) -> tuple[list[bytes], bytes]:
    """The deltas, where the dialect has them, and the reply that answer `run`. Each player is a trace of its own."""
    whole, deltas, counts = [], [], []
    for name, part in _players(trace).items():
        tree = Tree(part)
        # Never the id of an earlier attempt: a client appends to what it holds under an id that it has seen.
        identity = {"id": uuid.uuid4().hex, "task": task}
        config = {"model": model, "runtime": {"type": "subprocess"}}  # The default names a hosted one.
        fields = _common(part, "agent") | {
            "agent": {"config": config, **({"name": name} if name else {})},
            "tools": [plain(stock_tool(schema)) for schema in part.tools],
            "rewards": _rewards(part, weights),
            "ok": part.error is None,
        }
        fields["timing"]["agent"]["model"] = {"duration": part.timings.model}
        lists = {"nodes": tree.nodes, "calls": tree.calls} | {key: fields.pop(key) for key in ("errors", "extra_usage")}
        if dialect == V03:
            whole.append(identity | fields | lists)
        else:
            fields["is_timeout"] = part.error is not None and part.error.code == "deadline"
            deltas.append(pack({"trace": identity["id"], "open": identity, "set": fields, **lists}))
            counts.append({"id": identity["id"], "nodes": len(tree.nodes), "calls": len(tree.calls)})
    errors = [stock_error(trace.error)] if trace.error else []
    head = {"id": uuid.uuid4().hex, "env": {"id": trace.env}, "task": task, "ok": not errors, "errors": errors}
    return deltas, pack(succeeded(episode=head | {"traces": whole}) if whole else succeeded(head=head, traces=counts))


def _players(trace: Trace) -> dict[str, Trace]:
    """A trace for each trained chat that took a turn, by name, with its own reward. The first has the judges' turns."""
    players: dict[str, Trace] = {}
    for name, chat in trace.chats.items():
        if chat.trained and chat.conversation is not None:
            turns = [turn for turn in trace.turns if ((turn.chat or "") == name if turn.trained else not players)]
            players[name] = replace(trace, turns=turns, reward=chat.reward)
    return players or {"": trace}


def task_02(idx: int, fields: Record) -> Record:
    """The task that a 0.2 trace records. The client types some field names, so the task's own stay in `fields`."""
    return {"type": "Task", "data": {"idx": idx, "prompt": prompt_text(fields), "fields": plain(fields)}}


def prompt_text(fields: Record) -> str | None:
    return prompt if isinstance(prompt := fields.get("prompt"), str) else None


def stock_error(error: TraceError) -> Record:
    kind = "TimeoutError" if error.code == "deadline" else ERROR_TYPES.get(error.phase, "RolloutError")
    return {"type": kind, "message": error.cause, "traceback": error.traceback}


def _common(trace: Trace, main_span: str) -> Record:
    start, end = trace.timings.started, trace.timings.started + trace.timings.total
    scoring = max(start, end - trace.timings.scoring)
    return {
        "metrics": trace.metrics,
        "info": plain(trace.info),
        "extra_usage": [_usage(turn) for turn in trace.turns if not turn.trained],
        "is_completed": True,
        "stop_condition": STOPS.get(trace.stop_condition, trace.stop_condition),
        "errors": [stock_error(trace.error)] if trace.error else [],
        "timing": {
            "start": start,
            main_span: {"start": start, "end": scoring},
            "scoring": {"start": scoring, "end": end},
        },
    }


def _rewards(trace: Trace, weights: Mapping[str, float]) -> dict[str, Record]:
    """A stock trace has no total of its own, so these must add up to the reward, and be absent without one."""
    if trace.reward is None:
        return {}
    parts = {name: {"score": score, "weight": weights.get(name, 1.0)} for name, score in trace.rewards.items()}
    total = sum(part["score"] * part["weight"] for part in parts.values())
    if parts and math.isclose(total, trace.reward, abs_tol=1e-12):
        return parts
    return {"reward": {"score": trace.reward, "weight": 1.0}}


def _usage(turn: Turn) -> Record:
    return {"prompt_tokens": turn.input_tokens, "completion_tokens": turn.output_tokens}


def stock_message(message: Message) -> Record:
    """Holds only the keys that every release knows, since 0.2 rejects any other."""
    role, content = message.get("role"), message.get("content")
    if role == "assistant":
        return {
            "role": role,
            "content": None if content is None else text_of(message),
            "reasoning_content": reasoning_of(message) or None,
            "tool_calls": [_stock_call(call) for call in message.get("tool_calls") or ()] or None,
        }
    content = [_stock_part(part) for part in content] if isinstance(content, list) else text_of(message)
    if role == "tool":
        call_id = str(message.get("tool_call_id") or "")
        return {"role": role, "tool_call_id": call_id, "content": content, "name": message.get("name")}
    return {"role": "system" if role in ("system", "developer") else "user", "content": content}


def stock_tool(schema: Record) -> Record:
    function = schema.get("function", schema)
    return {
        "name": function.get("name", ""),
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {},
    }


def _stock_call(call: Record) -> Record:
    function = call.get("function") or call.get("custom") or call
    arguments = function.get("arguments", function.get("input", ""))
    return {
        "id": str(call.get("id") or ""),
        "name": str(function.get("name") or ""),
        "arguments": arguments if isinstance(arguments, str) else to_json(arguments).decode(),
    }


def _stock_part(part: Any) -> Record:
    if not isinstance(part, dict):
        return {"type": "text", "text": str(part)}
    if part.get("type") == "image_url":
        image = part.get("image_url")
        return {"type": "image_url", "image_url": {"url": str(image.get("url") if isinstance(image, dict) else image)}}
    # Audio and files have no stock form, so their type marks the place.
    return {"type": "text", "text": str(part.get("text", f"[{part.get('type')}]"))}
