"""Gathers the files that Ray ships to its nodes: the environment's folder and its task file."""

import fnmatch
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...protocol.errors import SetupError
from ..config import EnvConfig

CODE = "code"  # Not the top of the shipment, which Ray puts first on the path, where random.py would shadow Python's.
MAX_BYTES = 500 * 2**20  # Ray takes little more.
_NEVER = (".*", "*.key", "__pycache__", "node_modules")
_SIGNS_OF_NO_CODE = {"pyvenv.cfg", "conda-meta", "results.jsonl"}  # In folders of installed packages, and of evals.


class Shipment:
    def __init__(self, exclude: list[str], keys: str | None) -> None:
        self._exclude = [*_NEVER, *(pattern.strip("/") for pattern in exclude)]
        self._keys = Path(keys).resolve() if keys else None
        self._files: dict[Path, Path] = {}  # Their sources, by their places in the shipment.
        self._bytes = 0

    def add_env(self, env: EnvConfig) -> EnvConfig:
        """Returns the settings for a process whose working folder is the shipment's CODE."""
        update = {}
        place, _, class_name = (env.env, "", "") if env.env.endswith(".py") else env.env.rpartition(":")
        if place.endswith(".py"):
            file = _existing(place)
            folder = root = file.parent
            while (root / "__init__.py").is_file() and root != root.parent:
                folder, root = root, root.parent
            here = Path() if folder == root else Path(folder.name)
            self._add_folder(folder, CODE / here)
            self._add(file, CODE / file.relative_to(root))
            update["env"] = f"./{file.relative_to(root)}" + (f":{class_name}" if class_name else "")
        elif place:
            module = (class_name.replace("-", "_") if place == "verifiers" else place).partition(".")[0]
            if Path(f"{module}.py").is_file() or Path(module).is_dir():  # Otherwise it is installed on the nodes.
                self._add_folder(Path.cwd(), Path(CODE))
        if env.tasks and not env.tasks.startswith("hf:"):
            update["tasks"] = os.path.relpath(self._add_tasks(_existing(env.tasks), Path(env.tasks).name), CODE)
        return env.model_copy(update=update)

    def copy_to(self, folder: Path) -> None:
        (folder / CODE).mkdir(parents=True)
        (folder / CODE / "shipped-by-rolloutd").touch()  # Ray may drop an empty folder.
        for place, file in self._files.items():
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            try:
                shutil.copy(file, folder / place)
            except OSError as error:
                raise SetupError(f"cannot ship {file}: {error.strerror}. List it in `exclude` under [ray].") from None

    def _add_tasks(self, tasks: Path, name: str) -> Path:
        if shipped := [place for place, file in self._files.items() if file == tasks and place.name == name]:
            return shipped[0]
        place = Path("tasks", name)
        if tasks.is_dir():
            self._add_folder(tasks, place)
        else:
            self._add(tasks, place)
        return place

    def _add_folder(self, folder: Path, place: Path) -> None:
        for file in self._walk(folder, folder):
            self._add(file, place / file.relative_to(folder))

    def _walk(self, folder: Path, top: Path) -> Iterator[Path]:
        try:
            entries = sorted(folder.iterdir())
        except OSError:
            return  # The environment could not have read it here either.
        if folder != top and _SIGNS_OF_NO_CODE & {entry.name for entry in entries}:
            return
        for entry in entries:
            names = entry.name, str(entry.relative_to(top))
            if any(fnmatch.fnmatch(name, pattern) for name in names for pattern in self._exclude):
                continue
            if entry.is_file() and entry.resolve() != self._keys:
                yield entry
            elif entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):  # A link may lead back up.
                yield from self._walk(entry, top)

    def _add(self, file: Path, place: Path) -> None:
        if place in self._files:
            return
        self._files[place] = file
        self._bytes += file.stat().st_size
        if self._bytes > MAX_BYTES:
            raise SetupError(
                f"the files to ship pass {MAX_BYTES >> 20} MiB at {file}. Give the environment a folder of its own, "
                "list what it does not need in `exclude` under [ray], or name its tasks as hf:NAME."
            )


def _existing(path: str) -> Path:
    if not os.path.exists(path):
        raise SetupError(f"{path} does not exist")
    return Path(path).resolve()
