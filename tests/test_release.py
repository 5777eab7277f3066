"""Today's code works with the clients, daemons, eval folders and keys of 0.1.0. tests/rigs/release.sh installs it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from rolloutd.clients import BadRequest, Client, Forbidden, Model
from tests.daemon import Daemon, alive, free_port, rolloutd, until
from tests.shared_data import ROOT, unavailable

pytestmark = pytest.mark.rig

PEER = ROOT / ".peers" / "release"
PYTHONS = {"release": PEER / "bin" / "python", "today": sys.executable}
ENV, CASES = (ROOT / "tests" / "rigs" / name for name in ("release_env.py", "release_cases.py"))
BOTH_WAYS = pytest.mark.parametrize(
    ("client", "daemon"), [("release", "today"), ("today", "release")], ids=["old client", "old daemon"]
)


@pytest.fixture(scope="module", autouse=True)
def installed():
    if not (PEER / ".ready").exists():
        unavailable("the release is not installed: run tests/rigs/release.sh")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release") / "keys"
    subprocess.run([PEER / "bin" / "rolloutd", "keygen", folder], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def daemons(keys):
    def serve(python):
        args = f"sums={ENV}:Sums", f"contest={ENV}:Contest", "--workers", "1", "--keys", keys / "server.key"
        in_place_of_ours = ["sh", "-c", 'shift; exec "$0" "$@"', python]
        return Daemon(*args, address=f"tcp://127.0.0.1:{free_port()}", key=keys / "client.key", prefix=in_place_of_ours)

    with serve(PYTHONS["release"]) as release, serve(PYTHONS["today"]) as today:
        yield {"release": release, "today": today}


@pytest.fixture
def run_case(daemons, keys, tmp_path):
    def run(case, client, daemon):
        command = [PYTHONS[client], "-P", CASES, case, daemons[daemon].address, keys / "client.key", tmp_path]
        ran = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert ran.returncode == 0 and not ran.stderr, ran.stderr
        return ran.stdout

    return run


def is_the_release(origin):
    return origin["version"] == "0.1.0" and Path(origin["file"]).resolve().is_relative_to(PEER.resolve())


@BOTH_WAYS
def test_exactly_one_side_is_the_release(run_case, client, daemon):
    origins = json.loads(run_case("origins", client, daemon))
    assert is_the_release(origins["client"]) == (client == "release")
    assert is_the_release(origins["daemon"]) == (daemon == "release")


@BOTH_WAYS
@pytest.mark.parametrize(
    "case", ["rollout", "group", "stream", "tokens", "score", "cancel", "status", "refusal", "late_member"]
)
def test_a_client_and_a_daemon_of_different_versions_agree(run_case, case, client, daemon):
    run_case(case, client, daemon)


def test_an_old_client_gets_one_whole_reply_though_a_late_member_is_slow_to_stop(run_case):
    run_case("late_member_that_is_slow_to_stop", "release", "today")


def test_a_pause_on_an_old_daemon_is_a_clear_error_and_leaves_the_client_as_it_was(daemons, keys):
    with Client(daemons["release"].address, key=keys / "client.key") as client:
        for call in (client.pause, lambda: client.resume(policy_version=3)):
            with pytest.raises(BadRequest, match="Upgrade it"):
                call()
        trace = client.run_rollout(0, model=Model("toy", tokens=True), env="sums", policy_version=1)
    assert (trace.reward, trace.policy_version, set(trace.sequences()[0].versions)) == (1, 1, {-1})


def succeed(*args, **options):
    ran = rolloutd(*args, **options)
    assert ran.returncode == 0 and "Traceback" not in ran.stderr, ran.stdout + ran.stderr


def test_the_releases_keys_keep_their_roles_and_can_be_added_to(daemons, keys):
    address = daemons["today"].address
    with Client(address) as stranger, pytest.raises(Forbidden):
        stranger.status()
    assert rolloutd("reload", "--connect", address, "--key", keys / "client.key").returncode != 0
    succeed("keygen", keys, "--add", "newcomer")
    succeed("reload", "--connect", address, "--key", keys / "operator.key")
    for holder in ("client", "newcomer"):
        with Client(address, key=keys / f"{holder}.key") as client:
            assert client.run_rollout(0, model=Model("toy"), env="sums").reward == 1


def lines_of(run):
    results = run / "results.jsonl"
    return results.read_bytes().splitlines(keepends=True) if results.exists() else []


def whole_rows(run, tasks, reward):
    """Each of two rollouts of each task is there once, with its conversation, tokens and reward."""
    rows = sorted(map(json.loads, lines_of(run)), key=lambda row: (row["task_idx"], row["rollout"]))
    assert [(row["task_idx"], row["rollout"]) for row in rows] == [(task, n) for task in range(tasks) for n in (0, 1)]
    assert len({row["id"] for row in rows}) == len(rows)
    for row in rows:
        assert [message["content"] for message in row["messages"]] == [
            f"What is {row['task_idx']} + 3?",
            row["completion"],
        ]
        assert (row["reward"], row["error"], len(row["turns"]), len(row["token_rows"])) == (reward, None, 1, 1)
    return rows


def interrupt_the_releases_eval(folder, env, ending, variables):
    """The first four tasks finish, and the rest wait for a gate."""
    flags = "--model", "toy", "--tokens", "-r", "2", "--workers", "1", "-o", "run"
    command = [PEER / "bin" / "rolloutd", "eval", f"sums.py:{env}", *flags]
    with subprocess.Popen(command, cwd=folder, env=os.environ | variables) as process:
        try:
            until(
                lambda: process.poll() is not None or sum(line[-1:] == b"\n" for line in lines_of(folder / "run")) == 8
            )
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(ending)
            process.wait(60)
        finally:
            process.kill()
    until(lambda: not any(map(alive, descendants)))


@pytest.fixture
def variables():
    with tempfile.TemporaryDirectory(dir="/tmp") as state:
        yield {"ROLLOUTD_STATE_DIR": state}


@pytest.mark.parametrize(
    ("env", "reward", "ending"),
    [("Sums", 1, signal.SIGTERM), ("Contest", 1 + 2, signal.SIGKILL)],
    ids=["Sums", "Contest"],
)
def test_an_interrupted_eval_of_the_release_is_viewed_rescored_and_resumed(tmp_path, variables, env, reward, ending):
    shutil.copy(ENV, tmp_path / "sums.py")
    run, here = tmp_path / "run", {"cwd": tmp_path, "env": variables}
    interrupt_the_releases_eval(tmp_path, env, ending, variables)
    kept, old_rows = lines_of(run), whole_rows(run, 4, reward)
    assert all(is_the_release(row["info"]) for row in old_rows)
    if ending == signal.SIGKILL:
        with (run / "results.jsonl").open("ab") as results:
            results.write(kept[0][:100])  # As if it had come in the middle of a write.

    def shown():
        succeed("view", run, **here)
        return sorted(re.findall(r'id="r(\d+-\d+)"', (run / "view.html").read_text()))

    assert shown() == [f"{task}-{n}" for task in range(4) for n in (0, 1)]

    succeed("rescore", run, "-o", "rescored", **here)
    for old, new in zip(old_rows, whole_rows(tmp_path / "rescored", 4, reward), strict=True):
        assert all(new[field] == old[field] for field in ("id", "messages", "info", "stop_condition"))
        assert old["token_rows"][0].items() <= new["token_rows"][0].items()

    (tmp_path / "gate").touch()
    succeed("eval", "--resume", run, **here)
    assert lines_of(run)[:8] == kept
    assert [is_the_release(row["info"]) for row in whole_rows(run, 8, reward)] == [True] * 8 + [False] * 8
    summary = json.loads((run / "summary.json").read_text())
    assert [summary[field] for field in ("scored", "errors", "missing", "mean_reward")] == [16, 0, 0, reward]
    assert shown() == [f"{task}-{n}" for task in range(8) for n in (0, 1)]
