"""Making, removing and sweeping Prime sandboxes."""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic
from prime_sandboxes import Config, CreateSandboxRequest
from pydantic import Field

from ...protocol.errors import SetupError
from ...protocol.wording import explain
from ..disks.cache import Disk, Draft
from ..disks.runtime import DiskLost, PreparingRuntime
from ..disks.setup import settle_in
from ..errors import SandboxError
from ..guest import WORKDIR, SandboxTasks
from ..owner import Owner
from ..runtime import RuntimeOptions, refuse
from ..sandbox import Sandbox
from ..spec import GIB, SandboxSpec, Size
from ..sweep import remove_all
from .client import Leases, Machine, PrimeClient, PrimeError, prime_call
from .sandbox import FOLDER, PrimeSandbox
from .tunnel import Tunnels, sweep_tunnels

NO_LIFETIME_LIMIT = -1
SWEEP_TIMEOUT = 120


class PrimeOptions(RuntimeOptions):
    image: str = "python:3.12-slim"  # This and the next two are for a spec that names none.
    memory: Size = Field(default=2 * GIB, gt=0)
    idle_timeout: float = Field(default=3600, gt=0)
    region: str | None = None
    call_timeout: float = Field(default=120, gt=0)  # The SDK can spend 40 s of it on 429s.
    start_timeout: float = Field(default=3300, gt=0)  # The service builds an image on first use, for up to 3000 s.
    poll_interval: float = Field(default=1, gt=0)


@dataclass(frozen=True, slots=True)
class Rental:
    """What `destroy` needs, from the moment that a sandbox is asked for."""

    client: PrimeClient
    tasks: SandboxTasks
    creation: asyncio.Task[str]


