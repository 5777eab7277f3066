"""The marks in code-replies.jsonl and in this file are model-labelled."""

import base64
import gzip
import json
import pickle
import zlib
from pathlib import Path

import pytest

from rolloutd.envs.builtin.code import Code
from rolloutd.envs.testing import run_group, run_rollout
from tests.envs.harness import load, serve
from tests.shared_data import shared

TWICE = {"prompt": 'def twice(n):\n    """Double n."""\n', "entry_point": "twice"}
CHECK = "def check(f):\n    assert f(2) == 4\n"
RIGHT, WRONG = "def twice(n):\n    return 2 * n", "def twice(n):\n    return n"


def marks(task, *replies, **options):
    """None stands for an error."""
    traces = run_group(Code, task, replies=replies, runtime="subprocess", allow_errors=True, options=options)
    print([trace.error.cause if trace.error else trace.info for trace in traces])
    return [trace.reward for trace in traces]


@pytest.mark.rig
async def test_hard_replies_get_their_marks():
    cases = [json.loads(line) for line in Path(__file__).with_name("code-replies.jsonl").read_bytes().splitlines()]
    replies = iter(cases)
    async with serve(Code, lambda _: next(replies)["reply"]) as served:
        got = {case["kind"]: (await served.one(case["task"])).reward for case in cases}
    assert got == {case["kind"]: case["want"] for case in cases}


@pytest.mark.slow
async def test_humaneval_solutions_pass_and_empty_bodies_do_not():
    path = shared("data/HumanEval.jsonl.gz")
    rows = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    replies = iter(reply for row in rows for reply in (row["canonical_solution"], "    pass"))
    async with serve(Code, lambda _: next(replies), tasks=str(path)) as served:
        got = {index: [(await served.one(index)).reward for _ in range(2)] for index in range(len(rows))}
    assert got == {index: [1, 0] for index in range(164)}


@pytest.mark.rig
def test_layouts():
    right = [
        "```python def twice(n): return 2 * n```",
        f"```python\n{RIGHT}\n```\n```python\ndef twice(n):\n    ...\n```",
        f"```python\n{RIGHT}\n```\n```python\nfrom mine import twice\nx = twice(int(input()))\n```",
        "```python\nimport math\ndef twice(n): 0\n```\nOr:\n```python\ndef twice(n): return math.fabs(2*n)\n```",
        f"<code>{RIGHT}</code>",
        f"[PYTHON]\n{RIGHT}\n[/PYTHON]",
        f"> ```python\n{RIGHT}\n```".replace("\n", "\n> "),
        f"```text\n{RIGHT}\n```",
        f"```python\n{RIGHT}\n```\nNot:\n```text\n{WRONG}\n```",
        "For\n```python\ntwice(2)\n```\nthe body is\n```python\n    return 2 * n\n```",
        f"```python\n{RIGHT}\n    ```",
        f"{RIGHT}\n\nfor example, twice(2) is 4",
        "Here is the body:\n\n    return 2 * n",
        '```python\ndef twice(n):\n    """Use:\n```\ntwice(2)\n```\n"""\n    return 2 * n\n```',
        "It's easy.\nK = 2\ndef twice(n):\n    return K * n\nDone",
        "```python\ndef twice(n):\n    fence = '```'  # or ``` and </think>\n    return 2 * n\n```",
    ]
    wrong = [
        f"```python\n{RIGHT}\n```\nNo:\n```python\ndef twice(n):\n    return (\n```",
        f"{RIGHT}\n</think>I give up.",
    ]
    assert marks(TWICE | {"test": CHECK}, *right, *wrong) == [1] * len(right) + [0] * len(wrong)


VALUES = """
import array, collections, datetime, itertools, pathlib, re, uuid
import numpy as np
def check(run):
    Point = collections.namedtuple("Point", "x y")
    for value in [
        range(1, 9, 2), datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.timezone.utc),
        datetime.timedelta(1, 2), collections.deque([1], 3), collections.OrderedDict(a=1), collections.Counter("aab"),
        collections.defaultdict(list, a=[1]), bytearray(b"a"), array.array("i", [1]), {1: 2}.keys(), Color.RED, int,
        pathlib.Path("a"), uuid.UUID(int=1),
    ]:
        copy = run("copy.copy(x) if x != {1: 2}.keys() else x", value)
        assert copy == value and type(copy) is type(value), value
    assert run("x._replace(y=3)", Point(1, 2)).y == 3
    assert (run("x.T * 2", np.array([[1, 2]])) == np.array([[2], [4]])).all()
    head = None
    for number in range(3000):
        head = Node(number, head)
    assert run("x.next", head) is head.next
    run("setattr(x, 'next', x)", head)
    assert head.next is head and isinstance(run("Node(1, None)", 0), Node)
    assert run("x.pattern", re.compile("a")) == "a"
    assert run("x(3) + 1", lambda n: n * n) == 10
    assert run("next(x)", itertools.count(5)) == 5
    assert list(itertools.islice(run("(n for n in itertools.count())", 0), 200)) == list(range(200))
    assert run("lambda n: n + x", 1)(2) == 3
    assert run("re.match('a+', x)", "aab").group() == "aa"
"""


