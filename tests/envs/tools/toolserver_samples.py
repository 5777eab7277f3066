"""Plain tool servers for the tests."""

import asyncio
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from rolloutd.envs import ToolError


class Notes:
    def __init__(self, first="loaded", threaded=False, numpy=False):
        self.notes = [first]
        self.loaded_by = os.getpid()
        self.db = sqlite3.connect(":memory:")
        self.file = open(__file__, "rb", buffering=0)  # noqa: SIM115
        random.seed(0)
        if numpy:
            import numpy.random

            numpy.random.seed(0)
        if threaded:
            threading.Thread(target=threading.Event().wait).start()

    def add(self, text: str, times: int = 1) -> list[str]:
        """Add a note."""
        self.notes += [text] * times
        Path("notes.txt").write_text(ascii(self.notes))
        return self.notes

    def refuse(self):
        raise ToolError("not now")

    def divide(self, by: int):
        return self.db.execute("select 6").fetchone()[0] // by

    async def meet(self):
        """Returns only if a second call runs at the same time."""
        await vars(self).setdefault("barrier", asyncio.Barrier(2)).wait()
        return "met"

    def spin(self):
        Path("spinning").touch()
        while True:
            time.sleep(0.01)

    async def doze(self):
        await asyncio.Event().wait()

    def crash(self, how: str):
        if how == "signal":
            os.kill(os.getpid(), signal.SIGKILL)
        os._exit(3) if how == "exit" else sys.exit(4)

    def _facts(self):
        numpy = sys.modules.get("numpy.random")
        return {
            "pid": os.getpid(),
            "template": os.getppid(),
            "loaded_by": self.loaded_by,
            "notes": self.notes,
            "cwd": os.getcwd(),
            "tmp": tempfile.gettempdir(),
            "files": os.listdir(),
            "random": random.random(),
            "numpy": numpy and numpy.random(),
            "head": self.file.read(8).decode(),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "env": dict(os.environ),
        }

    def _daemonize(self):
        """Leaves an orphan in a session of its own."""
        script = "sleep 600 >/dev/null & echo $!"
        return int(subprocess.run(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True).stdout)

    def _background(self):
        return subprocess.Popen(["sleep", "600"]).pid

    def _sized(self, size):
        return "x" * size


def load_when(gate):
    Path(f"{gate}.loading").write_text(str(os.getpid()))
    while not Path(gate).exists():
        time.sleep(0.01)
    return Notes()


def cannot_load():
    raise FileNotFoundError("index.bin is missing")


def dies_loading():
    os._exit(7)


class Nothing:
    pass
