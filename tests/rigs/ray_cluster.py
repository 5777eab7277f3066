"""A real Ray cluster, each node in a network namespace whose only route is to the head. Needs root and ray.sh."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.daemon import Daemon, alive, until
from tests.rigs.netns import without_proxies
from tests.shared_data import ROOT, unavailable

PYTHON = ROOT / ".peers/ray/bin/python"
HEAD = "10.77.0.1"
ADDRESS = f"{HEAD}:6379"
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # See ray_start.py.
    "RAY_AUTH_MODE": "disabled",  # Or it would keep a token in the home folder.
    "RAY_memory_monitor_refresh_ms": "0",  # Other tests' memory is not its business.
    "RAY_agent_register_timeout_ms": "140000",  # For a loaded machine, as is the next.
    "RAY_worker_register_timeout_seconds": "140",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class Machine:
    """A network namespace, and one Ray node in it."""

    def __init__(self, name, ip):
        self.name, self.ip = name, ip
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self.namespace = f"/proc/{self._holder.pid}/ns/net"
        until(lambda: os.readlink(self.namespace) != os.readlink("/proc/thread-self/ns/net"))
        self.enter = ["nsenter", f"--net={self.namespace}"]
        self._ray = None
        self.configure("link set lo up")

    def configure(self, *commands):
        subprocess.run([*self.enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def start_ray(self, folder, args, prefix=()):
        self._log = folder / f"{self.name}.log"
        variables = without_proxies(os.environ) | QUIET | {"NODE_IP": self.ip, "HOME": str(folder)}
        start = [PYTHON, "-P", Path(__file__).with_name("ray_start.py"), "--object-store-memory", str(80 * 2**20)]
        command = [*self.enter, "setpriv", "--pdeathsig", "KILL", *prefix, *start, *args]
        for _ in range(3):  # A node gives its agents a fixed 15 s to start, which a loaded machine can miss.
            with self._log.open("w") as log:
                self._ray = subprocess.Popen(command, env=variables, cwd="/", stdout=log, stderr=log)
            until(lambda: "Ray runtime started" in self._log.read_text() or self._ray.poll() is not None, timeout=150)
            if self._ray.poll() is None:
                return
        raise AssertionError(self._log.read_text())

    def processes(self, title=""):
        found = []
        for process in psutil.Process(self._ray.pid).children(recursive=True) if self._ray else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if " ".join(process.cmdline()).startswith(title) and alive(process) else []
        return found

    def kill(self):
        if self._ray and self._ray.poll() is None:
            below = self.processes()
            self._ray.kill()
            self._ray.wait()
            for process in below:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            until(lambda: not any(map(alive, below)))
        self._holder.stdin.close()
        self._holder.wait()


class Cluster:
    """The head has one `seat`. Each other node has one too, and two of `far`, and cannot see `project`."""

    def __enter__(self):
        if os.geteuid() != 0 or not PYTHON.exists():
            unavailable("a Ray cluster needs root, and tests/rigs/ray.sh")
        self.folder = Path(tempfile.mkdtemp(prefix="rd-", dir="/tmp"))
        self.project, self._temp = self.folder / "project", self.folder / "ray"
        self.project.mkdir()
        self._temp.mkdir()
        self.head = Machine("head", HEAD)
        self._machines = [self.head]
        try:
            self.head.configure("link add net type bridge", f"addr add {HEAD}/24 dev net", "link set net up")
            own = "--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self._temp}"
            self.head.start_ray(self.folder, [*own, "--num-cpus=1", '--resources={"seat": 1}'])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for machine in reversed(self._machines):
            machine.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def add_node(self):
        number = len(self._machines) + 1
        node = Machine(f"node{number}", f"10.77.0.{number}")
        self._machines.append(node)
        self.head.configure(
            f"link add {node.name} type veth peer name eth0 netns {node.namespace}",
            f"link set {node.name} master net up",
        )
        node.configure(f"addr add {node.ip}/24 dev eth0", "link set eth0 up")
        apart = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--uts"
        hide = f'hostname {node.name}; mount -t tmpfs none {self.project} && mount -t tmpfs none {self._temp} && "$@"'
        args = f"--address={ADDRESS}", "--num-cpus=2", '--resources={"seat": 1, "far": 2}'
        node.start_ray(self.folder, args, prefix=[*apart, "sh", "-c", hide, "sh"])
        return node

    def cut(self, node):
        """Its packets vanish, and nothing tells either end."""
        self.head.configure(f"link set {node.name} nomaster")

    def daemon(self, *args, address=ADDRESS):
        return DaemonOnHead(self, address, *args)


class DaemonOnHead(Daemon):
    """A test is outside the cluster's network, so it talks to this daemon on its local socket."""

    def __init__(self, cluster, address, *args):
        unset = [f"--unset={name}" for name in os.environ.keys() - without_proxies(os.environ).keys()]
        with_ray = "sh", "-c", f'shift; exec {PYTHON} "$@"', "sh"
        access = "--bind", "tcp://0.0.0.0:5000", "--allow-url", "http://127.0.0.1:8000/v1"
        variables = QUIET | {"HOME": str(cluster.folder), "ROLLOUTD_RAY__ADDRESS": address}
        prefix = [*cluster.head.enter, "env", *unset, *with_ray]
        super().__init__(*args, "--launcher", "ray", *access, env=variables, prefix=prefix, cwd=cluster.project)

    def _is_ready(self):
        sockets = list(self.state_dir.glob("*/private/control"))
        assert self.process.poll() is None, f"the daemon exited with {self.process.returncode}:\n{self.log()}"
        if sockets:
            self.address = f"ipc://{sockets[0]}"
        return bool(sockets) and super()._is_ready()
