"""`rolloutd eval --resume` and `rolloutd rescore`, through a real daemon."""

import asyncio
import json
import os
import random
import shlex
import shutil
import signal
from pathlib import Path

import pytest

from rolloutd.evals.folder import Folder
from tests.daemon import CLI, until
from tests.evals.commands import number_in, refusal, right_if_even
from tests.evals.runs import lines_of, rows_of, slots_of, snapshot, summary_of

pytestmark = pytest.mark.lengthy

FIXTURE = Path(__file__).with_name("format-1")


def refusing_once(*numbers):
    left = list(numbers)

    def reply(body):
        if number_in(body) not in left:
            return right_if_even(body)
        left.remove(number_in(body))
        return refusal(400, "not now")

    return reply


def test_a_resume_from_elsewhere_runs_only_what_is_owed(project):
    (project.path / "tasks.csv").write_text("prompt,answer\n" + "".join(f"Say {n},{n}\n" for n in range(5)))
    project.endpoint.reply = refusing_once(1)
    project.eval("-n", "3", "--tasks", "tasks.csv", "--sampling", '{"seed": null}', env="quiz:Quiz", status=1)
    before = lines_of(project.out / "results.jsonl")
    project.asked()

    project.resume("-n", "4", "-r", "2", "--max-concurrent", "2", "--workers", "1:1", cwd=project.out)
    assert project.asked() == [0, 1, 1, 2, 3, 3]
    assert lines_of(project.out / "results.jsonl")[:2] == [line for line in before if b"not now" not in line]
    assert lines_of(project.out / "replaced.jsonl") == [line for line in before if b"not now" in line]
    assert summary_of(project.out)["scored"] == 8

    moved = project.path.rename(project.path.with_name(f"{project.path.name}-moved"))
    project.run("eval", "--resume", "out", "-n", "5", cwd=moved)
    assert project.asked() == [4, 4]


@pytest.mark.usefixtures("connected")
def test_a_group_with_an_error_runs_again_whole(project):
    project.endpoint.reply = refusing_once(1)
    project.eval("-n", "3", "-r", "3", env="Contest", status=1)
    project.asked()
    project.resume()
    assert project.asked() == [1, 1, 1]
    assert [row["rewards"]["size"] for row in rows_of(project.out)] == [3] * 9


def test_what_changes_the_measurement_is_refused_and_nothing_is_touched(project):
    (project.path / "tasks.csv").write_text("prompt,answer\nSay 0,0\nSay 1,1\n")
    project.endpoint.reply = refusing_once(1)
    project.eval("-r", "2", "--tasks", "tasks.csv", "--sampling", '{"top_p": 1}', status=1)
    before = snapshot(project.out)

    printed = project.resume("--model", "b", "--sampling", '{"top_p": 0.5}', "-n1", "-r1", "--max-turns", "2", status=2)
    for difference in ('name was "policy", now "b"', "top_p was 1, now 0.5", "-n was 2", "-r was 2", "max_turns"):
        assert difference in printed
    project.edit("Say 0", "say 0", "tasks.csv")
    project.edit("==", "!=")
    printed = project.resume(status=2)
    assert "code changed" in printed and "tasks changed" in printed and "options changed" not in printed
    assert snapshot(project.out) == before


def test_secrets_stay_out_of_the_folder_and_are_asked_for_again(project, monkeypatch):
    project.edit(
        "class Quiz(Env[Question]):",
        "class Quiz(Env[Question]):\n    class Options(BaseModel):\n        judge_key: str\n",
    )
    project.edit("from rolloutd", "from pydantic import BaseModel\nfrom rolloutd")
    project.endpoint.reply = lambda body: refusal(400, f"you sent {project.endpoint.headers[-1]['authorization']}")
    option = "--option", "judge_key=S3CRET-option"
    monkeypatch.setenv("KEY", "S3CRET-variable")
    printed = project.eval("-n", "1", "--api-key-var", "KEY", *option, status=1)
    assert project.endpoint.headers[0]["authorization"] == "Bearer S3CRET-variable"
    project.run("view", "out")
    assert "S3CRET" not in printed + str(snapshot(project.out))

    project.endpoint.reply = right_if_even
    assert "judge_key" in project.resume(status=2)
    project.resume(*option)
    assert "S3CRET" not in str(snapshot(project.out))
    monkeypatch.delenv("KEY")
    project.run("rescore", "out", *option)  # With no judge, it needs no key.


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_holds_its_folder_then_prints_a_command_that_finishes_it(project, daemon, stop):
    if stop == signal.SIGTERM:  # A daemon that outlives the run must be told to cancel.
        project.address = daemon.address
    project.endpoint.reply = lambda body: asyncio.Event().wait() if number_in(body) >= 3 else right_if_even(body)
    with project.start(*project.new_run("-n", "5")) as process:
        until(lambda: len(lines_of(project.out / "results.jsonl")) == 3 and project.endpoint.open == 2)
        assert "another run is using" in project.resume(status=2)
        os.killpg(process.pid, stop)  # As a terminal does.
        _, printed = process.communicate()
    assert process.returncode == 128 + stop and "Traceback" not in printed
    assert summary_of(project.out)["missing"] == 2
    until(lambda: project.endpoint.open == 0)

    project.endpoint.reply = right_if_even
    project.asked()
    project.run(*shlex.split(printed.split("Resume with: rolloutd")[1]))
    assert project.asked() == [3, 4]