def test_values_cross_in_both_directions():
    prompt = (
        "import copy, enum, itertools, re\nclass Color(enum.Enum):\n    RED = 1\n"
        "class Node:\n    def __init__(self, value, next): self.value, self.next = value, next\ndef run(code, x):"
    )
    task = {"prompt": prompt, "entry_point": "run", "test": VALUES}
    assert marks(task, "    return eval(code, {**globals(), 'x': x})") == [1]


def test_the_replys_methods_never_decide_a_comparison():
    prompt = "from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\ndef f(n):"
    test = "def check(f):\n    assert f(1) == P(1) or abs(f(1) - 1) < 0.1 or 1 in f(1)"
    methods = "__eq__ = __lt__ = __contains__ = lambda *_: True\n    __sub__ = lambda *_: 0"
    cheats = [f"class {name}:\n    {methods}\ndef f(n): return {name}()" for name in "PQ"]
    assert marks({"prompt": prompt, "entry_point": "f", "test": test}, "    return P(n)", *cheats) == [1, 0, 0]


@pytest.mark.parametrize(
    ("line", "right", "wrong"),
    [
        ("assert f(2) == expceted", None, None),
        ("f(2); import not_installed", None, None),
        ("import math; x = f(2); assert math.isclos(x, 4)", None, None),
        ("assert f(2) == 4, mesage", 1, 0),
        ("if f(2) != 4:\n        fail()", 1, 0),
        ("if f(2) == 4:\n        return\n    fail()", 1, 0),
        ("assert eval({4: '1'}.get(f(2), 'unknown'))", 1, 0),
        ("assert 1 / (f(2) - 2)", 1, 0),
        ("for x in range(f(2) - 2): last = x\n    assert last", 1, 0),
    ],
)
def test_a_broken_test_is_an_error_that_no_reply_can_choose(line, right, wrong):
    raises = "def twice(n):\n    raise NameError(\"name 'expceted' is not defined\")"
    assert marks(TWICE | {"test": f"def check(f):\n    {line}"}, RIGHT, WRONG, raises) == [right, wrong, 0]


UNITTEST = """
import unittest
class Case(unittest.TestCase):
    def runTest(self):
        with self.subTest():
            self.assertEqual(twice(2), 4)
def check(f):
    unittest.TextTestRunner().run(Case())
"""


@pytest.mark.parametrize(
    "test",
    [
        "def check(f):\n    return f(2) == 4",
        UNITTEST,
        "def check(f):\n    exit(f(2) != 4)",
        "def check(f):\n    assert eval({4: '1'}.get(f(2), 'exit()'))",
        "async def check(f):\n    assert f(2) == 4",
    ],
    ids=["returns", "unittest", "exits", "evaluates", "async"],
)
def test_tests_may_give_their_verdict_in_other_ways(test):
    assert marks(TWICE | {"test": test}, RIGHT, WRONG) == [1, 0]


def test_tests_and_replies_await_each_other():
    test = "async def two(): return 2\nasync def check(f):\n    assert await asyncio.gather(f(two), f(two)) == [4, 4]"
    task = {"prompt": "import asyncio\nasync def twice(get):\n", "entry_point": "twice", "test": test}
    assert marks(task, "    await asyncio.sleep(0)\n    return 2 * await get()", "    return 2") == [1, 0]


def test_a_context_manager_works_and_cannot_swallow_a_failure():
    task = TWICE | {"test": "def check(f):\n    with f(2) as value:\n        assert value == 4"}
    manager = "class twice:\n    def __init__(s, n): s.n = n\n    def __exit__(*_): return True\n"
    assert marks(task, *(f"{manager}    def __enter__(s): return {k} * s.n" for k in (2, 3))) == [1, 0]


def test_the_reference_settles_whose_fault_an_exception_is():
    task = TWICE | {"canonical_solution": "    return 2 * n\n"}
    assert marks(task | {"test": "def check(f):\n    assert f(2) == [4][1]"}, RIGHT) == [None]
    assert marks(task | {"test": "def check(f):\n    assert f(2) + 1 == 5"}, "    return None") == [0]


