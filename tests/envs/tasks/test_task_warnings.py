"""Rows that are read, but changed or doubtful."""

import csv
import io
import json

import pytest
from structlog.testing import CapturingLogger

from rolloutd.envs import Task
from rolloutd.envs.tasks import review, tables
from tests.envs.tasks.test_task_files import Rich, read  # noqa: F401

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What's \\frac{4}{2}?\nSay."}]
SOLUTION = {"role": "assistant", "content": "2"}
SHAREGPT = [{"from": "system", "value": ASKED[0]["content"]}, {"from": "human", "value": ASKED[1]["content"]}]


@pytest.fixture
def load(read, monkeypatch):  # noqa: F811
    def load(*args, **columns):
        log = CapturingLogger()
        for module in (review, tables):
            monkeypatch.setattr(module, "log", log)
        return read(*args, **columns), [call.args[0] for call in log.calls]

    return load


def table(*rows):
    csv.writer(text := io.StringIO()).writerows([("prompt", "answer"), *rows])
    return text.getvalue()


def test_undone_formatting_is_reported(load):
    _, (warning,) = load("t.csv", table(("a", "5"), ("b", "1,200")))
    assert "t.csv:3: '1,200' became 1200" in warning
    (task,), (warning,) = load("t.csv", 'prompt,test_cases,level\n"1,200",[],"1,200"\n', Rich)
    assert (task.prompt, task.level) == ("1,200", 1200) and "'level'" in warning


def test_one_text_that_keeps_a_long_column_formatted_is_named(load):
    tasks, (warning,) = load("t.csv", table(*[("a", "1,200")] * 20, ("b", "n/a")))
    assert tasks[0].answer == "1,200" and warning.startswith("t.csv:22: 'n/a' is text")


@pytest.mark.parametrize(
    "cell",
    [
        *("#DIV/0!", "#N/A", "#NAME?", "#REF!", "#VALUE!", "#NUM!", "#¡VALOR!", "#NV", "Err:502", "########"),
        *("02-Jan", "2-Jan-24", "Jan-02", "02. Mrz", "1月2日", "1/2/2024", "2024-01-02 00:00:00", "3:04:00 AM"),
        *("1.23457E+15", "1E+20", "1234567890123450000", "=SUM(A1:A3)", "=B2*2", "cafÃ©", "a\ufffdb", "x" * 32_767),
    ],
    ids=lambda cell: cell[:20],
)
def test_a_damaged_cell_stays_and_is_reported_with_its_line(load, cell):
    tasks, (warning,) = load("t.csv", table(("a", "1"), ("two\nlines", "2"), ("b", cell)))
    assert tasks[2].answer == cell and warning.startswith("t.csv:5: answer")
    _, (warning,) = load("t.jsonl", "\n".join(json.dumps({"prompt": p, "answer": 1}) for p in ("a", "b", cell)))
    assert warning.startswith("t.jsonl:3: prompt")


def test_sound_cells_get_no_warning(load):
    cells = [
        "1/2",
        "1-2",
        "#1",
        "#FF0000",
        "May",
        "3:45",
        "1e+15",
        "1" + "0" * 20,
        "=5",
        "São Paulo",
        "x=A1",
        "100,200",
    ]
    assert load("t.csv", table(*(("a", cell) for cell in cells)))[1] == []
    assert load("t.csv", table(("a", "1/2/2024"), ("b", "2024-01-02")))[1] == []


def test_many_damaged_cells_are_counted(load):
    _, warnings = load("t.csv", table(*[("a", "#N/A")] * 25))
    assert len(warnings) == 11 and "15 more rows" in warnings[-1]


@pytest.mark.parametrize(
    "stored",
    [
        json.dumps(ASKED),
        json.dumps(ASKED, indent=2),
        repr(ASKED),
        "[" + "\n ".join(map(repr, ASKED)) + "]",  # A numpy array.
        json.dumps({"messages": ASKED}),
        repr(SHAREGPT),
        SHAREGPT,
        [json.dumps(message) for message in ASKED],
        [{**message, "role": message["role"].title(), "tool_calls": None} for message in ASKED],
    ],
)
def test_stored_messages_are_messages(load, stored):
    files = {"t.jsonl": json.dumps({"prompt": stored, "answer": "2"})}
    if isinstance(stored, str):
        files["t.csv"] = table((stored, "2"))
    for name, text in files.items():
        (task,), warnings = load(name, text)
        assert (task.prompt, warnings) == (ASKED, [])


@pytest.mark.rig
def test_messages_as_text_in_parquet_and_in_its_export_to_csv(load):
    import pandas

    pandas.DataFrame({"prompt": [json.dumps(ASKED)], "answer": ["2"]}).to_parquet("text.parquet")
    pandas.DataFrame({"prompt": [ASKED], "answer": ["2"]}).to_parquet("nested.parquet")
    pandas.read_parquet("nested.parquet").to_csv("export.csv")
    assert [load(name)[0][0].prompt for name in ("text.parquet", "nested.parquet", "export.csv")] == [ASKED] * 3


@pytest.mark.parametrize("text", ["[1, 2]", '[{"a": 1}]', '{"role": "admin"}', "{x}", "[{", '{"a": 1}'])
def test_other_brackets_stay_text(load, text):
    (task,), warnings = load("t.csv", table((text, "1")))
    assert (task.prompt, warnings) == (text, [])


def test_a_task_that_wants_text_gets_text(load):
    class Plain(Task):
        prompt: str

    assert load("t.csv", table((repr(ASKED), "1")), Plain)[0][0].prompt == repr(ASKED)


def test_messages_that_were_cut_short_are_reported(load):
    assert load("t.csv", table((repr(ASKED)[:-9], "1")))[1][0].startswith(
        "t.csv:2: prompt starts like a list of messages"
    )


def test_an_empty_message_is_reported(load):
    row = {"prompt": [{"from": "human", "value": ""}], "answer": "1"}
    assert load("t.jsonl", json.dumps(row))[1] == ["t.jsonl:1: prompt ends with an empty message."]


def test_a_solution_at_the_end_of_a_prompt(load):
    def one(column, messages, **columns):
        (task,), (warning,) = load("t.jsonl", json.dumps({column: messages, "answer": "2"}), **columns)
        assert warning.startswith("t.jsonl:1: ") and "ends with the assistant's message" in warning
        return task.prompt

    assert one("prompt", [*ASKED, SOLUTION]) == [*ASKED, SOLUTION]
    assert one("messages", [*ASKED, SOLUTION], prompt="messages") == [*ASKED, SOLUTION]
    assert one("messages", [*ASKED, SOLUTION]) == ASKED
    assert one("conversations", [*SHAREGPT, {"from": "gpt", "value": "2"}]) == ASKED
