"""Finding a runtime by name."""

import functools
import pkgutil

import pydantic

from ..protocol.errors import SetupError
from .runtime import Runtime, RuntimeOptions
from .settings import RuntimeSettings

DEFAULT = "bubblewrap"
ENTRY_POINTS = "rolloutd.runtimes"
BUILT_IN = {
    "bubblewrap": f"{__package__}.bubblewrap:BubblewrapRuntime",
    "container": f"{__package__}.container.runtime:ContainerRuntime",
    "prime": f"{__package__}.prime:PrimeRuntime",
    "subprocess": f"{__package__}.subprocess:SubprocessRuntime",
}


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
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        known = ", ".join(runtime.Options.model_fields) or "none"
        raise SetupError(f"[sandbox.options.{name}]: {faults}. Its options are: {known}.") from None


def _entry_point(name: str) -> str:
    from importlib.metadata import entry_points

    registered = {point.name: f"{point.module}:{point.attr}" for point in entry_points(group=ENTRY_POINTS)}
    if name not in registered:
        raise SetupError(f"there is no runtime {name!r}. Choose from: {', '.join(sorted(BUILT_IN | registered))}.")
    return registered[name]
