"""Starts a template for one environment, on this machine or through a program that stands in for one."""

import asyncio
import json
import os
import site
import sys
from collections.abc import Mapping

import msgspec
import structlog

from ...protocol.errors import SetupError
from ...protocol.messages import EnvInfo
from ...system.helper import module_command
from ...system.linux import raise_descriptor_limit
from ...system.template import Template
from ..config import EnvConfig, WorkerSpec

log = structlog.get_logger()

DESCRIPTORS_PER_SLOT = 2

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
    os.write(int(sys.argv[1]), json.dumps({"type": "LoadFailed", "cause": cause}).encode() + b"\\n")
    sys.exit(1)
import runpy
runpy.run_module("rolloutd.server.worker.main", run_name="__main__", alter_sys=True)
"""


async def start_template(spec: WorkerSpec, mark: int, command: list[str] | None = None) -> tuple[Template, EnvInfo]:
    """A template that has loaded the environment. Raises SetupError."""
    command, timeout = command or _command(spec.env.python), spec.env.start_timeout
    # systemd's variables are for the main process alone.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NOTIFY_", "WATCHDOG_"))}
    try:
        template = Template(spec.name, command, spec.model_dump_json().encode(), inherited, mark)
    except OSError as error:
        cause = f"cannot run {command[0]}: {error.strerror}. Check the `python` setting."
        raise SetupError(f"cannot load {spec.name}: {cause}") from None
    try:
        loaded = await asyncio.wait_for(template.loaded(), timeout)
    except BaseException as error:
        await template.aclose()
        if isinstance(error, TimeoutError | SetupError):
            cause = error if isinstance(error, SetupError) else f"it took over {timeout:g} s (start_timeout)"
            raise SetupError(f"cannot load {spec.name}: {cause}") from None
        raise
    return template, msgspec.convert(loaded.info, EnvInfo)


def allow_full_workers(envs: Mapping[str, EnvConfig]) -> None:
    """Raise the limit on open files, which workers inherit, and warn if it stays too low."""
    limit = raise_descriptor_limit()
    for name, env in envs.items():
        needed = env.limits().max_slots * DESCRIPTORS_PER_SLOT + 256
        if needed > limit:
            log.warning(
                "the limit on open files is too low for a full worker. Raise it (ulimit -n, or LimitNOFILE under "
                "systemd), or lower max_slots.",
                env=name,
                limit=limit,
                needed=needed,
            )


def _command(python: str | None) -> list[str]:
    if python is None:
        return module_command(f"{__package__}.main")
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return [python, "-P", "-c", _BOOTSTRAP, json.dumps([sys.version_info[:2], folders])]
