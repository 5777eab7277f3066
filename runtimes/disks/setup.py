"""Applying a spec to a new sandbox: its user, working folder and variables, and its `copy` and `setup`."""

import asyncio
import posixpath
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from ..errors import PreparationFailed, SandboxStartError
from ..sandbox import Sandbox
from ..spec import SandboxSpec
from ..users import UnknownUser

_MAKE_FOLDER = '[ -d "$1" ] || { mkdir -p "$1" && { [ -z "$2" ] || chown "$2" "$1"; }; }'


async def make_folder(box: Sandbox, folder: str) -> str | None:
    """If the folder is missing, make it for the sandbox's user. Returns what went wrong."""
    defaults = box.command_defaults
    owner = f"{defaults.user.uid}:{defaults.user.gid}" if defaults.switches_users and defaults.user else ""
    argv = ["sh", "-c", _MAKE_FOLDER, "sh", folder, owner]
    made = await box.run(argv, cwd="/", user="root" if owner else None, timeout=120)
    return made.stderr.strip()[-500:] or f"status {made.exit_code}" if made.exit_code else None


async def settle_in(box: Sandbox, user: str | None, workdir: str | None) -> None:
    """For a runtime whose sandboxes start as root, or as their only user."""
    if user:
        try:
            account = box.command_defaults.user = await box.find_user(user)
        except UnknownUser as error:
            raise SandboxStartError(f"{error}. Add the user to the image", retryable=False) from None
        box.command_defaults.env |= account.variables
    if workdir:
        box.workdir = workdir
        if fault := await make_folder(box, workdir):
            raise SandboxStartError(f"the working folder {workdir} could not be made: {fault}", retryable=False)


async def add_venv(box: Sandbox, folder: str) -> None:
    """Give a sandbox that shows the daemon's Python a virtual environment of its own."""
    program = Path(__file__).with_name("layered_venv.py").read_text()
    if (made := await box.run(["python", "-I", "-", folder], stdin=program)).exit_code:
        raise PreparationFailed(f"no virtual environment could be made for `setup`: {made.stderr[-500:]}")


async def set_up(box: Sandbox, spec: SandboxSpec, variables: Mapping[str, str], log: Callable[[bytes], None]) -> None:
    """Run the spec's `copy` and then its `setup`, and end what they left running."""
    for source, target in spec.copies.items():
        log(f"+ copy {source} to {target}\n".encode(errors="replace"))
        target = posixpath.normpath(posixpath.join(box.workdir, target)) + "/" * target.endswith("/")
        try:
            if fault := await make_folder(box, target if Path(source).is_dir() else posixpath.dirname(target)):
                raise OSError(fault)
            await box.upload(source, target)
        except OSError as error:
            raise PreparationFailed(f"{source} could not be copied to {target}: {error}") from None
    for command in spec.setup:
        log(f"+ {command}\n".encode(errors="replace"))
        process = await box.stream(["sh", "-ec", f"exec 2>&1 < /dev/null; {command}"], env=variables)
        async for output in process:
            log(output)
        if (done := await process.wait()).exit_code:
            log(done.stderr.encode())
            raise PreparationFailed(f"the setup command {command!r:.200} ended with status {done.exit_code}")
    await box.kill_all()


async def set_up_alone(box: Sandbox, spec: SandboxSpec) -> None:
    """For a runtime that cannot save a disk: each sandbox is set up by itself, on its own network."""
    await settle_in(box, None, spec.workdir)
    if spec.setup or spec.copies:
        output: deque[int] = deque(maxlen=1500)
        try:
            async with asyncio.timeout(spec.setup_timeout):
                await set_up(box, spec, {}, output.extend)
        except (PreparationFailed, TimeoutError) as error:
            cause = str(error) or f"the setup took over {spec.setup_timeout:g} s. Raise `setup_timeout` in its spec"
            raise PreparationFailed(f"{cause}:\n{bytes(output).decode(errors='replace').strip()}") from None
