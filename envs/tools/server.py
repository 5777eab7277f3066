"""Tools with state: a server that is loaded once, and forked for each rollout."""

import inspect
import os
import sys
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...protocol import codec
from ...protocol.errors import SetupError
from ..scope.scope import Scope
from .fork import Fork, ServerSpec, ServerTemplate
from .served import ServedTools


class ToolServer(ServedTools):
    """Gives each rollout its own copy of `server`, in a process and a working folder of its own.

    `server` is a class whose public methods are the tools, a server written on the MCP SDK, or a function that returns
    one of either kind. It may be named as "file.py:name" or "module:name", so that the worker never imports it.
    A class or function is called once in each worker's template, with `options` as its keyword arguments.

    The process inherits few of the daemon's variables; `env` adds to them. A call that takes longer than `timeout`
    seconds fails the rollout.
    """

    def __init__(
        self,
        server: object,
        *,
        options: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float = 300.0,
    ) -> None:
        super().__init__(env, timeout)
        if isinstance(server, str):
            self._spec = _find_by_name(server, Path(sys._getframe(1).f_globals.get("__file__", "")).parent)
        else:
            self._spec = _find_object(server)
        self._spec.options = dict(options or {})
        try:
            self._key = codec.pack((self._spec, self._env))  # Equal servers share a template.
        except codec.EncodeError as error:
            raise SetupError(f"ToolServer: `options` go to another process, but {error}") from None

    def _link(self, scope: Scope) -> Fork:
        make = partial(ServerTemplate, self._spec, self._env, scope.shared.owner.folder)
        return Fork(scope.shared.service(self._key, make, lambda each: each.process.alive), self._timeout, scope.fail)


def _find_by_name(text: str, beside: Path) -> ServerSpec:
    place, _, name = text.rpartition(":")
    if not place or not name.isidentifier():
        raise SetupError(f'ToolServer: {text!r} names no server. Write "file.py:name" or "module:name".')
    if not place.endswith(".py"):
        package = place.partition(".")[0]
        if not package.isidentifier() or find_spec(package) is None:
            raise SetupError(f"ToolServer: there is no module {package!r}. Install it, or name a file.py.")
        return ServerSpec(name, place, path=_import_path())
    file = (beside / Path(place).expanduser()).resolve()
    if not file.is_file():
        raise SetupError(f"ToolServer: {file} is not a file. A relative path starts at the file that names it.")
    return ServerSpec(
        name, f"rolloutd_tools_{file.stem}", str(file), file.read_bytes(), [*_import_path(), str(file.parent)]
    )


def _find_object(server: object) -> ServerSpec:
    """Another process must import it, so it needs a name in a module."""
    if inspect.isclass(server) or inspect.isfunction(server):
        homes = [] if "<" in server.__qualname__ else [(server.__module__, server.__qualname__)]
    else:
        # A module moves to the end of `sys.modules` when its import finishes, so the one that made it comes first.
        homes = [
            (module_name, name)
            for module_name, module in list(sys.modules.items())
            if type(module) is type(sys)
            for name, value in list(vars(module).items())
            if value is server
        ]
    if not homes:
        raise SetupError(
            f"ToolServer: {server!r:.100} has no name by which another process could import it. "
            "Pass a class, a function or an MCP server from the top level of a file."
        )
    module, name = homes[0]
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or "." in module or Path(file).suffix != ".py" or Path(file).stem == "__init__":
        return ServerSpec(name, module, path=_import_path())
    module = "rolloutd_main" if module == "__main__" else module
    return ServerSpec(name, module, os.path.abspath(file), Path(file).read_bytes(), _import_path())


def _import_path() -> list[str]:
    """Absolute, because a child changes folder. Entries that are not paths belong to import hooks."""
    return [os.path.abspath(entry) if os.path.exists(entry or ".") else entry for entry in map(str, sys.path)]
