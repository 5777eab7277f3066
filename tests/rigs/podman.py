"""A real Podman service with one image, in mount and network namespaces of its own. Needs root.

    with podman_service() as podman:
        ...  # DOCKER_HOST=podman.url, image=podman.image; podman.command("run", ...) is the bare command line

From a shell, `python -m tests.rigs.podman CMD...` runs CMD with DOCKER_HOST set.
"""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.rigs.registry import REGISTRIES_CONF
from tests.shared_data import ROOT, unavailable

IMAGE = "localhost/rolloutd-base:latest"
CACHE = ROOT / ".peers" / "podman"
CGROUPS = Path("/sys/fs/cgroup")

# crun refuses hybrid cgroups, and Podman's default ulimits are above some hosts' hard limits.
CONTAINERS_CONF = """
[containers]
netns = "none"
cgroups = "no-conmon"
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
tmp_dir = "/run/libpod"
"""
STORAGE_CONF = """
[storage]
driver = "overlay"
graphroot = "{store}"
runroot = "/run/containers"
"""
# With the memory hierarchy out of sight, containers stay under the memory limit of whoever runs the tests.
SERVE = """
set -e
ip link set lo up
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
if mountpoint -q /sys/fs/cgroup/memory; then umount /sys/fs/cgroup/memory; fi
exec podman system service --time 0 "$1"
"""


class Podman:
    image = IMAGE

    def __init__(self, folder, service, environ):
        self.url = f"unix://{folder}/podman.sock"
        self.network = f"/proc/{service.pid}/ns/net"
        self._service = service
        self._environ = environ

    def command(self, *arguments):
        """The command line of `podman ARGUMENTS`, in the service's namespaces and on its storage."""
        settings = [f"{name}={value}" for name, value in self._environ.items()]
        return ["nsenter", "-t", str(self._service.pid), "-m", "-n", "env", *settings, "podman", *map(str, arguments)]

    def run(self, *arguments, **options):
        done = subprocess.run(self.command(*arguments), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def containers(self):
        return json.loads(self.run("ps", "--all", "--format", "json"))


def rootfs():
    if os.geteuid() != 0 or not shutil.which("debootstrap"):
        unavailable("building the root file system needs root and debootstrap")
    return Path(subprocess.check_output([ROOT / "tests/rigs/rootfs.sh"], text=True).strip())


@contextlib.contextmanager
def podman_service():
    if not all(map(shutil.which, ("podman", "runc", "catatonit", "ip"))):
        unavailable("the Podman rig needs: apt-get install podman runc catatonit iproute2")
    tree = rootfs()
    with _free_store() as store, tempfile.TemporaryDirectory(prefix="podman-") as folder, _tidy_cgroups():
        environ = {"CONTAINERS_CONF": f"{folder}/containers.conf", "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf"}
        Path(environ["CONTAINERS_CONF"]).write_text(CONTAINERS_CONF)
        Path(environ["CONTAINERS_STORAGE_CONF"]).write_text(STORAGE_CONF.format(store=store))
        Path(environ.setdefault("CONTAINERS_REGISTRIES_CONF", f"{folder}/registries.conf")).write_text(REGISTRIES_CONF)
        log = Path(folder, "log")
        with log.open("w") as output:
            service = subprocess.Popen(
                ["unshare", "--mount", "--net", "sh", "-c", SERVE, "serve", f"unix://{folder}/podman.sock"],
                env={"PATH": os.environ["PATH"], "HOME": folder, **environ},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        podman = Podman(folder, service, environ)
        try:
            while not Path(folder, "podman.sock").exists():
                assert service.poll() is None, log.read_text()
                time.sleep(0.02)
            podman.run("rm", "--all", "--force", "--time", "0")  # From a run that was killed.
            podman.run("image", "prune", "--all", "--force", "--external", "--filter", "label=rolloutd.disk")
            _import_image(podman, tree, store)
            yield podman
        finally:
            _stop(podman, service)


@pytest.fixture(scope="session")
def podman():
    with podman_service() as service:
        yield service


@contextlib.contextmanager
def _free_store():
    """A cached image store that no other service is using: each has its own /run, so they cannot share one."""
    CACHE.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        with open(CACHE / f"{number}.lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield CACHE / str(number)
            return


def _import_image(podman, tree, store):
    imported = store.with_suffix(".imported")
    if imported.exists() and imported.stat().st_mtime > tree.with_suffix(".done").stat().st_mtime:
        return
    with subprocess.Popen(["tar", "-C", tree, "-c", "."], stdout=subprocess.PIPE) as tar:
        podman.run("import", "--quiet", "-", IMAGE, stdin=tar.stdout)
    imported.touch()


def _stop(podman, service):
    if service.poll() is not None:
        return
    namespace = os.readlink(f"/proc/{service.pid}/ns/mnt")
    assert namespace != os.readlink("/proc/self/ns/mnt")
    subprocess.run(podman.command("rm", "--all", "--force", "--time", "0"), capture_output=True)
    # Each exec leaves a conmon that lingers for minutes. Only this rig's processes are in its mount namespace.
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/mnt") == namespace:
                os.kill(pid, signal.SIGKILL)
    service.wait()


@contextlib.contextmanager
def _tidy_cgroups():
    """Remove Podman's parent cgroups once the last rig is done with them. A cgroup in use refuses to go."""
    with open(CACHE / "cgroups.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        try:
            yield
        finally:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for parent in (CGROUPS / "libpod_parent", *CGROUPS.glob("*/libpod_parent")):
                    for folder, _, _ in os.walk(parent, topdown=False):
                        with contextlib.suppress(OSError):
                            os.rmdir(folder)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with podman_service() as running:
        sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, "DOCKER_HOST": running.url}))