class PrimeRuntime(PreparingRuntime):
    Options = PrimeOptions
    options: PrimeOptions

    def __init__(self, name: str, options: PrimeOptions, owner: Owner) -> None:
        super().__init__(name, options, owner)
        self._leases = Leases(options.call_timeout, options.poll_interval)
        self._rentals: dict[str, Rental] = {}
        self._facts: dict[str, Any] = {}
        self._tunnels = Tunnels(_labels(owner.labels), options.call_timeout, lambda: self._note(tunnels=True))

    @classmethod
    def check_host(cls, options: PrimeOptions) -> None:
        try:
            key = Config().api_key
        except ValueError as error:
            raise SetupError(f"Prime's settings cannot be read: {error}") from None
        if not key:
            raise SetupError("the prime runtime needs an API key. Set PRIME_API_KEY, or run `prime login`.")

    @classmethod
    def check_spec(cls, spec: SandboxSpec, options: PrimeOptions) -> None:
        refuse("prime", spec, "mounts", "processes", instead="--runtime bubblewrap or container")
        refuse("prime", spec, "dockerfile", instead="an `image` that you have built and pushed")
        refuse("prime", spec, "image_defaults", instead="`user` and `workdir`")
        if spec.gpu and not spec.gpu_type:
            refuse("prime", spec, "gpu", instead=f'a type with the count, as in "A100:{spec.gpu}"')
        try:
            _request("check", spec, options)
        except pydantic.ValidationError as error:
            raise SetupError(f"the prime runtime cannot take this sandbox spec: {explain(error)}") from None

    async def create(self, name: str, spec: SandboxSpec, sockets: Path) -> Sandbox:
        return await self.create_from(name, spec, sockets, None)

    async def create_from(
        self, name: str, spec: SandboxSpec, sockets: Path, disk: Disk | None, draft: Draft | None = None
    ) -> Sandbox:
        if disk:
            spec = spec.model_copy(update={"checkpoint": disk.data["checkpoint"], "image": None, "disk": None})
        request = _request(name, spec, self.options)
        if not self._facts:
            self._note(**_account(Config()))
        client = self._leases.take()
        # A request cut off halfway could leave a paid machine with an id that no one knows, so `destroy` awaits it.
        rental = self._rentals[name] = Rental(client, SandboxTasks(name), asyncio.create_task(_create(client, request)))
        try:
            machine = Machine(client, await asyncio.shield(rental.creation), rental.tasks)
        except PrimeError as error:
            if disk and error.refused and not await client.find_checkpoint(disk.data["checkpoint"]):
                raise DiskLost(disk, f"checkpoint {spec.checkpoint}") from None
            raise
        if draft:
            draft.data["machine"] = machine.id
            draft.save()
        await rental.tasks.run(self._await_ready(machine, request.network_allowlist))
        sandbox = PrimeSandbox(name, machine, request.network_allowlist, self._tunnels, self.owner.folder)
        if spec.user and spec.workdir in (None, WORKDIR):  # It is made again, for that user, if it is empty.
            await machine.execute("make the working folder", f"rmdir {WORKDIR}")
        await settle_in(sandbox, spec.user, spec.workdir or (spec.user and WORKDIR))
        return sandbox

    async def disk_format(self, cache_dir: Path) -> Any:
        return _account(Config()), self.options.region

    async def base_of(self, spec: SandboxSpec) -> Any:
        return spec.checkpoint or spec.image or self.options.image, spec.disk

    async def save(self, sandbox: Sandbox, draft: Draft) -> None:
        def note(checkpoint: str) -> None:
            draft.data["checkpoint"] = checkpoint
            draft.save()

        assert isinstance(sandbox, PrimeSandbox)
        checkpoint = await sandbox.take_checkpoint(note)
        if found := await self._rentals[sandbox.name].client.find_checkpoint(checkpoint):
            draft.size = found.stored_bytes or found.occupied_bytes

    async def discard(self, disk: Disk) -> None:
        client = self._leases.take()
        try:
            if checkpoint := disk.data.get("checkpoint"):
                await client.delete_checkpoint(checkpoint)
            elif machine := disk.data.get("machine"):  # A killed worker may have asked for one, and not heard its id.
                for checkpoint in await client.checkpoints_of(machine):
                    await client.delete_checkpoint(checkpoint)
        finally:
            await self._leases.give_back()

    async def destroy(self, name: str) -> None:
        if not (rental := self._rentals.pop(name, None)):
            return
        try:
            await rental.tasks.aclose()
            try:
                ids = [await rental.creation]
            except SandboxError as error:  # Unless it was refused, the machine may exist although no reply came.
                refused = isinstance(error, PrimeError) and error.refused
                ids = [] if refused else await rental.client.find(_name_label(name))
            for sandbox_id in ids:
                await rental.client.delete(sandbox_id)
        finally:
            await self._leases.give_back()

    async def aclose(self) -> None:
        await self._tunnels.aclose()

    @classmethod
    async def sweep(cls, owner: Owner, data: dict[str, Any]) -> int:
        account = _account(Config())
        if any(data[field] != value for field, value in account.items()):
            raise SandboxError(f"they are at {data['url']} in team {data['team']}, and Prime's settings now differ")
        labels = _labels(owner.labels)
        client = PrimeClient(SWEEP_TIMEOUT, 1)

        async def find() -> list[str]:
            return [each for each, carried in (await client.find(labels[0])).items() if set(labels) <= set(carried)]

        try:
            removed = await remove_all(find, client.delete)
        finally:
            await client.aclose()
        if data.get("tunnels"):
            await sweep_tunnels(labels, SWEEP_TIMEOUT)
        return removed

    def _note(self, **facts: Any) -> None:
        self.note(self._facts | facts)
        self._facts = self._facts | facts

    async def _await_ready(self, machine: Machine, allowed: list[str] | None) -> None:
        async with prime_call(f"start sandbox {machine.id}", self.options.start_timeout):
            await machine.client.creations.wait(machine.id, asyncio.Event())
            await machine.client.sdk.wait_for_creation(machine.id)
        if allowed is not None:
            await machine.confirm_egress(allowed)
        # A checkpoint brings the job folders of the sandbox that it was taken from.
        reply = await machine.execute("make the working folder", f"rm -rf {FOLDER} && mkdir -p {FOLDER} {WORKDIR}")
        if reply.exit_code:
            raise SandboxError(f"the image must let commands run as root: {reply.stderr[-200:]}", retryable=False)


async def _create(client: PrimeClient, request: CreateSandboxRequest) -> str:
    async with prime_call("create a sandbox", client.call_timeout):
        return (await client.sdk.create(request)).id


def _request(name: str, spec: SandboxSpec, options: PrimeOptions) -> CreateSandboxRequest:
    fields = {
        "name": name,
        "idempotency_key": name,
        "docker_image": None if spec.checkpoint else spec.image or options.image,
        "checkpoint_id": spec.checkpoint,
        "cpu_cores": spec.cpu,
        "memory_gb": (spec.memory or options.memory) / GIB,
        "disk_size_gb": spec.disk and spec.disk / GIB,
        "gpu_count": spec.gpu_count,
        "gpu_type": spec.gpu_type,
        "network_allowlist": {"none": [], "open": None}[spec.network]
        if isinstance(spec.network, str)
        else spec.network,
        "timeout_minutes": NO_LIFETIME_LIMIT,
        "idle_timeout_minutes": math.ceil((spec.idle_timeout or options.idle_timeout) / 60),
        "labels": [*_labels(spec.labels), _name_label(name)],
        "region": options.region,
    }
    return CreateSandboxRequest.model_validate({field: value for field, value in fields.items() if value is not None})


def _labels(labels: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in labels.items()]


def _name_label(name: str) -> str:
    return f"rolloutd.sandbox={name}"


def _account(config: Config) -> dict[str, str | None]:
    return {"url": config.base_url, "team": config.team_id}
