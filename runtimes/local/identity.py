"""Who a bubblewrap sandbox's commands run as.

A keeper takes a user namespace of its own, because the kernel counts RLIMIT_NPROC for each user namespace, and does not
apply it to root. Most sandboxes have one user. One that runs an image under a root daemon has all of the image's users,
each as an unprivileged id of the host.
"""

import os
import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from . import syscalls
from .syscalls import call, prctl, write

IDS = 65536  # in a sandbox with many users

_NO_SETUID_FIXUP = 4
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID and SETUID: what package managers and tar need.
_OF_ROOT = 0b11111011
_SYS_PTRACE = 1 << 19  # The keeper's alone, to read the memory use of other users' processes.

Ids = tuple[int, int, tuple[int, ...]]  # user, group and further groups


def drop_privileges(plan: dict[str, Any], host_proc: int) -> None:
    uid, gid = plan["inside"]
    if first := plan.get("first_id"):
        _take_ids(first, host_proc)
        # RLIMIT_NPROC binds each user apart, but the limit under which a namespace was made binds all of its users.
        syscalls.limit(resource.RLIMIT_NPROC, plan["processes"] + 1)
        _take_ids(0, host_proc)
    else:
        if plan["user"] is not None:
            _become(*plan["user"])
        _take_one_id(uid, gid, host_proc)
    try:  # No further user namespaces: in its own, code could mount a tmpfs of any size.
        write("sys/user/max_user_namespaces", "0", host_proc)
    except OSError:  # systemd's ProtectKernelTunables makes the host's view read-only.
        write("/proc/sys/user/max_user_namespaces", "0")
    has_root = bool(first) or uid == 0
    if has_root:
        with suppress(OSError):  # The loop ends at the kernel's last capability.
            for capability in range(64):
                if not _OF_ROOT >> capability & 1:
                    prctl(syscalls.CAPBSET_DROP, capability)
    syscalls.keep_capabilities(_OF_ROOT | _SYS_PTRACE if has_root else 0)
    prctl(syscalls.SET_NO_NEW_PRIVS, 1)
    prctl(syscalls.SET_DUMPABLE, 0)


@contextmanager
def acting_as(ids: Ids | None) -> Iterator[None]:
    """Take a user's rights for a while. A program that is started meanwhile keeps them for good."""
    if ids is None or ids == (os.getuid(), os.getgid(), ()):
        yield
        return
    uid, gid, groups = ids
    try:
        os.setgroups(groups)
        os.setresgid(gid, gid, 0)
        os.setresuid(uid, uid, 0)
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        os.setgroups([])
        prctl(syscalls.SET_DUMPABLE, 0)  # A change of user resets it to the host's default.


def _become(uid: int, gid: int) -> None:
    prctl(syscalls.SET_SECUREBITS, _NO_SETUID_FIXUP)  # Some hosts give a user namespace only to the privileged.
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    prctl(syscalls.SET_DUMPABLE, 1)  # Otherwise our own uid_map belongs to root.


def _take_one_id(inside_uid: int, inside_gid: int, host_proc: int) -> None:
    uid, gid = os.geteuid(), os.getegid()
    call("unshare", syscalls.NEWUSER)
    write("self/setgroups", "deny", host_proc)
    write("self/uid_map", f"{inside_uid} {uid} 1", host_proc)
    write("self/gid_map", f"{inside_gid} {gid} 1", host_proc)


def _take_ids(first: int, host_proc: int) -> None:
    """Become root of a new user namespace. Only a process outside it may map many ids, so a child makes it."""
    if (child := os.fork()) == 0:
        try:
            call("unshare", syscalls.NEWUSER)
            os.kill(os.getpid(), signal.SIGSTOP)
        finally:
            os._exit(1)
    if not os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1]):
        raise OSError("no user namespace could be made. See the sysctl user.max_user_namespaces")
    try:
        for name in ("uid_map", "gid_map"):
            write(f"{child}/{name}", f"0 {first} {IDS}", host_proc)
        space = os.open(f"{child}/ns/user", os.O_RDONLY, dir_fd=host_proc)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    call("setns", space, syscalls.NEWUSER)
    os.close(space)
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    prctl(syscalls.SET_DUMPABLE, 1)
