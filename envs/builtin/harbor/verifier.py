"""Runs a task's tests out of the policy's reach, and reads their verdict."""

import asyncio
import fnmatch
import json
import math
import posixpath
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ....protocol.errors import Failure
from ....protocol.trace import Phase
from ....runtimes import Sandbox, SandboxError
from ....runtimes.folders import TIMEOUT, in_thread, walk
from ....runtimes.users import UnknownUser
from ....system.folders import remove_tree
from ...rollout import Rollout
from .boxes import CHORE_TIMEOUT, SHOWN, acting_as, check_users, open_box, output_of, put, root_of
from .plan import TESTS, VERDICTS, BoxPlan, VerifierPlan, covers_tests
from .schema import Artifact

Verdict = dict[str, float]
Collected = list[tuple[Path, str]]  # An artifact's copy on the host, and its path in a sandbox.

MAX_VERDICT = 1 << 20

_LOG = f"{VERDICTS}/test-stdout.txt"
_RUN = f"{TESTS}/test.sh > {_LOG} 2>&1; status=$?; tail -c {SHOWN} {_LOG}; exit $status"
# As in Harbor, any user may write in the folder that holds an artifact, or that is one.
_MAKE_ROOM = """
rm -rf "$1" && mkdir -p "$2" && { [ "$2" = / ] || chmod a+rwx "$2"; }
"""
_RESET = f"""
rm -rf {VERDICTS} && mkdir -p {VERDICTS} && chmod 777 {VERDICTS} && {{ [ ! -f "$1" ] || chmod a+rx "$1"; }}
"""


class NoVerdict(Failure):
    """The tests gave no verdict. The trial finds out whether the policy's work is the cause."""


class Obstructed(NoVerdict):
    """The tests could not start."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"the tests could not start: {cause}", phase=Phase.SCORING, code="bad_reward")


async def run_hooks(box: Sandbox, plan: VerifierPlan, notes: list[str]) -> None:
    """A hook's failure is only noted: the policy may have caused it, and the tests decide what it costs."""
    for hook in plan.hooks:
        result = await box.run(["bash", "-c", hook.command], user=hook.user, timeout=hook.timeout_sec)
        if result.exit_code:
            notes.append(f"the collect hook {hook.command!r:.200} failed: {output_of(result)}")


async def verify_shared(r: Rollout, box: Sandbox, plan: VerifierPlan, notes: list[str]) -> Verdict:
    try:
        async with box.private(TESTS, VERDICTS) as view:
            await put(r, view, plan.tests, TESTS, root_of(box))
            return await _run_tests(view, plan, notes)
    except (OSError, UnknownUser) as error:
        raise Obstructed(error) from None


async def collect(box: Sandbox, artifacts: list[Artifact], folder: Path, notes: list[str]) -> Collected:
    collected: Collected = []
    deadline = asyncio.get_running_loop().time() + TIMEOUT  # For all together: the policy can make `tar` hang.
    for number, artifact in enumerate(artifacts):
        copy, path = folder / str(number), str(PurePosixPath(box.workdir, artifact.source))
        if covers_tests(path):  # A relative one's place is not known at load.
            raise Failure(f"the artifact {path} would let the policy replace the verifier", code="bad_reward")
        try:
            async with asyncio.timeout_at(deadline):
                await box.download(path, copy, user=root_of(box))
        except OSError as error:
            cause = "it is missing" if isinstance(error, FileNotFoundError) else error.strerror or "it took too long"
            notes.append(f"the artifact {path} was not collected: {cause}")
            continue
        if copy.is_dir():
            await in_thread(_tidy, copy, artifact.exclude)
        collected.append((copy, path))
    return collected


def _tidy(folder: Path, exclude: list[str]) -> None:
    """Remove what `exclude` names. As for tar, a pattern may match from any folder of a path."""
    for path in list(walk(folder)):
        parts = (".", *path.relative_to(folder).parts)
        names = ["/".join(parts[start:]) for start in range(len(parts))] if exclude else []
        is_folder = not path.is_symlink() and path.is_dir()  # In this order: a link's target may be no valid path.
        if any(fnmatch.fnmatchcase(name, pattern.rstrip("/")) for name in names for pattern in exclude):
            remove_tree(path) if is_folder else path.unlink(missing_ok=True)
        elif is_folder:
            path.chmod(0o755)  # The daemon's umask must not hide it from the verifier's user.


