"""A task's files on the host: finding tasks, reading their text, and choosing what goes into a sandbox."""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ....protocol.errors import SetupError, missing_extra
from ....protocol.text import decode_text
from ....runtimes.folders import walk
from ...load.fingerprints import digest

CONFIG = "task.toml"
IGNORE_FILE = ".harborignore"

_CANARY = re.compile(r"\s*(#.*canary.*|<!--.*canary.*-->)\s*", re.IGNORECASE)
_SCRIPTS = ("test.sh", "solve.sh", "setup.sh")
_PARTS = (CONFIG, IGNORE_FILE, "instruction.md", "environment", "tests", "solution", "steps")


class BadTask(Exception):
    """A task's files are wrong, whatever the runtime."""


def find_tasks(top: Path) -> list[Path]:
    """The folders at or below `top` that hold a task.toml, in order of their paths."""
    top = top.parent if top.name == CONFIG else top
    if not top.is_dir():
        raise SetupError(f"{top} is not a folder. Give --tasks a Harbor task's folder, or a folder of them.")
    if not (found := list(_find(top, set()))):
        raise SetupError(f"there is no {CONFIG} in or below {top}. Give --tasks a folder of Harbor tasks.")
    return found


def _find(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in seen:
        return
    seen.add(real)
    if (folder / CONFIG).exists() or ((folder / "instruction.md").exists() and (folder / "environment").is_dir()):
        yield folder
        return
    for child in sorted(folder.iterdir()):
        if child.is_dir() and not child.name.startswith((".", "__MACOSX")):
            yield from _find(child, seen)


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())[0]
    except ValueError as error:
        raise BadTask(f"{path.name}: {error}") from None


def read_instruction(path: Path) -> str:
    """Without the opening comments that mark benchmark data."""
    lines = read_text(path).split("\n")
    while lines and (_CANARY.fullmatch(lines[0]) or not lines[0].strip()):
        del lines[0]
    if not lines:
        raise BadTask(f"{path.name} is empty")
    return "\n".join(lines)


def digest_of(task: Path) -> str:
    """Of the names and contents of a task's files. Raises BadTask for a link by which it would read the host's."""

    def parts() -> Iterator[bytes]:
        for path in walk(task, lambda folder: folder.relative_to(task).parts[0] in _PARTS):
            name = path.relative_to(task)
            if name.parts[0] not in _PARTS or "__pycache__" in name.parts:
                continue
            yield os.fsencode(name)
            # A build copies a link as it is, so one deep in its context may name a path of the image.
            if path.is_symlink() and name.parts[0] == "environment" and len(name.parts) > 2:
                yield os.fsencode(os.readlink(path))
            elif path.is_symlink() and not _leads_inside(path, task):
                raise BadTask(f"the link {name} does not lead to a file or another folder in the task. Copy its target")
            elif path.is_file():
                with path.open("rb") as file:
                    yield hashlib.file_digest(file, "sha256").digest()

    return digest(parts())


def _leads_inside(link: Path, task: Path) -> bool:
    target = Path(os.path.realpath(link))
    return target.exists() and target.is_relative_to(task) and not link.is_relative_to(target)


def select(task: Path, folders: Sequence[Path], *, use_ignore_files: bool = True) -> dict[str, Path]:
    """What these folders hold, by relative name, with later folders laid over earlier ones."""
    chosen: dict[str, Path] = {}

    def add(folder: Path, prefix: str) -> None:
        for path in sorted(folder.iterdir()):
            if (path.is_file() or path.is_dir()) and not (use_ignore_files and _is_ignored(task, path)):
                chosen[prefix + path.name] = path
                if path.is_dir():
                    add(path, f"{prefix}{path.name}/")

    for folder in filter(Path.is_dir, folders):
        add(folder, "")
    return chosen


def _is_ignored(task: Path, path: Path) -> bool:
    """As in git, the nearest ignore file with a matching rule decides."""
    if path.name == IGNORE_FILE:
        return True
    for folder in path.parents[: len(path.relative_to(task).parts)]:
        if (rules := folder / IGNORE_FILE).is_file():
            try:
                from pathspec import GitIgnoreSpec
            except ImportError:
                raise missing_extra(IGNORE_FILE, "harbor") from None
            name = f"{path.relative_to(folder)}{'/' * path.is_dir()}"
            if (ignored := GitIgnoreSpec.from_lines(read_text(rules).split("\n")).check_file(name).include) is not None:
                return ignored
    return False


def stage(files: dict[str, Path], target: Path) -> None:
    """Copy a selection to `target`, so that any user can read it and run its script."""
    for name, source in files.items():
        copy = target / name
        if source.is_dir():
            copy.mkdir()
        elif name in _SCRIPTS:  # An editor's byte order mark or CRLF would break the first line.
            copy.write_bytes(source.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n"))
        else:
            shutil.copyfile(source, copy)
        copy.chmod(0o755 if name in _SCRIPTS or source.stat().st_mode & 0o100 else 0o644)
