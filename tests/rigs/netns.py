"""A network namespace that has loopback and nothing else, for libraries that call outside hosts by default.

In a test, ask for the `netns` fixture or enter `loopback_only()`. For a program, use `command(argv)`, or from a shell:

    python -m tests.rigs.netns pytest tests/runtimes
"""

import ctypes
import functools
import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.shared_data import unavailable

CLONE_NEWNET = 0x40000000
CURRENT = "/proc/thread-self/ns/net"


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def without_proxies(environ):
    return {name: value for name, value in environ.items() if not name.lower().endswith("_proxy")}


def command(argv):
    """`argv`, wrapped so that it runs in a new namespace of its own. Needs no root, and keeps the pid."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "netns", *map(str, argv)]


@contextmanager
def loopback_only():
    """Move this thread, and the threads and processes that it starts, off the network, and hide proxy variables.

    Threads that already run stay where they are, and so do sockets that are already open.
    """
    proxies = {name: os.environ.pop(name) for name in os.environ.keys() - without_proxies(os.environ).keys()}
    try:
        if is_isolated():
            yield
            return
        if os.geteuid() != 0:
            unavailable("entering a network namespace needs root; or run: python -m tests.rigs.netns pytest ...")
        with open(CURRENT) as outside:
            try:
                _libc("setns", _namespace(), CLONE_NEWNET)
                assert is_isolated()
                yield
            finally:
                _libc("setns", outside.fileno(), CLONE_NEWNET)
    finally:
        os.environ.update(proxies)


@pytest.fixture
def netns():
    with loopback_only():
        yield


@functools.cache
def _namespace():
    # One for the whole process: a library's thread pool outlives the test that started it, and must reach the next's.
    _libc("unshare", CLONE_NEWNET)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return os.open(CURRENT, os.O_RDONLY)


def _libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    os.execvpe("unshare", command(sys.argv[1:]), without_proxies(os.environ))
