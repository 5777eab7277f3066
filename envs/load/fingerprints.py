"""Digests of an environment's code, tasks and options. Paths, processes and machines do not change them."""

import ast
import hashlib
import importlib
import importlib.machinery as machinery
import importlib.util
import json
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Set
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ..env import Env


def digest(parts: Iterable[bytes]) -> str:
    whole = hashlib.sha256()
    for part in parts:
        whole.update(b"%d:%b" % (len(part), part))
    return whole.hexdigest()[:16]


def of_code(class_name: str, sources: Iterable[bytes]) -> str:
    # Git may check the same commit out with either line ending.
    return digest([class_name.encode(), *sorted(source.replace(b"\r\n", b"\n") for source in sources)])


def of_models(models: Iterable[BaseModel]) -> str:
    return digest(_canonical(model.model_dump()) for model in models)


def _canonical(value: Any) -> bytes:
    try:
        return _encode(value).encode()
    except TypeError:  # Keys that JSON cannot take or sort.
        return _encode(to_jsonable_python(value, fallback=_simplify, bytes_mode="base64")).encode()


def _simplify(value: Any) -> Any:
    if isinstance(value, Set):  # A set's order differs from process to process.
        return sorted(_canonical(item).decode() for item in value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return to_jsonable_python(value, fallback=_name_of, bytes_mode="base64")


def _name_of(value: Any) -> str:
    """Not the repr, which may hold an address."""
    return getattr(value, "__qualname__", type(value).__qualname__)


_encode = json.JSONEncoder(sort_keys=True, default=_simplify).encode


@cache
def _library_folders() -> tuple[Path, ...]:
    paths = sysconfig.get_paths()
    folders = [paths["stdlib"], paths["purelib"], paths["platlib"], site.getusersitepackages(), *site.getsitepackages()]
    return tuple(Path(folder).resolve() for folder in folders)


def is_library(path: str | Path) -> bool:
    path = Path(path).resolve()
    return "site-packages" in path.parts or any(path.is_relative_to(folder) for folder in _library_folders())


def source_files(env_class: type, *others: type) -> dict[str, bytes]:
    """The source, by name, of the modules of these classes and their bases, and of the local modules they import.

    Imports are read from the text, so those inside functions count, and the answer does not depend on what else this
    process has imported. Local means in the same package, or not among the installed libraries.
    """
    classes = [base for cls in (env_class, *others) for base in cls.__mro__]
    ours = Env.__module__.partition(".")[0]
    built_in = "rolloutd.envs.builtin."
    packages = {base.__module__.partition(".")[0] for base in classes if Env in base.__mro__} - {ours}

    def is_local(name: str, path: str) -> bool:
        top = name.partition(".")[0]
        return name.startswith(built_in) if top == ours else top in packages or not is_library(path)

    waiting = [(base.__module__, getattr(sys.modules.get(base.__module__), "__file__", None)) for base in classes]
    found: dict[str, bytes] = {}
    paths: set[str] = set()
    while waiting:
        name, path = waiting.pop()
        if path and path not in paths and path.endswith(".py") and is_local(name, path) and Path(path).is_file():
            paths.add(path)
            found[name] = Path(path).read_bytes()
            package = name if Path(path).name == "__init__.py" else name.rpartition(".")[0]
            for imported in _imports(found[name], package):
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
