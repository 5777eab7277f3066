"""`rolloutd worker`."""

import argparse

from ..protocol.errors import SetupError
from ..server.cluster.joining import join
from .control import add_connect_arguments, connect_options
from .options import add_env_arguments, add_setting, daemon_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", nargs="?", metavar="ENV", help="as the daemon was given it; NAME=ENV renames it")
    add_connect_arguments(parser)
    add_env_arguments(parser)

    machine = parser.add_argument_group("this machine")
    add_setting(machine, "--workers", "N", "to keep running (default CORES)")
    machine.add_argument(
        "--wait", type=float, default=600, metavar="SECONDS", help="for a daemon that is away (default 600)"
    )
    add_setting(machine, "--drain-timeout", "SECONDS", "for running work to finish after SIGTERM (default 60)")
    add_setting(machine, "--state-dir", "DIR", "for sockets and sandboxes' folders")
    add_setting(machine, "--log-level", "LEVEL", "debug, info, warning or error")
    add_setting(machine, "--log-format", "FORMAT", "console or json (default: console on a terminal)")


def run(args: argparse.Namespace) -> int:
    if not args.wait > 0:
        raise SetupError("--wait must be a positive number of seconds, or inf")
    daemon = connect_options(args)
    join(daemon_config(args, [args.env] if args.env else []), daemon["address"], daemon["key"], args.wait)
    return 0
