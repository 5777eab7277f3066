import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.endpoint import ScriptedEndpoint
from tests.envs.harness import Base, serve


def run(program, *args, typed=""):
    command = [Path(sys.executable).with_name(program), *args]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_init_writes_what_check_and_pytest_accept_and_never_overwrites():
    assert run("rolloutd", "init", "my-env").returncode == 0
    checked = run("rolloutd", "check", "my-env/my_env.py", "-n", "2")
    assert checked.returncode == 0, checked.stderr
    for words in ("4 valid tasks", "What is 12 * 12?", "multiply(", "2 scored, 0 failed", "toy"):
        assert words in checked.stdout
    assert "2 passed" in run("pytest", "my-env").stdout

    Path("my-env/my_env.py").write_text("edited")
    again = run("rolloutd", "init", "my-env")
    assert (again.returncode, Path("my-env/my_env.py").read_text()) == (2, "edited")


def test_init_avoids_the_name_of_a_library():
    run("rolloutd", "init", "random")
    assert sorted(path.name for path in Path("random").iterdir()) == [
        "random_env.py",
        "tasks.jsonl",
        "test_random_env.py",
    ]


ENV = """
from rolloutd.envs import Env, reward

class Mine(Env):
    def tasks(self):
        return ["first", "second"]

    async def rollout(self, task, r):
        await r.chat().send(task.prompt)
        {rollout}

    @reward
    def plain(self, task, trace):
        {reward}
        return 1
"""


def check(*args, rollout="pass", reward="pass", typed=""):
    Path("mine.py").write_text(ENV.format(rollout=rollout, reward=reward))
    return run("rolloutd", "check", "mine.py", *args, typed=typed)


def test_breakpoints_work_in_a_rollout_and_in_a_plain_reward():
    typed = "p task.prompt.upper()\nc\np task.prompt * 2, __import__('threading').current_thread().name\nc\n"
    checked = check("--task", "1", rollout="breakpoint(); pass", reward="breakpoint()", typed=typed)
    assert checked.returncode == 0, checked.stderr
    assert "'SECOND'" in checked.stdout
    assert "('secondsecond', 'MainThread')" in checked.stdout


def test_check_shows_a_failure_and_keeps_model_text_from_the_terminal():
    with ScriptedEndpoint(lambda body: "\x1b[2J\ud800") as endpoint:
        checked = check("--model", "m", "--base-url", endpoint.url, reward="assert task.prompt == 'first'")
    assert checked.returncode == 1
    for words in (r"\x1b[2J\ud800", "reward plain raised AssertionError", 'mine.py", line 14', "1 scored, 1 failed"):
        assert words in checked.stdout


def test_a_traceback_of_a_load_starts_at_the_authors_code():
    Path("mine.py").write_text("import json\njson.lodas('1')\n")
    checked = run("rolloutd", "check", "mine.py")
    assert (checked.returncode, checked.stderr.count('  File "')) == (2, 1)
    assert 'mine.py", line 2' in checked.stderr


async def test_a_run_sweeps_the_folder_of_a_killed_one_and_spares_a_live_one(tmp_path, monkeypatch):
    (temp := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temp))
    monkeypatch.setattr(tempfile, "tempdir", str(temp))
    async with serve(Base):
        (live,) = temp.iterdir()
        assert check(rollout="import os; os.kill(os.getpid(), 9)").returncode == -9
        assert len(list(temp.iterdir())) == 2
        async with serve(Base):
            pass
        assert list(temp.iterdir()) == [live]
    assert not list(temp.iterdir())


def test_check_reports_a_broken_row():
    Path("tasks.csv").write_text("question\na\nb,c\n")
    checked = check("--tasks", "tasks.csv")
    assert checked.returncode == 2
    assert "tasks.csv:3" in checked.stderr
