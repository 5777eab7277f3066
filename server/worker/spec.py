"""What a template needs to know, and the command that starts one."""

import json
import os
import site
import sys
from pathlib import Path

import zmq
from pydantic import BaseModel

from ...inference.settings import InferenceSettings
from ...runtimes.settings import RuntimeSettings
from ..config import Config, EnvConfig


class WorkerSpec(BaseModel):
    name: str
    env: EnvConfig
    model: InferenceSettings
    sandbox: RuntimeSettings
    secrets: dict[str, list[str]]
    log_level: str
    log_format: str
    daemon: str
    run_dir: Path
    link: str  # The broker's address.
    key: dict[str, str] | None = None  # A ClientKey's fields, for a broker with CURVE.
    remote: bool = False  # The broker cannot kill it, so it lives on a lease.

    @classmethod
    def of(cls, config: Config, name: str, run_dir: Path, link: str) -> "WorkerSpec":
        shared = {field: getattr(config, field) for field in ("model", "sandbox", "secrets", "log_level", "log_format")}
        return cls(name=name, env=config.envs[name], daemon=run_dir.name, run_dir=run_dir, link=link, **shared)


def new_dealer(context: zmq.Context, link: str, key: dict[str, str] | None) -> zmq.Socket:
    """A socket for the broker's link, not connected yet."""
    dealer = context.socket(zmq.DEALER)
    dealer.routing_id = os.urandom(16).hex().encode()
    dealer.sndhwm = dealer.rcvhwm = 0  # The slots bound both.
    dealer.ipv6 = "[" in link
    if key:
        dealer.curve_publickey = key["public_key"].encode()
        dealer.curve_secretkey = key["secret_key"].encode()
        dealer.curve_serverkey = key["server_key"].encode()
    return dealer


# Another interpreter of our minor version can borrow our packages. Its own come first.
_BOOTSTRAP = """\
import importlib.util, json, site, sys
version, folders = json.loads(sys.argv.pop(1))
if list(sys.version_info[:2]) == version:
    for folder in folders:
        site.addsitedir(folder)
elif not importlib.util.find_spec("rolloutd"):
    import os
    cause = "%s is Python %d.%d and the daemon's is %d.%d, so it needs rolloutd too. In a clone: %s -m pip install ."
    cause %= (sys.executable, *sys.version_info[:2], *version, sys.executable)
    os.read(int(sys.argv[1]), 2**20)
    os.write(int(sys.argv[1]), json.dumps({"failed": cause}).encode() + b"\\n")
    sys.exit(1)
import runpy
runpy.run_module("rolloutd.server.worker.main", run_name="__main__", alter_sys=True)
"""


def template_command(python: str | None) -> list[str]:
    # -P, or a user's random.py in the working folder would stand in for the library's.
    if python is None:
        return [sys.executable, "-P", "-m", f"{__package__}.main"]
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return [python, "-P", "-c", _BOOTSTRAP, json.dumps([sys.version_info[:2], folders])]
