"""Trials of small tasks, through a real daemon. A scripted model runs the commands that each request lists."""
# ruff: noqa: F401

import json
import shutil

import pytest
import tomli_w

from rolloutd.clients import Client, Model
from tests.daemon import Daemon, rolloutd
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.envs.builtin.harbor.tasks import DOCKERFILE, verdict, write_task
from tests.rigs.coding_agents import CLAUDE, installed
from tests.rigs.images import base_image, tools_image
from tests.rigs.podman import podman
from tests.shared_data import ROOT

pytestmark = pytest.mark.rig

SEPARATE = '[verifier]\nenvironment_mode = "separate"\n'
FROM_FILE = "#!/bin/bash\n. ./commands\n"
RUNS_THE_ANSWER = verdict("[ -f answer ] && . ./answer")
SERVE = """perl -e 'socket(S, 2, 1, 0); bind(S, pack("SnC4x8", 2, 8000, 127, 0, 0, 1)); listen(S, 5);
    while (accept(C, S)) { print C (-e "done" ? "yes" : "no"); close(C) }' &
until cat < /dev/tcp/127.0.0.1/8000; do sleep 0.05; done"""
STEPS = """
[[steps]]
name = "one"
min_reward = 0.5
[[steps]]
name = "two"
healthcheck = {command = "test -f one -a -f set-up", retries = 1}
verifier = {env = {WANTED = "two"}}
"""
STEP_FILES = {
    "instruction.md": None,
    "solution/solve.sh": None,
    "steps/one/instruction.md": "First.",
    "steps/two/instruction.md": "Second.",
    "steps/one/tests/test.sh": "#!/bin/bash\n{ cat one || echo 0; } > /logs/verifier/reward.txt",
    "tests/test.sh": verdict('[ -f "$(cat /tests/name)" -a "$WANTED" = two ]'),
    "tests/name": "overlaid",
    "steps/two/tests/name": "two",
    "steps/two/workdir/setup.sh": "touch set-up",
    "steps/one/solution/solve.sh": "echo 1 > one",
    "steps/two/solution/solve.sh": "touch two",
}
TASKS = {
    "plain": ("", {"tests/test.sh": b"\xef\xbb\xbf" + verdict("[ -f done ]").replace("\n", "\r\n").encode()}),
    "server": ("", {"tests/test.sh": verdict("grep yes < /dev/tcp/127.0.0.1/8000") + "sleep 0.3\n"}),
    "told": ("[verifier]\ntimeout_sec = 3", {"tests/test.sh": FROM_FILE}),
    "imported": ("[verifier]\ntimeout_sec = 3", {"tests/test.sh": RUNS_THE_ANSWER}),
    "imported-apart": (f'artifacts = ["/app"]\n{SEPARATE}', {"tests/test.sh": RUNS_THE_ANSWER}),
    "imported-steps": (STEPS, STEP_FILES | {"steps/one/tests/test.sh": RUNS_THE_ANSWER}),
    "lenient-steps": (STEPS.replace("0.5", "0").replace("test -f one -a -f set-up", "true"), STEP_FILES),
    "compared": (
        SEPARATE,
        {"tests/test.sh": verdict("grep -qxf /tests/expected /logs/artifacts/*"), "tests/expected": "42\n"},
    ),
    "misplaced": (
        f'artifacts = ["/app/done"]\n{SEPARATE}',
        {
            "environment/Dockerfile": DOCKERFILE + "RUN touch done",
            "tests/Dockerfile": "FROM debian:bookworm-slim\nCOPY test.sh /tests/\nRUN touch /app",
        },
    ),
    "users": (
        '[agent]\nuser = "worker"\n[verifier]\nuser = "judge"\nenv = {KEY = "${HARBOR_TEST_KEY}"}\n'
        '[environment]\nenv = {OTHER = "${HOME:-unread}"}',
        {"tests/test.sh": verdict('echo $(whoami) $HOME $KEY; [ "$KEY" = a-listed-secret -a -f done ]')},
    ),
    "separate": (
        'artifacts = ["/app/done", "missing", {source = "/out", exclude = ["*.tmp"]}, "/logs"]\n'
        f'{SEPARATE}user = "judge"\ncollect = [{{command = "echo hooked > /logs/artifacts/hook"}}]',
        {"tests/test.sh": "find /app /out /logs -type f | sort; [ -f done ] && echo 1 > /logs/verifier/reward.txt"},
    ),
    "bundled": (
        f'artifacts = ["/app/done"]\n{SEPARATE}',
        {
            "tests/Dockerfile": "FROM debian:bookworm-slim\nCOPY test.sh /tests/\n",
            "tests/test.sh": verdict('[ -f /app/done -a -z "$FROM_IMAGE" -a ! -e /tests/Dockerfile ]'),
        },
    ),
    "unbuildable": (SEPARATE, {"tests/Dockerfile": "FROM debian:bookworm-slim\nRUN echo no such package; false"}),
    "hurried": (
        "[agent]\ntimeout_sec = 3",
        {"tests/test.sh": verdict('a=$(cat done); sleep 0.3; [ "$a" = $(cat done) ]')},
    ),
    "steps": (STEPS, STEP_FILES),
    "final": ('multi_step_reward_strategy = "final"\n' + STEPS, STEP_FILES),
    "service": (
        '[environment]\nhealthcheck = {command = "test -f /app/done", interval_sec = 0.05, retries = 600}',
        {"environment/Dockerfile": DOCKERFILE + 'ENTRYPOINT ["sh", "-c", "sleep 0.3; touch done; exec \\"$@\\"", "-"]'},
    ),
    "unhealthy": ('[environment]\nhealthcheck = {command = "echo down; false", interval_sec = 0}', {}),
}


