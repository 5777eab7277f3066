import codecs
import os
import subprocess
import sys
from contextlib import closing

import pytest

from rolloutd.evals.folder import Appender, Folder
from rolloutd.evals.resume import Ledger, set_aside
from rolloutd.protocol.errors import SetupError
from tests.evals.runs import failed, folder_of, good, lines_of, plan_of, snapshot


def resume(folder, plan):
    ledger = Ledger.read(folder, plan)
    set_aside(folder, ledger)
    return [(task, list(numbers)) for task, numbers in ledger.owed()]


def test_missing_and_errored_rollouts_are_owed_and_a_zero_is_not(tmp_path):
    kept = [good(1, 0, 0.0), good(0, 1).replace(b":", b" : ", 2)]
    folder = folder_of(tmp_path, plan_of(), [kept[0], failed(0, 0), kept[1]])
    assert resume(folder, plan_of()) == [(0, [0]), (1, [1])]
    assert lines_of(folder.results) == kept
    assert lines_of(folder.replaced) == [failed(0, 0)]


def test_an_incomplete_group_is_owed_whole(tmp_path):
    plan = plan_of(4, 2, grouped=True)
    folder = folder_of(tmp_path, plan, [good(0, 0), good(0, 1), good(1, 0), failed(1, 1), good(2, 1)])
    assert resume(folder, plan) == [(1, [0, 1]), (2, [0, 1]), (3, [0, 1])]
    assert lines_of(folder.replaced) == [good(1, 0), failed(1, 1), good(2, 1)]


@pytest.mark.parametrize(("grouped", "owed"), [(False, [(0, [2])]), (True, [(0, [0, 1, 2])])])
def test_growing_r_redoes_a_task_only_under_group_scoring(tmp_path, grouped, owed):
    folder = folder_of(tmp_path, plan_of(1, 2, grouped), [good(0, 0), good(0, 1)])
    assert resume(folder, plan_of(1, 3, grouped)) == owed


def test_a_line_torn_at_any_byte_moves_aside(tmp_path):
    last = good(0, 1, completion="é€")
    for cut in range(1, len(last) - 1, 7):
        folder = folder_of(tmp_path / str(cut), plan_of(1), [good(0, 0), last[:cut]])
        assert resume(folder, plan_of(1)) == [(0, [1])]
        assert lines_of(folder.results) == [good(0, 0)]
        assert lines_of(folder.replaced) == [last[:cut] + b"\n"]


def test_a_torn_only_line_a_damaged_line_and_a_repeat_move_aside(tmp_path):
    folder = folder_of(tmp_path, plan_of(1), [b'{"roll'])
    assert resume(folder, plan_of(1)) == [(0, [0]), (0, [1])]
    folder.results.write_bytes(good(0, 0) + b"\0\0\0\n" + good(0, 0, 0.5))
    assert resume(folder, plan_of(1)) == [(0, [1])]
    assert lines_of(folder.replaced) == [b'{"roll\n', b"\0\0\0\n", good(0, 0, 0.5)]


def test_a_file_with_nothing_to_replace_is_not_rewritten(tmp_path):
    folder = folder_of(tmp_path, plan_of(), [good(0, 0, completion="\ud800\0\u2028")])
    before = snapshot(tmp_path)
    assert len(resume(folder, plan_of())) == 3
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"  \n\n"),
        lambda data: data.rstrip(),
    ],
    ids=["bom", "crlf", "blank-lines", "no-last-newline"],
)
def test_results_that_an_editor_saved_are_kept_and_can_be_added_to(tmp_path, resave):
    folder = folder_of(tmp_path, plan_of(1, 3), [resave(good(0, 0) + good(0, 1))])
    assert resume(folder, plan_of(1, 3)) == [(0, [2])]
    with closing(Appender(folder.results)) as results:
        results.append(good(0, 2))
    assert resume(folder, plan_of(1, 3)) == []
    assert not folder.replaced.exists()


@pytest.mark.parametrize(
    ("resave", "message"),
    [
        (lambda data: data.decode().encode("utf-16"), "UTF-16"),
        (lambda data: data.decode().encode("utf-16-be"), "UTF-16"),
        (lambda data: data.decode().rstrip().encode("utf-16-le"), "UTF-16"),
        (lambda data: data.replace(b"\n", b"\r"), "line ends"),
        (lambda data: data.replace(b",", b",\n"), "pretty-printing"),
        (lambda data: data + good(5, 0), "line 3: rollout 0 of task 5 is outside this run"),
    ],
)
def test_a_file_that_is_not_this_runs_results_is_refused_untouched(tmp_path, resave, message):
    folder = folder_of(tmp_path, plan_of(), [resave(good(0, 0) + good(0, 1))])
    before = snapshot(tmp_path)
    with pytest.raises(SetupError, match=message):
        resume(folder, plan_of())
    assert snapshot(tmp_path) == before


# Kills itself before the Nth line that set_aside and its helpers run.
KILLED_REWRITES = """
import os, shutil, signal, sys
from pathlib import Path
from rolloutd.evals.folder import Folder
from rolloutd.evals.resume import Ledger, set_aside

def trace(frame, event, argument):
    global left
    if Path(frame.f_code.co_filename).name in ("resume.py", "folder.py", "files.py"):
        left -= 1
        if not left:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

original = Path(sys.argv[1])
for left in range(1, 1000):
    folder = Folder(shutil.copytree(original, original.with_name(f"killed-{left}")))
    ledger = Ledger.read(folder, folder.read_plan())
    if not os.fork():
        sys.settrace(trace)
        set_aside(folder, ledger)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


def test_kill_9_at_every_step_of_a_rewrite_loses_and_repeats_nothing(tmp_path):
    kept, dropped = [good(0, 0), good(1, 1)], [failed(0, 1), b'{"rollout":0,"id']
    original = folder_of(tmp_path / "run", plan_of(), [kept[0], dropped[0], kept[1], dropped[1]])
    original.replaced.write_bytes(failed(1, 1))
    subprocess.run([sys.executable, "-c", KILLED_REWRITES, original.path], check=True)
    states = set()
    for path in tmp_path.glob("killed-*"):
        folder = Folder(path)
        states.add((len(lines_of(folder.results)), len(lines_of(folder.replaced))))
        assert resume(folder, plan_of()) == [(0, [1]), (1, [0])]
        assert lines_of(folder.results) == kept
        assert lines_of(folder.replaced) == [failed(1, 1), dropped[0], dropped[1] + b"\n"]
        assert not list(path.glob("*.draft"))
    assert states == {(4, 1), (4, 3), (2, 3)}


def test_both_files_are_synced_before_they_land(tmp_path, monkeypatch):
    folder = folder_of(tmp_path, plan_of(), [good(0, 0), failed(0, 1)])
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.path.basename(os.readlink(f"/proc/self/fd/{fd}"))))
    resume(folder, plan_of())
    assert synced == [".replaced.jsonl.draft", tmp_path.name, ".results.jsonl.draft", tmp_path.name]


def test_fresh_folders_never_collide_or_leave_their_parent(tmp_path):
    folders = {Folder.fresh(tmp_path, "../env.py:Sums", "org/model").path for _ in range(5)}
    assert len(folders) == 5
    assert {path.parent for path in folders} == {tmp_path}
