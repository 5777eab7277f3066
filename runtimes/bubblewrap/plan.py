"""The plan that a keeper gets: bwrap's arguments, the sandbox's user and its limits."""

import functools
import os
import pwd
import shutil
import sys
from pathlib import Path
from typing import Any

from pydantic import Field

from ...protocol.errors import SetupError
from ..local.confine import UID, WORKDIR
from ..local.runtime import first_mark
from ..runtime import RuntimeOptions
from ..spec import GIB, SandboxSpec

MEMORY = 2 * GIB
DISK = 2 * GIB
PROCESSES = 256
SOCKETS = "/run/host"

_KERNEL_VIEW = ("--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Not all of /etc, which holds the host's secrets. Nor all of a Python's prefix, which may be a home or a project.
_ETC = ("/etc/alternatives", "/etc/ld.so.cache")
_ETC_FOR_NETWORK = (
    *("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf"),
    *("/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ca-certificates", "/etc/pki/ca-trust", "/etc/pki/tls/certs"),
)
_PYTHON_PARTS = ("bin", "lib", "lib64", "ssl", "pyvenv.cfg")
_OWN_PYTHON = "/run/python"
RESERVED = (WORKDIR, "/tmp", "/run", "/run/shm", SOCKETS, _OWN_PYTHON, "/etc", "/dev", "/proc")
ALTERNATIVES = "use --runtime container, --runtime prime, or --runtime subprocess, which is no isolation"


class BubblewrapOptions(RuntimeOptions):
    user: str = "nobody"  # whom a root daemon's sandboxes run as
    venv: bool = True  # False shows only the interpreter that the daemon's virtual environment was made from.
    overlay: bool = True  # False copies a prepared disk for each sandbox.
    first_id: int = Field(default=1_879_048_192, gt=0, lt=2**32 - 65537)  # the host's id for an image's root


def view_arguments(spec: SandboxSpec, venv: bool, sockets: Path | None) -> list[str]:
    """bwrap's arguments for what a sandbox sees."""
    arguments = [*_KERNEL_VIEW, "--dir", WORKDIR]
    arguments += ["--perms", "1777", "--dir", "/tmp", "--dir", "/run", "--perms", "1777", "--dir", "/run/shm"]
    arguments += ["--dir", "/var", "--symlink", "../tmp", "/var/tmp", *_system_view(), *_python_view(venv)]
    if spec.network == "open":
        arguments += [word for path in _ETC_FOR_NETWORK if os.path.exists(path) for word in _show(path, path)]
    return arguments + mount_arguments(spec, sockets)


def image_arguments() -> list[str]:
    """bwrap's arguments for a sandbox that will move to an image. Only its first process sees the host's system."""
    return [*_KERNEL_VIEW, *_system_view()]


def mount_arguments(spec: SandboxSpec, sockets: Path | None) -> list[str]:
    arguments = []
    if sockets:
        arguments += _show(str(sockets), SOCKETS)
    for mount in sorted(spec.mounts, key=lambda mount: mount.target):  # A folder before what goes inside it.
        arguments += _show(mount.source, mount.target)
    return arguments


def make_plan(spec: SandboxSpec, options: BubblewrapOptions, view: list[str]) -> dict[str, Any]:
    user = user_for_root(options.user)
    own_network = spec.network != "open"
    # No --hostname: systemd's usual filter of system calls kills a process that sets one.
    bwrap = [_bwrap(os.environ.get("PATH")), "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
    # Root builds the view as root, so that a Python below a closed home folder can be shown.
    bwrap += ["--unshare-user"] * (user is None) + ["--unshare-net"] * own_network
    bwrap += ["--as-pid-1", "--new-session", "--cap-drop", "ALL", *view]
    bwrap += ["/usr/bin/env", "--ignore-signal=CHLD", "cat"]  # With SIGCHLD ignored, orphans leave no zombies.
    above = {str(folder) for mount in spec.mounts for folder in Path(mount.target).parents}
    return {
        "bwrap": bwrap,
        "user": user,
        "owner": user,
        "inside": (UID, UID),
        "own_network": own_network,
        "above_mounts": [folder for folder in above if folder.startswith((f"{WORKDIR}/", "/tmp/"))],
        "mark": first_mark(),
        "memory": int(spec.memory or MEMORY),
        "memory_events": _memory_events(),
        "disk": int(spec.disk or DISK),
        "processes": spec.processes or PROCESSES,
    }


@functools.cache
def _bwrap(search: str | None) -> str:
    if path := shutil.which("bwrap", path=search):
        return os.path.abspath(path)
    raise SetupError(
        "sandboxes need bubblewrap, and `bwrap` is not on PATH. Install it (`sudo apt-get install bubblewrap`, "
        f"or `sudo dnf install bubblewrap`), or {ALTERNATIVES}."
    )


@functools.cache
def _memory_events() -> str | None:
    """The file that counts the processes of the daemon's cgroup which the kernel killed for want of memory."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("memory", ""):
            name = "memory.oom_control" if controllers else "memory.events"
            for folder in (group, ""):  # A container may have its own group mounted as the root.
                if os.access(path := f"/sys/fs/cgroup/{controllers}{folder}/{name}", os.R_OK):
                    return path
    return None


@functools.cache
def user_for_root(name: str) -> tuple[int, int] | None:
    # Root of a user namespace with a single id, as after `unshare -r`, has no other user to become.
    if os.geteuid() != 0 or Path("/proc/self/uid_map").read_text().split()[2:] == ["1"]:
        return None
    try:
        user = pwd.getpwnam(name)
    except KeyError:
        raise SetupError(
            f"there is no user {name!r} to run sandboxes as. Set [sandbox.options.bubblewrap] user."
        ) from None
    if user.pw_uid == 0:
        raise SetupError("sandboxes cannot run as root, whom no limit binds. Change [sandbox.options.bubblewrap] user.")
    return user.pw_uid, user.pw_gid


def _show(source: str, target: str) -> list[str]:
    # Left to itself, bwrap may make the folders above with mode 0700.
    above = [word for folder in reversed(Path(target).parents[:-1]) for word in ("--dir", str(folder))]
    return [*above, "--ro-bind", source, target]


@functools.cache
def _system_view() -> list[str]:
    arguments = ["--dir", "/etc"]
    for path in _SYSTEM + _ETC:
        if path in _SYSTEM and os.path.islink(path):
            arguments += ["--symlink", os.readlink(path), path]
        elif os.path.exists(path):
            arguments += ["--ro-bind", path, path]
    return arguments


@functools.cache
def _python_view(venv: bool) -> list[str]:
    interpreter = os.path.realpath(sys.executable)
    prefixes = [sys.base_prefix, os.path.realpath(sys.base_prefix), *[sys.prefix] * venv]
    shown: list[str] = list(_SYSTEM)
    arguments = []

    def hidden(path: str) -> bool:
        return not any(Path(path).is_relative_to(folder) for folder in shown)

    for path in [os.path.join(prefix, part) for prefix in prefixes for part in _PYTHON_PARTS] + [interpreter]:
        if os.path.exists(path) and hidden(path):
            shown.append(path)
            is_alias = path.endswith("/lib64") and os.path.islink(path) and os.readlink(path) == "lib"
            arguments += ["--symlink", "lib", path] if is_alias else _show(path, path)
    link = sys.executable
    while os.path.islink(link):  # A venv's python may get to the interpreter by way of ~/.local/bin.
        link = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
        if venv and hidden(link) and not link.startswith("/etc/alternatives/"):
            arguments += _show(interpreter, link)
    for name in ("python", "python3"):  # Debian's own has no `python`.
        arguments += ["--dir", _OWN_PYTHON, "--symlink", interpreter, f"{_OWN_PYTHON}/{name}"]
    return arguments


def host_variables(venv: bool) -> dict[str, str]:
    own = [os.path.dirname(sys.executable)] if venv and sys.prefix != sys.base_prefix else []
    scripts = [f"{sys.base_prefix}/bin"] * (sys.base_prefix != "/usr")
    path = [*own, _OWN_PYTHON, *scripts, "/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin"]
    return {"PATH": ":".join(path), "HOME": "/tmp", "USER": "sandbox", "LANG": "C.UTF-8"}
