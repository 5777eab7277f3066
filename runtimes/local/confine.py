"""How a keeper makes a bubblewrap sandbox and moves into it.

bwrap builds the namespaces and the view of the host, and runs `cat` as their process 1, which ends when the keeper
does. The keeper joins every namespace but that of processes: its children are inside, and it cannot be seen or
signalled from there. It then takes a user namespace of its own, because the kernel counts RLIMIT_NPROC for each
user namespace, and does not apply it to root.
"""

import ctypes
import fcntl
import os
import resource
import socket
from contextlib import suppress
from typing import Any

WORKDIR = "/workspace"
UID = 1000  # as seen inside

_NEWUSER = 0x10000000
_NAMESPACES = {"mnt": 0x20000, "pid": 0x20000000, "ipc": 0x8000000, "uts": 0x4000000, "net": 0x40000000}
_NS_GET_USERNS = 0xB701
_RDONLY, _NOSUID, _NODEV, _REMOUNT, _BIND, _REC = 1, 2, 4, 32, 4096, 16384
_SET_DUMPABLE, _SET_SECUREBITS, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 4, 28, 36, 38
_NO_SETUID_FIXUP = 4
_CAPABILITY_VERSION_3 = 0x20080522

# Looked up once, in the launcher, and not again in every keeper.
_libc = ctypes.CDLL(None, use_errno=True)
_CALLS = {name: _libc[name] for name in ("capset", "mount", "prctl", "setns", "unshare")}
_CALLS["prctl"].argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
_CALLS["mount"].argtypes = [ctypes.c_char_p] * 3 + [ctypes.c_ulong, ctypes.c_char_p]
_CAPABILITY_HEADER = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
_NO_CAPABILITIES = (ctypes.c_uint32 * 6)()

_ETC = {
    "passwd": f"sandbox:x:{UID}:{UID}::/tmp:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "group": f"sandbox:x:{UID}:\nnogroup:x:65534:\n",
    "hosts": f"127.0.0.1 localhost {os.uname().nodename}\n::1 localhost\n",
}


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)


def confine(plan: dict[str, Any]) -> socket.socket:
    """Returns the lifeline: closing it ends the sandbox."""
    lifeline, pid = _start_bwrap(plan["bwrap"])
    user = plan["user"]  # None unless we are root
    host_proc = os.open("/proc", os.O_PATH)
    _write("self/oom_score_adj", "1000", host_proc)  # A host that runs out of memory should lose a sandbox first.
    _join(pid, as_root=user is not None, network=plan["own_network"])
    _lay_out_disk(plan["disk"], user, plan["above_mounts"])
    if user is not None:
        _become(*user)
    _take_user_namespace(host_proc)
    os.close(host_proc)
    _call("capset", _CAPABILITY_HEADER, _NO_CAPABILITIES)
    _prctl(_SET_NO_NEW_PRIVS, 1)
    _prctl(_SET_DUMPABLE, 0)
    _limit(resource.RLIMIT_NPROC, plan["processes"] + 1)  # The keeper counts as one.
    _limit(resource.RLIMIT_DATA, plan["memory"])  # Not RLIMIT_AS: Node and Java reserve far more than they use.
    _limit(resource.RLIMIT_CORE, 0)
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


def _join(pid: int, as_root: bool, network: bool) -> None:
    kinds = [kind for kind in _NAMESPACES if network or kind != "net"]
    spaces = [(os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY), _NAMESPACES[kind]) for kind in kinds]
    if not as_root:  # The right to join them comes from the user namespace that owns them.
        spaces.insert(0, (fcntl.ioctl(spaces[0][0], _NS_GET_USERNS), _NEWUSER))
    for space, flag in spaces:
        _call("setns", space, flag)  # Not 0 for "any", which systemd's RestrictNamespaces always refuses.
        os.close(space)


def _lay_out_disk(size: int, user: tuple[int, int] | None, above_mounts: list[str]) -> None:
    """Every writable folder is a part of bwrap's root tmpfs, so that one size limits them all."""
    _mount(None, "/", _REMOUNT | _NOSUID | _NODEV, f"size={size},nr_inodes={max(size // 8192, 4096)}")
    for name, text in _ETC.items():
        if not os.path.exists(f"/etc/{name}"):
            _write(f"/etc/{name}", text)
    if user is not None:
        os.chown(WORKDIR, *user)
        for folder in above_mounts:  # bwrap made them, as root.
            with suppress(OSError):  # It is inside another mount.
                os.chown(folder, *user)
    _mount(WORKDIR, WORKDIR, _BIND | _REC)
    _mount("/tmp", "/tmp", _BIND | _REC)
    _mount("/run/shm", "/dev/shm", _BIND)
    _mount(None, "/", _REMOUNT | _BIND | _RDONLY | _NOSUID | _NODEV)


def _become(uid: int, gid: int) -> None:
    _prctl(_SET_SECUREBITS, _NO_SETUID_FIXUP)  # Some hosts give a user namespace only to the privileged.
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    _prctl(_SET_DUMPABLE, 1)  # Otherwise our own uid_map belongs to root.


def _take_user_namespace(host_proc: int) -> None:
    uid, gid = os.geteuid(), os.getegid()
    _call("unshare", _NEWUSER)
    _write("self/setgroups", "deny", host_proc)
    _write("self/uid_map", f"{UID} {uid} 1", host_proc)
    _write("self/gid_map", f"{UID} {gid} 1", host_proc)
    try:  # No further ones: in its own, code could mount a tmpfs of any size.
        _write("sys/user/max_user_namespaces", "0", host_proc)
    except OSError:  # systemd's ProtectKernelTunables makes the host's view read-only.
        _write("/proc/sys/user/max_user_namespaces", "0")


def _limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))


def _write(path: str, text: str, folder: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=folder)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)


def _mount(source: str | None, target: str, flags: int, options: str = "") -> None:
    _call("mount", source.encode() if source else None, target.encode(), None, flags, options.encode())


def _prctl(option: int, value: int) -> None:
    _call("prctl", option, value, 0, 0, 0)


def _call(name: str, *arguments: Any) -> None:
    if _CALLS[name](*arguments) < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
