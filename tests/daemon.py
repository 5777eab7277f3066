"""Real daemons for tests, and waiting on conditions."""

import asyncio
import contextlib
import inspect
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil

from rolloutd.clients import Client, Unreachable

CLI = [sys.executable, "-P", "-m", "rolloutd.cli"]


def rolloutd(*args, env=None, timeout=150, **options):
    """Run the command to its end."""
    return subprocess.run(
        [*CLI, *map(str, args)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def until(condition, timeout=90):
    give_up = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < give_up, f"still false after {timeout} s: {_source(condition)}"
        time.sleep(0.02)
    return result


async def eventually(condition, timeout=90):
    give_up = time.monotonic() + timeout
    while True:
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert time.monotonic() < give_up, f"still false after {timeout} s: {_source(condition)}"
        await asyncio.sleep(0.02)


def _source(function):
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(function).strip()
    return repr(function)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def alive(process):
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Daemon:
    """`rolloutd serve ARGS`, on its own socket and state folder. After `kill()`, `start()` brings a successor."""

    def __init__(self, *args, env=None, address=None, key=None, state_dir=None, cwd=None, wait=True, prefix=()):
        self.args = [*map(str, args)]
        self.folder = Path(tempfile.mkdtemp(prefix="rd-", dir="/tmp"))
        self.folder.chmod(0o711)
        self.state_dir = Path(state_dir or self.folder / "state")
        if "--bind" in self.args:
            self.address = self.args[self.args.index("--bind") + 1]
        else:
            self.address = address or f"ipc://{self.folder}/daemon.sock"
            self.args += ["--bind", self.address]
        self._env, self._key, self._cwd, self._wait, self._prefix = env or {}, key, cwd, wait, prefix
        self._client = None
        self.process = None

    @property
    def pid(self):
        return self.process.pid

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__(True)
            raise

    def __exit__(self, failed=None, *_):
        if failed:
            print(self.log()[-20_000:])
        self.stop()
        if self._client:
            self._client.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        variables = os.environ | {"ROLLOUTD_STATE_DIR": str(self.state_dir)} | self._env
        with (self.folder / "log").open("ab") as log:
            command = [*self._prefix, *CLI, "serve", *self.args]
            self.process = subprocess.Popen(command, env=variables, cwd=self._cwd, stdout=log, stderr=log)
        if self._wait:
            until(self._is_ready, timeout=150)
        return self

    def stop(self):
        if self.process is None or self.process.poll() is not None:
            return
        descendants = self.descendants()
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(3)
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.kill()
        until(lambda: not any(map(alive, descendants)), timeout=20)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def status(self, timeout=30):
        self._client = self._client or Client(self.address, key=self._key)
        return msgspec.to_builtins(self._client.status(timeout=timeout))

    def workers(self, state="ready"):
        return [worker for worker in self.status()["workers"] if worker["state"] == state]

    def _is_ready(self):
        assert self.process.poll() is None, f"the daemon exited with {self.process.returncode}:\n{self.log()}"
        with contextlib.suppress(Unreachable):
            status = self.status(timeout=0.5)
            return status["ready"] and all(worker["state"] != "starting" for worker in status["workers"])
        return False
