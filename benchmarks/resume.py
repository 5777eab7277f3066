"""Time and peak memory of `rolloutd eval --resume` on large results files.

    python benchmarks/resume.py [--gigabytes 2] [--row-bytes 1000 20000]

Each file repeats a real row. One row in a thousand is an error and the last is torn, so the resume reads the file,
rewrites it, runs what is owed through a daemon and summarises. Reading the same file with json.loads is the peer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TASKS = 100
EVAL = [sys.executable, "-P", "-m", "rolloutd.cli", "eval"]
ERROR = {"phase": "model", "cause": "made up for the benchmark", "retryable": True, "code": "error"}


def make_run(folder: Path, size: int, row_bytes: int) -> int:
    """Returns the rollouts for each task."""
    subprocess.run(
        [*EVAL, "arithmetic", "--model", "toy", "-n", str(TASKS), "-o", folder], check=True, capture_output=True
    )
    results = folder / "results.jsonl"
    row = json.loads(results.read_bytes().splitlines()[0])
    del row["task_idx"], row["rollout"]
    row["messages"][-1]["content"] += "so on " * max(0, (row_bytes - len(json.dumps(row))) // 6)
    good, failed = (json.dumps(each)[1:] for each in (row, row | {"reward": None, "error": ERROR}))
    rollouts = size // (len(good) + 36) // TASKS
    with results.open("w") as file:
        for slot in range(TASKS * rollouts):
            task, rollout = divmod(slot, rollouts)
            file.write(f'{{"task_idx": {task}, "rollout": {rollout}, {good if slot % 1000 else failed}\n')
        file.truncate(file.tell() - 100)
    config = folder / "config.toml"
    config.write_text(config.read_text().replace("rollouts_per_task = 1\n", f"rollouts_per_task = {rollouts}\n"))
    return rollouts


def measure(size: int, row_bytes: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = TASKS * make_run(folder, size, row_bytes)
        started = time.monotonic()
        process = subprocess.Popen([*EVAL, "--resume", folder], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        wall, cpu = time.monotonic() - started, usage.ru_utime + usage.ru_stime
        summary = json.loads((folder / "summary.json").read_text())
        if (status, summary["rollouts"], summary["errors"]) != (0, rows, 0):
            sys.exit(f"the resume did not finish the run: wait status {status}, {summary}")
        started = time.process_time()
        with (folder / "results.jsonl").open("rb") as file:
            for line in file:
                json.loads(line)
        peer = time.process_time() - started
    megabytes = usage.ru_maxrss * 1024 / 1e6
    print(f"| {size / 1e9:g} | {rows:,} | {wall:.1f} | {cpu:.1f} | {cpu / peer:.1f} | {megabytes:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--row-bytes", type=int, nargs="+", default=[1000, 20_000])
    args = parser.parse_args()
    print("| GB | rows | wall s | CPU s | CPU against one json.loads pass | peak RSS MB |\n|---|---|---|---|---|---|")
    for row_bytes in args.row_bytes:
        for share in (0.25, 0.5, 1):
            measure(int(args.gigabytes * share * 1e9), row_bytes)


if __name__ == "__main__":
    main()
