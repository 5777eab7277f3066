"""The interface of a runtime, which makes and removes sandboxes, and the lookup of one by name."""

import functools
import pkgutil
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import pydantic

from ..protocol.errors import SetupError
from ..protocol.wording import explain
from .owner import Owner, write_note
from .sandbox import Sandbox
from .settings import RuntimeSettings
from .spec import SandboxSpec

DEFAULT = "bubblewrap"
ENTRY_POINTS = "rolloutd.runtimes"
BUILT_IN = {
    "bubblewrap": f"{__package__}.bubblewrap:BubblewrapRuntime",
    "container": f"{__package__}.container.runtime:ContainerRuntime",
    "prime": f"{__package__}.prime:PrimeRuntime",
    "subprocess": f"{__package__}.subprocess:SubprocessRuntime",
}


class RuntimeOptions(pydantic.BaseModel):
    """The base of a runtime's `[sandbox.options.NAME]` table."""

    model_config = pydantic.ConfigDict(extra="forbid")


class Runtime(ABC):
    """One for each worker. The constructor does no I/O, and is called on the worker's event loop."""

    Options: ClassVar[type[RuntimeOptions]] = RuntimeOptions  # Subclass `Runtime.Options` to add some.

    def __init__(self, name: str, options: Any, owner: Owner) -> None:
        self.name = name  # as registered
        self.options = options  # an instance of `Options`
        self.owner = owner
        self._noted: dict[str, Any] | None = None

    @classmethod  # noqa: B027
    def check_host(cls, options: Any) -> None:
        """At start: SetupError if the runtime cannot work here. May block, but leaves no thread or loop behind."""

    @classmethod
    @abstractmethod
    def check_spec(cls, spec: SandboxSpec, options: Any) -> None:
        """SetupError if the spec cannot be enforced. Quick: it runs for each task, and before each `create`."""

    @abstractmethod
    async def create(self, name: str, spec: SandboxSpec, sockets: Path) -> Sandbox:
        """Make a sandbox, or raise SandboxError. `destroy` always follows, also after an error or a cancel.

        `spec.labels` includes the owner's. `sockets` is a folder of the host's Unix sockets to show inside, if the
        runtime is local. The manager enforces `spec.idle_timeout` while the worker lives.
        """

    @abstractmethod
    async def destroy(self, name: str) -> None:
        """End and remove all of the sandbox. Succeeds if it is half made or gone. Calls in flight get SandboxGone."""

    async def aclose(self) -> None:  # noqa: B027
        """Release what the sandboxes shared. They have all been destroyed."""

    def note(self, data: dict[str, Any]) -> None:
        """Call before making anything that can outlive the worker. `sweep` gets `data`: JSON, with no secret in it."""
        if data != self._noted:
            write_note(self.owner, self.name, data)
            self._noted = data

    @classmethod
    async def sweep(cls, owner: Owner, data: dict[str, Any]) -> int:
        """Remove and count all sandboxes with `owner.labels`, whose worker is dead. Raises if any may remain."""
        return 0


def refuse(runtime: str, spec: SandboxSpec, *fields: str, instead: str) -> None:
    """SetupError if the spec asks for any of these fields."""
    if asked := [f"{field}={getattr(spec, field)!r}" for field in fields if getattr(spec, field)]:
        raise SetupError(
            f"the {runtime} runtime cannot enforce {', '.join(asked)}. Take it out of the spec, or use {instead}."
        )


@functools.cache
def find_runtime(name: str) -> type[Runtime]:
    """A built-in name, an entry point's name, or module:Class."""
    target = BUILT_IN.get(name) or (name if ":" in name else _entry_point(name))
    try:
        runtime = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(f"the runtime {name!r} cannot be loaded from {target}: {error}") from error
    if not (isinstance(runtime, type) and issubclass(runtime, Runtime)):
        raise SetupError(f"the runtime {name!r} must be a subclass of rolloutd.runtimes.Runtime, and {target} is not")
    return runtime


def chosen_runtime(settings: RuntimeSettings) -> tuple[str, type[Runtime], RuntimeOptions]:
    name = settings.runtime or DEFAULT
    runtime = find_runtime(name)
    for other in settings.options.keys() - BUILT_IN.keys() - {name}:
        find_runtime(other)  # A misspelt table would be ignored in silence.
    try:
        return name, runtime, runtime.Options.model_validate(settings.options.get(name, {}))
    except pydantic.ValidationError as error:
        known = ", ".join(runtime.Options.model_fields) or "none"
        raise SetupError(
            f"[sandbox.options.{name}]: {explain(error, values=False)}. Its options are: {known}."
        ) from None


def _entry_point(name: str) -> str:
    from importlib.metadata import entry_points

    registered = {point.name: f"{point.module}:{point.attr}" for point in entry_points(group=ENTRY_POINTS)}
    if name not in registered:
        raise SetupError(f"there is no runtime {name!r}. Choose from: {', '.join(sorted(BUILT_IN | registered))}.")
    return registered[name]
