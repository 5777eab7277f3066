"""Finding and ending a sandbox's processes.

Each command has a mark: its hard RLIMIT_RTTIME, which binds only real-time tasks. Unlike a session, a parent or a
variable, it stays through setsid, double forks and exec, and a process cannot raise it.
"""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

_PF_EXITING = 4
_PAGE = os.sysconf("SC_PAGE_SIZE")


class ProcessInfo(NamedTuple):
    pid: str  # as the /proc in view numbers it
    parent: str
    alive: bool
    threads: int
    resident: int  # bytes


def everyone() -> Iterator[ProcessInfo]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if fields := _stat(pid):
            # A zombie with threads is a process whose first thread has ended. State X passes by itself, and is worth
            # waiting out: until then the process counts against the sandbox's limit.
            alive = fields[0] != b"Z" or int(fields[17]) > 1
            yield ProcessInfo(pid, fields[1].decode(), alive, int(fields[17]), int(fields[21]) * _PAGE)


def descendants() -> list[ProcessInfo]:
    children: dict[str, list[ProcessInfo]] = {}
    for member in everyone():
        children.setdefault(member.parent, []).append(member)
    found = children.pop(str(os.getpid()), [])
    for member in found:
        found += children.pop(member.pid, [])
    return found


def is_exiting(pid: str) -> bool:
    fields = _stat(pid)
    return not fields or bool(int(fields[6]) & _PF_EXITING)


def mark_of(member: ProcessInfo) -> int | None:
    fields = _read(member.pid, "limits").partition(b"Max realtime timeout")[2].split()
    return int(fields[1]) if fields and fields[1].isdigit() else None


def end(find: Callable[[], list[ProcessInfo]]) -> bool:
    """Kill until `find` finds nothing alive. False if what is left has gained rights that we lack."""
    while members := [member for member in find() if member.alive]:
        # Stopped first: killing one by one would free slots for the rest of a fork bomb to fill.
        stopped = [member for member in members if send_signal(member, signal.SIGSTOP)]
        if not stopped and not any(send_signal(member, signal.SIGKILL) for member in find() if member.alive):
            return False
        for member in {*stopped, *find()}:
            send_signal(member, signal.SIGKILL)
        time.sleep(0.001)
    return True


def send_signal(member: ProcessInfo, number: int) -> bool:
    # By descriptor, as the /proc in view may number processes for another namespace than ours.
    with suppress(OSError):
        fd = os.open(f"/proc/{member.pid}", os.O_RDONLY)
        try:
            signal.pidfd_send_signal(fd, number)
            return True
        finally:
            os.close(fd)
    return False


def hold_to(limit: int, members: list[ProcessInfo]) -> None:
    """Kill the largest processes until the rest fit in `limit` bytes together."""
    if sum(member.resident for member in members) <= limit:
        return
    shares = sorted((_share(member), member) for member in members)
    while sum(share for share, _ in shares) > limit:
        send_signal(shares.pop()[1], signal.SIGKILL)


def _share(member: ProcessInfo) -> int:
    """Its memory, without files and with shared pages split among their users. Slow to read, unlike `resident`."""
    lines = _read(member.pid, "smaps_rollup").splitlines()
    sizes = [int(line.split()[1]) * 1024 for line in lines if line.startswith((b"Pss_Anon:", b"Pss_Shmem:"))]
    return sum(sizes) if sizes else member.resident


def _stat(pid: str) -> list[bytes]:
    """The fields after the name."""
    return _read(pid, "stat").rpartition(b") ")[2].split()


def _read(pid: str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:  # It has just ended.
        return b""
