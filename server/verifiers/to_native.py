"""A stock trace or episode, of any release and dumped to plain values, as a native trace."""

import math
import re
import statistics
import traceback
from collections import Counter

from ...inference.messages import text_of
from ...protocol.redaction import redacted
from ...protocol.tokens import TokenRow, pack_ids, pack_logprobs
from ...protocol.trace import Branch, Message, NamedChat, Phase, Trace, TraceError, Turn
from .to_stock import stock_tool
from .wire import Record

PHASES = {
    "ProviderError": Phase.MODEL,
    "ModelError": Phase.MODEL,
    "AuthenticationError": Phase.MODEL,
    "PermissionDeniedError": Phase.MODEL,
    "EmptyModelResponseError": Phase.MODEL,
    "SandboxError": Phase.SANDBOX,
    "TunnelError": Phase.SANDBOX,
    "HarnessError": Phase.AGENT,
}
STOPS = {
    None: "completed",
    "agent_completed": "completed",
    "max_turns": "max_turns_reached",
    "context_length": "context_overflow",
    "prompt_too_long": "context_overflow",
}
TRUNCATING = ("max_", "context_overflow", "harness_timeout", "timeout_reached", "compaction_failed")
# A run of evals stops early on these, which no later rollout would escape.
MODEL_CODES = {401: "model_key", 403: "model_key", 404: "model_url", 405: "model_url"}


def episode_of(stock: Record) -> Record:
    """For the releases that have only traces."""
    return {"traces": [stock], "ok": not stock["errors"], "errors": []}


def raised(error: Exception) -> Record:
    """The episode of a rollout that verifiers let an exception out of."""
    stack = "".join(traceback.format_exception(error))
    return {
        "traces": [],
        "ok": False,
        "errors": [{"type": type(error).__name__, "message": str(error), "traceback": stack}],
    }


def from_episode(episode: Record) -> Trace:
    """One trace for all the agents of an episode. Each of several agents is a named chat, with its own reward."""
    traces = episode["traces"]
    trace = _from_traces(traces) if traces else Trace()
    if not episode["ok"]:
        trace.fail(_error(episode["errors"] or [error for stock in traces for error in stock["errors"]]))
    return trace


def _from_traces(traces: list[Record]) -> Trace:
    policy = [stock for stock in traces if is_trainable(stock)] or traces
    main = policy[-1]
    trace = Trace(
        id=main["id"],
        info=dict(main.get("info") or {}),
        metrics={name: value for name, value in main.get("metrics", {}).items() if value is not None},
        stop_condition=STOPS.get(main.get("stop_condition")) or main["stop_condition"],
        tools=[{"type": "function", "function": stock_tool(tool)} for tool in main.get("tools") or ()],
    )
    names = chat_names(traces)
    for stock in [main, *(other for other in traces if other is not main)]:
        _Paths(trace, stock, names.get(stock["id"])).add()
        _add_timings(trace, stock)
    trained = [turn for turn in trace.turns if turn.trained]
    trace.turns.sort(key=lambda turn: turn.conversation == 0)  # The main conversation has the last turn.
    trace.usage.input_tokens = sum(turn.input_tokens for turn in trained)
    trace.usage.output_tokens = sum(turn.output_tokens for turn in trained)
    if trace.turns and (last := trace.turns[-1]).conversation == 0:
        trace.completion = text_of(trace.messages[last.message])
        trace.truncated = last.finish_reason == "length"
    if "is_truncated" in main:  # A classic environment says so itself. Its own last turn is no limit of ours.
        trace.truncated = bool(main["is_truncated"])
        if trace.stop_condition == "max_turns_reached" and not trace.truncated:
            trace.stop_condition = "completed"
    else:
        trace.truncated |= trace.stop_condition.startswith(TRUNCATING)
    trace.token_breaks = max(0, len(trace.token_rows) - len(policy))
    if not trace.token_rows:
        trace.no_tokens = "not asked for with tokens=True"
    _score(trace, policy)
    if len(traces) > 1:
        trace.info["agents"] = [
            {"name": stock["agent"]["name"], "trainable": is_trainable(stock), "reward": _total(stock)}
            for stock in traces
        ]
        for stock in traces:
            reward = None if trace.error or reward_fault(stock) else _total(stock)
            trace.chats[names[stock["id"]]] = NamedChat(is_trainable(stock), reward=reward)
        arrange_chats(trace)
    return trace


def chat_names(traces: list[Record]) -> dict[str, str]:
    """The name of each stock trace's chat, by its id. An agent's second trace is "name#2". A lone one has no name."""
    names, counts = {}, Counter[str]()
    for stock in traces if len(traces) > 1 else ():
        counts[name := stock["agent"]["name"] or "agent"] += 1
        names[stock["id"]] = name if counts[name] == 1 else f"{name}#{counts[name]}"
    return names


