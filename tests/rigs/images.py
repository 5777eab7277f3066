"""Base images for builds, as OCI folders that are made once. Needs root and buildah.

[sandbox.images]
"*" = "<what `python -m tests.rigs.images` prints>"
"""

import fcntl
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.rigs.podman import rootfs
from tests.shared_data import ROOT, unavailable

FOLDER = ROOT / ".peers" / "base-image"
SMALL = ROOT / ".peers" / "small-image"
PROGRAMS = (
    "sh bash tar cat chmod chown env false grep head id ln ls mkdir mv readlink rm rmdir sleep stat tac tee touch"
)
# buildah takes a tar archive's owners as they are, and gives a folder's files to root.
MAKE = """
set -e
tar -C "$1" --exclude=./dev/* -cf "$2/root.tar" .
buildah="buildah --root $2/store --runroot $2/run --storage-driver vfs"
container=$($buildah from scratch)
$buildah add --quiet $container "$2/root.tar" /
$buildah commit --quiet --disable-compression $container "oci:$2/image"
"""


def base_image():
    """Debian's address, for the right side of `[sandbox.images]`."""
    return _image(FOLDER, lambda _: rootfs())


def small_image():
    """The same for a few of the host's programs, which unpack in no time."""
    return _image(SMALL, _copy_programs)


def tools_image():
    """The small image, with enough for a task's tests and a server."""
    more = "cmp cp dash find perl socat sort tail whoami"
    return _image(SMALL.with_name("tools-image"), lambda tree: _copy_programs(tree, f"{PROGRAMS} {more}"))


def _image(folder, make_tree):
    if not shutil.which("buildah"):
        unavailable("building images needs: apt-get install buildah")
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with open(folder.with_suffix(".lock"), "w") as lock, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                tree = make_tree(Path(scratch, "tree"))
                subprocess.run(["sh", "-c", MAKE, "sh", tree, scratch], check=True, stdout=subprocess.DEVNULL)
                shutil.move(f"{scratch}/image", folder)
    return f"oci:{folder.resolve()}"


def _copy_programs(tree, names=PROGRAMS):
    programs = [f"/usr/bin/{name}" for name in names.split()]
    libraries = set(re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True)))
    for path in [*programs, *libraries]:
        (tree / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tree / path[1:])
    (tree / "bin").symlink_to("usr/bin")
    (tree / "tmp").mkdir()
    (tree / "tmp").chmod(0o1777)
    (tree / "etc").mkdir()
    for name, text in {"passwd": "root:x:0:0::/root:/bin/sh", "group": "root:x:0:", "image": "small"}.items():
        (tree / "etc" / name).write_text(f"{text}\n")
    return tree


if __name__ == "__main__":
    print(base_image())
