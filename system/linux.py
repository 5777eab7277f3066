"""Linux's means for making sure that no process outlives its owner.

Each template and worker carries a mark: a number stored as its soft RLIMIT_LOCKS, which Linux has not enforced
since 2.4. Unlike a process group, a parent or a variable, that survives setsid, a double fork and a scrubbed
environment, and it needs no cgroup. So all that a dead worker started can be found.
"""

import contextlib
import ctypes
import os
import re
import resource
import signal
from collections.abc import Callable

_RLIMIT_LOCKS = 10
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_NUMBER_BITS = 30
_MARK = re.compile(rb"Max file locks +(\d+)")
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_libc = ctypes.CDLL(None)
_prctl = _libc.prctl


def mark_for(daemon: str, number: int) -> int:
    """`daemon` is eight hex digits."""
    return int(daemon, 16) << _NUMBER_BITS | number % 2**_NUMBER_BITS


def of_daemon(daemon: str) -> Callable[[int], bool]:
    return lambda mark: mark >> _NUMBER_BITS == int(daemon, 16)


def set_mark(mark: int) -> None:
    with contextlib.suppress(ValueError):  # Under a finite hard limit, process groups are all that we have.
        resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def kill_marked(wanted: Callable[[int], bool]) -> None:
    """Kill every other process with a wanted mark, and any that those fork meanwhile."""
    seen = {os.getpid()}
    while True:
        found = [pid for pid in _pids() if pid not in seen and (mark := _mark_of(pid)) and wanted(mark)]
        if not found:
            return
        seen.update(found)
        for pid in found:
            send_signal(pid, signal.SIGKILL)


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _mark_of(pid: int) -> int | None:
    try:
        with open(f"/proc/{pid}/limits", "rb", buffering=0) as limits:
            found = _MARK.search(limits.read(4096))
    except OSError:
        return None
    return int(found[1]) if found else None


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def signal_on_parent_death(number: int, parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)
    if os.getppid() != parent:  # It died before we asked.
        os.kill(os.getpid(), number)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def keep_freed_memory() -> None:
    """Keep some for reuse. glibc would give each large message's pages back, and fault them in again for the next."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)
        mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)


def thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def resident_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as statm:
        return int(statm.read(256).split()[1]) * resource.getpagesize()


def describe_exit(code: int) -> str:
    """Completes "the process ..."; a negative code is a signal."""
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in signal.Signals.__members__.values() else f"signal {-code}"
    return f"was killed by {name}" + (" (by someone, or for lack of memory)" if -code == signal.SIGKILL else "")
