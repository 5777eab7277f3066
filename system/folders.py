"""Removes a folder that untrusted code has had its way with."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path


def remove_tree(path: Path) -> None:
    with contextlib.suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    # The code may have taken our permissions away, or nested folders past rmtree's reach.
    if path.exists() and not path.is_symlink():
        script = 'chmod -R u+rwX "$0"; rm -rf "$0"'
        subprocess.run(["/bin/sh", "-c", script, path], env={"PATH": os.defpath}, stderr=subprocess.DEVNULL)
