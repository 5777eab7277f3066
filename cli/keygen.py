"""`rolloutd keygen`."""

import argparse
from pathlib import Path

from ..protocol.errors import SetupError
from ..server.access.keys import make_keys
from ..server.access.zap import Role


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default="keys", type=Path, metavar="DIR", help="default: keys")
    parser.add_argument("--add", metavar="NAME", help="make one more key, NAME.key, for the daemon in DIR")
    parser.add_argument("--role", choices=[role.value for role in Role], help="of that key (default client)")


def run(args: argparse.Namespace) -> int:
    if args.role and not args.add:
        raise SetupError("--role goes with --add NAME")
    holders = {args.add: Role(args.role or "client")} if args.add else {role.value: role for role in Role}
    server, *others = make_keys(args.folder, holders)
    if args.add:
        print(f"Wrote {others[0]} and listed it in {server}. `rolloutd reload` makes a running daemon admit it.")
        return 0
    client, operator, worker = others
    print(
        f"Wrote four secret files. Give each only to its holder.\n"
        f"  the daemon   rolloutd serve ENV --keys {server}\n"
        f'  a trainer    AsyncClient(ADDR, key="{client}")\n'
        f"  an operator  rolloutd reload --connect ADDR --key {operator}\n"
        f"  a worker     rolloutd worker ENV --connect ADDR --key {worker}"
    )
    return 0
