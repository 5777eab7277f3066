"""A third party's runtime whose sandboxes, like containers, outlive their worker: each is a file in a folder."""

import asyncio
import json
import time
from pathlib import Path

from rolloutd.runtimes import Runtime
from rolloutd.runtimes.subprocess import SubprocessRuntime


class RecordingRuntime(SubprocessRuntime):
    class Options(Runtime.Options):
        folder: Path
        delay: float = 0

    async def create(self, name, spec, sockets):
        self.note({"folder": str(self.options.folder)})
        draft = self.options.folder / f"{name}.draft"
        draft.write_text(json.dumps(spec.labels))
        draft.rename(draft.with_suffix(".sandbox"))
        await self._take_time("create")
        return await super().create(name, spec, sockets)

    async def destroy(self, name):
        await self._take_time("delete")
        await super().destroy(name)
        (self.options.folder / f"{name}.sandbox").unlink(missing_ok=True)

    async def _take_time(self, kind):
        start = time.monotonic()
        await asyncio.sleep(self.options.delay * (3 if kind == "delete" else 1))
        with (self.options.folder / kind).open("a") as log:
            log.write(json.dumps([self.owner.worker, start, time.monotonic()]) + "\n")

    @classmethod
    async def sweep(cls, owner, data):
        folder = Path(data["folder"])
        if (folder / "down").exists():
            raise ConnectionError("the service is down")
        ours = [path for path, labels in recorded(folder).items() if owner.labels.items() <= labels.items()]
        for path in ours:
            path.unlink()
        return len(ours)


def recorded(folder):
    """The labels of each sandbox that exists."""
    found = {}
    for path in folder.glob("*.sandbox"):
        try:
            found[path] = json.loads(path.read_text())
        except FileNotFoundError:
            continue
    return found


NAME = f"{__name__}:RecordingRuntime"
