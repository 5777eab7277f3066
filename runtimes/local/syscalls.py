"""The Linux calls that a keeper needs and Python's `os` lacks."""

import ctypes
import fcntl
import os
import resource
from typing import Any

NEWUSER = 0x10000000
NAMESPACES = {"mnt": 0x20000, "pid": 0x20000000, "ipc": 0x8000000, "uts": 0x4000000, "net": 0x40000000}
RDONLY, NOSUID, NODEV, NOEXEC, REMOUNT, BIND, REC = 1, 2, 4, 8, 32, 4096, 16384
SET_DUMPABLE, CAPBSET_DROP, SET_SECUREBITS, SET_CHILD_SUBREAPER, SET_NO_NEW_PRIVS = 4, 24, 28, 36, 38

_NS_GET_USERNS = 0xB701
_CAPABILITY_VERSION_3 = 0x20080522

# Looked up once, in the launcher, and not again in every keeper.
_libc = ctypes.CDLL(None, use_errno=True)
_CALLS = {name: _libc[name] for name in ("capset", "mount", "pivot_root", "prctl", "setns", "umount2", "unshare")}
_CALLS["prctl"].argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
_CALLS["mount"].argtypes = [ctypes.c_char_p] * 3 + [ctypes.c_ulong, ctypes.c_char_p]
_CAPABILITY_HEADER = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
_CapabilitySets = ctypes.c_uint32 * 6


def call(name: str, *arguments: Any) -> None:
    if _CALLS[name](*arguments) < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")


def mount(source: str | None, target: str, flags: int, options: str = "", kind: str | None = None) -> None:
    call("mount", source and os.fsencode(source), os.fsencode(target), kind and kind.encode(), flags, options.encode())


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def keep_capabilities(mask: int) -> None:
    call("capset", _CAPABILITY_HEADER, _CapabilitySets(mask, mask))


def join(spaces: dict[str, int], as_root: bool) -> None:
    """Enter namespaces, given by kind and descriptor, and close the descriptors."""
    steps = [(space, NAMESPACES[kind]) for kind, space in spaces.items()]
    if not as_root:  # The right to join them comes from the user namespace that owns them.
        steps.insert(0, (fcntl.ioctl(spaces["mnt"], _NS_GET_USERNS), NEWUSER))
    for space, flag in steps:
        call("setns", space, flag)  # Not 0 for "any", which systemd's RestrictNamespaces always refuses.
        os.close(space)


def limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))


def write(path: str, text: str, folder: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=folder)
    try:
        os.write(fd, text.encode(errors="surrogateescape"))
    finally:
        os.close(fd)
