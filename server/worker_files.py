"""The files in a daemon's folder through which a worker speaks when its link cannot, as after a crash."""

import contextlib
import signal
from pathlib import Path
from urllib.parse import quote

from ..pool.events import Evidence
from ..protocol.wording import MAX_TRACEBACK
from ..system import linux
from ..system.marker import read_marker

DUMP_STACKS = signal.SIGUSR1  # Makes a worker write its stack to its crash file.
DUMP_THREADS = signal.SIGRTMAX - 2  # Makes it write all its threads' stacks to its threads file, and go on.
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)


def crash_file(run_dir: Path, worker: str) -> Path:
    """The file in which a worker leaves its last traceback."""
    return run_dir / "private" / f"{worker}.crash"


def lease_file(run_dir: Path, worker: str) -> Path:
    """The file in which a worker leaves its stacks, if its lease runs out."""
    return run_dir / "private" / f"{worker}.lease"


def threads_file(run_dir: Path, worker: str) -> Path:
    """The file in which a worker answers DUMP_THREADS."""
    return run_dir / "private" / f"{worker}.threads"


def read_threads(file: Path) -> str:
    """The stack of each thread in a dump that is executing a request's code, outermost frame first."""
    stacks = []
    with contextlib.suppress(OSError):
        for thread in file.read_text("utf-8", "replace").split("\n\n"):
            frames = thread.splitlines()[1:]
            if marks := [place for place, frame in enumerate(frames) if "system/marker.py" in frame]:
                stacks.append("".join(f"{frame}\n" for frame in reversed(frames[: marks[0]])))
    return "\n".join(dict.fromkeys(stacks))[:MAX_TRACEBACK]


def marker_file(run_dir: Path, worker: str) -> Path:
    """The file in which a worker marks the attempts whose code is executing."""
    return run_dir / "private" / f"{worker}.marker"


def read_evidence(run_dir: Path, worker: str, cause: str | None) -> Evidence:
    """What a worker was doing. `cause` says how it exited, and is None for a stall."""
    stack = last_words(crash_file(run_dir, worker))
    executing, ended_itself = read_marker(marker_file(run_dir, worker), cause is None, stack)
    if cause is None:
        return Evidence(executing, crashed=bool(executing))  # With nothing executing, it may have been stopped.
    crashed = cause.startswith("exited") or cause in (linux.describe_exit(-number) for number in _CRASH_SIGNALS)
    return Evidence(executing, ended_itself or crashed)


def tokenizers_folder(run_dir: Path, env: str) -> Path:
    """The folder in which an environment's workers name the tokenizers that they have loaded."""
    return run_dir / "private" / f"{quote(env, safe='')}.tokenizers"


def leaving_file(run_dir: Path) -> Path:
    """While this file exists, the workers of a joined machine ask to be drained."""
    return run_dir / "private" / "leaving"


def last_words(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text("utf-8", "replace").partition("\nExtension modules:")[0].strip()[:8000]
    return ""
