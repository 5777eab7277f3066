"""Runs the examples of the README and the manual, in a network namespace so that they can use their own ports."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from rolloutd.cli.main import build_parser
from rolloutd.server.config_sources import load_config
from tests.daemon import Daemon, rolloutd, until
from tests.rigs import netns
from tests.shared_data import ROOT, shared

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = ROOT / "docs/guides"

# What needs more than this test has, and the test that runs the same thing for real. Its flags are still checked here.
ELSEWHERE = {
    "examples/agent/": "tests/envs/agent/test_agent_example.py",
    "examples/async_grpo/": "tests/clients/test_async_example.py",
    "AgentPreset(": "tests/envs/agent/test_real_agents.py",
    "examples/grpo/": "tests/clients/test_trl.py",
    "class Quiz(": "tests/test_docs.py",  # The first guide, which is followed whole.
    "import Quiz": "tests/test_docs.py",
    "runs/flat": "tests/evals/test_flat_reward.py",
    "rolloutd.clients.trl": "tests/clients/test_trl.py",
    "rolloutd.clients.verl": "tests/clients/test_verl.py",
    "--runtime container": "tests/runtimes/test_remote_daemon.py",
    "--runtime prime": "tests/runtimes/test_remote_daemon.py",
    "--model my-policy --base-url": "tests/inference/test_diagnosis.py",
    "--model smol": "tests/inference/test_llama.py",
    "verifiers:": "tests/server/verifiers/test_releases.py",
    "harbor --tasks": "tests/envs/builtin/harbor/test_trials.py",
    "hf:": "tests/envs/tasks/test_task_files.py",
    "mcp_server_time": "tests/envs/tools/test_mcp.py",  # With stdio servers of its own.
    "required_secrets": "tests/envs/tools/test_tools_daemon.py",
    "repairs.py": "tests/runtimes/test_repositories_guide.py",
    "class Repairs(Env[": "tests/runtimes/test_repositories_guide.py",
    "rolloutd prepare": "tests/runtimes/test_disks_daemon.py",
    "RuntimeConformance": "tests/runtimes/test_conformance.py",
    "--launcher ray": "tests/server/cluster/test_ray_cluster.py",
    "rolloutd worker": "tests/server/cluster/test_joined.py",
}
RUN_BY_TESTS_DEPLOY = "deploy.md"
# Guides whose commands run as one script, with the file that the reader saves: its name, language and block.
FOLLOWED = {
    "first-environment.md": ("ask.py", "python", -1),
    "async-training.md": ("loop.py", "python", 0),
    "operating.md": ("rolloutd.toml", "toml", 0),
}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def commands(page):
    lines = "".join(blocks(page, "sh", "console")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("rolloutd ")]


def runs_here(text):
    return not any(mark in text for mark in ELSEWHERE)


def not_printed(page, printed):
    """The lines of output that the page shows and `printed` lacks, numbers and spacing aside."""

    def shape(line):
        return re.sub(r"-?\d+(\.\d+)?", "0", line).split()

    shapes = [shape(line) for line in printed.splitlines()]
    shown = "".join(blocks(page, "text")).splitlines()
    return [line for line in shown if line not in ("", "...") and shape(line) not in shapes]


def each(items):
    return [pytest.param(item, id=f"{page.name}-{number}") for page in PAGES for number, item in enumerate(items(page))]


def test_what_is_left_to_other_tests_has_one():
    assert [file for file in ELSEWHERE.values() if not (ROOT / file).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_have_real_flags(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for args in commands(page):
        words = [arg for arg in args if arg != "&" and not arg.startswith("2>")]
        assert build_parser(args[0]).parse_args(words).command == args[0]


@pytest.mark.parametrize("text", each(lambda page: blocks(page, "toml")))
def test_settings_load(text):
    settings = tomllib.loads(text)
    if not settings.keys() & {"project", "orchestrator"}:  # Those are pip's and prime-rl's.
        assert load_config([] if "envs" in settings else ["arithmetic"], base=settings, variables={}).envs


@pytest.fixture(scope="module")
def default_daemon():
    with netns.loopback_only(), Daemon("arithmetic", address="tcp://127.0.0.1:5000") as daemon:
        yield daemon


@pytest.mark.rig
@pytest.mark.parametrize("code", each(lambda page: blocks(page, "python")))
def test_python_runs(code, default_daemon, tmp_path):
    compile(code, "example.py", "exec")
    if not runs_here(code):
        return
    (tmp_path / "example.py").write_text(code)
    if "(Env[" in code:
        result = rolloutd("check", "example.py", "-n", "1", cwd=tmp_path)
    else:
        runner = ["-m", "pytest"] if "def test_" in code else []
        result = subprocess.run([sys.executable, *runner, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    said = result.stdout + result.stderr
    # The toy gives no verdicts, as the manual says.
    assert ("gave none of the verdicts" in said) if "judge(" in code else result.returncode == 0, said


def _lay_out_task_files(folder):
    import pyarrow
    import pyarrow.parquet

    shutil.copy(shared("data/HumanEval.jsonl.gz"), folder)
    (folder / "sums.py").write_text(blocks(ROOT / "README.md", "python")[0])
    (folder / "problems.csv").write_text("question,answer\nWhat is 2 + 3?,5\n")
    rows = [{"prompt": "What is 2 + 3?", "reward_model": {"ground_truth": "5"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train.parquet")


def _serve_until_ready(args, folder):
    log = folder / "serve.log"
    with log.open("w") as out:
        command = netns.command([Path(sys.executable).with_name("rolloutd"), *args])
        with subprocess.Popen(command, cwd=folder, stderr=out) as daemon, contextlib.ExitStack() as stack:
            stack.callback(daemon.terminate)
            until(lambda: daemon.poll() is not None or '"event": "ready"' in log.read_text())
    assert (daemon.returncode, '"event": "ready"' in log.read_text()) == (0, True), log.read_text()


@pytest.mark.rig
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands(page) and page.name not in (RUN_BY_TESTS_DEPLOY, *FOLLOWED)],
    ids=lambda page: page.name,
)
def test_commands_run(page, tmp_path):
    _lay_out_task_files(tmp_path)
    for args in commands(page):
        if not runs_here(" ".join(["rolloutd", *args])):
            continue
        if args[0] == "serve":
            _serve_until_ready(args, tmp_path)
            continue
        command = netns.command([Path(sys.executable).with_name("rolloutd"), *args])
        result = subprocess.run(
            command, cwd=tmp_path, env=netns.without_proxies(os.environ), capture_output=True, text=True
        )
        assert result.returncode == 0, f"{args}\n{result.stdout}{result.stderr}"


def run_script(steps, folder):
    """Runs shell lines with a loopback of their own, and stops what they leave in the background."""
    script = f"set -e; trap 'kill $(jobs -p) 2>&- || true; wait' EXIT\n{steps}"
    with tempfile.TemporaryDirectory(dir="/tmp") as state:  # pytest's folders are too long for sockets.
        variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "ROLLOUTD_STATE_DIR": state}
        return subprocess.run(
            netns.command(["bash", "-c", script]),
            cwd=folder,
            env=netns.without_proxies(os.environ) | variables,
            capture_output=True,
            text=True,
        )


@pytest.mark.rig
@pytest.mark.parametrize("name", FOLLOWED)
def test_a_guide_prints_what_it_shows(name, tmp_path):
    page, (file, language, index) = GUIDES / name, FOLLOWED[name]
    (tmp_path / file).write_text(blocks(page, language)[index])
    result = run_script("".join(filter(runs_here, blocks(page, "sh"))) + "wait", tmp_path)
    assert (result.returncode, not_printed(page, result.stdout)) == (0, []), result.stdout + result.stderr


@pytest.mark.rig
def test_the_first_guide_shows_the_files_that_init_writes(tmp_path):
    assert rolloutd("init", "quiz", cwd=tmp_path).returncode == 0
    written = [(tmp_path / "quiz" / name).read_text() for name in ("quiz.py", "test_quiz.py")]
    assert blocks(GUIDES / "first-environment.md", "python")[:2] == written
