import hashlib
import json

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolloutd.protocol.tokens import TokenRow, pack_ids, pack_logprobs
from rolloutd.protocol.trace import Branch, Trace, TraceError, Turn
from rolloutd.server.verifiers.to_native import episode_of, from_episode
from rolloutd.server.verifiers.to_stock import episode_bodies, task_02, trace_02
from rolloutd.server.verifiers.wire import V03, V04, pack, task_hash
from tests.endpoint import tool_call
from tests.server.verifiers.dealer import recorded

TASK = {"type": "Task", "data": {}}


def assemble(deltas, reply):
    traces = {}
    for delta in deltas:
        trace = traces.setdefault(delta["trace"], {"nodes": [], "calls": [], "errors": []} | delta.get("open", {}))
        for name in ("nodes", "calls", "errors"):
            trace[name] += delta.get(name, [])
        trace |= delta.get("set", {})
    assert [(len(t["nodes"]), len(t["calls"])) for t in traces.values()] == [
        (count["nodes"], count["calls"]) for count in reply["traces"]
    ]
    return reply["head"] | {"traces": list(traces.values())}


def episodes(trace, weights=None):
    """The trace in each dialect, as a client decodes it."""
    yield episode_of(msgpack.unpackb(pack(trace_02(trace, task_02(0, {}), weights or {}))))
    yield msgpack.unpackb(episode_bodies(V03, trace, TASK, weights or {}, "m")[1])["episode"]
    [delta], reply = episode_bodies(V04, trace, TASK, weights or {}, "m")
    delta, reply = msgpack.unpackb(delta), msgpack.unpackb(reply)
    yield assemble([delta], reply)


@st.composite
def traces(draw):
    """Several conversations, each with its own sequence, which may open with part of the one before."""
    trace, ids = Trace(id="t", reward=1.0, rewards={"r": 1.0}), iter(range(10**6))
    length = 0
    for index in range(draw(st.integers(1, 3))):
        shared = length = draw(st.integers(0, length))
        messages, own, mask = [], [], []
        for _ in range(draw(st.integers(1, 3))):
            messages += [{"role": "user", "content": str(next(ids))} for _ in range(draw(st.integers(1, 2)))]
            context, sampled = draw(st.integers(0, 3)), draw(st.integers(1, 3))
            own += [next(ids) for _ in range(context + sampled)]
            mask += [0] * context + [1] * sampled
            start, length = length + context, length + context + sampled
            trace.turns.append(Turn(index, len(messages), "stop", start, sampled, True, index, start, length))
            messages.append({"role": "assistant", "content": str(next(ids))})
        logprobs = pack_logprobs([-token / 4 * bit for token, bit in zip(own, mask, strict=True)])
        trace.token_rows.append(TokenRow(pack_ids(own), bytes(mask), logprobs, max(index - 1, 0), shared))
        if index:
            trace.branches.append(Branch(messages))
        else:
            trace.messages = messages
    trace.turns.sort(key=lambda turn: turn.conversation == 0)
    return trace


def rows(trace):
    return sorted((row.token_ids, row.mask, row.logprobs) for row in trace.sequences())


@settings(derandomize=True, max_examples=60, deadline=None)
@given(traces())
def test_every_dialect_keeps_each_training_row(trace):
    for episode in episodes(trace):
        back = from_episode(episode)
        assert rows(back) == rows(trace)
        assert back.messages == trace.messages
        assert sorted(map(json.dumps, back.conversations())) == sorted(map(json.dumps, trace.conversations()))


def test_nodes_that_paths_share_are_trained_once():
    def node(parent, role, ids, sampled):
        mask = [False] * (len(ids) - sampled) + [True] * sampled
        tokens = {"token_ids": ids, "mask": mask, "logprobs": [-0.5] * sampled}
        return {"parent": parent, "message": {"role": role, "content": str(ids)}, "sampled": bool(sampled), **tokens}

    nodes = [node(None, "user", [1], 0), node(0, "assistant", [2, 3], 1)]
    nodes += [
        node(1, "user", [4], 0),
        node(2, "assistant", [5], 1),
        node(1, "user", [6], 0),
        node(4, "assistant", [7], 1),
    ]
    trace = from_episode(episode_of({"id": "t", "nodes": nodes, "rewards": {}, "errors": []}))
    assert rows(trace) == [
        ([1, 2, 3, 4, 5], [0, 0, 0, 0, 1], [0, 0, 0, 0, -0.5]),
        ([1, 2, 3, 6, 7], [0, 0, 1, 0, 1], [0, 0, -0.5, 0, -0.5]),
    ]
    assert trace.completion == "[7]"
    assert [message["content"] for message in trace.conversations()[1]] == ["[1]", "[2, 3]", "[4]", "[5]"]
    assert [(turn.row, turn.start, turn.end) for turn in trace.turns] == [(1, 4, 5), (0, 2, 3), (0, 4, 5)]


