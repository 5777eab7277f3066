import gzip
import json
import subprocess
import sys

import pytest
from pydantic import model_validator
from structlog.testing import CapturingLogger

from rolloutd.envs import Task
from rolloutd.envs.builtin.math import Math
from rolloutd.envs.tasks import files as taskfiles
from rolloutd.envs.tasks.files import read_tasks
from rolloutd.envs.tasks.maker import TaskMaker
from rolloutd.protocol import SetupError
from tests.envs.harness import load


class Sum(Task):
    answer: str


ROWS = [{"question": 'José said "hi", twice', "answer": "5"}, {"question": "Two\nlines", "answer": "1200"}]
CLEAN = [Sum(prompt=row["question"], answer=row["answer"]) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"José said ""hi"", twice",5\n"Two\nlines",1200\n'


def separated_by(delimiter):
    return CSV.replace('",', '"' + delimiter).replace(f'hi""{delimiter}', 'hi"",').replace("n,a", f"n{delimiter}a")


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, data=None, kind=Sum, **columns):
        if data is not None:
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_tasks(name, TaskMaker(kind, columns))

    return read


FORMS = {
    "t.jsonl": JSONL,
    "t.json": json.dumps(ROWS, indent=2),
    "t.csv": CSV,
    "t.tsv": separated_by("\t"),
    "lines.json": JSONL,
    "no-suffix": JSONL,
    "fenced.jsonl": f"```json\n{JSONL}```\n",
    "gaps.jsonl": "\n// a note\n" + JSONL.replace("}\n", "},\n\n"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({key: {str(i): row[key] for i, row in enumerate(ROWS)} for key in ROWS[0]}),
    "conversations.json": json.dumps({"conversations": ROWS}),
    "lists.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "numbers.jsonl": JSONL.replace('"5"', "5").replace("question", "Problem"),
    "gsm8k.jsonl": JSONL.replace('"1200"', '"600 * 2 = 1200\\n#### 1,200"'),
    "semicolons.csv": "sep=;\n" + separated_by(";"),
    "titled.csv": "My questions\n,\n" + CSV.replace("question,answer", " Question , ANSWER ") + ",\nTotal,1205\n",
    "joined.csv": CSV + "question,answer\n",
    "grouped.csv": CSV.replace("1200", '"1,200"').replace(",5", ",５"),
    "exponent.csv": CSV.replace("1200", "1.20E+03"),
}
SAVED = {
    "utf-8": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows": lambda text: text.encode("cp1252", "ignore") if "５" not in text else text.encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them(read, name):
    for how, save in SAVED.items():
        assert read(name, save(FORMS[name])) == CLEAN, how


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("prompt;answer\na;3,5\nb;1.200\nc;1.234,5\n", ["3.5", "1200", "1234.5"]),
        ("prompt;answer\na;3,5\nb;1.200\nc;x+1\n", ["3,5", "1.200", "x+1"]),
        ("prompt;answer\na;3,5\nb;2.5\n", ["3,5", "2.5"]),
        ("prompt,answer\nb,−3\nc,3-\nd,1\xa0200\ne,007\nf,(4)\n", ["-3", "-3", "1200", "007", "-4"]),
        ('prompt,answer\na,"100,200"\nb,3-\nc,(3)\nd,−3\ne,1E+03\nf,x\n', ["100,200", "3-", "(3)", "−3", "1E+03", "x"]),
        ('prompt,answer\na,"100,200"\nb,"3,5"\n', ["100,200", "3,5"]),
        ("prompt,answer\na,(1)\nb,(2)\n", ["(1)", "(2)"]),
        ("prompt,answer\na,4.5e+33\nb,1.6E-19\nc,1.50\nd,+2\n", ["4.5e+33", "1.6E-19", "1.50", "+2"]),
        ('prompt,answer\na,"1,23,456"\nb,#N/A\nc,1.23457E+15\n', ["123456", "#N/A", "1.23457E+15"]),
        ('prompt,answer\na,"    return x "\nb,  padded \nc,NA\n', ["    return x ", "padded", "NA"]),
        ('prompt\tanswer\n"Hi" she said\t"yes\nb\tno\n', ['"yes', "no"]),
    ],
)
def test_answers_in_spreadsheets(read, text, expected):
    assert [task.answer for task in read("t.csv", text)] == expected


@pytest.mark.parametrize(
    ("prompt", "example"),
    [("Où".encode("cp1252"), "ù,1"), ("Сколько".encode("cp1251"), "Ñêîëüêî,1"), (b"O\xc3\xb9 \xff", "Ã¹ ÿ,1")],
)
def test_a_file_that_is_not_unicode_warns_and_shows_how_it_was_read(read, monkeypatch, prompt, example):
    monkeypatch.setattr(taskfiles, "log", log := CapturingLogger())
    read("t.csv", b"prompt,answer\n%b,1\n" % prompt)
    (warning,) = log.calls
    assert "Windows-1252" in warning.args[0] and warning.kwargs["example"] == example


