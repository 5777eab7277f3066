"""A base image for builds, as an OCI folder, made once from the Debian root folder. Needs root and buildah.

[sandbox.images]
"*" = "<what `python -m tests.rigs.images` prints>"
"""

import fcntl
import shutil
import subprocess
import tempfile

from tests.rigs.podman import rootfs
from tests.shared_data import ROOT, unavailable

FOLDER = ROOT / ".peers" / "base-image"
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
    """The image's address, for the right side of `[sandbox.images]`."""
    if not shutil.which("buildah"):
        unavailable("building images needs: apt-get install buildah")
    tree = rootfs()
    with open(FOLDER.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not FOLDER.exists():
            with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
                subprocess.run(["sh", "-c", MAKE, "sh", tree, scratch], check=True, stdout=subprocess.DEVNULL)
                shutil.move(f"{scratch}/image", FOLDER)
    return f"oci:{FOLDER.resolve()}"


if __name__ == "__main__":
    print(base_image())
