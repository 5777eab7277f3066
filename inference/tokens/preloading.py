"""Tokenizers that a fork server loads for its later workers, once one worker has needed them.

Loading takes seconds and over 100 MiB. Workers leave notes in a folder, so this works on a joined machine too,
and after a reload.
"""

import hashlib
import threading
from contextlib import suppress
from pathlib import Path

import structlog

from ...protocol.codec import from_json
from ...system.files import replacing
from ...system.linux import prepare_to_share_memory, thread_count
from ..faults import ModelFailure
from .loading import load_template
from .template import ChatTemplate

MAX_PRELOADED = 4  # Requests choose them, and a fork server never frees one.


class Preloader:
    """A key is the JSON of `load_template`'s first three arguments."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._loaded: dict[bytes, ChatTemplate | None] = {}

    def get(self, key: bytes) -> ChatTemplate:
        """In a worker. Blocks if it was not preloaded."""
        if template := self._loaded.get(key):
            return template
        threads = _native_threads()
        template = load_template(*from_json(key))
        if _native_threads() > threads:  # As from pyarrow. A fork server with a thread could no longer fork.
            self._folder = None
        if self._folder:
            with suppress(OSError):  # Another worker is writing the same note, or the disk is full.
                self._folder.mkdir(exist_ok=True)
                if len(_notes(self._folder)) < MAX_PRELOADED:
                    with replacing(self._folder / f"{hashlib.sha256(key).hexdigest()}.json") as note:
                        note.write(key)
        return template

    def preload(self) -> None:
        """In the fork server. It uses only files that a worker has fetched, as a slow network would hold up forks."""
        for note in _notes(self._folder) if self._folder else ():
            if (key := note.read_bytes()) not in self._loaded:
                self._loaded[key] = None
                try:
                    self._loaded[key] = load_template(*from_json(key), offline=True)
                except (ModelFailure, ValueError) as error:
                    structlog.get_logger().warning("each new worker will load a tokenizer itself", cause=str(error))
                prepare_to_share_memory()


def _notes(folder: Path) -> list[Path]:
    return list(folder.glob("*.json"))


def _native_threads() -> int:
    return thread_count() - threading.active_count()
