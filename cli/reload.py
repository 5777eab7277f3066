"""`rolloutd reload`."""

import argparse

from .connect import add_connect_arguments
from .operate import send_order


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connect_arguments(parser)
    parser.add_argument("--timeout", type=float, default=1200.0, metavar="SECONDS", help="for the new code to load")


def run(args: argparse.Namespace) -> int:
    send_order(args, "reload", args.timeout)
    print("Reloaded: new work goes to the new code, and the old workers finish what they have.")
    return 0
