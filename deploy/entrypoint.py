"""The image's command: `rolloutd`, whose `serve` takes up the config and the keys that are mounted."""

import os
import sys
from pathlib import Path

from rolloutd.cli.main import main
from rolloutd.protocol.errors import SetupError
from rolloutd.server.config_sources import read_file

CONFIG = "/etc/rolloutd/rolloutd.toml"
KEYS = "/etc/rolloutd/keys"

UNGUARDED = f"""\
this container serves on all interfaces, so say who may connect, in one of two ways.
  keys        Run `rolloutd keygen config/keys`, which puts them beside config/rolloutd.toml.
  allow-list  Write allow = ["10.0.0.0/24"] in config/rolloutd.toml, or add --env ROLLOUTD_ALLOW=10.0.0.0/24.
Mount that folder with --volume "$PWD/config:{os.path.dirname(CONFIG)}:ro". docs/deploy.md has the whole command."""


def use_mounts() -> None:
    if os.path.lexists(CONFIG):
        os.environ.setdefault("ROLLOUTD_CONFIG", CONFIG)
    if os.path.lexists(KEYS) and not os.environ.get("ROLLOUTD_KEYS"):
        key = os.environ["ROLLOUTD_KEYS"] = f"{KEYS}/server.key"
        if not os.access(key, os.R_OK):
            raise SetupError(
                f"{key} is missing, or user {os.getuid()} may not read it. On the host, after `rolloutd keygen "
                f"config/keys`, run: sudo chmod 711 config/keys && sudo chown {os.getuid()} config/keys/server.key"
            )


def check_guarded() -> None:
    """The daemon would refuse too, but its advice is about flags and not mounts."""
    config = os.environ.get("ROLLOUTD_CONFIG")
    mistakes: list[str] = []
    stored = read_file(Path(config), mistakes) if config else {}
    if mistakes:
        return  # The daemon reports them, and does not start.
    if not any(stored.get(name) or os.environ.get(f"ROLLOUTD_{name.upper()}") for name in ("keys", "allow")):
        raise SetupError(UNGUARDED)


if __name__ == "__main__":
    try:
        if sys.argv[1:2] == ["serve"]:
            use_mounts()
        if sys.argv[1:] == ["serve"] and os.environ.get("ROLLOUTD_BIND", "").startswith("tcp://0.0.0.0:"):
            check_guarded()
    except SetupError as error:
        print(f"rolloutd: {error}", file=sys.stderr)
        sys.exit(2)
    sys.exit(main())
