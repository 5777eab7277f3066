import json
import os
import py_compile
import subprocess
import sys

import pytest
from pydantic import BaseModel

from rolloutd.envs import Env, reward
from rolloutd.envs.load import loading
from rolloutd.envs.load.finding import find_env
from rolloutd.protocol import SetupError
from tests.envs.harness import Base, load

ENV = """
from rolloutd.envs import Env, Task, reward
from helper import WORD

class Tagged(Task):
    tags: set[str] = {"a", "b", "c", "d", "e"}

class Mine(Env[Tagged]):
    task_file = "tasks.csv"
    system_prompt = WORD
    repeatable = False

    @reward
    def value(self):
        import late
        return late.VALUE
"""

# Loading changes sys.path and sys.modules, as it may in a template, so these tests load in a process of their own.
DESCRIBE = """
import json, sys, msgspec
from rolloutd.envs.load.loading import load_env
from rolloutd.envs.load.settings import EnvSettings
from rolloutd.runtimes.settings import RuntimeSettings
loaded = load_env("name", EnvSettings(env=sys.argv[1]), RuntimeSettings())
print(json.dumps(msgspec.to_builtins(loaded.info) | {"word": loaded.env.system_prompt}))
"""


def describe(spec, cwd, **variables):
    command = [sys.executable, "-P", "-c", DESCRIBE, str(spec)]
    return json.loads(subprocess.check_output(command, cwd=cwd, env=os.environ | variables).splitlines()[-1])


def write_env(folder, name="mine.py"):
    folder.mkdir()
    files = {name: ENV, "helper.py": "WORD = 'one'\n", "late.py": "VALUE = 1\n", "tasks.csv": "prompt\nhello\n"}
    for file, text in files.items():
        (folder / file).write_text(text)
    return folder


def test_fingerprints_do_not_depend_on_place_process_or_spelling(tmp_path):
    first, second = write_env(tmp_path / "a"), write_env(tmp_path / "b", "math.py")
    (second / "math.py").write_bytes(ENV.replace("\n", "\r\n").encode())
    (second / "unrelated.py").write_text("x = 1")
    info = describe("mine:Mine", first, PYTHONHASHSEED="1")
    assert describe("b/math.py", tmp_path, PYTHONHASHSEED="2") == info
    assert (info["num_tasks"], info["repeatable"], info["reward_weights"]) == (1, False, {"value": 1.0})


def test_a_reload_sees_each_change_even_within_the_same_second(tmp_path):
    folder = write_env(tmp_path / "a")
    helper = folder / "helper.py"
    py_compile.compile(helper)
    seen = [describe("mine.py", folder)]
    before = helper.stat()
    helper.write_text("WORD = 'two'\n")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    seen.append(describe("mine.py", folder))
    (folder / "late.py").write_text("VALUE = 2\n")
    (folder / "tasks.csv").write_text("prompt\nhello!\n")
    seen.append(describe("mine.py", folder))
    assert [info["word"] for info in seen] == ["one", "two", "two"]
    distinct = {part: len({info["fingerprints"][part] for info in seen}) for part in ("code", "tasks", "options")}
    assert distinct == {"code": 3, "tasks": 2, "options": 1}


