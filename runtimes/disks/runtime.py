"""What a runtime adds to take part in the cache of prepared disks."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import SandboxStartError
from ..runtime import Runtime
from ..sandbox import Sandbox
from ..spec import SandboxSpec
from .cache import Disk, DiskCache, Draft
from .images import ImageSource


class DiskLost(SandboxStartError):
    """Someone has removed what a disk has outside its folder, such as its image. It is then prepared again."""

    def __init__(self, disk: Disk, what: str) -> None:
        super().__init__(f"the prepared disk's {what} has been removed")
        self.disk = disk


class PreparingRuntime(Runtime):
    """A runtime that can save a sandbox's disk, and start others from it. It also honours a spec's `user`."""

    unpacks_images = False  # Whether a spec's plain `image` must go through `build` too.

    @classmethod
    def adapt(cls, spec: SandboxSpec) -> SandboxSpec:
        """The spec as this runtime carries it out."""
        return spec

    async def disk_format(self, cache_dir: Path) -> Any:
        """JSON that differs between set-ups which cannot use each other's disks. Each has a cache of its own."""
        return None

    async def base_of(self, spec: SandboxSpec) -> Any:
        """JSON that identifies the disk with which this spec starts, when no image is built for it."""
        return None

    async def build(self, source: ImageSource, variables: Mapping[str, str], draft: Draft, cache: DiskCache) -> None:
        """Build an image, or raise PreparationFailed."""
        raise NotImplementedError

    @abstractmethod
    async def create_from(
        self, name: str, spec: SandboxSpec, sockets: Path, disk: Disk | None, draft: Draft | None = None
    ) -> Sandbox:
        """As `create`, from a private copy of `disk`, or DiskLost. With `draft`, the sandbox will be saved there."""

    @abstractmethod
    async def save(self, sandbox: Sandbox, draft: Draft) -> None:
        """Keep the sandbox's disk. Its processes have ended, `destroy` follows, and the draft has its base's data."""

    async def discard(self, disk: Disk) -> None:
        """Remove what the disk has outside its folder. Succeeds if that is half made or gone."""