def arrange_chats(trace: Trace) -> None:
    """Put the rows in the order of their chats, and point each chat at its last turn's conversation."""
    places, rows = {name: place for place, name in enumerate(trace.chats)}, trace.token_rows
    order = sorted(range(len(rows)), key=lambda index: places.get(rows[index].chat or "", 0))
    moved = {before: after for after, before in enumerate(order)}
    trace.token_rows = [rows[index] for index in order]
    for row in rows:
        row.parent = moved[row.parent] if row.shared else 0
    for turn in trace.turns:
        turn.row = None if turn.row is None else moved[turn.row]
        if turn.chat:
            trace.chats[turn.chat].conversation = turn.conversation


def summary(traces: list[Record], errors: list[Record]) -> Trace:
    """What the daemon's metrics read of a rollout that goes out as verifiers wrote it."""
    trace = Trace(error=_error(errors) if errors else None)
    for stock in traces:
        _add_timings(trace, stock)
        for call in stock["calls"] if "calls" in stock else stock["nodes"]:
            usage = call.get("usage") or {}
            trace.usage.input_tokens += usage.get("prompt_tokens", 0)
            trace.usage.output_tokens += usage.get("completion_tokens", 0)
    if policy := [stock for stock in traces if is_trainable(stock)] or traces:
        main = policy[-1]
        stop = STOPS.get(main.get("stop_condition")) or main["stop_condition"]
        last = [call for call in main["calls" if "calls" in main else "nodes"] if call.get("finish_reason")][-1:]
        trace.truncated = stop.startswith(TRUNCATING) or any(call["finish_reason"] == "length" for call in last)
        if not errors:
            _average_rewards(trace, policy)
    return trace


class _Paths:
    """Adds each root-to-leaf path of a stock trace as a conversation and a sequence.

    A node belongs to the first path through it. Later paths refer to that one for what they share.
    """

    def __init__(self, trace: Trace, stock: Record, chat: str | None) -> None:
        self.trace, self.chat = trace, chat
        self.nodes: list[Record] = stock["nodes"]
        self.trained = is_trainable(stock)
        self.calls = {call["node"]: call for call in stock.get("calls", ())}  # 0.2 keeps these facts on the nodes.
        self.owners: dict[int, tuple[int, int | None]] = {}  # A node's conversation, and its row if it has one.

    def add(self) -> None:
        parents = {node.get("parent") for node in self.nodes}
        paths = [self._path_to(index) for index in range(len(self.nodes)) if index not in parents]
        paths.sort(key=lambda path: max((i for i in path if self.nodes[i].get("sampled")), default=-1), reverse=True)
        for path in paths:
            self._add_path(path)

    def _path_to(self, leaf: int) -> list[int]:
        path = [leaf]
        while (parent := self.nodes[path[-1]].get("parent")) is not None:
            path.append(parent)
        return path[::-1]

    def _add_path(self, path: list[int]) -> None:
        trace = self.trace
        shared = [index for index in path if index in self.owners]
        own = path[len(shared) :]
        parent, parent_row = self.owners[shared[-1]] if shared else (0, None)
        messages = [native_message(self.nodes[index]["message"]) for index in own]
        if trace.messages:
            trace.branches.append(Branch(messages, parent, len(shared)))
        else:
            trace.messages = messages
        conversation = len(trace.branches)
        has_tokens = self.trained and any(any(self.nodes[index].get("mask", ())) for index in own)
        row = len(trace.token_rows) if has_tokens else None
        end = prefix = sum(len(self.nodes[index].get("token_ids", ())) for index in shared)
        for position, index in enumerate(own, len(shared)):
            node = self.nodes[index]
            self.owners[index] = conversation, row
            end += len(node.get("token_ids", ()))
            if node.get("sampled"):
                turn = self._turn(index, conversation, position)
                if row is not None and (sampled := sum(node.get("mask", ()))):
                    turn.row, turn.start, turn.end = row, end - sampled, end
                trace.turns.append(turn)
        if has_tokens:
            trace.token_rows.append(self._row(path, 0, 0) if parent_row is None else self._row(own, parent_row, prefix))

    def _turn(self, index: int, conversation: int, position: int) -> Turn:
        call = self.calls.get(index, self.nodes[index])
        usage = call.get("usage") or {}
        return Turn(
            conversation,
            position,
            call.get("finish_reason"),
            input_tokens=usage.get("prompt_tokens", 0) + (usage.get("cached_input_tokens") or 0),
            output_tokens=usage.get("completion_tokens", 0),
            trained=self.trained,
            chat=self.chat,
        )

    def _row(self, path: list[int], parent: int, shared: int) -> TokenRow:
        ids, mask, logprobs = [], [], []
        for node in (self.nodes[index] for index in path):
            bits, sampled = node.get("mask", ()), node.get("logprobs", ())
            if len(bits) != len(node.get("token_ids", ())) or sum(bits) != len(sampled):
                cause = f"the engine gave {len(sampled)} logprobs for {sum(bits)} sampled tokens"
                self.trace.fail(TraceError(Phase.MODEL, cause, code="model_tokens"))
                return TokenRow(b"", b"", b"", parent, shared)
            values = iter(sampled)
            ids += node.get("token_ids", ())
            mask += bits
            logprobs += [next(values) if bit else 0.0 for bit in bits]
        return TokenRow(pack_ids(ids), bytes(mask), pack_logprobs(logprobs), parent, shared, chat=self.chat)


