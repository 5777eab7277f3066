"""The wheels that the image and the systemd machine install, since both are built with no network."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tomllib

from tests.rigs.podman import rootfs
from tests.shared_data import ROOT

WHEELS = ROOT / ".peers" / "wheels"
EXTRA = "container"


def wheels():
    """Downloads them the first time, for the Python of the Debian root file system."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    init = re.findall(r"dumb-init==\S+", (ROOT / "deploy/Dockerfile").read_text())
    wanted = [*project["project"]["dependencies"], *project["project"]["optional-dependencies"][EXTRA], *init]
    builders = project["build-system"]["requires"]
    python = os.readlink(rootfs() / "usr/bin/python3").removeprefix("python")
    constraints = ROOT / "constraints.txt"
    recipe = repr((python, wanted, builders, constraints.read_text()))
    with open(WHEELS.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        done = WHEELS / "recipe"
        if not done.exists() or done.read_text() != recipe:
            shutil.rmtree(WHEELS, ignore_errors=True)
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
            download += ["--quiet", "--dest", WHEELS, "--only-binary", ":all:", "--python-version", python]
            subprocess.run([*download, "--constraint", constraints, *wanted], check=True)
            subprocess.run([*download, *builders], check=True)  # pip builds outside the constraints.
            done.write_text(recipe)
    return WHEELS
