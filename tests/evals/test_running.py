"""`rolloutd eval`, through a real daemon."""

import asyncio
import os
import pty
import signal
import socket
import termios
from contextlib import suppress

import psutil
import pytest
from aiohttp import web

from rolloutd.protocol.recording import decode_trace
from rolloutd.server.access.keys import make_keys
from rolloutd.server.access.zap import Role
from tests.daemon import Daemon, free_port, until
from tests.evals.commands import number_in, refusal, right_if_even
from tests.evals.runs import lines_of, rows_of, slots_of, snapshot, summary_of

pytestmark = pytest.mark.lengthy


def test_the_toy_needs_no_url_and_says_what_it_is(project):
    printed = project.run("eval", "arithmetic", "--model", "toy", "-n", "20")
    (folder,) = (project.path / "runs").iterdir()
    assert "is a toy" in printed and "20/20 done, 0 failed" in printed and str(folder) in printed
    assert "\r" not in printed
    assert summary_of(folder)["mean_reward"] == sum(row["reward"] for row in rows_of(folder)) / 20
    assert project.run("view", folder).strip() == str(folder / "view.html")


@pytest.mark.usefixtures("connected")
def test_a_run_saves_traces_and_sends_only_what_was_asked_for(project):
    sampling = '{"stop": null, "extra": {"list": [1, null]}}'
    project.eval("-n", "3", "-r", "2", "--sampling", sampling, variables={"OPENAI_API_KEY": "not-asked-for"})
    assert slots_of(project.out) == [(task, number) for task in range(3) for number in range(2)]
    row = next(row for row in rows_of(project.out) if row["task_idx"] == 2)
    assert (row["completion"], row["reward"], row["rewards"], row["error"]) == ("2", 1, {"correct": 1}, None)
    assert row["task"] == {"prompt": "Say 2", "answer": "2"}
    summary = summary_of(project.out)
    assert (summary["rollouts"], summary["errors"], summary["mean_reward"]) == (6, 0, pytest.approx(2 / 3))
    assert project.endpoint.requests[0]["extra"] == {"list": [1, None]}
    assert "authorization" not in project.endpoint.headers[0]

    before = snapshot(project.out)
    assert "never overwrites" in project.eval(status=2)
    assert snapshot(project.out) == before


@pytest.mark.parametrize(("env", "limit", "peak"), [("Quiz", 5, 5), ("Contest", 7, 6), ("Contest", 2, 3)])
@pytest.mark.usefixtures("connected")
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
@pytest.mark.usefixtures("connected")
def test_a_wrong_key_or_model_stops_the_run_and_is_named(project, fault, advice):
    project.endpoint.reply = lambda body: refusal(*fault)
    printed = project.eval(status=3)
    assert advice in printed and "--resume" in printed
    assert len(project.asked()) < 50
    assert summary_of(project.out)["mean_reward"] is None


@pytest.mark.usefixtures("connected")
def test_a_wrong_url_stops_the_run_and_a_resume_can_mend_it(project):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "URL is wrong" in project.eval("--base-url", f"http://127.0.0.1:{deaf.getsockname()[1]}/v1", status=3)
    assert len(rows_of(project.out)) < 50
    project.resume("--base-url", project.endpoint.url)
    assert summary_of(project.out)["scored"] == 200


def test_warnings_show_and_errors_set_the_status_and_cannot_drive_the_terminal(project):
    project.edit("        return float(", '        assert task.answer != "1", trace.completion\n        return float(')
    project.edit("    def tasks(self):\n        return [", "    max_turn = 1\n\n    def tasks(self):\n        return [")
    project.endpoint.reply = lambda body: (
        "\x1b]0;owned\x07\x9b2J\ud800é" if number_in(body) == 1 else right_if_even(body)
    )
    printed = project.eval("-n", "3", status=1, variables={"PYTHONIOENCODING": "ascii"})
    assert "Did you mean max_turns?" in printed and "a rollout failed" not in printed
    assert "owned" in printed and not {"\x1b", "\x07", "\x9b"} & set(printed)
    assert (summary_of(project.out)["errors"], summary_of(project.out)["mean_reward"]) == (1, 1)