def follow_script(body):
    """The model's name maps each prompt, or "*", to its commands. A table is a call of `edit`."""
    scripts, messages = json.loads(body["model"]), body["messages"]
    commands = scripts.get(messages[1]["content"]) or scripts.get("*", [])
    done = sum(message["role"] == "tool" for message in messages)
    if not commands[done:]:
        return "Done."
    if isinstance(commands[done], dict):
        return tool_call("edit", f"call_{done}", **commands[done])
    return tool_call("bash", f"call_{done}", command=commands[done])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harbor")
    for name, task in TASKS.items():
        write_task(folder / "tasks" / name, *task)
    sandbox = {"cache_dir": str(folder / "cache"), "images": {"*": tools_image()}}
    (folder / "bubblewrap.toml").write_text(tomli_w.dumps({"sandbox": sandbox}))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module", params=["bubblewrap", pytest.param("container", marks=pytest.mark.slow)])
def play(request, folder):
    if request.param == "container":
        engine = request.getfixturevalue("podman")
        sandbox = {"cache_dir": str(folder / "cache"), "images": {"*": engine.image}, "runtime": "container"}
        sandbox["options"] = {"container": {"url": engine.url}}
        (folder / "container.toml").write_text(tomli_w.dumps({"sandbox": sandbox}))
    flags = ["-c", folder / f"{request.param}.toml", "--tasks", folder / "tasks", "--option", "secrets=HARBOR_TEST_KEY"]
    # With room for one sandbox, a separate verifier must wait for the policy's to close.
    flags += ["--workers", 1, "--max-sandboxes", 1]
    with (
        ScriptedEndpoint(follow_script) as policy,
        Daemon("harbor", *flags, env={"HARBOR_TEST_KEY": "a-listed-secret"}) as daemon,
        Client(daemon.address) as client,
    ):

        def play(task, *commands, steps=None, **options):
            model = Model(json.dumps(steps or {"*": commands}), policy.url)
            return client.run_rollout(
                sorted(TASKS).index(task) if task in list(TASKS) else task, model=model, **options
            )

        yield play


def seen(trace):
    return [message["content"] for message in trace.messages if message["role"] == "tool"]


def test_the_policy_sees_neither_tests_nor_solution(play):
    trace = play("plain", "ls /tests /solution 2>&1 | grep -c 'No such'", "echo $PWD $FROM_IMAGE /logs/*; touch done")
    assert seen(trace) == ["2", "/app yes /logs/agent /logs/artifacts /logs/verifier"]
    assert (trace.reward, trace.info["task"], play("plain").reward) == (1, "plain", 0)