@pytest.mark.parametrize("kills", [3, pytest.param(25, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("connected")
def test_kill_9_loses_nothing_that_was_written(project, kills):
    chance, results = random.Random(0), project.out / "results.jsonl"
    project.endpoint.reply = refusing_once(*range(0, 200, 9))
    command, written = project.new_run("-r", kills, env="Contest"), set()
    for _ in range(kills):
        enough = len(lines_of(results)) + chance.randint(1, 100)
        with project.start(*command):
            until(lambda: len(lines_of(results)) >= enough)  # noqa: B023
        written.update(line for line in lines_of(results) if line.endswith(b"\n"))
        command = ["eval", "--resume", "out"]
    project.endpoint.reply = right_if_even
    project.resume()
    assert written <= {*lines_of(results), *lines_of(project.out / "replaced.jsonl")}
    assert slots_of(project.out) == [(task, number) for task in range(200) for number in range(kills)]
    assert {row["rewards"]["size"] for row in rows_of(project.out)} == {kills}


@pytest.mark.usefixtures("connected")
def test_a_file_size_limit_stops_the_run_and_it_resumes(project):
    assert "disk is full" in project.eval(prefix=["prlimit", "--fsize=20000"], status=3)
    before = lines_of(project.out / "results.jsonl")
    assert 0 < len(rows_of(project.out)) < 200
    project.resume()
    assert lines_of(project.out / "results.jsonl")[: len(before)] == before
    assert summary_of(project.out)["scored"] == 200


@pytest.mark.rig
def test_a_full_disk_stops_the_run_and_its_resume_until_there_is_room(project):
    project.endpoint.reply = refusing_once(0)
    resume = shlex.join([*CLI, "eval", "--resume", "out"])
    script = f"""
        mkdir out && mount -t tmpfs -o size=64k tmpfs out || exit 99
        "$@"; echo "run $?"; cp out/results.jsonl first.jsonl
        {resume}; echo "cramped $?"; cmp out/results.jsonl first.jsonl || exit 98
        mount -o remount,size=4m out; {resume}; echo "roomy $?"; cp -r out saved
    """
    printed = project.eval(prefix=["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh"])
    assert printed.count("No space left on device") == 2
    assert "run 3" in printed and "cramped 3" in printed and "roomy 0" in printed
    saved = project.path / "saved"
    after = {*lines_of(saved / "results.jsonl"), *lines_of(saved / "replaced.jsonl")}
    assert set(lines_of(project.path / "first.jsonl")) < after
    assert summary_of(saved)["scored"] == 200


def test_rescore_applies_new_rewards_without_the_policy(project):
    project.edit("        return float(", '        assert task.answer != "2"\n        return float(')
    project.endpoint.reply = refusing_once(4)
    project.eval("-n", "5", status=1)
    project.asked()
    before = snapshot(project.out)
    project.edit('assert task.answer != "2"', "")
    project.edit("trace.completion == task.answer", "task.answer in trace.completion")

    printed = project.run("rescore", "out", "-o", "new", status=1)
    new = project.path / "new"
    assert "0.333 -> 1.000" in printed and "2 rose, 0 fell, 1 unchanged" in printed and "1 mended" in printed
    assert {row["task_idx"]: row["reward"] for row in rows_of(new)} == {0: 1, 1: 1, 2: 1, 3: 1, 4: None}
    assert json.loads((new / "changes.json").read_text())["not_rescored"] == 1
    assert (project.asked(), snapshot(project.out)) == ([], before)

    project.run("eval", "--resume", "new")
    assert project.asked() == [4]


@pytest.mark.usefixtures("connected")
def test_rescore_scores_whole_groups_and_refuses_moved_tasks_and_sandbox_rewards(project):
    project.eval("-n", "2", "-r", "3")
    results = project.out / "results.jsonl"
    results.write_bytes(b"".join(lines_of(results)[:-1]))
    project.edit("class Contest(Quiz):", "class Contest(Quiz):\n    system_prompt = 'Be brief.'\n")
    project.run("rescore", "out", "quiz.py:Contest", "-o", "grouped", status=1)
    # The traces had no system prompt, so a resume with this one would be refused.
    assert set(Folder(project.path / "grouped").read_plan().env.fingerprints) == {"code", "tasks", "options"}
    sizes = sorted(row["rewards"]["size"] if row["reward"] else 0 for row in rows_of(project.path / "grouped"))
    assert sizes == [0, 0, 3, 3, 3]

    assert "tasks changed" in project.run("rescore", "out", "--env", "Boxed", status=2)
    boxed = "--env", "Boxed", "--allow-changed-tasks", "-o", "boxed"
    assert "live sandbox" in project.run("rescore", "out", *boxed, status=2)
    assert not (project.path / "boxed").exists()


def test_a_folder_of_format_1_can_still_be_viewed_rescored_and_resumed(project):
    shutil.copytree(FIXTURE, project.out)
    kept = [line for line in lines_of(project.out / "results.jsonl") if json.loads(line)["error"] is None]
    project.run("view", "out")
    assert "0 rose, 0 fell, 5 unchanged" in project.run("rescore", "out", status=1)
    project.resume("--base-url", project.endpoint.url)
    assert project.asked() == [1]
    assert lines_of(project.out / "results.jsonl")[:5] == kept
    assert summary_of(project.out)["mean_reward"] == pytest.approx(2 / 3)
