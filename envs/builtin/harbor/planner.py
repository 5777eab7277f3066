"""Makes a task's plan from its folder, for the operator's runtime."""

import os
import re
from pathlib import Path
from typing import Any

from ....protocol.errors import SetupError
from ....runtimes import SandboxSpec
from ....runtimes.manager import check_spec
from ....runtimes.runtime import DEFAULT
from ....runtimes.settings import RuntimeSettings
from ....runtimes.spec import MIB
from .compose import find_compose, read_main_service
from .files import BadTask, read_instruction, select
from .options import HarborOptions
from .plan import ARTIFACTS, BoxPlan, StepPlan, TaskPlan, VerifierPlan, covers_tests
from .schema import MAIN, Artifact, Environment, Network, Step, TaskToml

VERIFIER_TIMEOUT = 600
PROCESSES = 1024  # Harbor sets no limit, and a runtime's default is too few for a parallel build.

_HOST_VARIABLE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")


def fill_variables(env: dict[str, str], listed: list[str]) -> dict[str, str]:
    """Replace each value `${NAME}` or `${NAME:-default}`. A variable that is not `listed` counts as unset."""
    filled = dict(env)
    for key, value in env.items():
        if found := _HOST_VARIABLE.fullmatch(value):
            name, default = found.groups()
            if name not in listed and default is None:
                raise SetupError(f"it reads the host's variable {name}. To allow that, add --option secrets={name}")
            filled[key] = os.environ[name] if name in listed else default
    return filled


