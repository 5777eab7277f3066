"""What a trial does in either of its sandboxes: starting it, acting as a user, and copying a task's files in."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from ....protocol.errors import Failure
from ....protocol.trace import Phase
from ....runtimes import RunResult, Sandbox
from ....runtimes.folders import in_thread
from ....runtimes.users import UnknownUser
from ....system.folders import remove_tree
from ...rollout import Rollout
from .files import stage
from .plan import BoxPlan, Files
from .schema import Healthcheck

CHORE_TIMEOUT = 120
SHOWN = 2000  # Characters from the end of a script's output.

_START = """
for program in bash tar; do command -v $program > /dev/null || { echo "its image lacks $program"; exit 1; }; done
set -- /logs/agent /logs/verifier /logs/artifacts; mkdir -p "$@" && chmod 777 "$@"
"""


def setup_failure(cause: str) -> Failure:
    return Failure(cause, phase=Phase.SETUP, code="sandbox_start")


def root_of(box: Sandbox) -> str | None:
    """The `user` for chores. A sandbox's only user owns all of its files."""
    return "root" if box.command_defaults.switches_users else None


def output_of(result: RunResult) -> str:
    ending = "timed out" if result.timed_out else f"exit status {result.exit_code}"
    return f"{(result.stdout + result.stderr).strip()[-SHOWN:]}\n[{ending}]".lstrip()


@asynccontextmanager
async def open_box(r: Rollout, plan: BoxPlan) -> AsyncIterator[Sandbox]:
    async with r.sandbox(plan.spec, keep=False) as box:
        started = await box.run(["sh", "-c", _START], cwd="/", user=root_of(box), timeout=CHORE_TIMEOUT)
        if started.exit_code:
            raise setup_failure(f"the task's sandbox cannot be used: {output_of(started)}")
        if entrypoint := box.command_defaults.entrypoint:
            await box.start([*entrypoint, "sh", "-c", "sleep infinity"])
        if fault := await wait_until_healthy(box, plan.healthcheck):
            raise setup_failure(fault)
        yield box


async def wait_until_healthy(box: Sandbox, check: Healthcheck | None) -> str | None:
    """Returns what went wrong. Failures in the start period do not count."""
    if check is None:
        return None
    counts_from, failures = time.monotonic() + check.start_period_sec, 0
    while True:
        counts = time.monotonic() >= counts_from
        result = await box.run(["bash", "-c", check.command], timeout=check.timeout_sec)
        if result.exit_code == 0:
            return None
        failures += counts
        if counts and failures >= check.retries:
            return f"the health check {check.command!r:.200} failed: {output_of(result)}"
        await asyncio.sleep(check.interval_sec if counts else check.start_interval_sec)


@asynccontextmanager
async def acting_as(box: Sandbox, user: str | None) -> AsyncIterator[None]:
    """Make `user` the one for commands that name none, an agent program's included. Raises UnknownUser."""
    defaults = box.command_defaults
    before = defaults.user, defaults.env
    try:
        if user and defaults.switches_users:
            defaults.user = await box.find_user(user)
            defaults.env = defaults.env | defaults.user.variables
        yield
    finally:
        defaults.user, defaults.env = before


async def check_users(box: Sandbox, users: list[str | None]) -> None:
    """Called before the policy acts, so that a missing user is known to be the task's fault."""
    try:
        for user in filter(None, users):
            await box.find_user(user)
    except UnknownUser as error:
        raise setup_failure(f"{error}. Add the user to the task's image") from None


@asynccontextmanager
async def scratch_folder(r: Rollout) -> AsyncIterator[Path]:
    """On the host, where the sweep finds it after a kill."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="harbor-", dir=r.scope.shared.owner.folder))
    except OSError as error:  # Callers take an OSError for the policy's doing.
        raise Failure(f"the host has no room for a task's files: {error}", retryable=True) from None
    try:
        yield folder
    finally:
        await in_thread(remove_tree, folder)


async def put(r: Rollout, box: Sandbox, files: Files, target: str, user: str | None) -> None:
    """Raises OSError only if the sandbox cannot take the files."""
    async with scratch_folder(r) as folder:
        try:
            await in_thread(stage, files, folder)
        except OSError as error:
            raise Failure(f"the task's files cannot be read: {error}. If they changed, reload the daemon") from None
        await box.upload(folder, target, user=user)
