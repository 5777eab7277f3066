"""What a trial of one task does, with all of the schema's defaults and overrides settled."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ....runtimes import SandboxSpec
from .schema import Artifact, Healthcheck, Hook

Files = dict[str, Path]  # From a name below the folder in the sandbox to the path on the host.

TESTS = "/tests"
SOLUTION = "/solution"
VERDICTS = "/logs/verifier"
ARTIFACTS = "/logs/artifacts"


def covers_tests(artifact: str) -> bool:
    return PurePosixPath(TESTS, "test.sh").is_relative_to(artifact)


@dataclass(frozen=True, slots=True)
class BoxPlan:
    spec: SandboxSpec
    healthcheck: Healthcheck | None


@dataclass(frozen=True, slots=True)
class VerifierPlan:
    box: BoxPlan | None  # None for a shared verifier.
    tests: Files  # Empty if its image holds them.
    timeout: float
    user: str | None
    env: dict[str, str]
    hooks: list[Hook]
    artifacts: list[Artifact]


@dataclass(frozen=True, slots=True)
class StepPlan:
    name: str | None  # None for a task without [[steps]].
    instruction: str
    workdir: Files
    healthcheck: Healthcheck | None
    timeout: float | None
    user: str | None
    solution: Files
    verifier: VerifierPlan
    min_rewards: dict[str, float]


@dataclass(frozen=True, slots=True)
class TaskPlan:
    box: BoxPlan
    steps: list[StepPlan]
    only_final_counts: bool
    solution_env: dict[str, str]  # Not yet filled from the host, as only `check` needs it.

    @property
    def specs(self) -> list[SandboxSpec]:
        return [self.box.spec, *(step.verifier.box.spec for step in self.steps if step.verifier.box)]
