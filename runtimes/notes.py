"""What a runtime writes down before it creates anything, so that a sweep needs no settings."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .owner import Owner

FOLDER = "sandboxes"


@dataclass(frozen=True, slots=True)
class Note:
    owner: Owner
    runtime: str
    data: dict[str, Any]


def write_note(owner: Owner, runtime: str, data: dict[str, Any]) -> None:
    folder = owner.run_dir / FOLDER
    folder.mkdir(mode=0o700, exist_ok=True)
    name = f"{owner.worker}.{quote(runtime, safe='')}.json"
    draft = owner.run_dir / f".{name}"  # A worker killed while writing must not leave half a note.
    draft.write_text(json.dumps({"daemon": owner.daemon, "worker": owner.worker, "runtime": runtime, "data": data}))
    draft.replace(folder / name)


def find_notes(run_dir: Path, worker: str | None) -> list[Path]:
    prefix = "" if worker is None else f"{worker}."
    return sorted(path for path in (run_dir / FOLDER).glob("*.json") if path.name.startswith(prefix))


def read_note(path: Path) -> Note:
    fields = json.loads(path.read_text())
    return Note(Owner(fields["daemon"], fields["worker"], path.parent.parent), fields["runtime"], fields["data"])
