"""A runtime whose sandboxes run nothing, and are not gone until the file that their label `gate` names exists."""

import asyncio
import os

from rolloutd.runtimes import HostAccess, Runtime, Sandbox, SandboxUnsupported


class Empty(Sandbox):
    async def _start(self, *_):
        raise SandboxUnsupported("this sandbox is empty")

    _read = _write = _kill_all = _start


class SlowRuntime(Runtime):
    gates = {}

    @classmethod
    def check_spec(cls, spec, options):
        pass

    async def create(self, name, spec, sockets):
        self.gates[name] = spec.labels["gate"]
        return Empty(name, "/", HostAccess("loopback"))

    async def destroy(self, name):
        while name in self.gates and not os.path.exists(self.gates[name]):
            await asyncio.sleep(0.02)
