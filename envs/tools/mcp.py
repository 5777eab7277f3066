"""The tools of an existing MCP server."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit

from ...protocol.errors import SetupError, missing_extra
from ..scope.scope import Scope
from .served import ServedTools, ServerLink, text_mapping


def load_sdk(feature: str) -> None:
    try:
        import_module("mcp.server.mcpserver")  # Version 1 of the SDK lacks it.
    except ImportError:
        raise missing_extra(feature, "mcp") from None


class MCPTools(ServedTools):
    """`server` is a URL (streamable HTTP, with `headers`) or a command as a list (stdio, with `env` and `cwd`).

    Each rollout gets a connection, or a process, of its own. With `shared`, a worker's rollouts use one together.
    A command inherits few of the daemon's variables. A call that takes longer than `timeout` seconds fails the rollout.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        shared: bool = False,
        timeout: float = 300.0,
    ) -> None:
        super().__init__(env, timeout)
        load_sdk("MCPTools")  # Now, because the import takes a second that a worker's loop cannot spare.
        from .mcp_connection import MCPAddress

        folder = None if cwd is None else os.path.abspath(cwd)
        if isinstance(server, str):
            if env or cwd:
                raise SetupError("MCPTools: `env` and `cwd` are for a command. A URL takes `headers`.")
            target, name = server, _host_of(server)
        else:
            if headers:
                raise SetupError("MCPTools: `headers` are for a URL. A command takes `env`.")
            target = tuple(os.fspath(word) for word in server)
            name = _program_of(target, self._env, folder)
        self._address = MCPAddress(
            f"MCP server {name}", target, tuple(self._env.items()), _headers(headers), folder, timeout
        )
        self._has_rollout_state = not shared

    def _link(self, scope: Scope) -> ServerLink:
        from .mcp_connection import MCPConnection, SharedConnection, SharedLink

        if self._has_rollout_state:
            return MCPConnection(self._address)
        make = partial(SharedConnection, self._address)
        return SharedLink(scope.shared.service(self._address, make, lambda each: each.usable))


def _host_of(url: str) -> str:
    """Errors name only the host, because keys are often put in the rest of a URL."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname:
            return parts.hostname + (f":{parts.port}" if parts.port else "")
    except ValueError:
        pass
    raise SetupError('MCPTools takes an http:// or https:// URL, or a command as a list, like ["python", "server.py"].')


def _program_of(argv: tuple[str, ...], env: dict[str, str], folder: str | None) -> str:
    if not argv:
        raise SetupError("MCPTools: the command is empty")
    if folder is not None and not os.path.isdir(folder):
        raise SetupError(f"MCPTools: `cwd` is {folder}, which is not a folder")
    program = os.path.join(folder or "", argv[0]) if "/" in argv[0] else argv[0]
    if shutil.which(program, path=env.get("PATH")) is None:
        raise SetupError(f"MCPTools: there is no program {argv[0]!r}. Install it, or give its full path.")
    scripts = [word for word in argv[1:2] if word.endswith((".py", ".js"))]  # Other arguments may be keys.
    return Path((scripts or argv)[0]).name


def _headers(headers: Mapping[str, str] | None) -> tuple[tuple[str, str], ...]:
    # A key read from a file ends in a newline, and the HTTP library's complaint would quote it.
    cleaned = tuple((name, value.strip()) for name, value in text_mapping(headers, "MCPTools: `headers`").items())
    for name, value in cleaned:
        if not re.fullmatch(r"[ -~]*", value):
            raise SetupError(f"MCPTools: the header {name!r} holds a line break, or a character outside ASCII")
    return cleaned
