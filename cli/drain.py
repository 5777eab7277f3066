"""`rolloutd drain`."""

import argparse

from .connect import add_connect_arguments
from .operate import send_order

add_arguments = add_connect_arguments


def run(args: argparse.Namespace) -> int:
    send_order(args, "drain", timeout=10)
    print("Draining: the daemon refuses new work, and exits when the rest is done.")
    return 0
