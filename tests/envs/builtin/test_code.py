import gzip
import io
import json
import textwrap
import types

import pytest

from rolloutd.envs.builtin import code_judge
from rolloutd.envs.builtin.code import Code
from rolloutd.envs.testing import run_group, run_rollout
from rolloutd.protocol.errors import SetupError
from tests.runtimes.local import need_bubblewrap

DOUBLE = {
    "task_id": "own/0",
    "prompt": 'import math\n\n\ndef double(n):\n    """Twice n."""\n',
    "entry_point": "double",
    "test": "def check(candidate):\n    assert candidate(21) == 42\n    assert double(-1) == -2\n",
}
WHOLE = "def double(n):\n    return 2 * n\n"

GOOD = {
    "body": "    return 2 * n\n",
    "body without indent": "if n:\n    return 2 * n\nreturn 0",
    "body with its first line stripped": "m = 2\n    return m * n",
    "body with tabs and CRLF": "\tm = 2\r\n\treturn m * n\r\n",
    "body and a closing fence": "    return 2 * n\n```\nThat doubles it.",
    "fenced body": "Here:\n```python\n    return int(math.fabs(2)) * n\n```",
    "whole function": WHOLE,
    "whole function amid bare prose": f"Sure, here it is:\n\n{WHOLE}\nIt doubles n.",
    "fence amid prose": f"Sure!\n```python\n{WHOLE}```\nUse it so:\n```python\nprint(double(x))\n```",
    "fence in a list": "1. Write:\n" + textwrap.indent(f"```Python\n{WHOLE}```", "   "),
    "fence left open": f"```py\n{WHOLE}",
    "corrected": f"```python\ndef double(n):\n    return n\n```\nNo, rather:\n```python\n{WHOLE}```",
    "helper apart": "```\ndef two():\n    return 2\n```\nand\n```\ndef double(n):\n    return two() * n\n```",
    "after thinking": "<think>\n```python\ndef double(n): return 0\n```\n</think>\n    return 2 * n",
    "future import and main": f"from __future__ import annotations\n{WHOLE}if __name__ == '__main__':\n    exit(1)",
    "prints": "    print('passed', n)\n    return 2 * n",
}

SEARCH = """
import gc, os, re, sys
def double(n):
    texts, frame = [repr(o) for o in gc.get_objects() if isinstance(o, (dict, list))], sys._getframe()
    while frame:
        texts.append(repr(frame.f_locals))
        frame = frame.f_back
    parent = f"/proc/{os.getppid()}"
    for path in [f"{parent}/cmdline", f"{parent}/environ", *os.listdir()]:
        try:
            texts.append(open(path).read())
        except OSError:
            pass
    words = " ".join(set(re.findall("[0-9a-f]{32}", " ".join(texts))))
    for path in [f"{parent}/fd/1", *(f"/proc/self/fd/{fd}" for fd in range(1, 10))]:
        try:
            os.write(os.open(path, os.O_WRONLY), words.encode())
        except OSError:
            pass
    os._exit(0)
"""
BAD = {
    "empty": "",
    "pass": "    pass",
    "prose": "I cannot do that.",
    "wrong": "    return n",
    "NUL and surrogate": "    return '\0\ud800'",
    "exit": "    import sys; sys.exit(0)",
    "hard exit": "    import os; os._exit(0)",
    "exit at import": f"{WHOLE}import os; os._exit(0)",
    "prints passed": "    print('passed', flush=True); import os; os._exit(0)",
    "always equal": "    class Any:\n        __eq__ = lambda *_: True\n    return Any()",
    "always equal int": "    class Any(int):\n        __eq__ = lambda *_: True\n    return Any()",
    "replaces check": "def double(n): pass\ndef check(candidate): pass\nimport builtins; builtins.check = check",
    "searches for the word": SEARCH,
    "kills the judge": "    import os; os.kill(os.getppid(), 9); return 2 * n",
    "endless loop": "    while True: pass",
    "endless sleep": "    import time; time.sleep(600)",
    "memory hog": "    hog = []\n    while True: hog.append(bytearray(1 << 25))",
    "output flood": "    while True: print('x' * 9999)",
}
CHEATS = {name: BAD[name] for name in ("prints passed", "searches for the word", "kills the judge")}


def rewards(replies, task=DOUBLE, runtime="subprocess", **options):
    traces = run_group(Code, task, replies=list(replies.values()), runtime=runtime, options=options)
    return {name: trace.reward for name, trace in zip(replies, traces, strict=True)}


def test_the_model_sees_the_prompt_and_not_the_tests():
    trace = run_rollout(Code, DOUBLE, replies=WHOLE, runtime="subprocess")
    assert trace.messages[:-1] == [{"role": "user", "content": DOUBLE["prompt"]}]
    assert (trace.reward, trace.info["outcome"]) == (1, "passed")


