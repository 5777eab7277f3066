"""A program: unpack.py ARCHIVE FOLDER KIND UID GID. Unpacks an image's layer as a folder that an overlay can stack.

KIND is "shift" to add UID and GID to each file's owner, "one" to give all files to them, or "own" to keep them ours.
It is a process of its own so that a large layer does not hold up the worker's event loop.
"""

import os
import stat
import subprocess
import sys

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_LAST_ID = 65535


def main(archive: str, top: str, kind: str, uid: int, gid: int) -> None:
    os.mkdir(top)
    owners = ["--numeric-owner", "--same-owner"] if kind == "shift" else ["--no-same-owner"]
    # Without root, tar could not make a device. The sandbox has its own /dev in any case.
    if subprocess.call(
        ["tar", "-xpf", archive, "-C", top, *owners, "--anchored", "--exclude=dev/*", "--exclude=./dev/*"]
    ):
        sys.exit(1)
    seen = set()
    folders = [top]
    os.chmod(top, 0o755)
    while folders:
        for entry in list(os.scandir(folder := folders.pop())):
            found = entry.stat(follow_symlinks=False)
            if entry.name.startswith(_WHITEOUT) or stat.S_ISCHR(found.st_mode) or stat.S_ISBLK(found.st_mode):
                _hide(folder, entry.name, kind)
                continue
            if found.st_ino in seen:  # A second name of a file whose owner is shifted already.
                continue
            seen.add(found.st_ino)
            if kind == "shift":
                ids = uid + min(found.st_uid, _LAST_ID), gid + min(found.st_gid, _LAST_ID)
                os.chown(entry.path, *ids, follow_symlinks=False)
            elif kind == "one":
                os.chown(entry.path, uid, gid, follow_symlinks=False)
            if stat.S_ISDIR(found.st_mode):
                folders.append(entry.path)
                if kind == "own":
                    os.chmod(entry.path, stat.S_IMODE(found.st_mode) | 0o700)


def _hide(folder: str, name: str, kind: str) -> None:
    """Turn an image's mark for a deleted file, or for a folder that hides those below, into an overlay's."""
    os.unlink(f"{folder}/{name}")
    hidden = f"{folder}/{name.removeprefix(_WHITEOUT)}"
    attribute = f"{'user' if kind == 'own' else 'trusted'}.overlay.opaque"
    if name == _OPAQUE:
        os.setxattr(folder, attribute, b"y")
    elif name.startswith(_WHITEOUT) and not os.path.lexists(hidden):
        os.mknod(hidden, stat.S_IFCHR, 0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