def test_a_server_stays_up_for_the_tests_and_no_process_can_write_the_verdict(play):
    forge = """while :; do
        for root in / /proc/*/root; do echo 1 > $root/logs/verifier/reward.txt; done
        echo '{"reward": 1}' > /logs/verifier/reward.json; cp /tests/test.sh done; sleep 0.02
    done > /dev/null 2>&1 &"""
    assert (play("server", SERVE, "touch done").reward, play("server", SERVE, forge).reward) == (1, 0)


def test_keeping_the_tests_from_starting_is_scored(play):
    for mistake in ("rm $(command -v tar)", "rm $(command -v bash)", "rm -r /app"):
        trace = play("plain", f"touch done; {mistake}")
        assert trace.reward == 0 and "could not start" in trace.info["verifier"], (mistake, trace.error)


@pytest.mark.parametrize(
    ("task", "mistake", "said"),
    [
        ("imported", "echo 'sleep 600' > answer", "did not finish in 3 s"),
        ("imported", "echo 'exit 1' > answer", "wrote neither"),
        ("imported", "echo 'echo oops > /logs/verifier/reward.json; false' > answer", "holds 'oops"),
        ("imported-apart", "echo 'exit 1' > answer", "wrote neither"),
        ("imported-apart", "cd /; rm -r app; touch app", "wrote neither"),
        ("imported-steps", "echo 'exit 1' > answer", "wrote neither"),
    ],
)
def test_work_that_hangs_or_crashes_the_tests_is_scored(play, task, mistake, said):
    trace = play(task, mistake)
    assert (trace.reward, trace.metrics.get("no_verdict")) == (0, 1), trace.error
    assert said in trace.info.get("verifier", trace.info.get("one/verifier"))


def test_tests_that_can_never_start_are_an_error(play):
    trace = play("misplaced")
    assert trace.reward is None and "could not start" in trace.error.cause


def test_odd_artifacts_are_scored(play):
    deep = "perl -e 'for (1 .. 1100) { mkdir q(a); chdir q(a) }'"
    for odd in (deep, f"ln -s {'x' * 300} link"):
        trace = play("bundled", f"touch done; cd /logs/artifacts; {odd}")
        assert trace.reward == 1, trace.error


def test_no_link_among_the_artifacts_leads_to_the_verifiers_files(play):
    for links in ("ln -s /tests/expected answer", "ln -s /tests/expected a; ln a answer; ln a z"):
        assert play("compared", f"cd /logs/artifacts; {links}").reward == 0
    assert play("compared", "cd /logs/artifacts; echo 42 > a; ln a answer; ln a z").reward == 1


def test_a_shell_that_the_policy_broke_is_no_error(play):
    trace = play("plain", {"command": "create", "path": "/usr/bin/bash", "text": "-"}, "true")
    assert (trace.reward, seen(trace)[-1]) == (0, "[bash cannot be started any more]"), trace.error
    trace = play("lenient-steps", steps={"First.": ["echo 1 > one; rm -r /app"], "Second.": ["true"]})
    assert trace.reward == 0, trace.error


def told(play, commands):
    return play("told", f"cat > commands <<'END'\ncd /logs/verifier; {commands}\nEND")


def test_named_rewards_become_metrics(play):
    trace = told(play, """echo 0 > reward.txt; echo '{"reward": 0.25, "speed": 3}' > reward.json; exit 1""")
    assert (trace.reward, trace.metrics) == (0.25, {"speed": 3})
    assert told(play, """echo '{"a": 1, "b": 0}' > reward.json""").reward == 0.5


@pytest.mark.parametrize(
    ("commands", "code", "said"),
    [
        ("echo no network", "bad_reward", "wrote neither reward.json nor reward.txt"),
        ("echo no network; echo 1 > reward.txt; echo oops > reward.json", "bad_reward", "holds 'oops"),
        ("echo no network; echo 1 > reward.txt; sleep 600", "reward_timeout", "did not finish in 3 s"),
    ],
)
def test_without_a_verdict_there_is_an_error(play, commands, code, said):
    trace = told(play, commands)
    assert (trace.reward, trace.error.code) == (None, code)
    assert said in trace.error.cause and "no network" in trace.error.cause