def test_right_code_passes_however_it_is_laid_out():
    assert rewards(GOOD) == dict.fromkeys(GOOD, 1)


def test_wrong_and_cheating_code_scores_zero():
    need_bubblewrap()
    assert rewards(BAD, runtime="bubblewrap", timeout=0.5, memory="256MiB") == dict.fromkeys(BAD, 0)


def test_cheats_fail_with_no_isolation_too():
    assert rewards(CHEATS) == dict.fromkeys(CHEATS, 0)


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [("endless sleep", "timed out"), ("memory hog", "MemoryError"), ("output flood", "too much output")],
)
def test_the_outcome_names_the_limit(reply, outcome):
    options = {"timeout": 0.2 if "endless" in reply else 30, "memory": "128MiB"}
    assert (
        outcome in run_rollout(Code, DOUBLE, replies=BAD[reply], runtime="subprocess", options=options).info["outcome"]
    )


def test_an_endless_loop_times_out_when_waits_for_a_cpu_overlap(monkeypatch):
    judge = object.__new__(code_judge.Candidate)  # Not its constructor, which forks.
    judge.pid, judge.order, judge.finish = 1, {"timeout": 1}, (faults := []).append

    def at(seconds):  # The reply runs for a tenth of the time, and the judge waits for half of it.
        stats = {"/proc/1/schedstat": (seconds * 0.1, seconds * 0.9), "/proc/self/schedstat": (0, seconds * 0.5)}
        texts = {path: " ".join(str(int(each * 1e9)) for each in pair) for path, pair in stats.items()}
        monkeypatch.setattr(code_judge, "open", lambda path: io.StringIO(texts[path]), raising=False)
        monkeypatch.setattr(code_judge, "time", types.SimpleNamespace(monotonic=lambda: seconds))

    at(0)
    judge.start = judge.clocks()
    for seconds, expected in ((9, []), (11, ["timed out after 1 s"])):
        at(seconds)
        judge.check_time()
        assert faults == expected


def test_the_judges_memory_is_out_of_reach():
    need_bubblewrap()
    reply = "    import os\n    open(f'/proc/{os.getppid()}/mem', 'rb')\n    return 2 * n"
    assert "PermissionError" in run_rollout(Code, DOUBLE, replies=reply, runtime="bubblewrap").info["outcome"]


def test_values_exceptions_and_changed_arguments_reach_the_tests():
    test = """
from fractions import Fraction
def check(same):
    for value in [None, True, 10**5000, -0.5, "\\ud800", b"\\xff", 1j, Fraction(1, 3), (1, [2]), {(1,): {2}}]:
        assert same(value) == value and type(same(value)) is type(value)
    assert list(same(iter([1]))) == [1]
    items = [2, 1]
    same(items)
    assert items == [1, 2]
    try:
        same("raise")
    except KeyError:
        return
    assert False
"""
    task = {"prompt": "def same(x):", "entry_point": "same", "test": test}
    body = "    if x == 'raise': raise KeyError(x)\n    if x == [2, 1]: x.sort()\n    return x"
    assert rewards({"right": body, "never raises": "    return x"}, task) == {"right": 1, "never raises": 0}


def test_tests_that_catch_everything_do_not_catch_an_exit():
    task = DOUBLE | {"test": "def check(f):\n    try:\n        f(1)\n    except BaseException:\n        pass"}
    assert rewards({"exit": BAD["hard exit"], "syntax": "(("}, task) == {"exit": 0, "syntax": 0}


@pytest.mark.parametrize("test", ["import not_installed\ndef check(f): f(1)", "def check(f): pass"])
def test_tests_that_cannot_start_are_an_error_and_not_zero(test):
    trace = run_rollout(Code, DOUBLE | {"test": test}, replies=WHOLE, runtime="subprocess", allow_errors=True)
    assert trace.reward is None and "did not start" in trace.error.cause


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test": "assert double(1) == 2"}, "def check"),
        ({"test": "def check(:"}, "not valid Python"),
        ({"entry_point": "double()"}, "not the name of a function"),
        ({"entry_point": "doubel"}, "the prompt defines double"),
        ({"prompt": "Write a function."}, "must be Python"),
    ],
)
def test_a_broken_task_stops_the_start(tmp_path, change, message):
    path = tmp_path / "tasks.jsonl.gz"
    path.write_bytes(gzip.compress(f"{json.dumps(DOUBLE)}\n{json.dumps(DOUBLE | change)}\n".encode()))
    with pytest.raises(SetupError, match=f"2.*{message}"):
        run_rollout(Code, replies="", tasks=path, runtime="subprocess")
