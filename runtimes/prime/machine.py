"""The calls that reach into one running virtual machine."""

import asyncio
import errno
import os
from dataclasses import dataclass

from prime_sandboxes import CommandResponse, SandboxDiskFullError

from ..guest_tasks import Tasks
from .calls import PrimeError, prime_call
from .client import Client

TRANSFER_TIMEOUT = 900
RETRY_PAUSES = (0.2, 1, 5, 15)


@dataclass(frozen=True, slots=True)
class Machine:
    client: Client
    id: str
    tasks: Tasks

    async def execute(self, what: str, script: str) -> CommandResponse:
        """Run a short script that is safe to repeat. The SDK does not retry an exec, not even after a 429."""
        pauses = iter(RETRY_PAUSES)
        timeout = self.client.call_timeout
        async with prime_call(what, timeout):
            while True:
                try:
                    async with prime_call(what, timeout):
                        reply = await self.client.sdk.execute_command(self.id, script, "/", timeout=int(timeout) + 1)
                    if not 0 <= reply.exit_code <= 128:  # Model code runs beside it, as root.
                        raise PrimeError(f"Prime could not {what}: something in the sandbox killed the attempt")
                    return reply
                except PrimeError as error:
                    if not error.retryable or (pause := next(pauses, None)) is None:
                        raise
                await asyncio.sleep(pause)

    async def upload(self, path: str, data: bytes) -> None:
        async with prime_call(f"take {path}", TRANSFER_TIMEOUT):
            try:
                await self.client.sdk.upload_bytes(self.id, path, data, "file", timeout=TRANSFER_TIMEOUT)
                return
            except SandboxDiskFullError:
                pass
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)

    async def download(self, path: str, destination: str) -> None:
        async with prime_call(f"send {path}", TRANSFER_TIMEOUT):
            await self.client.sdk.download_file(self.id, path, destination, timeout=TRANSFER_TIMEOUT)

    async def confirm_egress(self, allowed: list[str], generation: int = 0) -> None:
        """Return only once the service says that the allow-list is in force."""
        async with prime_call("apply the egress policy", self.client.call_timeout):
            pause = 0.1
            while True:
                state = await self.client.sdk.get_network(self.id)
                if state.applied and state.applied_generation >= generation:
                    break
                await asyncio.sleep(pause)
                pause = min(pause * 2, 3)
        # The service may spell an entry its own way, so only a missing or a longer list is certainly wrong.
        if state.policy.allowlist is None or len(state.policy.allowlist) > len(allowed):
            raise PrimeError(f"Prime applied the allow-list {state.policy.allowlist} in place of {allowed}")
