"""From a name on the command line to an environment's class."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterable
from importlib import machinery
from importlib.metadata import entry_points
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ...protocol.errors import SetupError
from ...protocol.wording import suggest
from ..env import Env
from .fingerprints import is_library

ENTRY_POINT_GROUP = "rolloutd.envs"
_OURS = Path(__file__).resolve().parents[1]

BUILT_IN = {
    "arithmetic": "arithmetic:Arithmetic",
    "code": "code:Code",
    "guess": "guess:Guess",
    "harbor": "harbor.env:Harbor",
    "math": "math:Math",
    "shell": "shell:Shell",
}


def find_env(spec: str) -> type[Env[Any]]:
    if spec in BUILT_IN:
        spec = f"rolloutd.envs.builtin.{BUILT_IN[spec]}"
    place, _, class_name = spec.rpartition(":") if ":" in spec and not spec.endswith(".py") else (spec, "", "")
    if place.endswith(".py"):
        return _pick_class(_import_file(Path(place).expanduser()), class_name, place)
    if not class_name:
        installed = entry_points(group=ENTRY_POINT_GROUP)
        if spec not in installed.names:
            raise _unknown(spec, installed.names)
        place, class_name = installed[spec].module, installed[spec].attr or ""
    return _pick_class(_import_module(place), class_name, place)


def _unknown(spec: str, installed: Iterable[str]) -> SetupError:
    names = sorted({*BUILT_IN, *installed})
    files = [*Path().glob("*.py"), *Path(spec).glob("*.py")]
    return SetupError(
        f"there is no environment named {spec!r}.{suggest(spec, [*names, *map(str, files)])} "
        f"Give one of {', '.join(names)}, a file.py, or module:Class."
    )


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise SetupError(f"{path} is not a file.{suggest(str(path), map(str, path.parent.glob('*.py')))}")
    path = path.resolve()
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    # Last, so that a neighbour called `random.py` cannot stand in for the library's.
    for folder in map(str, (root, path.parent)):
        if folder not in sys.path:
            sys.path.append(folder)
    import_from_source()
    name = ".".join(parts)
    if len(parts) > 1 or path.stem == "__init__":
        if _resolves_to(parts[0], root / parts[0] / "__init__.py"):
            return importlib.import_module(name)
    elif name not in sys.modules and _resolves_to(name, path):
        return importlib.import_module(name)
    return _import_aside(path)


def _resolves_to(name: str, path: Path) -> bool:
    spec = importlib.util.find_spec(name) if name.isidentifier() and name != "__main__" else None
    return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path


def _import_aside(path: Path) -> ModuleType:
    """For a file whose own name is taken, like `math.py`, or is no module's name, like `my-env.py`."""
    name = f"rolloutd_env_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise SetupError(f"{name!r} is not a module's name. Give a file.py, file.py:Class or module:Class.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if not name.startswith("rolloutd.envs."):
        import_from_source()
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise SetupError(
                f"there is no module {name!r}. Install it, or start in the folder that holds it."
            ) from None
        raise


def _pick_class(module: ModuleType, class_name: str, place: str) -> type[Env[Any]]:
    found: dict[str, Any] = {
        name: value
        for name, value in vars(module).items()
        if inspect.isclass(value) and Env in getattr(value, "__mro__", ()) and value is not Env
    }
    if class_name:
        if class_name not in found:
            raise SetupError(f"{place} has no Env subclass named {class_name}.{suggest(class_name, found)}")
        return found[class_name]
    own = {cls for cls in found.values() if cls.__module__ == module.__name__} or set(found.values())
    final = sorted((cls for cls in own if not any(cls in other.__mro__[1:] for other in own)), key=lambda c: c.__name__)
    if not final:
        raise SetupError(f"{place} has no subclass of rolloutd.envs.Env. `rolloutd init NAME` writes an example.")
    if len(final) > 1:
        raise SetupError(
            f"{place} has several environments. Pick one: {', '.join(f'{place}:{c.__name__}' for c in final)}"
        )
    return final[0]


class _SourceLoader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


_find_in_folder = machinery.FileFinder.path_hook(
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (_SourceLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def _is_editable(folder: str) -> bool:
    ours = [_OURS, *(_OURS.parent / name for name in ("inference", "protocol", "runtimes", "server", "pool", "system"))]
    return not is_library(folder) and not any(Path(folder).resolve().is_relative_to(own) for own in ours)


def _path_hook(folder: str) -> Any:
    if not _is_editable(folder):
        raise ImportError("left to the usual hook")
    return _find_in_folder(folder)


def import_from_source() -> None:
    """From now on, ignore cached bytecode outside the installed libraries.

    Python trusts it while a file's size and whole-second time are unchanged, so a quick edit and reload would miss.
    """
    if _path_hook not in sys.path_hooks:
        sys.path_hooks.insert(0, _path_hook)
        for folder in [folder for folder in sys.path_importer_cache if _is_editable(folder)]:
            del sys.path_importer_cache[folder]
    importlib.invalidate_caches()
