"""Copying folders: an archive that a model may have made, and a host's folder that is not there."""

import asyncio
import contextlib
import io
import os
import tarfile
import threading

import pytest

from rolloutd.envs import Env, reward
from rolloutd.envs.testing import run_rollout
from rolloutd.runtimes.folders import in_thread, unpack, walk

FOLDER, FILE, LINK, HARD = tarfile.DIRTYPE, tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def archive(*members):
    """Each member is a name, a kind, and a file's text or a link's target."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, kind, detail in [(".", FOLDER, ""), *members]:
            member = tarfile.TarInfo(name)
            member.type = kind
            member.size, member.linkname = (len(detail), "") if kind == FILE else (0, detail)
            tar.addfile(member, io.BytesIO(detail.encode()))
    buffer.seek(0)
    return buffer


@pytest.mark.parametrize(
    "members",
    [
        [("./a", LINK, "/outside"), ("./b", HARD, "./a")],
        [("./d", FOLDER, ""), ("./d/a", LINK, "../outside"), ("./b", HARD, "./d/a")],
        [("./a", LINK, "/outside"), ("./b", LINK, "./" * 3000 + "a")],
        [("./a", LINK, "/outside"), ("./b", FOLDER, ""), ("./b", LINK, "a")],
        [("./a", LINK, "."), ("./a/b", LINK, "../outside")],
    ],
)
def test_no_link_leads_out(tmp_path, members):
    unpack(archive(*members), target := tmp_path / "out", 100)
    assert [path for path in walk(target) if not path.resolve().is_relative_to(target)] == []


def test_links_that_stay_inside_arrive_also_for_a_second_time(tmp_path):
    members = [("./a", FILE, "text"), ("./d", FOLDER, ""), ("./d/hard", HARD, "./a"), ("./d/soft", LINK, "../a")]
    assert [unpack(archive(*members), tmp_path, 100) for _ in range(2)] == [None, None]
    assert ((tmp_path / "d/hard").read_text(), os.readlink(tmp_path / "d/soft")) == ("text", "../a")


def test_a_hard_link_counts_against_the_limit(tmp_path):
    members = [("./a", FILE, "x" * 40), ("./b", HARD, "./a"), ("./c", HARD, "./a")]
    assert "over the limit" in unpack(archive(*members), tmp_path, 100)


async def test_a_cancel_waits_for_the_thread():
    task = asyncio.create_task(in_thread((release := threading.Event()).wait))
    await asyncio.sleep(0)
    task.cancel()
    ended, _ = await asyncio.wait([task], timeout=0.05)
    release.set()
    await asyncio.wait([task])
    assert not ended and task.cancelled()


def test_an_upload_of_a_missing_folder_names_it_and_fails_the_rollout(tmp_path):
    class Uploads(Env):
        async def rollout(self, task, r):
            async with r.sandbox() as box:
                with contextlib.suppress(Exception):
                    await box.upload(tmp_path / "hidden", "tests")

        @reward
        def one(self):
            return 1

    trace = run_rollout(Uploads, {"prompt": "Go."}, replies=[], runtime="subprocess", allow_errors=True)
    assert trace.reward is None and not trace.error.retryable
    assert f"the host's {tmp_path}/hidden: No such file" in trace.error.cause