def test_an_installed_package_registers_by_entry_point(tmp_path):
    package = write_env(tmp_path / "pack")
    (package / "__init__.py").write_text("")
    (package / "mine.py").write_text(ENV.replace("from helper", "from .helper"))
    (tmp_path / "pack-1.dist-info").mkdir()
    (tmp_path / "pack-1.dist-info/METADATA").write_text("Name: pack\nVersion: 1\n")
    (tmp_path / "pack-1.dist-info/entry_points.txt").write_text("[rolloutd.envs]\nmy-env = pack.mine:Mine\n")
    installed = describe("my-env", "/", PYTHONPATH=str(tmp_path))
    assert installed["word"] == "one"
    assert describe(package / "mine.py", "/")["word"] == "one"


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("arithmatic", "Did you mean arithmetic"),
        ("Math", "Did you mean math"),
        ("two", r"Did you mean two\.py"),
        ("tow.py", r"not a file. Did you mean two\.py"),
        ("two.py", r"Pick one: two\.py:A, two\.py:Beta$"),
        ("two.py:Bta", "Did you mean Beta"),
        ("none.py", "no subclass"),
        ("no_such.module:A", "no module 'no_such.module'"),
        ("", "no environment named"),
    ],
)
def test_a_wrong_name_says_what_would_work(spec, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("path", "path_hooks", "path_importer_cache"):
        monkeypatch.setattr(sys, name, getattr(sys, name).copy())
    two = "from rolloutd.envs import Env\nclass Shared(Env): pass\nclass A(Shared): pass\nclass Beta(Shared): pass\n"
    (tmp_path / "two.py").write_text(two)
    (tmp_path / "none.py").write_text("from rolloutd.envs import Env\n")
    with pytest.raises(SetupError, match=words):
        find_env(spec)


class Optioned(Env):
    class Options(BaseModel):
        task_count: int = 1
        words: list[str] = ["a"]
        label: str = ""

    def __init__(self):
        self.prompt = " ".join(self.options.words)

    def tasks(self):
        return [{"question": self.prompt}] * self.options.task_count


def test_options_are_typed_and_fingerprinted():
    loaded = load(Optioned, options={"task-count": "2", "words": '["x", "y"]', "label": "[1]"})
    assert ([task.prompt for task in loaded.tasks], loaded.env.options.label) == (["x y"] * 2, "[1]")
    assert loaded.info.fingerprints["options"] != load(Optioned).info.fingerprints["options"]
    assert load(Optioned, options={"task_count": 1}).info == load(Optioned).info
    with pytest.raises(SetupError, match="Did you mean task_count"):
        load(Optioned, options={"taskcount": 1})
    with pytest.raises(SetupError, match="task_count: Input should be a valid integer"):
        load(Optioned, options={"task_count": "many"})


def test_an_environment_with_no_task_type_gets_every_column():
    loaded = load(type("Untyped", (Env,), {"tasks": lambda self: [{"question": "q", "answer": 3}]}))
    assert (loaded.task(0).answer, loaded.task_fields(0)) == (3, {"prompt": "q", "answer": 3})


async def async_tasks(self):
    return []


async def one_argument(self, r):
    pass


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"rollout": lambda self, task, r: None}, "async def"),
        ({"rollout": one_argument}, r"\(self, task, r\)"),
        ({"tasks": async_tasks}, "plain `def`"),
        ({"tasks": lambda self: None}, "gave None"),
        ({"tasks": lambda self: [{"prompt": "a"}, {"prompt": {}}]}, "task 1: prompt"),
        ({"max_turns": 0}, "positive integer"),
        ({"reward_timeout": None}, "positive number"),
        ({"system_prompt": ("a",)}, "must be text"),
        ({"sandbox": {"memory": "1GiB"}}, "SandboxSpec"),
    ],
)
def test_an_authors_slips_are_caught_at_load(attributes, words):
    with pytest.raises(SetupError, match=words):
        load(type("Slip", (Base,), attributes))


def test_the_broker_can_import_settings_without_the_rest():
    program = (
        "import sys, rolloutd.envs.load.settings; print(sorted(m for m in sys.modules if m.startswith('rolloutd.')))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == (
        "['rolloutd.envs', 'rolloutd.envs.load', 'rolloutd.envs.load.settings']\n"
    )


def test_a_system_prompt_from_a_file_is_in_the_fingerprint(tmp_path):
    class Prompted(Base):
        def __init__(self):
            self.system_prompt = (tmp_path / "prompt.txt").read_text()

    seen = []
    for text in ("Be brief.", "Be brief!", "Be brief."):
        (tmp_path / "prompt.txt").write_text(text)
        seen.append(load(Prompted).info.fingerprint)
    assert seen[0] == seen[2] != seen[1]


def test_a_misspelt_member_gets_a_warning(monkeypatch):
    class Slips(Base):
        max_turn = 3
        task = tool_names = "the author's own"

        async def rolout(self, task, r): ...

        @reward
        def tool(self):
            return 1

    warnings = []
    monkeypatch.setattr(loading.log, "warning", warnings.append)
    load(Slips)
    assert warnings == [
        "Slips.max_turn means nothing to rolloutd. Did you mean max_turns?",
        "Slips.rolout means nothing to rolloutd. Did you mean rollout?",
    ]
