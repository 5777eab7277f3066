"""The program of a tool server's template: it loads the server once, and each fork answers one rollout's calls."""

import asyncio
import importlib
import inspect
import os
import socket
import sys
import tempfile
import types
from contextlib import suppress
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from ...protocol import codec
from ...protocol.redaction import declare
from ...protocol.wording import describe, format_traceback
from ...system.folders import remove_tree
from ...system.forkserver import run_template
from ...system.helper import MessageSocket
from ...system.linux import set_title
from ...system.streams import conceal_prints
from ...system.tasks import BackgroundTasks
from .fork import ForkReply, ServerSpec
from .served import MAX_MESSAGE_BYTES, Result, ServerCall
from .targets import Caller, Late, Methods, SDKServer, Served


def _load(spec: ServerSpec) -> Served:
    sys.path[:] = spec.path
    target = reduce(getattr, spec.name.split("."), _import(spec))
    if inspect.isclass(target) or inspect.isfunction(target):
        if inspect.iscoroutinefunction(target):
            raise TypeError(f"{spec.name} is async, but a tool server is made before there is an event loop; use def")
        target = target(**spec.options)
    elif spec.options:
        raise TypeError(f"{spec.name} is already made, so it takes no options; name its class or a function")
    sdk = sys.modules.get("mcp.server")
    if sdk and isinstance(target, (sdk.MCPServer, sdk.Server)):
        asyncio.run(SDKServer.warm_up())
        return SDKServer(target)
    return Methods(target)


def _import(spec: ServerSpec) -> Any:
    if spec.file is None or spec.code is None:
        return importlib.import_module(spec.module)
    module = sys.modules[spec.module] = types.ModuleType(spec.module)
    module.__file__ = spec.file
    exec(compile(spec.code, spec.file, "exec", dont_inherit=True), vars(module))
    return module


async def _serve(served: Served, worker: MessageSocket[ServerCall]) -> None:
    """Answer calls until the worker hangs up."""
    running = BackgroundTasks()

    def report(error: BaseException) -> None:
        worker.post(ForkReply(fault=f"{describe(error)}\n{format_traceback(error)[-1500:]}"))

    async def answer(caller: Caller, call: ServerCall) -> None:
        try:
            async with asyncio.timeout_at(call.deadline):
                result = await caller(call)
        except (Late, TimeoutError):
            result = Result(None, late=True)
        except BaseException as error:
            report(error)
            return
        try:
            worker.post(ForkReply(id=call.id, result=result))
        except codec.EncodeError as error:
            worker.post(ForkReply(id=call.id, result=Result(f"The result cannot be sent: {error}", failed=True)))

    try:
        async with served.connect() as (tools, caller):
            worker.post(ForkReply(tools))
            with suppress(EOFError):
                while True:
                    running.add(asyncio.create_task(answer(caller, await worker.listen())))
            running.cancel()
    except Exception as error:
        report(error)


class ServerProgram:
    def __init__(self, spec: bytes) -> None:
        self._spec, root, secrets = codec.unpack(spec, tuple[ServerSpec, str, dict[str, str]])
        for name, value in secrets.items():
            declare(name, value)
        if secrets:
            conceal_prints()
        self._root = Path(root)
        set_title(f"tools {self._spec.name}")

    @cached_property
    def _served(self) -> Served:
        return _load(self._spec)

    def load(self) -> float:
        return self._served.grace

    def run(self, name: str, link: socket.socket | None) -> None:
        assert link is not None
        served, folder = self._served, self._root / name
        folder.mkdir(mode=0o700)
        os.chdir(folder)
        os.environ["TMPDIR"] = os.environ["PWD"] = tempfile.tempdir = str(folder)
        asyncio.new_event_loop().run_until_complete(_serve(served, MessageSocket(link, ServerCall, MAX_MESSAGE_BYTES)))

    def load_more(self) -> None:
        """Nothing: a server's code is all loaded at the start."""

    def clean_up(self, name: str | None) -> None:
        # A fork's folder is the worker's to remove. Until it hears of a death, a reward would score the loss as 0.
        if name is None:
            remove_tree(self._root)


if __name__ == "__main__":
    run_template(ServerProgram)
