"""The `rolloutd` command. A subcommand's module is imported only when that subcommand runs."""

import argparse
import importlib
import os
import sys

from ..protocol.errors import RolloutdError, SetupError
from ..protocol.wording import printable

COMMANDS = {
    "serve": "serve environments to trainers",
    "eval": "run a model on an environment and save the results",
    "compare": "compare two evals, task by task",
    "rescore": "apply today's rewards to a saved eval",
    "view": "show an eval or a recording as an HTML page",
    "export": "write saved conversations as a file for fine-tuning",
    "init": "write a new environment to start from",
    "check": "load an environment and run a few rollouts in this process",
    "prepare": "prepare the sandbox disks that environments need, ahead of a run",
    "status": "show a daemon's queue and workers",
    "top": "watch a daemon live",
    "inspect": "show what a running rollout is doing, or cancel it",
    "reload": "roll a daemon's workers onto new environment code",
    "drain": "stop a daemon once its accepted work is done",
    "keygen": "make the keys for a daemon that other machines can reach",
    "worker": "join workers on this machine to a daemon on another",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("rolloutd", version("rolloutd"))
        parser.exit()


def build_parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rolloutd",
        description="Serves reinforcement-learning environments to LLM trainers.",
        epilog="For a first run, with no GPU or key: rolloutd eval arithmetic --model toy",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        # No abbreviations: each would have to keep its meaning when a flag is added.
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".", allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(".control" if name in ("reload", "drain") else f".{name}", __package__)
            command.set_defaults(command=name, run=module.run, parser=command)
            module.add_arguments(command)
    return parser


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """argparse's own errors for unknown arguments repeat their values, which may be keys."""
    parser = build_parser(arguments[0])
    if arguments[0].startswith("-"):
        parser.parse_args([arguments[0].partition("=")[0]])  # --help and --version exit here, and any other fails.
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        from .unknown_arguments import explain_unknown

        args.parser.exit(2, f"{args.parser.prog}: error: {explain_unknown(args.parser, unknown)}\n")
    return args


def main() -> int:
    arguments = sys.argv[1:] or ["--help"]
    try:
        args = parse_arguments(arguments)
        return args.run(args)
    except RolloutdError as error:
        print(f"rolloutd: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, SetupError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As in `rolloutd status | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