def recorded_episode(release, name):
    _, *answers = [frames[-1] for frames in recorded(release, name)]
    return episode_of(answers[0]["trace"]) if release == "0.2.0" else assemble(answers[:-1], answers[-1])


@pytest.mark.parametrize(("release", "name"), [("0.2.0", "run_rollout"), ("0.4.0", "run")])
def test_recorded_traces_become_native_ones(release, name):
    trace = from_episode(recorded_episode(release, name))
    assert (trace.reward, trace.rewards, trace.completion) == (1.0, {"repeated": 1.0}, "amber")
    assert (trace.usage.input_tokens, trace.usage.output_tokens, trace.stop_condition) == (32, 6, "completed")
    [row] = trace.sequences()
    assert (row.mask, row.logprobs) == ([0] * 32 + [1] * 6, [0] * 32 + [-0.25] * 6)


def test_a_recorded_failure_has_no_reward():
    trace = from_episode(recorded_episode("0.2.0", "rollout_error"))
    assert (trace.reward, trace.error.phase, trace.error.retryable) == (None, "model", False)


def test_missing_logprobs_and_rewards_that_are_not_finite_fail_the_trace():
    short, infinite = recorded_episode("0.4.0", "run"), recorded_episode("0.4.0", "run")
    short["traces"][0]["nodes"][1]["logprobs"].pop()
    infinite["traces"][0]["rewards"]["repeated"]["score"] = float("nan")
    assert [(t.reward, t.error.code) for t in map(from_episode, (short, infinite))] == [
        (None, "model_tokens"),
        (None, "bad_reward"),
    ]


def test_task_hash_is_the_stock_servers():
    request, *_, reply = [frames[-1] for frames in recorded("0.4.0", "run")]
    assert task_hash(request["task_data"]) == reply["head"]["task"]["hash"]
    assert task_hash({"name": None, "info": {"a": None}}) == hashlib.sha256(b'{"info": {"a": null}}').hexdigest()


def test_weighted_rewards_add_up_and_a_failure_has_none():
    trace = Trace(rewards={"a": 1.0, "b": 0.5}, reward=2.0)
    for weights in ({"b": 2.0}, {}):  # Without the right weights, the total still holds.
        assert [from_episode(episode).reward for episode in episodes(trace, weights)] == [2.0] * 3
    trace.fail(TraceError("scoring", "b raised"))
    for episode in episodes(trace):
        assert (episode["ok"], episode["traces"][0]["rewards"]) == (False, {})
        assert episode["traces"][0]["errors"][0]["message"] == "b raised"


def test_tool_calls_survive_and_what_a_client_cannot_decode_is_replaced():
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a\ud83d\0", "cache_control": {}}]},
        tool_call("add", a=1),
        {"role": "tool", "tool_call_id": "call_1", "content": "1"},
    ]
    turns = [Turn(1, 0, trained=False, output_tokens=9), Turn(0, 1, "tool_calls")]
    judge = Branch([{"role": "assistant", "content": "fine"}])
    trace = Trace(messages=messages, turns=turns, branches=[judge], reward=0.0, info={"big": {1: 2**70}})
    for episode in episodes(trace):
        back = from_episode(episode)
        assert back.messages == [{"role": "system", "content": [{"type": "text", "text": "a\ufffd\0"}]}, *messages[1:]]
        assert (back.branches, back.info) == ([], {"big": {"1": str(2**70)}})


@pytest.mark.parametrize("stop", ["max_turns_reached", "context_overflow", "max_output_tokens"])
def test_a_cut_rollout_stays_truncated(stop):
    assert all(from_episode(episode).truncated for episode in episodes(Trace(reward=0.0, stop_condition=stop)))
