"""Which files are an environment's own code."""

import ast
import importlib
import importlib.machinery as machinery
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from ..env import Env

_OURS = Path(__file__).resolve().parents[1]


@cache
def _library_folders() -> tuple[Path, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["purelib"], paths["platlib"], site.getusersitepackages(), *site.getsitepackages()]
    return tuple(Path(folder).resolve() for folder in folders)


def _is_library(path: str | Path) -> bool:
    path = Path(path).resolve()
    return "site-packages" in path.parts or any(path.is_relative_to(folder) for folder in _library_folders())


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
    return not _is_library(folder) and not any(Path(folder).resolve().is_relative_to(own) for own in ours)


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


def source_files(env_class: type, *others: type) -> dict[str, bytes]:
    """The modules that define these classes and their bases, and the local modules that those import, at any depth.

    Imports are read from the text, so those inside functions count, and the answer does not depend on what else this
    process has imported. Local means in the same package, or not among the installed libraries.
    """
    classes = [base for cls in (env_class, *others) for base in cls.__mro__]
    ours = Env.__module__.partition(".")[0]
    built_in = "rolloutd.envs.builtin."
    packages = {base.__module__.partition(".")[0] for base in classes if Env in base.__mro__} - {ours}

    def is_local(name: str, path: str) -> bool:
        top = name.partition(".")[0]
        return name.startswith(built_in) if top == ours else top in packages or not _is_library(path)

    waiting = [(base.__module__, getattr(sys.modules.get(base.__module__), "__file__", None)) for base in classes]
    found: dict[str, bytes] = {}
    while waiting:
        name, path = waiting.pop()
        if path and path not in found and path.endswith(".py") and is_local(name, path) and Path(path).is_file():
            found[path] = Path(path).read_bytes()
            package = name if Path(path).name == "__init__.py" else name.rpartition(".")[0]
            for imported in _imports(found[path], package):
                if imported.partition(".")[0] not in sys.stdlib_module_names:
                    waiting += _locate(imported)
    return found


def _imports(source: bytes, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # A module that is never really imported may be broken.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            try:
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:
                continue
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _locate(name: str) -> Iterator[tuple[str, str | None]]:
    """The file of each module along a dotted name, found without importing any."""
    parts = name.split(".")
    folders: list[str] = []
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        try:
            if depth == 1 or name in sys.modules:
                spec = importlib.util.find_spec(name)
            else:
                spec = machinery.PathFinder.find_spec(parts[depth - 1], folders)
            if spec is None:
                return
            yield name, spec.origin
            folders = list(getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations) or ())
        except (ImportError, ValueError):
            return
        if not folders:
            return
