"""How a keeper makes a bubblewrap sandbox and moves into it.

bwrap builds the namespaces and the view of the host, and runs `cat` as their process 1, which ends when the keeper
does. The keeper joins every namespace but that of processes: its children are inside, and it cannot be seen or
signalled from there. identity.py then takes its privileges away.
"""

import os
import resource
import socket
from contextlib import suppress
from typing import Any

from . import syscalls
from .identity import drop_privileges
from .private import enter_view
from .root import move_to_root
from .syscalls import BIND, NAMESPACES, NODEV, NOSUID, RDONLY, REC, REMOUNT, limit, mount, write

WORKDIR = "/workspace"
UID = 1000  # as seen inside

ETC = {
    "/etc/passwd": f"sandbox:x:{UID}:{UID}::/tmp:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "/etc/group": f"sandbox:x:{UID}:\nnogroup:x:65534:\n",
    "/etc/hosts": f"127.0.0.1 localhost {os.uname().nodename}\n::1 localhost\n",
}


def adopt_orphans() -> None:
    syscalls.prctl(syscalls.SET_CHILD_SUBREAPER, 1)


def confine(plan: dict[str, Any], to_join: list[int]) -> tuple[socket.socket, list[int]]:
    """Returns the lifeline, whose closing ends the sandbox, and the namespaces that a private view would join."""
    shared = ("mnt", "net") if plan["own_network"] else ("mnt",)
    host_proc = os.open("/proc", os.O_PATH)
    lifeline = enter_view(plan, dict(zip(shared, to_join, strict=True))) if to_join else _enter_sandbox(plan)
    write("self/oom_score_adj", "1000", host_proc)  # A host that runs out of memory should lose a sandbox first.
    if "root" in plan and plan["own_network"]:
        with suppress(OSError):  # As in a container, a server may listen on port 80.
            write("sys/net/ipv4/ip_unprivileged_port_start", "0", host_proc)
    spaces = [os.open(f"self/ns/{kind}", os.O_RDONLY, dir_fd=host_proc) for kind in shared]
    drop_privileges(plan, host_proc)
    os.close(host_proc)
    limit(resource.RLIMIT_NPROC, plan["processes"] + 1)  # The keeper counts as one.
    limit(resource.RLIMIT_DATA, plan["memory"])  # Not RLIMIT_AS: Node and Java reserve far more than they use.
    limit(resource.RLIMIT_CORE, 0)
    return lifeline, spaces


def _enter_sandbox(plan: dict[str, Any]) -> socket.socket:
    lifeline, pid = _start_bwrap(plan["bwrap"])
    user = plan["user"]  # None unless we are root
    kinds = [kind for kind in NAMESPACES if plan["own_network"] or kind != "net"]
    syscalls.join({kind: os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds}, as_root=user is not None)
    # All that the sandbox writes goes to bwrap's root tmpfs, so that one size limits it.
    size = plan["disk"]
    mount(None, "/", REMOUNT | NOSUID | NODEV, f"size={size},nr_inodes={max(size // 8192, 4096)}")
    if "root" in plan:
        move_to_root(plan["root"])
    else:
        _lay_out_disk(user, plan["above_mounts"])
    return lifeline


def _start_bwrap(argv: list[str]) -> tuple[socket.socket, int]:
    lifeline, theirs = socket.socketpair()
    info, info_end = os.pipe()
    os.set_inheritable(info_end, True)
    lifeline.send(b"\0")  # It comes back once `cat` runs. Anything else is bwrap's complaint.
    streams = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), fd) for fd in (0, 1, 2)]
    bwrap = os.posix_spawn(argv[0], [argv[0], "--info-fd", str(info_end), *argv[1:]], {}, file_actions=streams)
    theirs.close()
    os.close(info_end)
    try:
        if (answer := _hear(lifeline)) != b"\0":
            lifeline.shutdown(socket.SHUT_WR)
            said = b"".join([answer, *iter(lambda: _hear(lifeline), b"")]).decode(errors="replace").strip()
            raise OSError(said or f"bwrap ended with status {os.waitstatus_to_exitcode(os.waitpid(bwrap, 0)[1])}")
        return lifeline, int(os.read(info, 4096).split(b'"child-pid":')[1].split()[0].rstrip(b","))
    finally:
        os.close(info)


def _hear(lifeline: socket.socket) -> bytes:
    try:
        return lifeline.recv(4096)
    except ConnectionResetError:  # bwrap ended, and left our byte unread.
        return b""


def _lay_out_disk(user: tuple[int, int] | None, above_mounts: list[str]) -> None:
    for path, text in ETC.items():
        if not os.path.exists(path):
            write(path, text)
    if user is not None:
        os.chown(WORKDIR, *user)
        for folder in above_mounts:  # bwrap made them, as root.
            with suppress(OSError):  # It is inside another mount.
                os.chown(folder, *user)
    mount(WORKDIR, WORKDIR, BIND | REC)
    mount("/tmp", "/tmp", BIND | REC)
    mount("/run/shm", "/dev/shm", BIND)
    mount(None, "/", REMOUNT | BIND | RDONLY | NOSUID | NODEV)