@pytest.mark.usefixtures("connected")
def test_a_timeout_is_an_error(project):
    project.endpoint.reply = lambda body: asyncio.Event().wait()
    project.eval("-n", "1", "--timeout", "0.2", status=1)
    assert rows_of(project.out)[0]["error"]["code"] == "deadline"


@pytest.mark.usefixtures("connected")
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


def test_a_log_that_cannot_be_written_does_not_end_the_run(connected):
    with (
        open("/dev/full", "w") as full,
        connected.start(*connected.new_run("-n", "3"), stdout=full, stderr=full) as run,
    ):
        assert run.wait() == 0
    assert summary_of(connected.out)["scored"] == 3


def test_connect_needs_a_choice_of_environment_and_keeps_budgets(connected):
    assert "Contest" in connected.eval(env=f"--connect {connected.address}", status=2)
    assert "tasks cannot be set from here" in connected.eval("--tasks", "quiz.py", status=2)
    connected.eval("-n", "2", "--max-turns", "3")
    assert "budget max_turns was 3, now 4" in connected.resume("--max-turns", "4", status=2)
    connected.resume("-n", "3")
    assert connected.asked() == [0, 1, 2]


def test_a_key_is_sent_to_a_guarded_daemon_and_found_again_by_a_resume(project):
    server, key = make_keys(project.path / "keys", {"me": Role("client")})
    address = f"tcp://127.0.0.1:{free_port()}"
    with Daemon("quiz.py:Quiz", "--keys", server, address=address, key=key, cwd=project.path) as daemon:
        project.eval("-n", "1", env=f"--connect {daemon.address} --key keys/{key.name}")
        project.resume("-n", "2", cwd=project.out)
    assert project.asked() == [0, 1]


def test_a_second_ctrl_c_ends_a_run_whose_daemon_is_slow_to_stop(project):
    project.endpoint.reply = lambda body: asyncio.Event().wait() if number_in(body) else "0"
    with project.start(*project.new_run("-n", "2")) as process:
        until(lambda: lines_of(project.out / "results.jsonl") and project.endpoint.open)
        (daemon,) = psutil.Process(process.pid).children()
        daemon.suspend()
        try:
            process.send_signal(signal.SIGINT)
            assert any("1/2 done" in line for line in process.stderr) and "1/2 done" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            with suppress(psutil.NoSuchProcess):
                daemon.resume()
        printed = process.stderr.read()
    assert "Resume with" in printed and "Traceback" not in printed
    assert summary_of(project.out)["scored"] == 1


def test_a_reload_onto_other_code_stops_the_run(project):
    project.endpoint.reply = lambda body: asyncio.Event().wait()
    with Daemon("quiz.py:Quiz", cwd=project.path) as daemon:
        project.address = daemon.address
        with project.start(*project.new_run("-n", "1")) as process:
            until(lambda: project.endpoint.open)
            project.edit("==", "!=")
            os.kill(daemon.pid, signal.SIGHUP)
            assert "code changed" in process.communicate()[1]
    assert process.returncode == 3


@pytest.mark.slow
def test_a_lost_daemon_stops_the_run(project):
    project.endpoint.reply = lambda body: asyncio.Event().wait()
    with project.start(*project.new_run("-n", "1")) as process:
        until(lambda: project.endpoint.open)
        (daemon,) = psutil.Process(process.pid).children()
        daemon.kill()
        assert "the daemon stopped answering" in process.communicate()[1]
    assert process.returncode == 3


def test_token_data_is_saved_and_survives_a_rescore(connected):
    def reply(body):
        choice = {"index": 0, "message": {"role": "assistant", "content": "0"}, "finish_reason": "stop"}
        choice |= {"token_ids": [7], "logprobs": {"content": [{"token": "0", "logprob": -0.5}]}}
        return web.json_response({"choices": [choice], "prompt_token_ids": [1, 2]})

    connected.endpoint.reply = reply
    connected.eval("-n", "1", "--tokens")
    connected.run("rescore", "out", "-o", "new")
    (sequence,) = decode_trace((connected.path / "new" / "results.jsonl").read_bytes()).sequences()
    assert (sequence.token_ids, sequence.mask, sequence.logprobs) == ([1, 2, 7], [0, 0, 1], [0, 0, -0.5])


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
