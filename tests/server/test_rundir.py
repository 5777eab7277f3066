import json
import os
import tempfile
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from rolloutd.runtimes.owner import Owner, find_notes, write_note
from rolloutd.server import rundir
from tests.daemon import eventually
from tests.runtimes.recording import NAME, recorded


@pytest.fixture
async def run_dir():
    with tempfile.TemporaryDirectory(dir="/tmp") as state:
        made = rundir.RunDir(state)
        yield made
        await made.close()


async def test_a_dead_workers_folder_goes_at_any_depth_and_what_it_links_to_stays(run_dir, tmp_path):
    (tmp_path / "kept").touch(0o400)
    folder = os.open(run_dir.path, os.O_RDONLY)
    for name in ["w1"] + ["deeper"] * 1500:
        os.mkdir(name, dir_fd=folder)
        parent, folder = folder, os.open(name, os.O_RDONLY, dir_fd=folder)
        os.close(parent)
    os.symlink(tmp_path, "link", dir_fd=folder)
    os.chmod(folder, 0)
    os.close(folder)
    run_dir.sweep_worker("w1")
    await eventually(lambda: not (run_dir.path / "w1").exists())
    assert (tmp_path / "kept").stat().st_mode & 0o777 == 0o400


async def test_workers_that_die_together_share_a_sweeper(run_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    workers = [f"w{number}" for number in range(1, 7)]
    for worker in workers:
        owner = Owner(run_dir.id, worker, run_dir.path)
        write_note(owner, NAME, {"folder": str(tmp_path)})
        (tmp_path / f"{worker}.sandbox").write_text(json.dumps(owner.labels))
    with capture_logs() as lines:
        for worker in workers[:5]:
            run_dir.sweep_worker(worker)
        await eventually(lambda: len(lines) == 2)
    assert [(line["worker"], line["count"]) for line in lines] == [("w1", 1), ("w2 w3 w4 w5", 4)]
    assert [path.stem for path in recorded(tmp_path)] == ["w6"]
    assert len(find_notes(run_dir.path, None)) == 1
