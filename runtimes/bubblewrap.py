"""Linux namespaces, made by bubblewrap. runtimes/local/confine.py holds the steps that follow bwrap's."""

import functools
import os
import pwd
import shutil
import sys
from pathlib import Path
from typing import Any

from ..protocol.errors import SetupError
from .local.confine import WORKDIR
from .local.runtime import LocalRuntime, first_mark, try_plan
from .runtime import RuntimeOptions, refuse
from .sandbox import HostAccess, Sandbox
from .spec import GIB, MIB, SandboxSpec

MEMORY = 2 * GIB
DISK = 2 * GIB
PROCESSES = 256
SOCKETS = "/run/host"

_MIN_MEMORY = 32 * MIB
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Not all of /etc, which holds the host's secrets. Nor all of a Python's prefix, which may be a home or a project.
_ETC = ("/etc/alternatives", "/etc/ld.so.cache")
_ETC_FOR_NETWORK = (
    *("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf"),
    *("/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ca-certificates", "/etc/pki/ca-trust", "/etc/pki/tls/certs"),
)
_PYTHON_PARTS = ("bin", "lib", "lib64", "ssl", "pyvenv.cfg")
_OWN_PYTHON = "/run/python"
_RESERVED = (WORKDIR, "/tmp", "/run", "/run/shm", SOCKETS, _OWN_PYTHON, "/etc", "/dev", "/proc")
_ALTERNATIVES = "use --runtime container, --runtime prime, or --runtime subprocess, which is no isolation"


class BubblewrapOptions(RuntimeOptions):
    user: str = "nobody"  # whom a root daemon's sandboxes run as
    venv: bool = True  # False shows only the interpreter that the daemon's virtual environment was made from.


class BubblewrapRuntime(LocalRuntime):
    Options = BubblewrapOptions

    @classmethod
    def check_host(cls, options: BubblewrapOptions) -> None:
        plan = _plan(SandboxSpec(), options, None)
        if fault := try_plan(plan, ("python", "-I", "-S", "-c", ""), _variables(options.venv)):
            raise SetupError(
                f"bubblewrap does not work here: {fault}\nIt needs user namespaces (see the sysctls "
                "user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns), which most containers "
                f"forbid, and a Python whose files its user may read. Allow these, or {_ALTERNATIVES}."
            )

    @classmethod
    def check_spec(cls, spec: SandboxSpec, options: BubblewrapOptions) -> None:
        refuse("bubblewrap", spec, "checkpoint", instead="--runtime prime")
        refuse("bubblewrap", spec, "image", "cpu", "gpu", instead="--runtime container or prime")
        if isinstance(spec.network, tuple):
            raise SetupError(
                'the bubblewrap runtime cannot enforce a network allow-list. Ask for "none" or "open", '
                "or use --runtime prime."
            )
        if spec.memory and spec.memory < _MIN_MEMORY:
            raise SetupError(f"a bubblewrap sandbox needs memory of 32MiB or more, not {int(spec.memory)} bytes.")
        for mount in spec.mounts:
            if not os.path.exists(mount.source):
                raise SetupError(f"{mount.source} cannot be mounted in the sandbox: it does not exist.")
            if mount.target in _RESERVED:
                raise SetupError(f"{mount.target} is the sandbox's own. Mount {mount.source} below it, or elsewhere.")

    async def create(self, name: str, spec: SandboxSpec, sockets: Path) -> Sandbox:
        host = HostAccess("loopback" if spec.network == "open" else "socket", SOCKETS)
        return await self.launch(name, _plan(spec, self.options, sockets), WORKDIR, host, _variables(self.options.venv))


def view_arguments(spec: SandboxSpec, venv: bool, sockets: Path | None) -> list[str]:
    """bwrap's arguments for what a sandbox sees."""
    arguments = ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev", "--dir", WORKDIR]
    arguments += ["--perms", "1777", "--dir", "/tmp", "--dir", "/run", "--perms", "1777", "--dir", "/run/shm"]
    arguments += ["--dir", "/var", "--symlink", "../tmp", "/var/tmp", *_system_view(), *_python_view(venv)]
    if spec.network == "open":
        arguments += [word for path in _ETC_FOR_NETWORK if os.path.exists(path) for word in _show(path, path)]
    if sockets:
        arguments += _show(str(sockets), SOCKETS)
    for mount in sorted(spec.mounts, key=lambda mount: mount.target):  # A folder before what goes inside it.
        arguments += _show(mount.source, mount.target)
    return arguments


def _plan(spec: SandboxSpec, options: BubblewrapOptions, sockets: Path | None) -> dict[str, Any]:
    user = _user_for_root(options.user)
    own_network = spec.network != "open"
    # No --hostname: systemd's usual filter of system calls kills a process that sets one.
    bwrap = [_bwrap(os.environ.get("PATH")), "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
    # Root builds the view as root, so that a Python below a closed home folder can be shown.
    bwrap += ["--unshare-user"] * (user is None) + ["--unshare-net"] * own_network
    bwrap += ["--as-pid-1", "--new-session", "--cap-drop", "ALL", *view_arguments(spec, options.venv, sockets)]
    bwrap += ["/usr/bin/env", "--ignore-signal=CHLD", "cat"]  # With SIGCHLD ignored, orphans leave no zombies.
    above = {str(folder) for mount in spec.mounts for folder in Path(mount.target).parents}
    return {
        "bwrap": bwrap,
        "user": user,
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
        f"or `sudo dnf install bubblewrap`), or {_ALTERNATIVES}."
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
def _user_for_root(name: str) -> tuple[int, int] | None:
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


def _variables(venv: bool) -> dict[str, str]:
    own = [os.path.dirname(sys.executable)] if venv and sys.prefix != sys.base_prefix else []
    scripts = [f"{sys.base_prefix}/bin"] * (sys.base_prefix != "/usr")
    path = [*own, _OWN_PYTHON, *scripts, "/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin"]
    return {"PATH": ":".join(path), "HOME": "/tmp", "USER": "sandbox", "LANG": "C.UTF-8"}
