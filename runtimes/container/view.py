"""A private view of a container: a second container that joins its network, and mounts its files.

The view has its own root folder, and its own folders above the private ones, so the sandbox cannot move any of them.
Each other file or folder in those is a bind mount. An engine follows a link in a mount's source, on the host, so the
sandbox is paused while they are listed and mounted, and the listing is done by a third container, with the image's own
programs.
"""

import errno
import posixpath
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from ..errors import SandboxError, SandboxUnsupported
from ..process import RunResult

DISK = "/.rolloutd-disk"  # where the lister has the sandbox's files
# Arguments: folders. Prints, for the image and for the sandbox, each one's entries as: side, kind, path, detail.
LIST = f"""
for top in '' {DISK}; do
    for folder; do
        [ "$(cd "$top$folder/" 2> /dev/null && pwd -P)" = "$top$folder" ] || [ -z "$folder" ] || continue
        for path in "$top$folder"/* "$top$folder"/.[!.]* "$top$folder"/..?*; do
            detail=
            if [ -L "$path" ]; then kind=link detail=$(readlink "$path")
            elif [ -d "$path" ]; then kind=folder
            elif [ -e "$path" ]; then kind=file
            else continue; fi
            [ -z "$top" ] || [ $kind = link ] || for each; do
                [ "$path" != "$top$each" ] || detail=$(stat -c '%a %u:%g' "$path")
            done
            printf '%s\\0' "${{top:+sandbox}}" $kind "${{path#"$top"}}" "$detail"
        done
    done
done
"""
# Arguments: steps of three words, which make the view's own folders match the sandbox's.
MATCH = """
while [ $# != 0 ]; do
    case $1 in
        remove) rm -rf "$2";;
        link) ln -sfn -- "$3" "$2";;
        own) chmod ${3% *} "$2" && chown ${3#* } "$2";;
    esac || exit
    shift 3
done
"""
_MAX_ENTRIES = 500
_OWN = ("/proc", "/sys", "/dev", DISK)


@dataclass(slots=True)
class ViewPlan:
    shared: list[str] = field(default_factory=list)  # paths to mount
    steps: list[str] = field(default_factory=list)  # for MATCH


def folders_above(private: list[str]) -> list[str]:
    """The arguments of LIST. The root folder is the empty string."""
    return sorted({str(folder).rstrip("/") for path in private for folder in PurePosixPath(path).parents})


def disk_of(state: dict[str, Any], data_folder: str) -> str:
    """Where the engine's host has a running container's files."""
    if merged := ((state.get("GraphDriver") or {}).get("Data") or {}).get("MergedDir"):
        return merged
    if state.get("Driver") == "overlayfs":  # Docker, with containerd's image store
        return f"{data_folder}/rootfs/overlayfs/{state['Id']}"
    raise SandboxUnsupported(f"a private view needs overlay storage, and the engine has {state.get('Driver')}")


def plan_view(listed: RunResult, private: list[str], mounted: list[str]) -> ViewPlan:
    """`listed` is the result of LIST, and `mounted` the targets of the sandbox's own mounts."""
    if listed.truncated or listed.timed_out or listed.stdout.count("\0") > 8 * _MAX_ENTRIES:
        raise OSError(errno.E2BIG, f"The folders above it hold over {_MAX_ENTRIES} files", private[0])
    if listed.exit_code:
        raise SandboxError(f"the sandbox's files could not be listed for a private view: {listed.stderr[-500:]}")
    above = folders_above(private)
    image: dict[str, tuple[str, str]] = {}
    sandbox: dict[str, tuple[str, str]] = {}
    words = iter(listed.stdout.split("\0")[:-1])
    for side, kind, path, detail in zip(words, words, words, words, strict=True):
        (sandbox if side else image)[path] = kind, detail
    plan = ViewPlan()
    for path in sorted(image.keys() | sandbox.keys()):
        old, (kind, detail) = image.get(path), sandbox.get(path, (None, ""))
        if path in private or path in above:
            if old and old[0] != "folder":
                raise SandboxUnsupported(f"{path} is a {old[0]} in the image, so it cannot hold a private folder")
            plan.steps += ["own", path, detail] * (kind == "folder" and path not in private)
        elif path in _OWN or path in mounted or is_within(path, private) or not _can_be_mounted(path):
            continue
        elif kind in ("file", "folder"):
            if old and old[0] != kind:
                raise OSError(errno.EEXIST, f"The image's {old[0]} was replaced by a {kind}", path)
            plan.shared.append(path)
        elif old != (kind, detail) and not any(is_within(target, [path]) for target in mounted):
            plan.steps += ["remove", path, ""] * bool(old) + ["link", path, detail] * bool(kind)
    return plan


def is_within(path: str, folders: list[str]) -> bool:
    return any(posixpath.commonpath([path, folder]) == folder for folder in folders)


def _can_be_mounted(path: str) -> bool:
    """Podman joins a mount's fields with commas, so a name that the model chose could otherwise add fields."""
    return path.isprintable() and path == path.strip() and not any(character in path for character in ',"=\ufffd')
