"""The `bash` and `edit` tools."""

import asyncio
import posixpath
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from ...protocol.errors import Failure
from ...protocol.trace import Phase
from ...runtimes import Sandbox
from ..scope.scope import Handle, Scope
from .functions import BadArguments
from .shell import BothEnds, NoBash, PersistentShell
from .tool import Tool, Toolset, function_tool

MAX_EDITED = 16 << 20

# A pager or a prompt would wait for ever.
_VARIABLES = {"PAGER": "cat", "GIT_PAGER": "cat", "GIT_TERMINAL_PROMPT": "0", "TERM": "dumb"}
_READ = '[ -f "$1" ] || { [ -e "$1" ] && echo Not a regular file || echo No such file; exit 1; } >&2; exec cat "$1"'
_WRITE = '[ -f "$1" ] || [ ! -e "$1" ] || { echo Not a regular file >&2; exit 1; }; mkdir -p "${1%/*}/" && cat > "$1"'


class Terminal(Toolset):
    """The tools `bash` and `edit`. They work in the rollout's open sandbox, and open one if there is none."""

    def __init__(
        self,
        *,
        timeout: float | None = 120,
        max_output: int = 16_000,
        user: str | int | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """`timeout` is in seconds, for one command. `max_output` is the characters that the model sees of one call."""
        if max_output < 2 or not (timeout is None or timeout > 0):
            raise ValueError(f"a Terminal needs a positive timeout and max_output, not {timeout} and {max_output}")
        self.timeout = timeout
        self.max_output = max_output
        self.user = user
        self.env = dict(env or {})

    async def open(self, r: Handle) -> Sequence[Tool]:
        async def make() -> list[Tool]:
            try:
                _ = r.scope.box
            except Failure:
                async with r.scope.sandbox(None, keep=True):  # Rewards read the model's work.
                    pass
            tools = TerminalTools(self, r.scope)
            r.scope.on_teardown(tools.aclose)
            return [function_tool(tools.bash, r), function_tool(tools.edit, r)]

        return await r.scope.once(self, make)


class TerminalTools:
    """One rollout's. A mistake of the model's is answered with text: an exception would count as a broken tool."""

    def __init__(self, terminal: Terminal, scope: Scope) -> None:
        self._terminal = terminal
        self._scope = scope
        self._shells: dict[Sandbox, PersistentShell] = {}
        self.had_bash: set[Sandbox] = set()  # If bash does not start in one of these, the model has broken it.
        self._turn = asyncio.Lock()  # The calls of one turn start together, but a model means them in order.

    async def aclose(self) -> None:
        for shell in self._shells.values():
            await shell.aclose()

    async def bash(self, command: str, box: Sandbox) -> str:
        """Run a command in bash. The folder, variables and background jobs persist between calls. Commands get no
        input, so use non-interactive options. Start a server or a long job in the background with &."""
        if "\0" in command:
            raise BadArguments("a command cannot hold a NUL character")
        terminal = self._terminal
        if box not in self._shells:
            variables = {name: value for name, value in _VARIABLES.items() if name not in box.command_defaults.env}
            self._shells[box] = PersistentShell(box, terminal.user, variables | terminal.env, terminal.max_output)
        shell = self._shells[box]
        try:
            async with self._turn:
                result = await shell.run(command, terminal.timeout)
        except NoBash:
            if self._has_seen_bash(box):
                return "[bash cannot be started any more]"
            cause = "the terminal could not start bash in the sandbox. Add bash to its image"
            raise Failure(cause, phase=Phase.SANDBOX, code="sandbox_unsupported") from None
        notes = [f"[exit status {result.status}]"] * bool(result.status or not result.output.strip())
        if result.status is None:
            notes = [f"[timed out after {terminal.timeout:g} s, and was killed]"]
        elif result.restarted:
            notes = [f"[the shell exited with status {result.status}, and was started again]"]
        return "\n".join(filter(None, [result.output.rstrip("\n"), *notes]))

    async def edit(
        self,
        command: Literal["view", "create", "replace"],
        path: Annotated[str, "Absolute, or from the folder in which the shell started."],
        box: Sandbox,
        text: Annotated[str | None, "For create: the file's whole text."] = None,
        old: Annotated[str | None, "For replace: text that occurs exactly once in the file."] = None,
        new: Annotated[str, "For replace: the text to put in its place."] = "",
        start: Annotated[int, "For view: the first line, counted from 1."] = 1,
        end: Annotated[int | None, "For view: the last line."] = None,
    ) -> str:
        """View a file with line numbers, create or overwrite a file, or replace one piece of text in a file."""
        if command == "create" and text is None:
            raise BadArguments("create needs `text`")
        if command == "replace" and not old:
            raise BadArguments("replace needs `old`")
        path = posixpath.join(box.workdir, path)
        async with self._turn:
            try:
                if command == "create":
                    await self._write(box, path, (text or "").encode(errors="replace"))
                    return f"Wrote {path}."
                content = await self._read(box, path)
                if command == "view":
                    return self._view(content, start, end)
                content, line = _replace(content, *(part.encode(errors="replace") for part in (old or "", new)))
                await self._write(box, path, content)
            except OSError as error:
                raise BadArguments(f"{path}: {error.strerror or error}") from None
        return f"Edited {path}:\n{self._view(content, line - 3, line + new.count(chr(10)) + 3)}"

    def _view(self, content: bytes, start: int, end: int | None) -> str:
        if b"\0" in content[:8192]:
            return f"[a binary file of {len(content)} bytes]"
        lines = content.replace(b"\r\n", b"\n").removesuffix(b"\n").split(b"\n") if content else []
        start, end = max(start, 1), len(lines) if end is None or end < 0 else end
        if not (shown := lines[start - 1 : end]):
            return f"[no such lines: the file has {len(lines)}]" if lines else "[an empty file]"
        limit = self._terminal.max_output
        output, room = BothEnds(limit), limit
        for number, line in enumerate(shown, start):
            numbered = b"%d\t%s\n" % (number, line)
            if (room := room - len(numbered)) < 0 and number > start:
                return f"{output.text()}[the file has {len(lines)} lines. To see more, view from line {number}]"
            output.add(numbered)
        return output.text().removesuffix("\n")

    async def _read(self, box: Sandbox, path: str) -> bytes:
        if "\0" in path:
            raise OSError("A path cannot hold a NUL character")
        content = bytearray()
        process = await box.stream(["sh", "-c", _READ, "sh", path], cwd="/", user=self._terminal.user)
        try:
            async with asyncio.timeout(self._terminal.timeout):
                async for chunk in process:
                    if len(content := content + chunk) > MAX_EDITED:
                        raise OSError("It is over 16 MiB. Use bash")
                done = await process.wait()
        except BaseException as error:
            await process.kill()
            raise OSError("Reading it timed out") if isinstance(error, TimeoutError) else error from None
        if done.exit_code:
            raise OSError(done.stderr.strip().rpartition(": ")[2])
        return bytes(content)

    def _has_seen_bash(self, box: Sandbox) -> bool:
        return box in self.had_bash or (box in self._shells and self._shells[box].has_started)

    async def _write(self, box: Sandbox, path: str, content: bytes) -> None:
        argv, terminal = ["sh", "-c", _WRITE, "sh", path], self._terminal
        if not self._has_seen_bash(box) and not (await box.run("command -v bash", cwd="/", timeout=60)).exit_code:
            self.had_bash.add(box)  # Asked first, as this write may replace bash or what it needs.
        done = await box.run(argv, cwd="/", stdin=content, user=terminal.user, timeout=terminal.timeout)
        if done.exit_code:
            raise OSError(done.stderr.strip().rpartition(": ")[2] or "It could not be written")


def _replace(content: bytes, old: bytes, new: bytes) -> tuple[bytes, int]:
    """The new content, and the line of the change."""
    if b"\r\n" in content and b"\r" not in old + new and (b"\n" not in old or old not in content):
        old, new = old.replace(b"\n", b"\r\n"), new.replace(b"\n", b"\r\n")  # `view` does not show line ends.
    if (at := content.find(old)) < 0:
        raise OSError("`old` does not occur in it. View the file, and copy the text exactly")
    if content.find(old, at + 1) >= 0:
        raise OSError("`old` occurs more than once. Include more of the lines around it")
    return content[:at] + new + content[at + len(old) :], content.count(b"\n", 0, at) + 1
