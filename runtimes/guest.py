"""What the container and prime runtimes share, as both reach into a sandbox only by running commands there.

All shell text is POSIX sh, since an image is the user's choice.
"""

import asyncio
import errno
import os
import shlex
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..system.tasks import BackgroundTasks
from .errors import SandboxError, SandboxGone
from .sandbox import MAX_FILE, Command, too_large
from .users import ROOT, Account

WORKDIR = "/workspace"

# A command's mark is its hard limit on file locks, which Linux no longer enforces. Every descendant inherits it, keeps
# it through setsid and `env -i`, and cannot raise it again.
FIRST_MARK = 7_000_000
ANY_MARK = "7??????"

# kill_marked PATTERN. It does not fork, so it works when a fork bomb has used up the process limit, and it stops
# everything before it kills anything, since each death would make room for another fork.
KILL_MARKED = """
kill_marked() {
    found=' ' more=1
    while [ -n "$more" ]; do
        more=
        for process in /proc/[0-9]*; do
            pid=${process#/proc/}
            case $found in *" $pid "*) continue;; esac
            while read -r _ first second _ hard _; do
                [ "$first $second" = 'file locks' ] || continue
                case $hard in $1) kill -STOP $pid; found="$found$pid " more=1;; esac
                break
            done < $process/limits
        done
    done
    kill -KILL $found
} 2>/dev/null
"""
T = TypeVar("T")


def set_mark(mark: int) -> str:
    return f"{{ ulimit -x {mark} || ulimit -w {mark}; }} 2>/dev/null"  # bash and dash name this limit differently.


def exec_text(command: Command, user: Account | None = None) -> str:
    """Replace the shell with the command."""
    variables = [f"{name}={value}" for name, value in command.env.items()]
    guard = ["nice", "-n", "0", "--"] if "=" in command.argv[0] else []  # env would take the program for a variable.
    words = shlex.join([*variables, *guard, *command.argv])
    return f"cd {shlex.quote(command.cwd)} || exit 126; unset OLDPWD; exec {switch_to(user)}env -- {words}"


def switch_to(user: Account | None) -> str:
    """Words that go before a program, for root to run it as this user."""
    if user is None or user == ROOT:
        return ""
    return f"chroot --skip-chdir --userspec=+{user.uid}:+{user.gid} --groups={','.join(map(str, user.groups))} / "


def check_readable(path: str) -> str:
    """Print the size of a regular file within the limit, or fail in a way that `file_error` knows."""
    return (
        f'export LC_ALL=C; file={shlex.quote(path)}; size=$(stat -L -c %s "$file") || exit; '
        f'[ ! -d "$file" ] || {_fail(errno.EISDIR)}; [ -f "$file" ] || {_fail(errno.EINVAL)}; '
        f'[ "$size" -le {MAX_FILE} ] || {_fail(errno.EFBIG)}; echo "$size"'
    )


def make_writable(path: str) -> str:
    """Leave an empty regular file at "$file", or fail in a way that `file_error` knows."""
    return (
        f'export LC_ALL=C; file={shlex.quote(path)}; mkdir -p "${{file%/*}}/" || exit; '
        f'[ ! -d "$file" ] || {_fail(errno.EISDIR)}; [ -f "$file" ] || [ ! -e "$file" ] || {_fail(errno.EINVAL)}; '
        'tee "$file" < /dev/null || exit'
    )


def file_error(path: str, stderr: str) -> Exception:
    """The OSError that a tool's complaint stands for. Anything else means that the sandbox broke."""
    complaint = stderr.strip()
    if complaint.endswith(os.strerror(errno.EFBIG)):
        return too_large(path)
    for number in errno.errorcode:
        if complaint.endswith(f": {os.strerror(number)}"):
            return OSError(number, "Not a regular file" if number == errno.EINVAL else os.strerror(number), path)
    return SandboxError(f"{path} could not be transferred: {complaint[-500:] or 'the transfer was cut short'}")


def _fail(number: int) -> str:
    return f"{{ echo ': {os.strerror(number)}' >&2; exit 1; }}"


class SandboxTasks(BackgroundTasks):
    """Work that must end when its sandbox closes, however stuck the service behind the sandbox is."""

    def __init__(self, sandbox: str) -> None:
        super().__init__(quiet=True)
        self._sandbox = sandbox
        self._closed = False

    def add(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        if self._closed:
            task.cancel()
        return super().add(task)

    async def outcome(self, task: asyncio.Task[T]) -> T:
        """Cancelling this leaves the task running."""
        await asyncio.wait([task])
        if task.cancelled():
            raise SandboxGone(f"sandbox {self._sandbox} is closed", retryable=False)
        return task.result()

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Cancelling this cancels the work."""
        task = self.start(work)
        try:
            return await self.outcome(task)
        finally:
            task.cancel()

    async def aclose(self) -> None:
        self._closed = True
        await super().aclose()
