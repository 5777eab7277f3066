"""Sandboxes opened, used once and closed, beside the same steps done with bare commands.

    python -m benchmarks.sandboxes [bubblewrap subprocess container] [--rounds 7] [--at-once 1 4]

The use is one `echo`, whose output is checked. The peers:

    bubblewrap  `mkdir` for the working folder, `bwrap` with the same namespaces, view, user and limits, `rm -rf`.
                Also, as a floor, that `bwrap` alone: with no folder, it could keep nothing for a second command.
    subprocess  `mkdir`, the command in a session of its own, `rm -rf`
    container   `podman run -d`, `podman exec`, `podman rm`, on the test rig's service (needs root)

Rounds alternate between the two, and the ratio is the median of the rounds' ratios of wall time. The exit status is 1
if bubblewrap or container costs more than 1.5 times its first peer.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import uvloop

from rolloutd.runtimes import Owner, SandboxSpec, bubblewrap
from rolloutd.runtimes.manager import Sandboxes
from rolloutd.runtimes.settings import RuntimeSettings

USE = ["echo", "hi"]
BATCH = {"bubblewrap": 100, "subprocess": 200, "container": 8}
LIMIT = 1.5

Peer = Callable[[], bytes]


def call(argv: list[str], **options: Any) -> bytes:
    return subprocess.run(argv, check=True, capture_output=True, **options).stdout


def bwrap(sockets: Path, folder: str | None) -> bytes:
    argv = ["bwrap", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-net", "--new-session"]
    argv += ["--die-with-parent", *bubblewrap.view_arguments(SandboxSpec(), True, sockets), "--chdir", "/workspace"]
    if folder:
        argv += ["--bind", folder, "/workspace"]
    if os.geteuid() == 0:
        argv += ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    argv += ["prlimit", f"--nproc={bubblewrap.PROCESSES}", f"--data={bubblewrap.MEMORY}", *USE]
    return call(argv, env={"PATH": os.defpath})


def in_a_folder(parent: Path, use: Callable[[str], bytes]) -> Peer:
    def once() -> bytes:
        folder = str(parent / uuid.uuid4().hex)
        call(["mkdir", folder])
        output = use(folder)
        call(["rm", "-rf", folder])
        return output

    return once


def bare_podman(podman: Any) -> Peer:
    def once() -> bytes:
        flags = ["--detach", "--network=none", "--pids-limit=256", "--security-opt=no-new-privileges"]
        name = call(podman.command("run", *flags, "--stop-signal=KILL", podman.image, "sleep", "600")).decode().strip()
        output = call(podman.command("exec", name, *USE))
        call(podman.command("rm", "--force", "--time=0", name))
        return output

    return once


def peers_of(runtime: str, folder: Path, sockets: Path, podman: Any) -> dict[str, Peer]:
    if runtime == "container":
        return {"podman run, exec, rm": bare_podman(podman)}
    if runtime == "subprocess":
        return {"mkdir, echo, rm": in_a_folder(folder, lambda made: call(USE, cwd=made, start_new_session=True))}
    return {
        "mkdir, bwrap, rm": in_a_folder(folder, lambda made: bwrap(sockets, made)),
        "bwrap alone": lambda: bwrap(sockets, None),
    }


def report(peer: str, count: int, ours: list[float], theirs: list[float]) -> float:
    ratios = sorted(mine / bare for mine, bare in zip(ours, theirs, strict=True))
    cost, rate = statistics.median(ratios), count / statistics.median(theirs)
    print(f"    {peer:22}{rate:7.1f}/s   our cost {cost:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})", flush=True)
    return cost


async def time_ours(sandboxes: Sandboxes, count: int, at_once: int) -> float:
    async def lane() -> None:
        for _ in range(count // at_once):
            async with sandboxes.open() as box:
                assert (await box.run(USE)).stdout == "hi\n"

    start = time.perf_counter()
    await asyncio.gather(*(lane() for _ in range(at_once)))
    return time.perf_counter() - start


def time_peer(peer: Peer, count: int, at_once: int) -> float:
    def lane(_: int) -> None:
        for _ in range(count // at_once):
            assert peer() == b"hi\n"

    start = time.perf_counter()
    with ThreadPoolExecutor(at_once) as lanes:
        list(lanes.map(lane, range(at_once)))
    return time.perf_counter() - start


async def compare(runtime: str, rounds: int, widths: list[int]) -> list[float]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options, podman = {}, None
        if runtime == "container":
            from tests.rigs.podman import podman_service

            podman = stack.enter_context(podman_service())
            options = {"url": podman.url, "image": podman.image}
        settings = RuntimeSettings(runtime=runtime, options={runtime: options})
        sandboxes = Sandboxes(settings, Owner(uuid.uuid4().hex, "w1", folder))
        peers = peers_of(runtime, folder, sandboxes.sockets, podman)
        medians = []
        try:
            await time_ours(sandboxes, 1, 1)
            for peer in peers.values():
                time_peer(peer, 1, 1)
            for width in widths:
                count = max(BATCH[runtime] // width, 1) * width
                ours, theirs = [], {name: [] for name in peers}
                for _ in range(rounds):
                    ours.append(await time_ours(sandboxes, count, width))
                    for name, peer in peers.items():
                        theirs[name].append(time_peer(peer, count, width))
                print(f"{runtime}, {width} at once: {count / statistics.median(ours):.1f}/s")
                costs = [report(name, count, ours, times) for name, times in theirs.items()]
                medians.append(costs[0])
        finally:
            await sandboxes.aclose()
        return medians


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runtimes", nargs="*", default=list(BATCH))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--at-once", type=int, nargs="+", default=[1, 4])
    args = parser.parse_args()
    if unknown := set(args.runtimes) - set(BATCH):
        parser.error(f"no peer for {', '.join(unknown)}. Choose from: {', '.join(BATCH)}")
    ratios = {runtime: uvloop.run(compare(runtime, args.rounds, args.at_once)) for runtime in args.runtimes}
    return any(max(found) > LIMIT for runtime, found in ratios.items() if runtime != "subprocess")


if __name__ == "__main__":
    sys.exit(main())
