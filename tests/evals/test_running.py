"""`rolloutd eval`, through a real daemon."""

import asyncio
import os
import pty
import socket
import termios
from contextlib import suppress

import pytest

from tests.daemon import Daemon
from tests.evals.commands import number_in, refusal, right_if_even
from tests.evals.runs import rows_of, slots_of, snapshot, summary_of


def test_the_toy_needs_no_url_and_says_what_it_is(project):
    printed = project.run("eval", "arithmetic", "--model", "toy", "-n", "20")
    (folder,) = (project.path / "runs").iterdir()
    assert "is a toy" in printed and "20/20 done, 0 failed" in printed and str(folder) in printed
    assert "\r" not in printed
    assert summary_of(folder)["mean_reward"] == sum(row["reward"] for row in rows_of(folder)) / 20
    assert project.run("view", folder).strip() == str(folder / "view.html")


def test_a_run_saves_traces_and_sends_only_what_was_asked_for(project):
    sampling = '{"stop": null, "extra": {"list": [1, null]}}'
    project.eval("-n", "3", "-r", "2", "--sampling", sampling, variables={"OPENAI_API_KEY": "not-asked-for"})
    assert slots_of(project.out) == [(task, number) for task in range(3) for number in range(2)]
    row = next(row for row in rows_of(project.out) if row["task_idx"] == 2)
    assert (row["completion"], row["reward"], row["rewards"], row["error"]) == ("2", 1, {"correct": 1}, None)
    summary = summary_of(project.out)
    assert (summary["rollouts"], summary["errors"], summary["mean_reward"]) == (6, 0, pytest.approx(2 / 3))
    assert project.endpoint.requests[0]["extra"] == {"list": [1, None]}
    assert "authorization" not in project.endpoint.headers[0]

    before = snapshot(project.out)
    assert "never overwrites" in project.eval(status=2)
    assert snapshot(project.out) == before


@pytest.mark.parametrize(
    ("env", "limit", "peak"), [("quiz.py:Quiz", 5, 5), ("quiz.py:Contest", 7, 6), ("quiz.py:Contest", 2, 3)]
)
def test_max_concurrent_counts_rollouts(project, env, limit, peak):
    seen, full = [], asyncio.Event()

    async def reply(body):
        seen.append(project.endpoint.open)
        if project.endpoint.open >= peak:
            full.set()
        await full.wait()
        await asyncio.sleep(0.02)  # Gives an excess the time to show.
        return "x"

    project.endpoint.reply = reply
    project.eval("-n", "6", "-r", "3", "--max-concurrent", limit, env=env)
    assert (max(seen), len(seen)) == (peak, 18)


@pytest.mark.parametrize(
    ("fault", "advice"),
    [((401, "bad key"), "API key is wrong"), ((404, "The model `x` does not exist"), "model's name is wrong")],
)
def test_a_wrong_key_or_model_stops_the_run_and_is_named(project, fault, advice):
    project.endpoint.reply = lambda body: refusal(*fault)
    printed = project.eval(status=3)
    assert advice in printed and "--resume" in printed
    assert len(project.asked()) < 50
    assert summary_of(project.out)["mean_reward"] is None


def test_a_wrong_url_stops_the_run_and_a_resume_can_mend_it(project):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "URL is wrong" in project.eval("--base-url", f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", status=3)
    assert len(rows_of(project.out)) < 50
    project.resume("--base-url", project.endpoint.url)
    assert summary_of(project.out)["scored"] == 200


def test_errors_set_the_status_and_cannot_drive_the_terminal(project):
    project.edit("        return float(", '        assert task.answer != "1", trace.completion\n        return float(')
    project.endpoint.reply = lambda body: (
        "\x1b]0;owned\x07\x9b2J\ud800" if number_in(body) == 1 else right_if_even(body)
    )
    printed = project.eval("-n", "3", status=1)
    assert "owned" in printed and not {"\x1b", "\x07", "\x9b"} & set(printed)
    assert (summary_of(project.out)["errors"], summary_of(project.out)["mean_reward"]) == (1, 1)


def test_a_timeout_is_an_error(project):
    project.endpoint.reply = lambda body: asyncio.Event().wait()
    project.eval("-n", "1", "--timeout", "0.2", status=1)
    assert rows_of(project.out)[0]["error"]["code"] == "deadline"


def test_a_terminal_gets_a_bar(project):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    shown = b""
    with project.start(*project.new_run("-n", "4"), stderr=theirs) as process:
        os.close(theirs)
        with suppress(OSError):  # The terminal's way to say that it has ended.
            while chunk := os.read(ours, 4096):
                shown += chunk
        assert process.wait() == 0
    os.close(ours)
    assert b"\r100%|" in shown and b"4/4 done, 0 failed, mean 0.500, 00:00 left" in shown


def test_connect_uses_a_running_daemon_and_resumes_with_it(project):
    with Daemon("arithmetic", f"{project.path}/quiz.py:Quiz") as daemon:
        connect = f"--connect {daemon.address}"
        assert "Quiz" in project.eval("-n", "2", env=connect, status=2)
        project.eval("-n", "2", "--env", "Quiz", "--max-turns", "3", env=connect)
        assert "budget max_turns was 3, now 4" in project.resume("--max-turns", "4", status=2)
        project.resume("-n", "3")
    assert project.asked() == [0, 1, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("arithmetic --model real", "needs --base-url"),
        ("arithmetic", "give --model"),
        ("--model toy", "name an environment"),
        ("arithmetic --model m --base-url localhost:1", "needs http://"),
        ("arithmetic --model toy --api-key-var NOT_SET", "unset or empty"),
        ("arithmetic --model toy --sampling [1]", "needs a JSON object"),
        ("arithmetic --model toy -n 0", "whole number"),
        ("arithmetik --model toy", "Did you mean arithmetic"),
        ("--resume .", "no config.toml"),
    ],
)
def test_misuse_is_explained_and_leaves_nothing(project, flags, message):
    assert message in project.run("eval", *flags.split(), status=2)
    assert os.listdir(project.path) == ["quiz.py"]