class Planner:
    """`plan` raises BadTask for a faulty task, and SetupError for one that cannot run here."""

    def __init__(self, folder: Path, toml: TaskToml, options: HarborOptions, runtime: RuntimeSettings) -> None:
        self.notices: list[str] = []  # How the task will run differently from what it asks for.
        self._folder, self._toml, self._options, self._runtime = folder, toml, options, runtime
        self._runtime_name = runtime.runtime or DEFAULT
        self._steps = toml.steps or [Step.model_construct(name="")]

    def plan(self) -> TaskPlan:
        toml = self._toml
        self.notices += [f"task.toml has the unknown key {key}" for key in toml.unknown_keys()]
        steps = [self._step(step) for step in self._steps]
        users = {step.user for step in steps} | {step.verifier.user for step in steps if not step.verifier.box}
        users |= {hook.user for step in steps for hook in step.verifier.hooks if hook.user}
        if any(not step.verifier.box and step.user in (None, "root", "0") for step in steps):
            self.notices.append(
                "a policy that is root can forge its reward, by replacing a program that the shared verifier runs. "
                "To train on it, give it a separate verifier or an [agent] user"
            )
        box = self._box(toml.environment, self._folder / "environment", self._agent_network(), users)
        if (preset := self._options.preset) and os.path.isdir(preset.folder):
            box = BoxPlan(box.spec.refine({"mounts": [preset.folder]}), box.healthcheck)
        if self._runtime_name == "prime" and not all(step.verifier.box for step in steps):
            raise SetupError("a shared verifier needs a private view. Use --runtime bubblewrap or container")
        return TaskPlan(box, steps, toml.multi_step_reward_strategy == "final", toml.solution.env)

    def _step(self, step: Step) -> StepPlan:
        toml, task = self._toml, self._folder
        own = task / "steps" / step.name if step.name else task
        solution = select(task, [own / "solution" if (own / "solution").is_dir() else task / "solution"])
        least = {} if step.min_reward is None else step.min_reward
        return StepPlan(
            name=step.name or None,
            instruction=read_instruction(own / "instruction.md"),
            workdir=select(task, [own / "workdir"], use_ignore_files=False) if step.name else {},
            healthcheck=step.healthcheck,
            timeout=step.agent.timeout_sec or toml.agent.timeout_sec,
            user=step.agent.user or toml.agent.user,
            solution=solution if "solve.sh" in solution else {},
            verifier=self._verifier(step, own / "tests"),
            min_rewards=least if isinstance(least, dict) else {"reward": least},
        )

    def _verifier(self, step: Step, own_tests: Path) -> VerifierPlan:
        toml, task = self._toml, self._folder
        user = step.verifier.user or toml.verifier.user
        hooks = toml.verifier.collect + step.verifier.collect
        artifacts = toml.artifacts + step.artifacts
        if sidecars := sorted({each.service for each in (*hooks, *artifacts)} - {MAIN}):
            raise SetupError(f"it collects from sidecars ({', '.join(sidecars)}), which no runtime starts")
        if all(artifact.source != ARTIFACTS for artifact in artifacts):
            artifacts = [Artifact(source=ARTIFACTS), *artifacts]
        box, has_tests = None, False
        if self._is_separate(step):
            for artifact in artifacts:
                if covers_tests(artifact.source):
                    raise SetupError(f"its artifact {artifact.source} would let the policy replace the verifier")
            box, has_tests = self._separate_box(step, own_tests, user)
        tests = {} if has_tests else select(task, [task / "tests", own_tests])
        if not has_tests and "test.sh" not in tests:
            raise BadTask(f"{own_tests.relative_to(task)}/test.sh is missing, or .harborignore leaves it out")
        timeout = step.verifier.timeout_sec or toml.verifier.timeout_sec or VERIFIER_TIMEOUT
        env = fill_variables(toml.verifier.env | step.verifier.env, self._options.secrets)
        return VerifierPlan(box, tests, timeout, user, env, hooks, artifacts)

    def _is_separate(self, step: Step) -> bool:
        return (step.verifier.environment_mode or self._toml.verifier.environment_mode) == "separate"

    def _separate_box(self, step: Step, own_tests: Path, user: str | None) -> tuple[BoxPlan, bool]:
        """Also says whether its image holds the tests."""
        toml = self._toml
        table = step.verifier.environment or toml.verifier.environment or toml.environment
        network = step.verifier.network or toml.verifier.network or table.network or "open"
        places = [(step.verifier.environment, own_tests)] * bool(step.name)
        for given, folder in [*places, (toml.verifier.environment, self._folder / "tests")]:
            image = given and given.docker_image
            if image or (folder / "Dockerfile").is_file() or find_compose(folder):
                table = table.model_copy(update={"docker_image": image})
                return self._box(table, folder, network, {user}, copies_folder=False), True
        table = table.model_copy(update={"docker_image": toml.environment.docker_image})
        return self._box(table, self._folder / "environment", network, {user}), False

    def _agent_network(self) -> Network:
        """A sandbox's network is fixed, so all of the phases that run in the policy's must agree on it."""
        toml = self._toml
        base: Network = toml.environment.network or "open"
        asked: list[Any] = [step.agent.network or toml.agent.network or base for step in self._steps]
        shared = [step for step in self._steps if not self._is_separate(step)]
        asked += [step.verifier.network or toml.verifier.network or base for step in shared]
        if "network" not in self._options.sandbox.model_fields_set:
            if len(set(asked)) > 1:
                raise SetupError(
                    "its phases ask for different networks in one sandbox, whose network is fixed. "
                    """Give it a separate verifier, or choose one with --option 'sandbox={"network": "none"}'"""
                )
            if asked[0] != base:
                self.notices.append("its set-up and health checks get the agent's network, not that of [environment]")
        return asked[0]

    def _box(
        self, table: Environment, folder: Path, network: Network, users: set[str | None], copies_folder: bool = True
    ) -> BoxPlan:
        wanted = {"a TPU": table.tpu, "MCP servers": table.mcp_servers, "skills": table.skills_dir}
        if lacking := [name for name, value in (wanted | {table.os: table.os.lower() != "linux"}).items() if value]:
            raise SetupError(f"it needs {' and '.join(lacking)}, which no runtime offers")
        main = read_main_service(folder)
        fields: dict[str, Any] = {
            "image_defaults": True,
            "workdir": table.workdir or main.get("working_dir"),
            "env": fill_variables(main.get("environment", {}) | table.env, self._options.secrets),
            "network": network,
            "memory": table.memory_mb * MIB if table.memory_mb else None,
            "gpu": f"{table.gpu_types[0]}:{table.gpus}" if table.gpus and table.gpu_types else table.gpus,
            "setup_timeout": table.build_timeout_sec,
            "user": self._only_user(users),
        }
        if self._runtime_name == "prime":
            if not fields["workdir"]:
                raise SetupError("prime cannot read an image's working folder. Set `workdir` in task.toml")
            fields["image_defaults"] = False
            self.notices.append("prime uses neither its image's user nor its entry point")
        has_dockerfile = (folder / "Dockerfile").is_file()
        if has_dockerfile and (self._options.force_build or not table.docker_image):
            fields["dockerfile"] = folder / "Dockerfile"
        elif image := table.docker_image or main.get("image"):
            fields["image"] = image
            if copies_folder and not (has_dockerfile or find_compose(folder)) and any(folder.glob("*")):
                fields["copy"] = {folder: "."}
        else:
            raise BadTask(f"it has neither {folder.relative_to(self._folder)}/Dockerfile nor a docker_image")
        return BoxPlan(self._fit(SandboxSpec(**fields), table), table.healthcheck)

    def _fit(self, spec: SandboxSpec, table: Environment) -> SandboxSpec:
        """Add the operator's fields, and those of the task's limits that the runtime can enforce."""
        spec = spec.refine(self._options.sandbox).relative_to(Path.cwd())
        check_spec(self._runtime, spec)
        limits = [("cpu", table.cpus, "cpus"), ("disk", (table.storage_mb or 0) * MIB, "storage_mb")]
        for field, value, key in [*limits, ("processes", PROCESSES, None)]:
            if value and field not in self._options.sandbox.model_fields_set:
                try:
                    check_spec(self._runtime, limited := spec.refine({field: value}))
                    spec = limited
                except SetupError:
                    self.notices += [f"{self._runtime_name} cannot enforce its {key} here"] * bool(key)
        if spec.network == "open" and self._runtime_name == "bubblewrap":
            self.notices.append(
                "on bubblewrap its public network is the host's own, so rollouts that run at once share ports. "
                "If it starts a server, use --runtime container"
            )
        return spec

    def _only_user(self, users: set[str | None]) -> str | None:
        """The user of a sandbox that has only one. None in `users` stands for the image's."""
        if self._runtime_name != "bubblewrap" or os.geteuid() == 0:
            return None
        if len(users) > 1:
            raise SetupError(
                "it needs several users in one sandbox. Run the daemon as root, or use --runtime container"
            )
        return next(iter(users))
