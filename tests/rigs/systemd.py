"""A real systemd as PID 1, on a throwaway copy of the Debian root file system, with no network. Needs root."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.daemon import until
from tests.rigs.podman import CGROUPS, rootfs
from tests.shared_data import unavailable

# Under --keep-unit the machine takes over the cgroups that nspawn is in, so it needs some of its own.
BOOT = """
set -e
for cgroup in $CGROUPS; do echo $$ >"$cgroup/cgroup.procs"; done
mount -t tmpfs tmpfs /run
mkdir /run/upper /run/work /run/machine
mount -t overlay overlay -o "lowerdir=$ROOTFS,upperdir=/run/upper,workdir=/run/work" /run/machine
exec systemd-nspawn --quiet --register=no --keep-unit --private-network --link-journal=no --console=pipe \
    --directory /run/machine "$@" --boot systemd.unit=basic.target
"""


class Machine:
    def __init__(self, pid):
        self.pid = pid

    def path(self, inside):
        return Path(f"/proc/{self.pid}/root{inside}")

    def command(self, script):
        clean = ["env", "-i", "PATH=/usr/local/bin:/usr/bin:/usr/sbin", "HOME=/root"]
        return ["nsenter", "--target", str(self.pid), "--all", *clean, "sh", "-ec", script]

    def attempt(self, script):
        return subprocess.run(self.command(script), stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def run(self, script):
        done = self.attempt(script)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()


@contextlib.contextmanager
def booted(*options):
    """`options` are systemd-nspawn's."""
    if not shutil.which("systemd-nspawn"):
        unavailable("the systemd rig needs: apt-get install systemd-container")
    tree = rootfs()
    with _cgroups() as cgroups, tempfile.TemporaryFile("w+") as log:
        nspawn = subprocess.Popen(
            ["setpriv", "--pdeathsig", "TERM", "unshare", "--mount", "--net", "sh", "-c", BOOT, "boot", *options],
            env={"PATH": os.environ["PATH"], "ROOTFS": str(tree), "CGROUPS": " ".join(map(str, cgroups))},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )

        def children():
            return psutil.Process(nspawn.pid).children() if nspawn.poll() is None else []

        def init():
            log.seek(0)
            assert nspawn.poll() is None, log.read()
            with contextlib.suppress(psutil.NoSuchProcess):
                return next((child.pid for child in children() if child.name() == "systemd"), None)

        try:
            machine = Machine(until(init))
            until(lambda: machine.attempt("systemctl is-active basic.target").returncode == 0)
            yield machine
        finally:
            for child in children():
                child.kill()  # The kernel ends the rest with their PID 1.
            nspawn.terminate()
            nspawn.wait()


@contextlib.contextmanager
def _cgroups():
    hybrid = [CGROUPS / name for name in ("systemd", "unified") if (CGROUPS / name).is_dir()]
    name = f"rolloutd-rig-{os.urandom(4).hex()}"  # One for both, since nspawn mirrors the second in the first.
    own = [parent / name for parent in hybrid or [CGROUPS]]
    try:
        for cgroup in own:
            cgroup.mkdir()
        yield own
    finally:
        for cgroup in own:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(folder)
