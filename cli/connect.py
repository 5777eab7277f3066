"""The flags of commands that talk to a running daemon."""

import argparse
import os
from typing import Any

from ..protocol.frames import DEFAULT_ADDRESS


def add_connect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--connect", metavar="ADDR", help=f"the daemon's address (default {DEFAULT_ADDRESS})")
    parser.add_argument("--key", metavar="FILE", help="a key from `rolloutd keygen`, for a daemon that has --keys")


def connect_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments for a client."""
    return {
        "address": args.connect or os.environ.get("ROLLOUTD_CONNECT") or DEFAULT_ADDRESS,
        "key": args.key or os.environ.get("ROLLOUTD_KEY"),
    }
