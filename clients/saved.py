"""Traces on disk: one call to save them, one to load them, and the reader of recordings."""

import codecs
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..protocol.errors import SetupError
from ..protocol.recording import MANIFEST, SEGMENT, check_manifest, decode_trace, encode_trace, group_lines
from ..protocol.trace import Trace
from ..system.files import BUFFER, replacing


def save_traces(
    traces: Iterable[Trace | Iterable[Trace]],
    path: str | os.PathLike[str],
    *,
    tokens: bool = True,
    append: bool = False,
) -> None:
    """Write traces, or groups of them such as `batch.groups`, to a JSON Lines file.

    The file is replaced whole or not at all, unless `append` is set. `tokens=False` leaves the token arrays out.
    """
    path = Path(path)
    if path.is_dir():
        raise SetupError(f"{path} is a folder. Give save_traces a file, such as {path / 'traces.jsonl'}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") if append else replacing(path) as file:
        if append and file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            file.write(b"\n")  # A kill has torn the last line.
        for item in [traces] if isinstance(traces, Trace) else traces:
            group = [item] if isinstance(item, Trace) else item
            file.write(group_lines([encode_trace(trace, tokens=tokens) for trace in group], os.urandom(8).hex()))


def load_traces(path: str | os.PathLike[str]) -> list[Trace]:
    """The traces in a file from `save_traces`, a recording or an eval's folder. Damaged lines get a warning."""
    return list(read_traces(Path(path)))


class SavedLine(NamedTuple):
    offset: int
    data: bytes


def trace_files(path: Path) -> list[Path]:
    """The files that hold the traces at `path`, oldest first."""
    if path.is_file():
        return [path]
    if (path / MANIFEST).is_file():
        check_manifest((path / MANIFEST).read_bytes(), path / MANIFEST)
        numbered = [(int(found[1]), path / name) for name in os.listdir(path) if (found := SEGMENT.fullmatch(name))]
        return [file for _, file in sorted(numbered)]
    if (path / "config.toml").is_file():
        return [path / "results.jsonl"]
    refuse_several_runs(path)
    cause = f"it has neither a {MANIFEST} nor a config.toml" if path.exists() else "there is no such folder or file"
    raise SetupError(f"{path} holds no traces: {cause}. Give the folder of `rolloutd eval` or of `serve --record`.")


def refuse_several_runs(path: Path) -> None:
    """Raises SetupError if `path` is the outer folder of an eval of several environments."""
    if inner := sorted(config.parent for config in path.glob("*/config.toml")):
        raise SetupError(f"{path} is not one run: its runs are in folders of their own. Give one, such as {inner[0]}")


def saved_lines(file: Path, offset: int = 0) -> Iterator[SavedLine]:
    """The lines from `offset` that are not blank. The last has no newline if it is torn, or still being written."""
    with suppress(FileNotFoundError), file.open("rb", buffering=BUFFER) as lines:  # The size limit may drop the file.
        lines.seek(offset)
        for data in lines:
            start, offset = offset, offset + len(data)
            if content := data.removeprefix(codecs.BOM_UTF8).lstrip():
                yield SavedLine(start + len(data) - len(content), content)
            if not data.endswith(b"\n"):  # What follows would be the rest of this line.
                return


def read_traces(path: Path) -> Iterator[Trace]:
    read, damaged, first_fault = 0, 0, ""
    for file in trace_files(path):
        for line in saved_lines(file):
            try:
                trace = decode_trace(line.data)
                if b'"reward"' not in line.data:  # Every field has a default, so any object would pass.
                    raise ValueError("it has no `reward`")
            except ValueError as error:
                damaged += line.data.endswith(b"\n")  # Otherwise it is only torn.
                first_fault = first_fault or f"{file.name}, byte {line.offset}: {error}"
            else:
                read += 1
                yield trace
    if damaged and not read:
        raise SetupError(f"{path} holds no traces ({first_fault}). It needs one on each line, as JSON in UTF-8.")
    if damaged:
        import warnings

        warnings.warn(f"skipped {damaged:,} damaged lines in {path} ({first_fault})", stacklevel=3)
