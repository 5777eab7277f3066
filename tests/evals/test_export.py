import json

import msgspec
import pytest

from rolloutd.clients import load_traces, save_traces
from rolloutd.evals.export import write_examples
from rolloutd.protocol import SetupError
from rolloutd.protocol.trace import Trace, TraceError
from tests.endpoint import tool_call
from tests.evals.runs import lines_of
from tests.evals.test_page import chat
from tests.evals.test_recording_page import FIXTURE
from tests.evals.test_resuming import FIXTURE as EVAL


def exported(project, source, *flags):
    project.run("export", source, "-o", "out.jsonl", *flags)
    return [json.loads(line) for line in lines_of(project.path / "out.jsonl")]


def test_saved_traces_load_as_they_were(tmp_path):
    traces, path = load_traces(FIXTURE), tmp_path / "new" / "step.jsonl"
    traces[0].completion, traces[0].info = "\ud800\0\n", {"big": 2**70}
    save_traces([traces[:2], *traces[2:]], path)
    assert load_traces(path) == traces and traces[0].sequences()

    with pytest.raises(ValueError, match="cannot be encoded"):
        save_traces([traces[0], Trace(info={"odd": object()})], path)
    assert load_traces(path) == traces

    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b'{"torn')
    save_traces(traces[1], path, append=True, tokens=False)
    with pytest.warns(UserWarning, match="skipped 1 damaged"):
        *before, last = load_traces(path)
    assert before == traces and (last.messages, last.sequences()) == (traces[1].messages, [])

    path.write_text('{"prompt": "a task file"}\n')
    with pytest.raises(SetupError, match="holds no traces"):
        load_traces(path)


def test_filters_and_refusals(project):
    base = Trace(env="a", reward=1.0, policy_version=1, messages=chat("Hello", "Hi"))
    changes = {
        "plain": {},
        "low": {"reward": -1.0},
        "other": {"env": "b"},
        "later": {"policy_version": 5, "reward": 0.7 + 0.2 + 0.1},
        "cut": {"truncated": True, "policy_version": None},
        "failed": {"reward": None, "error": TraceError("model", "down")},
    }
    save_traces([msgspec.structs.replace(base, id=id, **c) for id, c in changes.items()], project.path / "in.jsonl")
    for flags, expected in {
        "": "plain low other later cut",
        "--min-reward 1 --env a": "plain later cut",
        "--max-reward -1": "low",
        "--min-version 2": "later",
        "--max-version 1 --env a --env b": "plain low other",
        "--skip-truncated": "plain low other later",
    }.items():
        assert [line["id"] for line in exported(project, "in.jsonl", *flags.split())] == expected.split()
    for flags, words in {
        "-o out.jsonl --min-reward 2": "rewards from -1 to 1 and versions from 1 to 5",
        "-o out.jsonl --env a --env c": "no rollout is from 'c'",
        "-o in.jsonl": "holds traces",
        "-o out.parquet": "must end in .jsonl",
    }.items():
        assert words in project.run("export", "in.jsonl", *flags.split(), status=2)
    assert len(lines_of(project.path / "out.jsonl")) == 4


def test_each_player_is_a_conversation_and_an_eval_exports_too(project):
    [first, second] = exported(project, FIXTURE, "--min-version", "2", "--max-version", "2", "--min-reward", "1")
    assert all(line["messages"][0]["content"].startswith("You are white.") for line in (first, second))
    scored = [trace.messages for trace in load_traces(EVAL) if trace.error is None]
    assert [line["messages"] for line in exported(project, EVAL)] == scored != []


@pytest.mark.parametrize("late", ["tools", "image"])
def test_datasets_loads_a_file_whose_first_ten_megabytes_are_plain(project, late):
    import datasets

    def calling(name, **arguments):
        schema = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
        messages = [
            *chat("Go", "")[:1],
            tool_call(name, **arguments),
            {"role": "tool", "content": "42"},
            *chat("", "42"),
        ]
        return Trace(
            reward=1.0,
            messages=messages,
            tools=[{"type": "function", "function": {"name": name, "parameters": schema}}],
        )

    picture = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    last = {
        "tools": [calling("add", a=1, b="2"), calling("run", command=["ls"]), calling("add", a=2**70, b="2")],
        "image": [Trace(reward=0.5, messages=chat(picture, "42"))],
    }[late]
    plain = [Trace(reward=1.0, messages=chat("x" * 990_000, "42\ud800"))] * 11 + [
        Trace(reward=0, messages=chat("", "42"))
    ]
    save_traces(plain + last, project.path / "in.jsonl")
    lines = exported(project, "in.jsonl")
    rows = datasets.Dataset.from_json(str(project.path / "out.jsonl"), cache_dir=str(project.path / "cache")).to_list()
    assert len(rows) == 12 + len(last)
    assert [(row["messages"], row.get("tools")) for row in rows] == [(x["messages"], x.get("tools")) for x in lines]
    if late == "tools":
        assert rows[1]["messages"][1]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1, "b": "2"}}


def test_a_line_that_pyarrow_cannot_parse_is_kept_and_reported(tmp_path):
    examples = [{"messages": chat("x" * size, "42")} for size in (990_000, 1_000_000)]
    with pytest.warns(UserWarning, match="1 of the lines have over 1,000,000 bytes.*pyarrow<27"):
        write_examples(examples, tmp_path / "out.jsonl")
    assert [json.loads(line) for line in lines_of(tmp_path / "out.jsonl")] == examples
