"""A bash in a sandbox that keeps its folder, variables and jobs from one command to the next."""

import asyncio
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ...runtimes import Sandbox, SandboxError, StreamedProcess

# Starts a new shell whenever one ends, on the same pipes, so that the old one's jobs can still write.
_SUPERVISOR = """
command -v bash > /dev/null || exit 127
trap : HUP INT TERM
exec 8>&1
while :; do
    bash --noprofile --norc -c "$1" bash "$2" "${TMPDIR:-/tmp}/.shell-$2"
    status=$?
    [ $status != 126 ] && [ $status != 127 ] || command -v bash > /dev/null || exit 127
    printf '%s exit %s 0 0\\n' "$2" $status
done 2> /dev/null
"""

# One line, so that bash numbers a command's lines from 1. It reads commands that end in NUL, and reports after each.
# The loop's condition does the reporting, so that a stray `continue` cannot skip it. `set -m` gives each job a process
# group. The last field of /proc/loadavg is the newest pid, which tells a later command's jobs from an earlier one's.
# A shell whose supervisor has died, or has SIGKILL pending, is about to be killed too, and must take no next command.
_SHELL = " ".join(
    line.strip()
    for line in r"""
    exec 61<&0 62>&8 8>&- < /dev/null 2>&1; readonly __mark=$1 __state=$2 __parent=$PPID; set --; __event=ready;
    __save() { { builtin export -p; builtin declare -f; builtin alias; builtin umask -p;
        for __name in $(builtin compgen -v); do case $__name in
            _*|BASH*|COMP_*|DIRSTACK|EPOCH*|EUID|FUNCNAME|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID) ;;
            *RANDOM|SECONDS|SHELLOPTS|UID) ;;
            *) builtin declare -p "$__name";; esac; done;
        builtin printf 'cd %q\n' "$PWD"; } >| "$__state" || :; } 2> /dev/null;
    __orphaned() { local facts=; builtin read -r -d '' facts < /proc/$__parent/status;
        [[ $facts == *ShdPnd:??????????????[13579bdf]* ]] || ! builtin kill -0 $__parent; };
    __next() { local IFS=$' \t\n' newest; builtin read -r _ _ _ _ newest < /proc/loadavg || :;
        ! __orphaned || builtin exit;
        builtin printf '%s %s %s %s %s\n' "$__mark" $__event $__status $$ "${newest:-0}" >&62; __event=done; __save;
        IFS= builtin read -r -d '' -u 61 __command || builtin kill -KILL $__parent $$; return 0; };
    __set_status() { return $__status; };
    [ ! -f "$__state" ] || . "$__state" 2> /dev/null; shopt -s expand_aliases; set -m; trap __save EXIT;
    while { __status=$?; __next; __set_status && :; __go=$?; } 2> /dev/null; do
        { __set_status && :; } 2> /dev/null; builtin eval "$__command" < /dev/null >&62 2>&62 61<&- 62>&-; done
    """.splitlines()
)

# Arguments: the shell's pid, and the newest pid before the command. Kills the process groups that the shell's session
# has gained since. It does not fork, and it stops all before it kills any, so it also ends a fork bomb.
_INTERRUPT = """
shell=$1 since=$2
read -r line < /proc/$shell/stat || exit
set -- ${line##*) }; session=$4 own=$3
kill -STOP $shell
read -r _ _ _ _ newest < /proc/loadavg
found=' ' more=1
while [ -n "$more" ]; do
    more=
    for process in /proc/[0-9]*; do
        pid=${process#/proc/}
        case $found in *" $pid "*) continue;; esac
        read -r line < $process/stat || continue
        set -- ${line##*) }; group=$3
        [ $group != $own ] || group=$pid
        if [ $newest -ge $since ]; then [ $group -gt $since ]; else [ $group -gt $since ] || [ $group -le $newest ]; fi
        new=$?
        case "$found$shell " in *" $2 "*) child=0;; *) child=1;; esac
        if [ $new = 0 ] && [ $pid != $shell ] && { [ $4 = $session ] || [ $child = 0 ]; }; then
            kill -STOP $pid; found="$found$pid " more=1
        fi
    done
done
kill -HUP $shell; kill -KILL $found; kill -CONT $shell
"""
_GRACE = 10  # Seconds for a shell to answer an interrupt, before it is replaced with all of its jobs.


