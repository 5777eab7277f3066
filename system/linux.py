"""Linux calls and /proc, for making sure that no process outlives its owner.

Each template and worker carries a mark: a number stored as its soft RLIMIT_LOCKS, which Linux has not enforced
since 2.4. Unlike a process group, a parent or a variable, a mark survives setsid, a double fork and a scrubbed
environment, and it needs no cgroup. So every process that a dead worker started can be found.
"""

import ctypes
import fcntl
import gc
import os
import re
import resource
import signal
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

_RLIMIT_LOCKS = 10
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_NUMBER_BITS = 30
_MARK = re.compile(rb"Max file locks +(\d+)")
_libc = ctypes.CDLL(None)


def mark_for(daemon: str, number: int) -> int:
    """A mark that names its daemon, whose id is eight hex digits."""
    return int(daemon, 16) << _NUMBER_BITS | number % 2**_NUMBER_BITS


def of_daemon(daemon: str) -> Callable[[int], bool]:
    return lambda mark: mark >> _NUMBER_BITS == int(daemon, 16)


def marks_work() -> bool:
    return resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY


def set_mark(mark: int | None) -> bool:
    """Mark this process and its future descendants. False if there is no mark, or a hard limit forbids it."""
    if mark is None or not marks_work():
        return False
    resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
    return True


def mark_of(pid: int) -> int | None:
    found = _MARK.search(_read(f"{pid}/limits"))
    return int(found[1]) if found else None


def kill_marked(wanted: Callable[[int], bool]) -> None:
    """Kill every other process with a wanted mark, and any that those fork meanwhile."""
    seen = {os.getpid()}
    while found := [pid for pid in _pids() if pid not in seen and (mark := mark_of(pid)) and wanted(mark)]:
        seen.update(found)
        for pid in found:
            send_signal(pid, signal.SIGKILL)


def kill_group(pid: int) -> None:
    """Kill a process and its group. It may not lead one yet."""
    send_signal(-pid, signal.SIGKILL)
    send_signal(pid, signal.SIGKILL)


def kill_tree(pid: int) -> None:
    """Kill a process, its descendants and the groups that they lead."""
    family = [pid]
    for member in family:
        send_signal(member, signal.SIGSTOP)  # So that it starts no child after its children were listed.
        family += child_pids(member)
    for member in family:
        kill_group(member)


def child_pids(pid: int) -> set[int]:
    if not os.path.exists("/proc/thread-self/children"):  # Not every kernel is built with this file.
        return {each for each in _pids() if _read(f"{each}/stat").rpartition(b")")[2].split()[1:2] == [b"%d" % pid]}
    with suppress(OSError):
        threads = os.listdir(f"/proc/{pid}/task")
        return {int(child) for thread in threads for child in _read(f"{pid}/task/{thread}/children").split()}
    return set()


def send_signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def signal_on_parent_death(number: int, parent: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)
    if os.getppid() != parent:  # It died before we asked.
        os.kill(os.getpid(), number)


def adopt_orphans() -> None:
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def unshare_file_positions() -> None:
    """Give each inherited file that is open for reading a position of its own, as forks share one.

    Files that are only written keep the shared position, which stops the writers from overwriting each other.
    """
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            flags, mode = fcntl.fcntl(descriptor, fcntl.F_GETFL), os.fstat(descriptor).st_mode
        except OSError:  # The listing's own descriptor.
            continue
        if descriptor > 2 and stat.S_ISREG(mode) and flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_PATH:
            own = os.open(f"/proc/self/fd/{descriptor}", flags & (os.O_ACCMODE | os.O_APPEND | os.O_SYNC))
            os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)


def raise_descriptor_limit() -> int:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limit = 2**20 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def prepare_to_share_memory() -> None:
    """Call after a load and before a fork. A child copies each page that it writes to, if only to a reference count."""
    gc.freeze()  # Its collector would write to every inherited object.
    # Each attribute that it looked up would push an old name out of the interpreter's cache.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()


def keep_freed_memory() -> None:
    """Keep some freed memory for reuse. glibc would return each large message's pages, and fault them in again."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)
        mallopt(_M_MMAP_THRESHOLD, 4 * 2**20)


@contextmanager
def starting_patient_threads() -> Iterator[None]:
    """A thread that starts in this block waits for a busy core when it is woken, and does not preempt (SCHED_BATCH)."""
    with ExitStack() as undo:
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def set_title(role: str) -> None:
    os.environ.setdefault("SPT_NOENV", "1")  # Or the title would overwrite /proc/PID/environ.
    from setproctitle import setproctitle

    setproctitle(f"rolloutd: {role}")


def thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def resident_bytes() -> int:
    """This process's resident memory, or 0 while it has no descriptor free to ask with."""
    return int((_read("self/statm") or b"0 0").split()[1]) * resource.getpagesize()


def describe_exit(code: int) -> str:
    """Words that complete "the process ...". A negative code is a signal."""
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in signal.Signals.__members__.values() else f"signal {-code}"
    return f"was killed by {name}" + (" (by someone, or for lack of memory)" if -code == signal.SIGKILL else "")


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _read(name: str) -> bytes:
    """A file of /proc. Empty if its process has ended."""
    with suppress(OSError), open(f"/proc/{name}", "rb", buffering=0) as file:
        return file.read()
    return b""
