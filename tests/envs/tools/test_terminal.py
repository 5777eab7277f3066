"""The `bash` and `edit` tools, as a model uses them."""
# ruff: noqa: F401, F811

import pytest

from rolloutd.envs import Env, Sandbox, SandboxSpec, Task, Terminal, reward
from rolloutd.envs.testing import run_rollout, tool_call
from tests.rigs.podman import podman
from tests.runtimes.local import need_bubblewrap, runtime

ALIVE = 'grep -qs "^State:.[^ZX]" /proc/$%s/status && echo alive || echo ended'


def answers(runtime, steps, **options):
    """What the model is told for each step: a command, or the arguments of an edit."""

    class Repairs(Env[Task]):
        tools = (Terminal(**options),)

        def tasks(self):
            return [Task(prompt="-")]

        @reward
        async def has_sandbox(self, box: Sandbox) -> float:
            return float((await box.run("true")).exit_code == 0)

    calls = [tool_call("bash", command=step) if isinstance(step, str) else tool_call("edit", **step) for step in steps]
    trace = run_rollout(Repairs, replies=[*calls, "done"], runtime=runtime, max_turns=99)
    assert (trace.reward, trace.metrics.get("tool_errors")) == (1, None)
    return [message["content"] for message in trace.messages if message["role"] == "tool"]


def check(runtime, steps, **options):
    assert list(zip(dict(steps), answers(runtime, dict(steps), **options), strict=True)) == steps


def check_persistence(runtime, timeout):
    state = "echo \"${PWD##*/} $plain $shared ${list[1]} $(greet) $(sh -c 'echo $shared$plain')\"; " + ALIVE % "job"
    expected = "a b 1 2 y hello 2\nalive"
    steps = [
        ("mkdir 'a b'; cd 'a b'; plain=1 list=(x y); export shared=2; greet() { echo hello; }", "[exit status 0]"),
        ("sleep 600 & job=$!", "[exit status 0]"),
        (state, expected),
        ("echo out; echo err >&2; printf part; (exit 3)", "out\nerr\npart\n[exit status 3]"),
        ("echo $?; cat; read line", "3\n[exit status 1]"),
        ("echo leaving; exit 4", "leaving\n[the shell exited with status 4, and was started again]"),
        (f"{state} ", expected),
        (
            "echo so far; sh -c 'trap \"\" TERM HUP; echo $$ > pid; sleep 600'; echo never",
            f"so far\n[timed out after {timeout} s, and was killed]",
        ),
        (f"{state}; slow=$(< pid); {ALIVE % 'slow'}", f"{expected}\nended"),
        ("kill -9 $$", "[the shell exited with status 137, and was started again]"),
        (f"{state}  ", expected),
    ]
    check(runtime, steps, timeout=timeout)


def test_the_folder_variables_and_jobs_outlast_an_exit_a_kill_and_a_timeout(runtime):
    check_persistence(runtime, 1.5)


@pytest.mark.rig
def test_they_do_so_in_a_container_too(podman, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", podman.url)
    monkeypatch.setattr(Env, "sandbox_for", lambda *_: SandboxSpec(image=podman.image))
    check_persistence("container", 3)


def test_nothing_that_a_command_does_to_its_shell_breaks_the_next():
    need_bubblewrap()
    harms = ["echo 'open", "if true; then", "exec > /dev/null 2>&1", "set -e; false", "set -u; echo $no", "break"]
    harms += ["continue", "IFS=x; PATH=", "exec true", "echo a\0b", "cat <<END\nno end", "kill -9 -1"]
    harms += ["trap 'echo t > /dev/null' DEBUG", "printf '\\377\\0'; rm -rf /tmp/.[!.]*", "alias printf=: read=:"]
    said = answers("bubblewrap", [step for harm in harms for step in (harm, "echo well")], timeout=20)
    assert dict(zip(harms, said[1::2], strict=True)) == dict.fromkeys(harms, "well")


def test_a_shell_whose_supervisor_was_killed_takes_no_next_command():
    need_bubblewrap()
    said = answers("bubblewrap", ["kill -9 $PPID", "echo well", "kill -9 -1", "echo well"] * 10, timeout=20)
    assert set(said[1::2]) == {"well"}
    assert set(said[::2]) == {"[the shell exited with status 137, and was started again]"}


def test_a_loop_in_the_shell_itself_and_a_flood_time_out():
    need_bubblewrap()
    steps = ["kept=1", "while :; do :; done", "yes", "set -n", "echo $kept"]
    _, loop, flood, _, after = answers("bubblewrap", steps, timeout=0.7, max_output=100)
    assert (loop, after) == ("[timed out after 0.7 s, and was killed]", "1")
    assert flood.startswith("y\ny\n") and flood.endswith(loop) and len(flood) < 200


def test_long_output_keeps_both_ends():
    need_bubblewrap()
    size = sum(len(f"{number}\n") for number in range(1, 400_001))
    steps = [
        ("seq 400000", f"1\n2\n3\n4\n5\n6\n7\n\n[{size - 28} bytes left out]\n399999\n400000"),
        ("printf 'é%.0s' {1..28}", "é" * 28),
    ]
    check("bubblewrap", steps, max_output=28)


def test_edit_views_creates_and_replaces():
    need_bubblewrap()
    path = {"path": "new/f.txt"}
    said = answers(
        "bubblewrap",
        [
            path | {"command": "create", "text": "one\r\ntwo\r\nthree\r\n"},
            "chmod +x new/f.txt; mkfifo fifo; seq 100 > long",
            path | {"command": "replace", "old": "one\ntwo", "new": "é\n2"},
            path | {"command": "view", "start": 2, "end": 2},
            "test -x new/f.txt && cat -v new/f.txt",
            {"command": "view", "path": "long"},
            path | {"command": "replace", "old": "e"},
            path | {"command": "replace", "old": "four"},
            {"command": "view", "path": "missing"},
            {"command": "view", "path": "fifo"},
            {"command": "create", "path": "/usr/f", "text": ""},
        ],
        max_output=30,
    )
    assert said[2:5] == ["Edited /workspace/new/f.txt:\n1\té\n2\t2\n3\tthree", "2\t2", "M-CM-)^M\n2^M\nthree^M"]
    assert said[5].endswith("7\t7\n[the file has 100 lines. To see more, view from line 8]")
    faults = ["more than once", "does not occur", "No such file", "Not a regular file", "Read-only"]
    assert [fault in text for fault, text in zip(faults, said[6:], strict=True)] == [True] * 5, said[6:]