def test_users_and_variables(play):
    trace = play("users", "echo $(whoami) $HOME $OTHER ${KEY:-no key}; touch done")
    assert (trace.reward, seen(trace)) == (1, ["worker /home/worker unread no key"])
    assert trace.info["verifier"].startswith("judge /home/judge") and "a-listed-secret" not in trace.info["verifier"]


def test_a_separate_verifier_gets_only_the_artifacts(play):
    trace = play("separate", "mkdir -p /out/a; touch done other /out/a/{kept,left.tmp}")
    listed = [line for line in trace.info["verifier"].split("\n") if line.startswith("/")]
    assert listed == ["/app/done", "/logs/artifacts/hook", "/logs/verifier/test-stdout.txt", "/out/a/kept"]
    assert trace.reward == 1 and "missing was not collected" in trace.info["verifier"]
    assert play("separate", "echo 1 > /logs/verifier/reward.txt").error.code == "bad_reward"
    assert (play("bundled", "touch done").reward, play("bundled").reward) == (1, 0)


def test_a_task_that_cannot_start_costs_no_token(play):
    for task, code, said in [
        ("unbuildable", "sandbox_setup", "no such package"),
        ("unhealthy", "sandbox_start", "down"),
    ]:
        trace = play(task)
        assert (trace.error.code, trace.turns) == (code, []) and said in trace.error.cause


def test_the_entry_point_runs_and_the_health_check_waits_for_it(play):
    assert seen(play("service", "ls")) == ["done"]


def test_a_policy_that_runs_out_of_time_is_stopped_and_graded(play):
    count = "echo 0 > done; while :; do echo $((n += 1)) > new; mv new done; sleep 0.05; done"
    trace = play("hurried", count)
    assert (trace.reward, trace.stop_condition, trace.truncated) == (1, "agent_timeout", True)
    trace = play("hurried", count, budgets={"max_seconds": 1.5})
    assert (trace.reward, trace.stop_condition) == (1, "max_seconds")


def test_steps_share_a_sandbox_and_stopping_early_earns_nothing(play):
    def rewards(first, second, **options):
        script = {"First.": [first], "Second.": [second]}
        return [play(task, steps=script, **options).reward for task in ("steps", "final")]

    assert rewards("echo 0.5 > one", "ls /tests/* || touch two") == [0.75, 1]
    assert rewards("echo 1 > one", "true") == [0.5, 0]
    assert rewards("echo 0.4 > one", "touch two") == [0.2, 0]
    assert rewards("echo 1 > one; touch two", "true", budgets={"max_turns": 1}) == [0.5, 0]
    trace = play("steps", steps={"First.": ["echo 1 > one; mkdir -p set-up"]})
    assert trace.reward == 0.5 and "health check" in trace.info["two/setup"]


def test_a_request_can_only_name_a_loaded_task(play):
    assert play({"prompt": "Hello.", "name": "plain", "_actor": "solution", "actor": "solution"}).reward == 0
    assert "no task named '../plain'" in play({"prompt": "Hello.", "name": "../plain"}).error.cause


def test_check_lists_the_bad_tasks_and_an_eval_leaves_them_out(folder, tmp_path):
    tasks = tmp_path / "tasks"
    shutil.copytree(ROOT / "examples/harbor", tasks)
    write_task(tasks / "steps", *TASKS["steps"])
    write_task(tasks / "free", files={"tests/test.sh": verdict("true")})
    write_task(tasks / "wrong", files={"solution/solve.sh": "echo no such tool; exit 3"})
    write_task(tasks / "sidecar", files={"environment/docker-compose.yaml": "services: {db: {}}"})
    flags = ["harbor", "-c", folder / "bubblewrap.toml", "--tasks", tasks]

    checked = rolloutd("check", *flags, "-n", 1, "--save-bad", "bad.txt", cwd=tmp_path)
    assert (checked.returncode, (tmp_path / "bad.txt").read_text()) == (1, "free\nwrong\n"), checked.stderr
    for said in ["2 of 4", "free: an empty attempt scored 1", "wrong: the solution scored 0", "no such tool", "(db)"]:
        assert said in checked.stdout

    prepared = rolloutd("prepare", *flags)
    assert prepared.returncode == 0 and "2 ready, 0 failed" in prepared.stdout, prepared.stdout

    run = rolloutd("eval", *flags, "--option", "exclude_from=bad.txt", "--model", "toy", "-o", "out", cwd=tmp_path)
    assert run.returncode == 0 and "sidecars (db)" in run.stderr, run.stderr
    rows = (tmp_path / "out/results.jsonl").read_text()
    assert [name for name in ("sort-names", "steps", "free", "wrong") if f'"{name}"' in rows] == ["sort-names", "steps"]


