"""Write the conversations of an eval or a recording as a file for fine-tuning."""

import argparse
import math
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..clients.saved import read_traces, trace_files
from ..evals.export import Example, examples_of, write_examples
from ..protocol.errors import SetupError
from ..protocol.recording import SEGMENT
from ..protocol.trace import Trace
from ..protocol.wording import printable

_FILES_OF_A_RUN = ("results.jsonl", "replaced.jsonl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="an eval, a recording, or a file from save_traces")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, required=True, help="the .jsonl file to write")
    only = parser.add_argument_group("filters (by default, every scored rollout)")
    only.add_argument("--min-reward", type=float, default=-math.inf, metavar="REWARD", help="at least this reward")
    only.add_argument("--max-reward", type=float, default=math.inf, metavar="REWARD", help="at most this reward")
    only.add_argument("--env", action="append", metavar="NAME", help="this environment; repeat for more")
    only.add_argument("--min-version", type=int, metavar="N", help="this policy version or a later one")
    only.add_argument("--max-version", type=int, metavar="N", help="this policy version or an earlier one")
    only.add_argument("--skip-truncated", action="store_true", help="no rollout that a limit cut short")


def run(args: argparse.Namespace) -> int:
    output: Path = args.output
    if output.suffix.lower() != ".jsonl":
        raise SetupError(f"-o names the JSON Lines file to write, so it must end in .jsonl, and {output} does not.")
    is_source = output.resolve() in map(Path.resolve, trace_files(args.folder))
    if is_source or output.name in _FILES_OF_A_RUN or SEGMENT.fullmatch(output.name):
        raise SetupError(f"{output} is the name of a file that holds traces. Give -o another.")
    selection = Selection(args)
    try:
        with warnings.catch_warnings(record=True) as caught:
            count = write_examples(selection.examples(), output)
    except OSError as error:
        raise SetupError(f"cannot export to {output}: {error}") from None
    for warning in caught:
        print(f"rolloutd export: {printable(str(warning.message))}", file=sys.stderr)
    print(f"Wrote {count:,} conversations to {output}, from {selection.read:,} rollouts.")
    return 0


class Selection:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.read = 0
        self._envs: set[str] = set()
        self._rewards: set[float] = set()
        self._versions: set[int] = set()

    def examples(self) -> Iterator[Example]:
        """Raises SetupError at the end if there was none, so that no empty file replaces a good one."""
        args, found = self._args, False
        for trace in read_traces(args.folder):
            self._note(trace)
            for example in examples_of(trace) if self._wants(trace) else ():
                # A weighted sum of full marks can fall a rounding error short of 1.
                if args.min_reward - 1e-9 <= example["reward"] <= args.max_reward + 1e-9:
                    found = True
                    yield example
        if unknown := sorted(set(args.env or ()) - self._envs):
            raise SetupError(f"no rollout is from {unknown[0]!r}, so nothing was written. {self._contents()}")
        if not found:
            raise SetupError(f"no conversation is scored and passes the filters. {self._contents()}")

    def _wants(self, trace: Trace) -> bool:
        args, version = self._args, trace.policy_version
        return (
            trace.error is None
            and (not args.env or trace.env in args.env)
            and not (args.skip_truncated and trace.truncated)
            and (args.min_version is None or (version is not None and version >= args.min_version))
            and (args.max_version is None or (version is not None and version <= args.max_version))
        )

    def _note(self, trace: Trace) -> None:
        self.read += 1
        self._envs.add(trace.env)
        if trace.reward is not None:
            self._rewards.add(trace.reward)
        if trace.policy_version is not None:
            self._versions.add(trace.policy_version)

    def _contents(self) -> str:
        if not self.read:
            return f"{self._args.folder} has no rollout yet."
        rewards = f"rewards from {min(self._rewards):g} to {max(self._rewards):g}" if self._rewards else "no rewards"
        versions = f"versions from {min(self._versions)} to {max(self._versions)}" if self._versions else "no versions"
        return f"There are {self.read:,} rollouts of {', '.join(sorted(self._envs))}, with {rewards} and {versions}."
