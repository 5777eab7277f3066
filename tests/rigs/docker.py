"""A real Docker engine with one image, in mount, network and process namespaces of its own. Needs root."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.daemon import until
from tests.rigs.podman import CGROUPS, IMAGE, rootfs
from tests.shared_data import ROOT, unavailable

PROGRAMS = ROOT / ".peers" / "docker" / "usr"
CGROUP = "rolloutd-docker-rig"

# With the memory hierarchy out of sight, containers stay under the memory limit of whoever runs the tests.
SERVE = f"""
set -e
ip link set lo up
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs "$1/data"
if mountpoint -q /sys/fs/cgroup/memory; then umount /sys/fs/cgroup/memory; fi
echo '{{}}' > "$1/daemon.json"
exec dockerd --host "unix://$1/docker.sock" --data-root "$1/data" --config-file "$1/daemon.json" \\
    --iptables=false --ip-forward=false --bridge=none --cgroup-parent /{CGROUP}
"""


class Docker:
    image = IMAGE

    def __init__(self, folder, service):
        self.url = f"unix://{folder}/docker.sock"
        self.network = f"/proc/{service.pid}/ns/net"

    def run(self, *arguments, **options):
        command = [PROGRAMS / "bin" / "docker", "--host", self.url, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def add_image(self, name, tree):
        with subprocess.Popen(["tar", "-C", tree, "-c", "."], stdout=subprocess.PIPE) as tar:
            self.run("import", "-", name, stdin=tar.stdout)


@pytest.fixture(scope="module")
def docker():
    with docker_service() as engine:
        yield engine


@contextlib.contextmanager
def docker_service():
    if not PROGRAMS.exists():
        unavailable("run tests/rigs/docker.sh first")
    tree = rootfs()
    with tempfile.TemporaryDirectory(prefix="docker-") as folder, open(f"{folder}/log", "w+") as log:
        Path(folder, "data").mkdir()
        namespaces = "unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"
        variables = {"PATH": f"{PROGRAMS}/sbin:{PROGRAMS}/bin:{os.environ['PATH']}", "HOME": folder}
        service = subprocess.Popen([*namespaces, "sh", "-c", SERVE, "serve", folder], env=variables, stderr=log)
        try:
            until(lambda: "API listen on" in Path(log.name).read_text() or service.poll() is not None)
            assert service.poll() is None, Path(log.name).read_text()
            engine = Docker(folder, service)
            engine.add_image(IMAGE, tree)
            yield engine
        finally:
            service.kill()  # That ends the namespace's first process, and so all the others.
            service.wait()
            until(_remove_cgroups)


def _remove_cgroups():
    parents = [CGROUPS / CGROUP, *CGROUPS.glob(f"*/{CGROUP}")]
    for parent in parents:
        for folder, _, _ in os.walk(parent, topdown=False):
            with contextlib.suppress(OSError):  # One that is still in use refuses to go.
                os.rmdir(folder)
    return not any(parent.exists() for parent in parents)