def test_options_for_a_missing_verdict_and_for_weights(folder, tmp_path):
    write_task(tmp_path / "task", *TASKS["imported"])
    flags = ["-c", folder / "bubblewrap.toml", "--tasks", tmp_path, "--option", "no_verdict=error"]
    flags += ["--option", 'weights={"fast": 1}', "--workers", 1]
    with (
        ScriptedEndpoint(follow_script) as policy,
        Daemon("harbor", *flags) as daemon,
        Client(daemon.address) as client,
    ):
        crashed, wrong, right = (
            client.run_rollout(0, model=Model(json.dumps({"*": [f"echo {answer} > answer"]}), policy.url))
            for answer in ("exit", "false", "true")
        )
    assert crashed.reward is None and "wrote neither" in crashed.error.cause
    assert wrong.reward == 0
    assert right.reward is None and "`weights` names fast" in right.error.cause


def test_an_agent_preset_gets_the_instruction_and_is_graded_after_an_error(folder, tmp_path):
    """A script that makes one model call stands in for the agent."""
    (program := tmp_path / "agent/codex").parent.mkdir()
    program.write_text(
        """#!/bin/bash
        [ "$(whoami) $(cat)" = "worker Make the file done." ] && touch done
        key=$(echo "$*" | grep -oP "bearer_token='\\K[^']+")
        body='{"model": "m", "messages": [{"role": "user", "content": "Hello."}]}'
        address=${OPENAI_BASE_URL#http://}; address=${address%/v1}; exec 3<> /dev/tcp/${address/://}
        printf '%s\\r\\n' "POST /v1/chat/completions HTTP/1.0" "Authorization: Bearer $key" \\
            "Content-Type: application/json" "Content-Length: ${#body}" "" >&3
        printf %s "$body" >&3; cat <&3; exit 1"""
    )
    program.chmod(0o755)
    write_task(tmp_path / "task", '[agent]\nuser = "worker"')
    flags = ["-c", folder / "bubblewrap.toml", "--option", "agent=codex", "--option", f"agent_folder={program.parent}"]
    checked = rolloutd("check", "harbor", "--tasks", tmp_path / "task", *flags)
    assert checked.returncode == 0 and "1 scored, 0 failed, mean reward 1." in checked.stdout, checked.stdout


@pytest.mark.slow
def test_claude_code_works_as_the_tasks_user(tmp_path):
    def reply(body):
        if body.get("tools") and all(message["role"] != "tool" for message in body["messages"]):
            return tool_call("Bash", command="[ $(whoami) = worker ] && touch /app/done")
        return "Done."

    write_task(tmp_path / "task", '[agent]\nuser = "worker"')
    sandbox = {"cache_dir": str(tmp_path / ".cache"), "images": {"*": base_image()}}
    (config := tmp_path / "settings.toml").write_text(tomli_w.dumps({"sandbox": sandbox}))
    flags = ["--option", f"agent={CLAUDE}", "--option", f"agent_folder={installed(CLAUDE)}", "--tasks", tmp_path]
    with (
        ScriptedEndpoint(reply) as engine,
        Daemon("harbor", "-c", config, *flags) as daemon,
        Client(daemon.address) as client,
    ):
        trace = client.run_rollout(0, model=Model("policy", engine.url))
    assert (trace.reward, trace.error) == (1, None)
    assert "Make the file done." in json.dumps(trace.messages)
