"""`rolloutd serve`."""

import argparse

from ..protocol.errors import SetupError
from ..protocol.frames import DEFAULT_ADDRESS
from ..server.daemon import serve
from .options import add_daemon_arguments, add_setting, daemon_config, given_settings, name_and_value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "envs",
        nargs="*",
        metavar="ENV",
        help="a built-in or installed name, file.py, module:Class or verifiers:<id>; NAME=ENV renames it",
    )
    add_daemon_arguments(parser)

    daemon = parser.add_argument_group("daemon")
    add_setting(daemon, "--bind", "ADDR", f"tcp://HOST:PORT or ipc://PATH (default {DEFAULT_ADDRESS})")
    add_setting(daemon, "--http", "HOST:PORT", "serve /healthz, /readyz and /metrics")
    add_setting(daemon, "--dialect", "NAME", "also answer verifiers-0.2, verifiers-0.3 or verifiers-0.4 clients")
    add_setting(daemon, "--launcher", "NAME", "where workers run: local (default) or ray")
    add_setting(daemon, "--max-queued", "SLOTS", "waiting for each environment (default 131072)")
    add_setting(daemon, "--max-queued-bytes", "SIZE", "the same in bytes (default 512MiB)")
    add_setting(daemon, "--shrink-after", "SECONDS", "of quiet before the pool shrinks (default 20)")
    add_setting(daemon, "--drain-timeout", "SECONDS", "for accepted work to finish after SIGTERM (default 60)")
    add_setting(daemon, "--state-dir", "DIR", "for sockets and sandboxes' folders")
    add_setting(daemon, "--log-format", "FORMAT", "console or json (default: console on a terminal)")

    record = parser.add_argument_group("recording")
    add_setting(record, "--record", "DIR", "keep the traces that are served, for `rolloutd view` and `export`")
    add_setting(record, "--record-share", "SHARE", "of groups to keep, from 0 to 1, beside all with errors (default 1)")
    add_setting(record, "--record-max-bytes", "SIZE", "past this, the oldest traces go (default 10GiB)")
    add_setting(record, "--record-tokens", "", "keep token ids and logprobs too", action="store_const", const=True)

    access = parser.add_argument_group("access")
    add_setting(access, "--keys", "PATH", "admit only the keys in this server.key, from `rolloutd keygen`")
    add_setting(access, "--allow", "CIDR", "admit only these addresses; repeat for more", action="append")
    add_setting(access, "--allow-url", "URL", "a model URL that requests may name", "allowed_urls", action="append")
    lend = "let verifiers' clients have this variable sent to this URL"
    add_setting(access, "--secret", "VARIABLE=URL", lend, "secrets", action="append", type=name_and_value)


def run(args: argparse.Namespace) -> int:
    config = daemon_config(args, args.envs)
    if not config.record and (needless := [name for name in given_settings(args) if name.startswith("record_")]):
        raise SetupError(f"--{needless[0].replace('_', '-')} does nothing without --record DIR. Add that.")
    serve(config)
    return 0