async def verify_separately(
    r: Rollout, own: BoxPlan, plan: VerifierPlan, collected: Collected, notes: list[str]
) -> Verdict:
    async with open_box(r, own) as box:
        await check_users(box, [plan.user])
        root, placed = root_of(box), list[str]()
        try:
            # Outermost first. One inside another is there already, and its path may lead through the policy's links.
            for copy, path in sorted(collected, key=lambda artifact: len(artifact[1])):
                if not any(PurePosixPath(path).is_relative_to(outer) for outer in placed):
                    await _chore(box, _MAKE_ROOM, path, path if copy.is_dir() else posixpath.dirname(path))
                    if not copy.is_dir() or any(copy.iterdir()):
                        await box.upload(copy, path, user=root)
                    placed.append(path)
            if plan.tests:
                await put(r, box, plan.tests, TESTS, root)
            await _chore(box, _RESET, f"{TESTS}/test.sh")
        except OSError as error:
            raise Obstructed(error) from None
        return await _run_tests(box, plan, notes)


async def _chore(box: Sandbox, script: str, *arguments: str) -> None:
    done = await box.run(["sh", "-c", script, "sh", *arguments], cwd="/", user=root_of(box), timeout=CHORE_TIMEOUT)
    if done.timed_out:
        raise SandboxError(f"the verifier's sandbox did not make a folder in {CHORE_TIMEOUT} s")
    if done.exit_code:
        raise OSError(output_of(done))


async def _run_tests(box: Sandbox, plan: VerifierPlan, notes: list[str]) -> Verdict:
    async with acting_as(box, plan.user):
        result = await box.run(["bash", "-c", _RUN], env=plan.env, timeout=plan.timeout)
        if result.timed_out:
            log = await box.run(["tail", "-c", str(SHOWN), _LOG], cwd="/", timeout=CHORE_TIMEOUT)
            cause = f"test.sh did not finish in {plan.timeout:g} s. Raise [verifier] timeout_sec."
            raise NoVerdict(f"{cause} Its output:\n{log.stdout}", phase=Phase.SCORING, code="reward_timeout")
        fault = f"wrote neither reward.json nor reward.txt in {VERDICTS}"
        for name in ("reward.json", "reward.txt"):
            try:
                with suppress(FileNotFoundError):
                    verdict = parse_verdict(name, await box.read(f"{VERDICTS}/{name}"))
                    notes.append(output_of(result))
                    return verdict
            except (OSError, ValueError) as error:
                fault = f"left a {name} that is no verdict: {error}"
                break
        else:
            if plan.box is None and result.exit_code and not await _has_log(box):
                raise Obstructed("bash did not start in the working folder")
    raise NoVerdict(f"test.sh {fault}. Its output:\n{output_of(result)}", phase=Phase.SCORING, code="bad_reward")


async def _has_log(box: Sandbox) -> bool:
    return (await box.run(["sh", "-c", f"[ -e {_LOG} ]"], cwd="/", timeout=CHORE_TIMEOUT)).exit_code == 0


def parse_verdict(name: str, content: bytes) -> Verdict:
    """Raises ValueError."""
    expected = "one finite number" if name == "reward.txt" else "an object of names and finite numbers"
    with suppress(ValueError, OverflowError, RecursionError):
        if len(content) <= MAX_VERDICT:
            text = content.decode("utf-8-sig")
            verdict = {"reward": float(text)} if name == "reward.txt" else json.loads(text)
            numbers = list(verdict.values()) if isinstance(verdict, dict) else []
            if numbers and all(isinstance(number, int | float) and math.isfinite(number) for number in numbers):
                return {key: float(number) for key, number in verdict.items()}
    raise ValueError(f"it holds {content[:100].decode(errors='replace')!r}, not {expected}")