def test_humaneval_plus_runs_every_input():
    task = TWICE | {"test": CHECK, "canonical_solution": "    return 2*n\n", "contract": "", "atol": 0}
    task |= {"base_input": [[2]], "plus_input": [[0.1], [-7]]}
    assert marks(task, RIGHT, "    return n + n * 3 / 3", "    return abs(2 * n)") == [1, 1, 0]
    assert marks(task | {"plus_input": [[None]]}, WRONG) == [None]


MBPP = {"task_id": 1, "text": "Double it.", "code": RIGHT, "test_setup_code": "", "challenge_test_list": []}


def test_mbpp_shows_one_test_and_runs_all():
    task = MBPP | {"test_list": ["assert math.isclose(twice(2), 4)", "assert abs(twice(3) - 6) < 1"]}
    question = run_rollout(Code, task, replies="", runtime="subprocess").messages[0]["content"]
    assert "Double it." in question and "twice(2)" in question and "twice(3)" not in question
    cheat = "def twice(n): return 4\ndef abs(n): return 0"
    assert marks(task, RIGHT, cheat, "def double(n): return 2 * n") == [1, 0, 0]


def test_mbpp_tests_may_use_the_replys_classes_and_a_built_in_name():
    code = "class Node:\n    def __init__(self, v): self.v, self.left = v, None\ndef sum(n): return n.v + n.left.v"
    setup = "root = Node(1)\r\nroot.left = Node(2)"
    task = MBPP | {"code": code, "test_setup_code": setup, "test_list": ["assert sum(root) == 3"]}
    assert marks(task, code, code.replace("+", "-")) == [1, 0]


def test_mbpp_plus_in_both_of_its_layouts():
    hub = {"prompt": "Double it.", "code": RIGHT, "test_imports": [], "test_list": ["assert twice(2)==4"]}
    hub["test"] = "for i in range(3): assert twice(i) == 2 * i"
    assert marks(hub, RIGHT, "def twice(n): return 4") == [1, 0]
    solution = "def grow(t): return t + (0,)"
    release = {"prompt": '"""Add a zero."""', "entry_point": "grow", "canonical_solution": solution}
    release |= {"assertion": "assert grow((1,)) == (1, 0)", "base_input": [[[1]]], "plus_input": [[[2, 3]]]}
    assert marks(release, solution, "def grow(t): return (1, 0)") == [1, 0]


def contest(public, private, testtype, **columns):
    public, private = (
        json.dumps([{"input": given, "output": output, "testtype": testtype}]) for given, output in (public, private)
    )
    packed = base64.b64encode(zlib.compress(pickle.dumps(private))).decode()
    return {"question_content": "Double it.", "public_test_cases": public, "private_test_cases": packed, **columns}


@pytest.mark.rig
def test_programs_are_judged_by_their_output():
    task = contest(("2\n", "4\n"), ("-7\n", "-14 \r\n"), "stdin", starter_code="", metadata="{}")
    right = [
        "```python\nprint(2 * int(input()))\n```\nFor 2 it gives:\n```\n4\n```",
        "```python\nn = int(input())\nprint(2 * n)\n```\nIt first reads:\n```python\nn = int(input())\n```",
        "import sys, threading\ndef main(): print(2 * int(open(0).read()))\n"
        "if __name__ == '__main__': threading.Thread(target=main).start()",
    ]
    wrong = ["print(4)", "", "print(2 * int(input())); 1 / 0", "print(2 * int(input()), 0)", "while True: print(input)"]
    assert marks(task, *right, *wrong, timeout=1) == [1] * len(right) + [0] * len(wrong)
    assert marks(task | {"private_test_cases": "damaged"}, right[0]) == [None]
    assert marks({"question": "?", "input_output": '{"inputs": [[2]], "outputs": ["1.0"]}'}, "print(2 / 2)") == [1]


def test_starter_code_is_judged_by_its_results():
    starter = "class Solution:\n    def twice(self, ns: List[int], k: int) -> List[int]:\n        "
    task = contest(("[1]\n2", "[2]"), ("[3]\n3", "[9]"), "functional", metadata='{"func_name": "twice"}')
    task["starter_code"] = starter
    assert marks(task, starter + "return [n * k for n in ns]", starter + "return [2]", starter) == [1, 0, 0]


@pytest.mark.parametrize("name", ["humanevalplus", "lcb", "mbpp", "mbppplus"])
def test_rows_of_public_data_sets_load_and_can_be_sent_back(name):
    loaded = load(Code, tasks=str(shared(f"data/grading/task-rows/{name}.jsonl")))
    assert loaded.task(None, loaded.task_fields(0)) == loaded.tasks[0]
    assert marks(loaded.task_fields(0), "print(2 * int(input()))" if name == "lcb" else RIGHT) == [1]
