"""A trial of a Harbor task in which the work takes no time, under rolloutd and under Harbor. Needs root."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any

import tomli_w

from rolloutd.clients import Client, Model
from tests.daemon import Daemon
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.envs.builtin.harbor.tasks import write_task
from tests.rigs.docker import PROGRAMS, Docker, docker_service
from tests.rigs.images import base_image
from tests.shared_data import ROOT

from .figures import Figure, require, times_less

HARBOR = ROOT / ".peers" / "harbor" / "bin" / "harbor"
COMPOSE = ROOT / ".peers" / "compose" / "bin" / "docker-compose"
PEER = "Harbor 0.26.0 on Docker"

# By default, Docker waits 10 s for the `sleep` in Harbor's container to stop. These settings spare Harbor that.
QUICK_COMPOSE = {"services": {"main": {"network_mode": "none", "stop_grace_period": "0s"}}}


def solve(body: dict[str, Any]) -> Any:
    return "Done." if body["messages"][-1]["role"] == "tool" else tool_call("bash", command="touch done")


def ours(stack: ExitStack, folder: Path, sandbox: dict[str, Any], model: Model, trials: int) -> Callable[[], float]:
    """Gives a function that takes one sample. With one slot, a trial starts only after the teardown of the last."""
    config = folder / f"{sandbox['runtime']}.toml"
    config.write_text(tomli_w.dumps({"sandbox": sandbox | {"cache_dir": str(folder / "cache")}}))
    flags = ["--workers", 1, "--slots", 1, "--max-slots", 1, "--option", 'sandbox={"network": "none"}']
    daemon = stack.enter_context(Daemon("harbor", "-c", config, "--tasks", folder / "task", *flags))
    client = stack.enter_context(Client(daemon.address))

    def trial() -> None:
        trace = client.run_rollout(0, model=model)
        require(trace.reward == 1, "each of rolloutd's trials must score 1", trace.error, trace.info)

    def sample() -> float:
        trial()  # Its teardown is timed in place of the last trial's. The very first also prepares the disk.
        started = time.perf_counter()
        for _ in range(trials):
            trial()
        return (time.perf_counter() - started) / trials

    return sample


def theirs(folder: Path, docker: Docker) -> float:
    """By Harbor's own record of a trial's start and end, which leaves out the start of its program and of its job."""
    jobs = tempfile.mkdtemp(dir=folder)
    variables = {"PATH": f"{PROGRAMS}/bin:{os.defpath}", "HOME": str(folder), "DOCKER_HOST": docker.url}
    command = [HARBOR, "run", "--path", folder / "task", "--agent", "oracle", "--jobs-dir", jobs, "--quiet", "--yes"]
    command += ["--n-attempts", "2", "--n-concurrent", "1", "--extra-docker-compose", folder / "quick.yaml"]
    done = subprocess.run(command, env=variables | {"HARBOR_TELEMETRY": "0"}, capture_output=True, text=True)
    results = [json.loads(path.read_text()) for path in Path(jobs).glob("*/*/result.json")]
    require(len(results) == 2, "Harbor must run two trials", done.stdout, done.stderr)
    for result in results:
        scored = (result["verifier_result"] or {}).get("rewards") == {"reward": 1}
        require(scored, "each of Harbor's trials must score 1", result["exception_info"])
    last = max(results, key=lambda result: result["started_at"])  # The first may import modules.
    return (datetime.fromisoformat(last["finished_at"]) - datetime.fromisoformat(last["started_at"])).total_seconds()


def trial_overhead(quick: bool) -> list[Figure]:
    require(HARBOR.exists() and os.geteuid() == 0, "it needs root, and Harbor. Run tests/rigs/harbor.sh")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        docker = stack.enter_context(docker_service())
        toml = f'[environment]\ndocker_image = "{docker.image}"\nworkdir = "/tmp"\n'
        write_task(folder / "task", files={"task.toml": toml})
        (folder / "quick.yaml").write_text(json.dumps(QUICK_COMPOSE))
        (plugins := folder / ".docker" / "cli-plugins").mkdir(parents=True)
        shutil.copy(COMPOSE, plugins)
        model = Model("policy", stack.enter_context(ScriptedEndpoint(solve)).url)
        on_bubblewrap = {"runtime": "bubblewrap", "images": {docker.image: base_image()}}
        on_docker = {"runtime": "container", "options": {"container": {"url": docker.url}}}
        sides = [
            ours(stack, folder, on_bubblewrap, model, 2 if quick else 20),
            ours(stack, folder, on_docker, model, 1 if quick else 3),
            lambda: theirs(folder, docker),
        ]
        rounds = [[sample() for sample in sides] for _ in range(1 if quick else 5)]
    bubblewrap, container, harbor = map(list, zip(*rounds, strict=True))
    return [
        Figure("overhead of a Harbor trial, on bubblewrap", "ms", bubblewrap, times_less(10), PEER, harbor),
        Figure("overhead of a Harbor trial, on Docker", "ms", container, None, PEER, harbor),
    ]
