"""How a second keeper makes a private view of a live bubblewrap sandbox.

The view has the sandbox's mounts and network, with a tmpfs over each private folder. Its namespace of processes is
beside the sandbox's, not inside it, so no process of the sandbox can name one of the view's.
"""

import errno
import os
import signal
import socket
from contextlib import suppress
from typing import Any

from . import syscalls
from .syscalls import BIND, NAMESPACES, NODEV, NOEXEC, NOSUID, RDONLY, REC, REMOUNT, call, mount

_TRIES = 100


class Obstructed(OSError):
    """The sandbox's own files or processes keep a private folder from being made."""


def enter_view(plan: dict[str, Any], spaces: dict[str, int]) -> socket.socket:
    """Returns the lifeline: closing it ends the view."""
    syscalls.join(spaces, as_root=plan["user"] is not None)
    for folder in plan["private"]:
        parts = folder.split("/")
        for end in range(2, len(parts) + 1):
            _pin(path := "/".join(parts[:end]), plan["owner"] or (-1, -1))
            if not os.path.exists(path):  # Its place is read-only, so the sandbox cannot make it either.
                break
    call("unshare", NAMESPACES["mnt"] | NAMESPACES["pid"] | NAMESPACES["ipc"])
    if read_only := os.statvfs("/").f_flag & os.ST_RDONLY:
        mount(None, "/", REMOUNT | BIND | NOSUID | NODEV)
    for folder in plan["private"]:
        os.makedirs(folder, exist_ok=True)
        mount("tmpfs", folder, NOSUID | NODEV, f"size={plan['disk']},mode=0777", "tmpfs")
    if read_only:
        mount(None, "/", REMOUNT | BIND | RDONLY | NOSUID | NODEV)
    return _start_first_process()


def _pin(path: str, owner: tuple[int, int]) -> None:
    """Make `path` a folder that the sandbox cannot move or remove, which would take the view's mount off the path.

    The kernel refuses both for a mount point. The sandbox's processes run meanwhile, so the outcome is checked.
    """
    fault = errno.EBUSY
    for _ in range(_TRIES):
        try:
            os.rmdir(path)
        except OSError as error:
            if error.errno in (errno.EBUSY, errno.EROFS):
                return
        try:
            with suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(path)
            with suppress(FileExistsError):
                os.mkdir(path)
                os.chown(path, *owner, follow_symlinks=False)
            mount(path, path, BIND | REC)
        except OSError as error:
            fault = error.errno or fault
    raise Obstructed(fault, os.strerror(fault), path)


def _start_first_process() -> socket.socket:
    lifeline, theirs = socket.socketpair()
    if os.fork() == 0:
        try:
            os.dup2(theirs.fileno(), 0)
            os.closerange(1, 1 << 20)
            mount("proc", "/proc", NOSUID | NODEV | NOEXEC, kind="proc")
            syscalls.keep_capabilities(0)
            syscalls.prctl(syscalls.SET_DUMPABLE, 0)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that orphans leave no zombies.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            os.write(0, b"\0")
            os.read(0, 1)
        finally:
            os._exit(0)
    theirs.close()
    if not lifeline.recv(1):
        raise OSError("/proc could not be mounted in the private view")
    return lifeline
