"""Tasks that the model solves with a shell, and that a command checks afterwards."""

import asyncio
import json
from pathlib import PurePosixPath

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, field_validator

from ...protocol.errors import Failure
from ...protocol.trace import Message, Phase
from ...runtimes import RunResult, Sandbox, SandboxSpec
from ..env import Env, Task
from ..rewards import reward
from ..rollout import Rollout
from .shell_check import CheckProbe

# Models write for bash, which not every image has.
_SHELL = ("sh", "-c", 'command -v bash > /dev/null && exec bash -c "$1"; exec sh -c "$1"', "sh")

# Clears the way for the check's files. A folder, which ends in /, comes before what is in it.
_CLEAR = """
for path; do
    case $path in
        */) path=${path%/}; if [ -L "$path" ] || [ ! -d "$path" ]; then rm -f "$path"; else chmod u+rwx "$path"; fi;;
        *) rm -rf "$path";;
    esac || exit
done
"""


class ShellTask(Task):
    check: str  # a command, which passes by exiting with status 0
    files: dict[str, str] = Field(default_factory=dict)  # path: text
    check_files: dict[str, str] = Field(default_factory=dict)
    expected_output: str | None = None  # What the check must also print. It never enters the sandbox.
    keep_processes: bool = False  # for a task whose answer is a running server
    sandbox: SandboxSpec | None = None
    solution: str | None = None  # commands that do the task, for `rolloutd check`

    @field_validator("check")
    @classmethod
    def _is_a_command(cls, check: str) -> str:
        if not check.strip() or "\0" in check:
            raise ValueError("it must be a command: an empty one would pass every rollout")
        return check.replace("\r\n", "\n")

    @field_validator("files", "check_files", mode="before")
    @classmethod
    def _without_gaps(cls, files: object) -> object:
        # Parquet and Hugging Face data sets give each row the paths of all rows, with None for those of others.
        return {path: text for path, text in files.items() if text is not None} if isinstance(files, dict) else files

    @field_validator("files", "check_files")
    @classmethod
    def _stay_inside(cls, files: dict[str, str]) -> dict[str, str]:
        paths = {PurePosixPath(path) for path in files}
        for name in files:
            path = PurePosixPath(name)
            if path.is_absolute() or ".." in path.parts or not path.parts or name.endswith("/") or "\0" in name:
                raise ValueError(f"{name!r} must name a file below the working folder, as in 'src/main.py'")
            if clash := paths.intersection(path.parents):
                raise ValueError(f"{str(clash.pop())!r} is both a file and the folder of {name!r}")
        return files


class Shell(Env[ShellTask]):
    """The model works in a sandbox through a `shell` tool, and earns 1 if the task's check then passes."""

    class Options(BaseModel):
        command_timeout: PositiveFloat = Field(default=60, allow_inf_nan=False)
        check_timeout: PositiveFloat = Field(default=120, allow_inf_nan=False)
        max_output: PositiveInt = 16_000  # characters of a command's output that the model sees
        sandbox: SandboxSpec = SandboxSpec()

    options: Options
    system_prompt = "Do the task with the `shell` tool. When it is done, reply without calling the tool."
    max_turns = 30
    keep_sandbox = True

    def __init__(self) -> None:
        self.sandbox = self.options.sandbox
        self.reward_timeout = self.options.check_timeout + 300

    def sandbox_for(self, task: ShellTask) -> SandboxSpec:
        return self.options.sandbox.refine(task.sandbox)

    async def rollout(self, task: ShellTask, r: Rollout) -> None:
        turn = asyncio.Lock()  # The calls of one turn start together, but a model means them in order.
        async with r.sandbox() as box:

            async def shell(command: str) -> str:
                """Run a shell command. Each starts in the working folder, in a new shell. Files persist."""
                async with turn:
                    result = await box.run([*_SHELL, command], timeout=self.options.command_timeout)
                return _report(result, self.options.command_timeout, self.options.max_output)

            await _put(box, task.files)
            described = "\n".join([str(task.prompt), *task.files, *task.files.values()])
            has_network = self.sandbox_for(task).network != "none"
            if fault := await CheckProbe(task.check, task.check_files, described, has_network).find_fault(box):
                cause = f"the task's check cannot run: {fault}. Mend the check, or add what it needs to the sandbox."
                raise Failure(cause, phase=Phase.SETUP, code="bad_reward")
            await r.chat(tools=[shell]).send(task.prompt)

    def reference_reply(self, task: ShellTask) -> list[Message] | None:
        if not task.solution:
            return None
        function = {"name": "shell", "arguments": json.dumps({"command": task.solution})}
        return [{"content": None, "tool_calls": [{"id": "reference", "type": "function", "function": function}]}]

    @reward
    async def passed(self, task: ShellTask, r: Rollout, box: Sandbox) -> bool:
        if not task.keep_processes:
            await box.kill_all()  # Or one could wait for the check's files, and rewrite them.
        if fault := await _put_check(box, task.check_files):
            r.info["check"] = f"the check's files could not be written: {fault}"
            return False
        # Python would run a usercustomize.py in the home folder ahead of any check.
        result = await box.run([*_SHELL, task.check], env={"PYTHONNOUSERSITE": "1"}, timeout=self.options.check_timeout)
        r.info["check"] = _report(result, self.options.check_timeout, 2000)
        printed = task.expected_output is None or _lines(result.stdout) == _lines(task.expected_output)
        return result.exit_code == 0 and printed


async def _put(box: Sandbox, files: dict[str, str]) -> None:
    for path, text in files.items():
        await box.write(path, text)
    if scripts := [f"./{path}" for path, text in files.items() if text.startswith("#!")]:
        await box.run(["chmod", "+x", *scripts], timeout=60)


async def _put_check(box: Sandbox, files: dict[str, str]) -> str | None:
    """Returns what was in the way. Only the model can have put it there, or filled the disk."""
    if not files:
        return None
    folders = sorted({f"./{folder}/" for path in files for folder in PurePosixPath(path).parents[:-1]})
    cleared = await box.run(["sh", "-c", _CLEAR, "sh", *folders, *(f"./{path}" for path in files)], timeout=60)
    if cleared.exit_code:
        return cleared.stderr[-500:] or f"status {cleared.exit_code}"
    try:
        await _put(box, files)
    except OSError as error:
        return str(error)
    return None


def _report(result: RunResult, timeout: float, limit: int) -> str:
    text = "\n".join(stream.rstrip("\n") for stream in (result.stdout, result.stderr) if stream)
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-((limit + 1) // 2) :]}"
    notes = ["[output cut short]"] * result.truncated
    notes.append(f"[timed out after {timeout:g} s]" if result.timed_out else f"[exit status {result.exit_code}]")
    return "\n".join(filter(None, [text, *notes]))


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