class BothEnds:
    """The start and the end of some output."""

    def __init__(self, limit: int) -> None:
        self._limit = limit  # characters
        self._head, self._tail = bytearray(), bytearray()
        self._size = 0

    def add(self, chunk: bytes) -> None:
        room = 4 * self._limit - len(self._head)  # No character has more than four bytes.
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[-4 * self._limit :])[-4 * self._limit :]
        self._size += len(chunk)

    def text(self) -> str:
        head = self._head.decode(errors="replace")
        if self._size == len(self._head) and len(head) <= self._limit:
            return head
        first, last = head[: self._limit // 2], self._tail.decode(errors="replace")[-((self._limit + 1) // 2) :]
        return f"{first}\n[{max(self._size - len((first + last).encode()), 1)} bytes left out]\n{last}"


@dataclass(frozen=True, slots=True)
class ShellResult:
    output: str
    status: int | None  # None after a time-out
    restarted: bool  # The shell ended, and a new one has taken over its folder and variables.


class _Event(NamedTuple):
    kind: str  # A shell is "ready", has "done" a command, or had to "exit"; or their supervisor is "gone".
    status: int
    output: str  # since the event before
    pids: tuple[str, ...] = ()


class NoBash(Exception):
    pass


class PersistentShell:
    """Runs one command at a time. The caller sees to that."""

    def __init__(self, box: Sandbox, user: str | int | None, env: dict[str, str], max_output: int) -> None:
        self._box, self._user, self._env, self._max_output = box, user, env, max_output
        self._mark = os.urandom(12).hex()
        self._report = re.compile(rb"%s (\w+) (\d+) (\d+) (\d+)\n" % self._mark.encode())
        self._output = BothEnds(max_output)
        self._events: asyncio.Queue[_Event] = asyncio.Queue()
        self._process: StreamedProcess | None = None
        self._reader: asyncio.Task[None] | None = None
        self._pids: tuple[str, ...] = ()  # The shell's, and the newest before the current command.
        self._idle = False  # Whether the shell waits for a command.
        self.has_started = False

    async def run(self, command: str, timeout: float | None) -> ShellResult:
        earlier = await self._await_idle()
        assert self._process
        self._idle = False
        try:
            async with asyncio.timeout(timeout):
                await self._process.send(command.encode(errors="replace") + b"\0")
                kind, status, output, _ = await self._next_event()
        except TimeoutError:
            return ShellResult(earlier + await self._interrupt(), None, False)
        return ShellResult(earlier + output, status, kind != "done")

    async def aclose(self) -> None:
        """Background jobs go on. The shell ends with its sandbox."""
        if self._reader:
            self._reader.cancel()

    async def _await_idle(self) -> str:
        """Returns what jobs printed before a shell ended by itself."""
        output = ""
        while not self._events.empty():
            output += (await self._next_event()).output
        for _ in range(3):
            if self._idle:
                return output
            if self._process is None:
                await self._start()
            elif self._pids:  # A cancel cut the last command off.
                await self._interrupt()
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(6 * _GRACE):
                    output += (await self._next_event()).output
            if not self._idle:
                await self._abandon()
        if not self._idle:
            raise NoBash
        return output

    async def _start(self) -> None:
        argv = ["sh", "-c", _SUPERVISOR, "sh", _SHELL, self._mark]
        self._process = await self._box.stream(argv, env=self._env, user=self._user)
        self._events = asyncio.Queue()
        self._reader = asyncio.create_task(self._read(self._process, self._events))

    async def _abandon(self) -> None:
        process, self._process, self._pids, self._idle = self._process, None, (), False
        if process:
            await process.kill()
        if self._reader:
            await asyncio.wait([self._reader])
        self._events = asyncio.Queue()

    async def _interrupt(self) -> str:
        """End the running command, and give its output."""
        if self._events.empty():
            await self._box.run(["sh", "-c", _INTERRUPT, "sh", *self._pids], cwd="/", user=self._user, timeout=_GRACE)
        output = ""
        try:
            async with asyncio.timeout(_GRACE):
                while self._process:
                    kind, _, text, _ = await self._next_event()
                    output += text
                    if kind == "ready" or (kind == "done" and await self._survives()):
                        break
        except TimeoutError:
            output += self._take_output()
            await self._abandon()
        return output

    async def _survives(self) -> bool:
        """After an interrupt that crossed with the command's end: whether the shell is still the same."""
        await asyncio.sleep(0.2)
        return self._events.empty()

    async def _next_event(self) -> _Event:
        event = await self._events.get()
        self._idle = event.kind in ("ready", "done")
        self.has_started |= self._idle
        self._pids = event.pids if self._idle else ()
        if event.kind == "gone":
            self._process = None
            if self._box.failure:
                raise self._box.failure
        return event

    async def _read(self, process: StreamedProcess, events: asyncio.Queue[_Event]) -> None:
        """Runs between commands too, so that a job never blocks on its output."""
        status, rest = 137, b""
        with suppress(SandboxError):  # The sandbox has noted it.
            async for chunk in process:
                rest += chunk
                while found := self._report.search(rest):
                    self._output.add(rest[: found.start()])
                    rest = rest[found.end() :]
                    kind, code, *pids = (field.decode() for field in found.groups())
                    events.put_nowait(_Event(kind, int(code), self._take_output(), tuple(pids)))
                start = rest.find(self._mark.encode()[:1], max(len(rest) - 80, 0))  # A report may have come in part.
                if len(chunk) > 32768:
                    await asyncio.sleep(0.002)  # Or a flood would take the whole worker's CPU.
                self._output.add(rest if start < 0 else rest[:start])
                rest = b"" if start < 0 else rest[start:]
            status = (await process.wait()).exit_code
        self._output.add(rest)
        events.put_nowait(_Event("gone", status, self._take_output()))

    def _take_output(self) -> str:
        output, self._output = self._output, BothEnds(self._max_output)
        return output.text()
