import json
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


def test_check_redacts_what_an_environment_prints(monkeypatch):
    monkeypatch.setenv("MINE_KEY", "key-7f3a9c1e5b-0042")
    source = ENV.format(rollout="import os; print('using', os.environ['MINE_KEY'])", reward="pass")
    Path("mine.py").write_text(source + "    required_secrets = ['MINE_KEY']\n")
    checked = run("rolloutd", "check", "mine.py", "-n", "1")
    assert "using [redacted]" in checked.stdout and "7f3a9c1e5b" not in checked.stdout + checked.stderr


def test_check_reports_a_broken_row():
    Path("tasks.csv").write_text("question\na\nb,c\n")
    checked = check("--tasks", "tasks.csv")
    assert checked.returncode == 2
    assert "tasks.csv:3" in checked.stderr


def test_check_runs_a_reward_that_uses_signals_as_a_daemon_would():
    handler = "import signal; signal.signal(signal.SIGALRM, print)"
    checked = check(reward=handler)
    assert checked.returncode == 1 and "signal only works in main thread" in checked.stdout
    checked = check(reward=f"try: {handler}\n        except ValueError: return 0")
    assert "mean reward 0" in checked.stdout and "sets a signal handler" in checked.stderr


AUDITED = """
from rolloutd.envs import Env, reward

class Mine(Env):
    def tasks(self):
        return [{"prompt": "?", "answer": answer} for answer in "abcdEfg"]

    def reference_reply(self, task):
        return task.answer

    @reward
    def right(self, task, trace):
        if task.answer == "g":
            return trace.completion[0] == "g"
        return trace.completion.lower() == task.answer.strip("f")
"""


def test_check_audits_the_rewards_of_tasks_that_it_does_not_print():
    Path("mine.py").write_text(AUDITED)
    checked = run("rolloutd", "check", "mine.py")
    assert checked.returncode == 1
    for words in (
        "full marks on 5 of 7. It does not on:\n  task 4: reward 0",
        "An empty reply scores on 1 of 7. They are:\n  task 5: reward 1",
        "no score, on 1. They are:\n  task 6: failed in scoring: reward right raised IndexError",
    ):
        assert words in checked.stdout
    assert run("rolloutd", "check", "mine.py", "--audit", "4").returncode == 0


@pytest.mark.rig
@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("arithmetic", None),
        ("guess", None),
        ("math", {"problem": "?", "answer": "1.6e-19"}),
        ("code", {"text": "?", "code": "def f(): return 1", "test_list": ["assert f() == 1"]}),
        ("shell", {"prompt": "?", "check": "test -f done", "solution": "touch done"}),
    ],
)
def test_each_built_in_environment_gives_references_that_score(name, row):
    Path("tasks.jsonl").write_text(json.dumps(row))
    checked = run(
        "rolloutd", "check", name, "-n", "1", "--runtime", "subprocess", *["--tasks", "tasks.jsonl"] * bool(row)
    )
    count = 1 if row else 100
    assert f"full marks on {count} of {count}.\nAn empty reply scores on 0 of {count}." in checked.stdout
    assert checked.returncode == 0
