# ruff: noqa: F401, F811
import json

import pytest

from rolloutd.envs.builtin.shell import Shell
from rolloutd.envs.testing import run_group, run_rollout, tool_call
from rolloutd.protocol.errors import SetupError
from tests.runtimes.local import need_bubblewrap, runtime

TASK = {
    "prompt": "Sort names.txt into sorted.txt.",
    "files": {"names.txt": "b\na\n"},
    "check": "./checks/run.sh",
    "check_files": {"checks/run.sh": "#!/bin/sh\ncmp sorted.txt checks/want.txt\n", "checks/want.txt": "a\nb\n"},
}
SOLVE = "sort names.txt > sorted.txt"


def script(*commands):
    return [*(tool_call("shell", command=command) for command in commands), "Done."]


def seen(trace):
    return [message["content"] for message in trace.messages if message["role"] == "tool"]


def test_the_model_sees_its_files_but_not_the_checks(runtime):
    solved, idle = run_group(Shell, TASK, replies=[script("find . -type f", SOLVE), script()], runtime=runtime)
    assert seen(solved) == ["./names.txt\n[exit status 0]", "[exit status 0]"]
    assert (solved.reward, idle.reward) == (1, 0)
    assert "sorted.txt" in idle.info["check"]


TRAPS = [
    "mkdir checks; printf '#!/bin/sh\\n' > checks/run.sh; chmod 555 checks/run.sh checks",
    "mkdir checks; ln -s ../sorted.txt checks/want.txt",
    "mkdir checks; ln -s /dev/null checks/run.sh; mkfifo checks/want.txt",
    "mkdir -p checks/run.sh/deep",
    "ln -s /usr checks",
    "setsid sh -c 'while :; do cp checks/want.txt sorted.txt; done' > /dev/null 2>&1 &",
]


def test_what_was_planted_for_the_check_neither_passes_nor_fails_it(runtime):
    traps = [trap for trap in TRAPS if runtime == "bubblewrap" or "/usr" not in trap]
    replies = [script(trap) for trap in traps] + [script(SOLVE, trap) for trap in traps]
    traces = run_group(Shell, TASK, replies=replies, runtime=runtime)
    assert [trace.reward for trace in traces] == [0] * len(traps) + [1] * len(traps)


def test_a_full_disk_is_the_models_doing():
    need_bubblewrap()
    task = TASK | {"sandbox": {"disk": "2MiB"}}
    trace = run_rollout(Shell, task, replies=script(SOLVE, "cat /dev/zero > /tmp/fill"), runtime="bubblewrap")
    assert trace.reward == 0 and "No space left" in trace.info["check"]


def test_expected_output_defeats_an_early_exit():
    task = {"prompt": "Write f.", "check": "python -c 'import f; print(f.f(6))'", "expected_output": "36\r\n"}
    replies = [script("echo 'def f(n): return n * n' > f.py"), script("echo 'import os; os._exit(0)' > f.py")]
    assert [trace.reward for trace in run_group(Shell, task, replies=replies, runtime="subprocess")] == [1, 0]


@pytest.mark.parametrize("keep", [True, False])
def test_a_task_can_ask_for_a_running_process(keep):
    task = {"prompt": "Start it.", "check": "kill -0 $(cat pid)", "keep_processes": keep}
    assert run_rollout(Shell, task, replies=script("sleep 600 & echo $! > pid"), runtime="subprocess").reward == keep


def test_the_model_is_told_of_limits_and_goes_on():
    replies = script("seq 1000; exit 3", "echo a\0b", SOLVE)
    trace = run_rollout(Shell, TASK, replies=replies, runtime="subprocess", options={"max_output": 40})
    long, nul, _ = seen(trace)
    assert long.startswith("1\n2\n") and "left out" in long and long.endswith("1000\n[exit status 3]")
    assert "NUL" in nul and trace.reward == 1
    late = run_rollout(Shell, TASK, replies=script("sleep 600"), runtime="subprocess", options={"command_timeout": 0.1})
    assert seen(late) == ["[timed out after 0.1 s]"]


def test_calls_of_one_turn_run_in_order():
    turn = tool_call("shell", command="sleep 0.1; echo first > f")
    turn["tool_calls"] += tool_call("shell", command="cat f")["tool_calls"]
    assert seen(run_rollout(Shell, TASK, replies=[turn, "Done."], runtime="subprocess"))[1].startswith("first")


def test_a_rollout_out_of_turns_is_still_checked():
    trace = run_rollout(Shell, TASK, replies=script(SOLVE, "true", "true"), runtime="subprocess", max_turns=2)
    assert (trace.reward, trace.stop_condition) == (1, "max_turns_reached")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"check": " "}, "must be a command"),
        ({"files": {"../x": ""}}, "below the working folder"),
        ({"check_files": {"/tmp/x": ""}}, "below the working folder"),
        ({"files": {"a": "", "a/b": ""}}, "both a file and the folder"),
        ({"sandbox": {"gpu": "A100"}}, "cannot enforce gpu"),
    ],
)
def test_a_broken_task_stops_the_start(tmp_path, change, message):
    need_bubblewrap()
    (tmp_path / "tasks.jsonl").write_text(json.dumps(TASK | change))
    with pytest.raises(SetupError, match=message):
        run_rollout(Shell, replies="", tasks=tmp_path / "tasks.jsonl", runtime="bubblewrap")


@pytest.mark.parametrize(
    ("check", "check_files", "cause"),
    [
        ("no-such-program sorted.txt", {}, "no-such-program: command not found"),
        ("test -f sorted.txt && LC_ALL=C no-such-program | grep ok", {}, "command not found"),
        ("no-such-program || exit 1", {}, "command not found"),
        ("./check.sh", {}, "neither files nor check_files"),
        ("python3 tests/verify.py", {}, "neither files nor check_files"),
        ("./check.sh", {"check.sh": "#!/bin/sh\nset -e\nno-such-program\n"}, "command not found"),
        ("./check.sh", {"check.sh": "#!/no/such/python\n"}, "needs '/no/such/python'"),
        ("./check.sh", {"check.sh": "true"}, "not executable"),
        ("python3 -I check.py", {"check.py": "def ("}, "SyntaxError"),
        ('[ "$(no-such-program sorted.txt)" = ok ]', {}, "command not found"),
        ("if true; then", {}, "syntax error"),
    ],
)
def test_a_broken_check_is_an_error_before_any_token_is_spent(check, check_files, cause):
    task = TASK | {"check": check, "check_files": check_files}
    trace = run_rollout(Shell, task, replies=script(SOLVE), runtime="subprocess", allow_errors=True)
    assert (trace.reward, trace.error.code, trace.turns) == (None, "bad_reward", [])
    assert cause in trace.error.cause


@pytest.mark.parametrize(
    "check",
    [
        "./solve",
        "sh ./solve",
        "PATH=.:$PATH solve",
        "./solve || no-such-program",
        "ok() { ./solve; }; ok",
        "python3 -c 'import sys; print(1)' > /dev/null 2>&1 && ./solve",
        'X="a b; c" ./solve # it is; fine',
        "cat <<END\nno command\nEND\n./solve",
        "find . -name solve -exec true {} \\; -print && ./solve",
    ],
)
def test_the_model_cannot_make_a_check_look_broken(check):
    task = {"prompt": "Write the program.", "check": check}
    write = "printf '#!/bin/sh\\n%s\\n' '{}' > solve; chmod +x solve"
    replies = [script(write.format("true")), script(), script(write.format("no-such-program"))]
    assert [trace.reward for trace in run_group(Shell, task, replies=replies, runtime="subprocess")] == [1, 0, 0]