def test_a_line_separator_does_not_end_a_line(read):
    assert read("t.jsonl", '{"prompt": "a\u2028b\\ud800", "answer": "1"}')[0].prompt == "a\u2028b\ud800"


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("t.jsonl", JSONL + '{"question": "cut\n' + JSONL, r"^t.jsonl:3: not valid JSON[^\n]*$"),
        ("t.jsonl", JSONL + '\n{"question": "q"}\n7', r"t.jsonl:4: no 'answer'.*\nt.jsonl:5: a task is"),
        ("t.jsonl", '{"question": "q", "answer": NaN}', r"t.jsonl:1: answer is empty"),
        ("t.jsonl", '{"text": "q", "answer": 1}\n' * 2, r"t.jsonl:1: no 'prompt' or .*'text'.*--column prompt=COLUMN"),
        ("t.jsonl", JSONL + "x\n" * 50, r"t.jsonl:12: .*\nand more"),
        ("t.jsonl", '{"a":' * 100_000, r"t.jsonl:1: not valid JSON"),
        ("t.json", '[\n{"prompt": "a", "answer": 1},\n\n{"prompt": " ", "answer": 1}]', r"t.json:4: prompt is empty"),
        ("t.json", json.dumps(ROWS)[:-1], r"no closing"),
        ("t.json", json.dumps({"train": ROWS, "test": ROWS}), r"several lists of tasks \(train, test\)"),
        ("t.csv", CSV + "a, b,1\n", r"t.csv:5: 3 cells, but the header has 2"),
        ("t.csv", CSV + '"open,1\nb,2\n', r"t.csv:5: a quote is not closed"),
        ("t.csv", CSV + "a\n", r"t.csv:5: answer is empty"),
        (
            "t.jsonl",
            '{"prompt": [{"from": "narrator", "value": "x"}], "answer": 1}',
            r"t.jsonl:1: .*'narrator'.*no role",
        ),
        ("t.jsonl", '{"prompt": [{"speaker": "me"}], "answer": 1}', r"t.jsonl:1: prompt: message 1 needs `role`"),
        ("t.csv", "prompt,answer,Answer\na,1,2\n", r"t.csv:1: two columns"),
        ("t.csv", "prompt,answer\n", r"holds no tasks"),
        ("t.csv", "", r"holds no tasks"),
        ("t.csv", "prompt,answer\nいくつですか。,1\n".encode("shift_jis"), r"t.csv: it is not UTF-8"),
        ("t.csv", bytes(range(1, 256)), r"t.csv: it is not UTF-8"),
        ("t.csv.gz", gzip.compress(CSV.encode())[:-9], r"unfinished gzip"),
        ("t.xlsx", b"PK\x03\x04", r"workbook"),
        ("t.parquet", b"PAR1 cut short", r"cannot read t.parquet"),
        ("missing.csv", None, r"no task file missing.csv"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_reported_by_line(read, name, data, words):
    with pytest.raises(SetupError, match=words):
        read(name, data)


def test_a_file_that_inflates_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(taskfiles, "MAX_BYTES", 2**20)
    with pytest.raises(SetupError, match="more than 1 MiB"):
        read("t.jsonl.gz", gzip.compress(b" " * 2**22))


class Rich(Task):
    test_cases: list[int]
    level: int = 1
    note: str | None = "none given"


def test_any_task_type_is_read_from_cells(read):
    text = 'id,Text,Test Cases,level,note\n7,a,"[1, 2]",,\n8,b,"(3,)",2,hi\n'
    assert read("t.csv", text, Rich, prompt="Text") == [
        Rich(prompt="a", test_cases=[1, 2]),
        Rich(prompt="b", test_cases=[3], level=2, note="hi"),
    ]
    with pytest.raises(SetupError, match=r"t.csv:2: level: Input should be a valid integer.*'hard'"):
        read("t.csv", "prompt,test_cases,level\na,[],hard\n", Rich)
    with pytest.raises(SetupError, match="Did you mean level"):
        read("t.csv", text, Rich, levl="id")


def test_a_validator_sees_every_column(read):
    class Built(Task):
        @model_validator(mode="before")
        @classmethod
        def build(cls, row):
            return {**row, "prompt": f"{row['a']} + {row['b']}"}

    assert [task.prompt for task in read("t.csv", "a,b\n1,2\n", Built)] == ["1 + 2"]
    with pytest.raises(SetupError, match=r"t.jsonl:1: a validator of Built raised KeyError: 'b'"):
        read("t.jsonl", '{"a": 1}', Built)


@pytest.mark.rig
def test_parquet_with_nested_columns_starts_no_thread(read, tmp_path):
    import pyarrow.parquet

    rows = [{"q": row["question"], "reward_model": {"ground_truth": row["answer"]}} for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    assert read("t.parquet", prompt="q", answer="reward_model.ground_truth") == CLEAN
    program = (
        "import os; from rolloutd.envs.tasks.files import *;"
        "print(len(read_tasks('t.parquet', TaskMaker(Task, {'prompt': 'q'}))), len(os.listdir('/proc/self/task')))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2 1\n"


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))


@pytest.mark.rig
def test_a_saved_dataset_needs_its_split_named(read, offline):
    import datasets

    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert read("hf:saved::test") == CLEAN[:1]
    with pytest.raises(SetupError, match="hf:saved::train or hf:saved::test"):
        read("saved")


@pytest.mark.rig
def test_a_dataset_repository(read, offline, tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/train.jsonl").write_text(JSONL.replace("question", "text"))
    (tmp_path / "repo/test.jsonl").write_text('{"text": "other", "answer": "1"}')
    assert read("hf:repo::train", prompt="text") == CLEAN


def test_the_messages_of_a_files_only_task_are_not_taken_for_tasks(tmp_path):
    (path := tmp_path / "one.jsonl").write_text('{"prompt": [{"role": "user", "content": "?"}], "gold": "5"}')
    with pytest.raises(SetupError, match=r"one\.jsonl:1: no 'answer'"):
        load(Math, tasks=str(path))
