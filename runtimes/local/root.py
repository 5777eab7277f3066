"""How a keeper gives its sandbox a writable root folder, which starts as a prepared disk.

The keeper mounts the overlay itself. bwrap's own has no size limit, and needs bwrap 0.11. The keeper then moves to
that root in a mount namespace of its own, so the sandbox cannot see the cache that bwrap showed.
"""

import os
from contextlib import suppress
from typing import Any

from .syscalls import BIND, NAMESPACES, NODEV, NOSUID, REC, call, mount, write

CACHE = "/run/cache"  # Where bwrap shows the folder of prepared disks,
DRAFT = "/run/draft"  # and the disk that is being prepared.

_SCRATCH = "/run/scratch"
_OLD = "/.old-root"
_DETACH = 2


def move_to_root(root: dict[str, Any]) -> None:
    owner, user = (_as_seen(root[name]) for name in ("owner", "user"))  # of the root folder, and the working folder
    call("unshare", NAMESPACES["mnt"])
    os.makedirs(f"{_SCRATCH}/shm")
    os.chmod(f"{_SCRATCH}/shm", 0o1777)
    os.chdir(_mount_disk(root["layers"], DRAFT if root["draft"] else _SCRATCH, root["overlay"], owner))
    os.mkdir(f".{_OLD}")
    call("pivot_root", b".", f".{_OLD}".encode())
    os.chdir("/")  # From here on, a link in the disk leads no further than to what bwrap showed.

    if not os.path.lexists("/tmp"):
        _make_folder("/tmp", owner)
        os.chmod("/tmp", 0o1777)
    if not os.path.isdir(root["workdir"]):
        _make_folder(root["workdir"], user)
    for path, text in root["files"].items():
        _make_place(path, owner)
        write(path, text)
        os.chown(path, *owner)
    for path, target in root["links"].items():
        _make_place(path, owner)
        os.symlink(target, path)
    for path in root["shown"]:
        if os.path.isdir(_OLD + path):
            _make_folder(path, owner)
        elif os.path.islink(path) or not os.path.isfile(path):
            _make_place(path, owner)
            write(path, "")
        mount(_OLD + path, path, BIND | REC)
    mount(f"{_OLD}{_SCRATCH}/shm", "/dev/shm", BIND)
    call("umount2", _OLD.encode(), _DETACH)
    os.rmdir(_OLD)


def _as_seen(ids: tuple[int, int] | None) -> tuple[int, int]:
    return ids or (os.geteuid(), os.getegid())


def _mount_disk(layers: list[str], place: str, overlay: str | None, owner: tuple[int, int]) -> str:
    """Returns the mounted folder. `layers` are folders of the cache, top first. Writes go to `place`/root."""
    upper = f"{place}/root"
    os.mkdir(upper)
    if layers and overlay is None:
        copy = ["cp", "-a", "--reflink=auto", f"{CACHE}/{layers[0]}/.", upper]
        if os.waitpid(os.posix_spawn("/bin/cp", copy, {}), 0)[1]:
            raise OSError("the prepared disk could not be copied. Is there room for it?")
    os.chown(upper, *owner)
    if not layers or overlay is None:
        mount(upper, upper, BIND)
        return upper
    os.mkdir(f"{place}/work")
    os.mkdir(merged := f"{_SCRATCH}/merged")
    os.chdir(CACHE)  # Relative names, as all of the options must fit in one page.
    options = f"lowerdir={':'.join(layers)},upperdir={upper},workdir={place}/work,{overlay}"
    mount("overlay", merged, NOSUID | NODEV, options, "overlay")
    return merged


def _make_folder(path: str, owner: tuple[int, int]) -> None:
    if not os.path.isdir(path := os.path.realpath(path)):
        _make_folder(os.path.dirname(path), owner)
        os.mkdir(path)
        os.chown(path, *owner)


def _make_place(path: str, owner: tuple[int, int]) -> None:
    _make_folder(os.path.dirname(path), owner)
    with suppress(FileNotFoundError):
        os.unlink(path)