def _score(trace: Trace, policy: list[Record]) -> None:
    for stock in policy:
        # From 0.3 on, `errors` also lists attempts that a retry made good.
        if not stock.get("ok", not stock["errors"]):
            return trace.fail(_error(stock["errors"]))
        if cause := reward_fault(stock):
            return trace.fail(TraceError(Phase.SCORING, cause, code="bad_reward"))
    return None if trace.error else _average_rewards(trace, policy)


def _average_rewards(trace: Trace, policy: list[Record]) -> None:
    scores = [_rewards(stock) for stock in policy]
    names = dict.fromkeys(name for rewards in scores for name in rewards)
    means = {name: sum(rewards[name][0] for rewards in scores if name in rewards) / len(scores) for name in names}
    trace.rewards, trace.reward = means, statistics.fmean(map(_total, policy))


def reward_fault(stock: Record) -> str | None:
    """verifiers lets a NaN through, and one makes every advantage of its group NaN."""
    for name, (score, weight) in _rewards(stock).items():
        if not math.isfinite(score * weight):
            return f"reward `{name}` is {score}; it must be finite"
    return None


def scoring_error(cause: str) -> Record:
    return {"type": "TaskError", "message": f"in scoring: {cause}", "traceback": None}


def _rewards(stock: Record) -> dict[str, tuple[float, float]]:
    """Score and weight by name. 0.2 records only their product."""
    return {
        name: (reward["score"], reward["weight"]) if isinstance(reward, dict) else (reward, 1.0)
        for name, reward in stock["rewards"].items()
        if reward is not None
    }


def _total(stock: Record) -> float:
    return sum(score * weight for score, weight in _rewards(stock).values())


def is_trainable(stock: Record) -> bool:
    return stock.get("agent", {}).get("trainable", True)


def _error(errors: list[Record]) -> TraceError:
    if not errors:
        return TraceError(Phase.ROLLOUT, "the environment marked the rollout as failed, and gave no cause")
    error = errors[-1]
    phase = PHASES.get(error["type"], Phase.ROLLOUT)
    if error["type"] == "TaskError" and "scoring" in error["message"]:
        phase = Phase.SCORING
    code, retryable = _model_fault(error) if phase is Phase.MODEL else ("exception", phase is Phase.SANDBOX)
    cause, stack = redacted(f"{error['type']}: {error['message']}"), error.get("traceback")
    return TraceError(phase, cause, retryable, code, stack and redacted(stack))


def _model_fault(error: Record) -> tuple[str, bool]:
    """The code, and whether a retry could help. 0.2 and classic errors have the HTTP status only in their text."""
    found = re.search(r"(?:upstream|Error code:) (\d{3})\b", error["message"])
    if not found and re.search("connection attempts failed|Connection error|ConnectError", error["message"]):
        return "model_unreachable", True
    status = int(found[1]) if found else error.get("status_code") or 500
    if status >= 500 or status in (408, 429):
        return "model_unavailable", True
    return MODEL_CODES.get(status, "model_rejected"), False


def _add_timings(trace: Trace, stock: Record) -> None:
    def seconds(name: str) -> float:
        span = timing.get(name) or {}
        return max(0.0, span.get("end", 0.0) - span.get("start", 0.0))

    timing = stock.get("timing") or {}
    trace.timings.model += timing["agent"]["model"]["duration"] if "agent" in timing else seconds("generation")
    trace.timings.sandbox += seconds("boot")
    trace.timings.scoring += seconds("scoring")


def native_message(message: Record) -> Message:
    native = {"role": message["role"], "content": message.get("content")}
    native |= {key: message[key] for key in ("reasoning_content", "tool_call_id", "name") if message.get(key)}
    if calls := message.get("tool_calls"):
        native["tool_calls"] = [
            {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
            for call in calls
        ]
    return native
