"""rolloutd beside its peers, each measured in the same run. docs/performance.md gives the methods.

Prints medians, with the least and the greatest sample. The exit status is 1 if any timed work came out wrong; a goal
that is missed shows only in the table. verifiers calls outside hosts, so all runs in a namespace with only loopback.
"""

import argparse
import os
import resource
import signal
import sys
from pathlib import Path

from tests.rigs import netns
from tests.shared_data import ROOT

from . import crowd, disks, growth, harbor, long_rollouts, relay, release, rollouts, scale, tokens, trainer, utilisation
from .figures import TABLE_HEAD, Figure, WrongWork, table_row, times_less, within
from .load import KEY, KEY_VARIABLE

PLOT = ROOT / "docs" / "images" / "performance.png"


def engine_reply(quick: bool) -> list[Figure]:
    samples = tokens.measure(1 if quick else 21)
    measure = f"CPU to read an engine's reply with {tokens.TOKENS:,} logprobs"
    return [Figure(measure, "ms", samples["rolloutd"], times_less(8), "json.loads", samples["json.loads"])]


def flatness(quick: bool) -> list[Figure]:
    figures = []
    for compare in (scale.by_queue, scale.by_workers, scale.by_workers_alone):
        cases = compare(repeats=1, requests=100) if quick else compare()
        (small, few), (large, many) = ((name, [each / 1e6 for each in samples]) for name, samples in cases.items())
        figures.append(Figure(f"scheduler CPU for a request, {large} (simulated)", "µs", many, within(1.3), small, few))
    return figures


ROWS = {
    "long": long_rollouts.extended_rows,
    "rewritten": long_rollouts.broken_rows,
    "tokenizer": long_rollouts.first_tokens,
    "agent": long_rollouts.agent_turns,
    "rollout": rollouts.single_turn,
    "record": rollouts.recorded,
    "broker": relay.small_replies,
    "broker-large": relay.large_replies,
    "worker": growth.new_workers,
    "trace": trainer.long_trace,
    "logprobs": engine_reply,
    "import": trainer.client_import,
    "crowd": crowd.many_in_flight,
    "batches": utilisation.engine_busy,
    "flat": flatness,
    "idle": rollouts.idle,
    "release": release.against_release,
    "harbor": harbor.trial_overhead,
    "disks": disks.prepared_repository,
}


def prepare(module: str) -> None:
    """Gives every side the same conditions."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ[KEY_VARIABLE] = KEY
    if not netns.is_isolated():
        command = netns.command([sys.executable, "-m", module, *sys.argv[1:]])
        os.execvpe(command[0], command, netns.without_proxies(os.environ))
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped too.


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; all of them by default")
    parser.add_argument("--quick", action="store_true", help="tiny runs, to see that it works; ignore the figures")
    parser.add_argument("--plot", type=Path, help=f"where to draw; a whole run draws {PLOT.relative_to(ROOT)}")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}. Choose from {', '.join(ROWS)}")
    prepare("benchmarks")

    print(TABLE_HEAD, flush=True)
    figures = []
    for row in args.rows or ROWS:
        try:
            measured = ROWS[row](args.quick)
        except WrongWork as error:
            sys.exit(f"{row}: {error}")
        print(*map(table_row, measured), sep="\n", flush=True)
        figures += measured
    if path := args.plot or (None if args.rows or args.quick else PLOT):
        from .plot import draw

        draw(figures, path)
        print(f"\nThe plot is {path}")


if __name__ == "__main__":
    main()
