"""`rolloutd status`."""

import argparse
from collections.abc import Iterable

from ..clients import Client
from ..protocol.codec import to_json
from ..protocol.status import EnvStatus, RecordingStatus, RunningRequest, Status, WorkerStatus
from ..protocol.wording import printable
from .control import add_connect_arguments, connect_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connect_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print all of it as one JSON object")
    parser.add_argument("--timeout", type=float, default=5.0, metavar="SECONDS", help="for the answer (default 5)")


def run(args: argparse.Namespace) -> int:
    with Client(**connect_options(args)) as client:
        status = client.status(timeout=args.timeout)
    print(to_json(status).decode() if args.json else printable("\n".join(describe(status))))
    return 0


def describe(status: Status) -> list[str]:
    counts = ("running", "queued", "completed", "failed", "cancelled", "restarts")
    envs = [(env.name, "yes" if env.ready else "no", *(getattr(env, name) for name in counts)) for env in status.envs]
    return [
        "ready" if status.ready else f"not ready: {status.problem}",
        f"rolloutd {status.version}, pid {status.pid}, up {duration(status.uptime)}",
        *([f"{status.paused_clients} of its clients have paused"] if status.paused_clients else []),
        *recording_lines(status.recording),
        *(f"{env.name}: {line}" for env in status.envs for line in model_lines(env)),
        "",
        *table(("ENV", "READY", *map(str.upper, counts)), envs),
        "",
        *worker_table(status.workers),
    ]


def recording_lines(recording: RecordingStatus | None) -> list[str]:
    if recording is None:
        return []
    counts = f"{recording.recorded:,} rollouts written, {recording.lost:,} lost, {recording.bytes / 2**20:,.1f} MiB"
    problem = [f"RECORDING PROBLEM: {recording.problem}"] if recording.problem else []
    return [f"recording in {recording.folder}: {counts}", *problem]


def model_lines(env: EnvStatus) -> list[str]:
    """What has gone wrong with model calls, if anything."""
    lines = [
        f"OUTAGE of {each.endpoint} for {duration(each.seconds)}, {each.waiting:,} calls waiting: {each.cause}"
        for each in env.outages
    ]
    if env.model_retries or env.replayed_tokens or env.discarded_tokens:
        tokens = f"{env.replayed_tokens:,} tokens replayed, {env.discarded_tokens:,} discarded"
        lines.append(f"{env.model_retries:,} retries of model calls; {tokens}")
    return lines


def worker_table(workers: list[WorkerStatus]) -> list[str]:
    def row(w: WorkerStatus) -> tuple[object, ...]:
        memory = f"{w.memory / 2**20:.0f} MiB"
        return w.id, w.env, w.state, w.pid, w.slots, w.served, w.sandboxes, memory, f"{w.lag:.2f} s"

    titles = "WORKER", "ENV", "STATE", "PID", "SLOTS", "SERVED", "SANDBOXES", "MEMORY", "LAG"
    return table(titles, map(row, workers))


def oldest_table(oldest: list[RunningRequest]) -> list[str]:
    """The id comes early, so that a narrow terminal does not cut off what `inspect` needs."""
    rows = [(duration(r.age), r.phase, r.id, r.env, r.task_idx, r.slots, r.attempts, r.worker) for r in oldest]
    return table(("OLDEST", "PHASE", "REQUEST", "ENV", "TASK", "SLOTS", "ATTEMPTS", "WORKER"), rows)


def table(titles: tuple[str, ...], rows: Iterable[tuple[object, ...]]) -> list[str]:
    cells = [["-" if cell is None else " ".join(str(cell).split()) for cell in row] for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes}m{seconds:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
