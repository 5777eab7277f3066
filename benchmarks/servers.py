"""The servers under test, each a tree of processes whose CPU and memory can be read."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import psutil

from tests.daemon import CLI, free_port, until
from tests.shared_data import ROOT

from .figures import require

PROGRAMS = Path(__file__).with_name("programs")
CLASSIC, POOL, NEWEST = "0.2.0", "0.4.0", "0.4.1.dev86"
RELEASE = "rolloutd 0.1.0"


def stock_python(release: str) -> Path:
    python = ROOT / ".peers" / f"verifiers-{release}" / "bin" / "python"
    require(python.exists(), f"verifiers {release} is not installed. Run tests/rigs/verifiers.sh")
    return python


def rolloutd_command(release: bool) -> list[object]:
    if not release:
        return [*CLI]
    programs = ROOT / ".peers" / "release" / "bin"
    require((programs / "transformers").exists(), f"{RELEASE} is not installed. Run tests/rigs/release.sh")
    return [programs / "python", *CLI[1:]]


def new_address() -> str:
    return f"tcp://127.0.0.1:{free_port()}"


class Program:
    """Runs inside a `with` block, with a home folder of its own. Its output is shown if the block fails."""

    def __init__(self, *argv: object, address: str = "", variables: dict[str, str] | None = None) -> None:
        self.argv = [*map(str, argv)]
        self.address = address
        self._variables = os.environ | (variables or {})

    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp")
        home = self._folder.name
        variables = {"HOME": home, "TMPDIR": home, "ROLLOUTD_STATE_DIR": f"{home}/state", "PYTHONPATH": str(PROGRAMS)}
        self._log = Path(home, "log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                self.argv, env=self._variables | variables, cwd=home, stdout=log, stderr=log
            )
        return self

    def __exit__(self, failed: object, *_: object) -> None:
        if failed:
            print(" ".join(self.argv), self._log.read_text(errors="replace")[-3000:], sep="\n", file=sys.stderr)
        for process in self.tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self._folder.cleanup()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def tree(self) -> list[psutil.Process]:
        if not self.running:
            return []
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def own_cpu(self) -> float:
        return cpu_seconds(self._process.pid)

    def cpu(self) -> float:
        """User and system seconds, of every thread in the tree."""
        seconds = 0.0
        for process in self.tree():
            with contextlib.suppress(OSError):  # A sandbox's process may have ended since.
                seconds += cpu_seconds(process.pid)
        return seconds

    def memory(self) -> int:
        """The tree's PSS, in which a shared page counts once."""
        return sum(process.memory_full_info().pss for process in self.tree())


def cpu_seconds(pid: int) -> float:
    # The id that clock_getcpuclockid(3) gives. /proc counts only in steps of 10 ms.
    return time.clock_gettime(~pid << 3 | 2)


class Daemon(Program):
    """`rolloutd serve`, with metrics on."""

    def __init__(self, *flags: object, env: object = PROGRAMS / "native_env.py", release: bool = False) -> None:
        address, self._http = new_address(), f"127.0.0.1:{free_port()}"
        serve = ["serve", env, "--bind", address, "--http", self._http, *flags]
        super().__init__(*rolloutd_command(release), *serve, address=address)

    def metrics(self) -> str:
        return get(f"http://{self._http}/metrics").decode()


def stock_server(release: str, program: str, *arguments: object, variables: dict[str, str] | None = None) -> Program:
    address = new_address()
    return Program(stock_python(release), PROGRAMS / program, address, *arguments, address=address, variables=variables)


class Endpoint:
    def __init__(self, url: str) -> None:
        self.url = url

    def calls(self) -> int:
        return json.loads(get(self.url))


@contextlib.contextmanager
def model_endpoint() -> Iterator[Endpoint]:
    port = free_port()
    endpoint = Endpoint(f"http://127.0.0.1:{port}/v1")

    with Program(sys.executable, PROGRAMS / "endpoint.py", port):
        until(lambda: answers(endpoint.url))
        yield endpoint


def answers(url: str) -> bool:
    with contextlib.suppress(OSError):
        return bool(get(url))
    return False


def get(url: str) -> bytes:
    with urllib.request.urlopen(url, timeout=60) as response:
        return response.read()
