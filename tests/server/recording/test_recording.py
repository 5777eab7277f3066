"""`serve --record`, on real daemons."""

import json
import os
import urllib.request
from collections import Counter, defaultdict
from contextlib import contextmanager

import msgspec
import psutil
import pytest

from rolloutd.clients import Client, Model, load_traces
from rolloutd.protocol.errors import SetupError
from rolloutd.protocol.recording import segment_name
from rolloutd.server.config_sources import load_config
from rolloutd.server.recording import writer
from rolloutd.server.recording.segments import Segments
from tests.daemon import Daemon, eventually, free_port, rolloutd, until
from tests.endpoint import ScriptedEndpoint
from tests.server.recording import studio
from tests.server.verifiers.dealer import dealer, recorded

KEY, HEADER = 'key-"0123456789', "header-0123456789"
VARIABLES = {"STUDIO_SECRET": "studio-0123456789", "STUDIO_LEAKS": f"{KEY} {HEADER}"}
TOY = Model("toy", tokens=True)


@contextmanager
def recording(folder, *flags):
    flags = "--workers", "1", "--max-attempts", "1", "--record", folder, *flags
    with Daemon(studio.__file__, *flags, env=VARIABLES) as daemon, Client(daemon.address) as client:
        daemon.recording, daemon.client = folder, client
        yield daemon


def settled(daemon):
    return until(lambda: (status := daemon.status()["recording"])["waiting"] == 0 and status)


def rows_in(daemon):
    settled(daemon)
    return [json.loads(line) for file in sorted(daemon.recording.glob("traces-*")) for line in file.open("rb")]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    with recording(tmp_path_factory.mktemp("whole") / "new" / "folder") as daemon:
        yield daemon


def tagged(daemon, tag):
    settled(daemon)
    return [trace for trace in load_traces(daemon.recording) if tag in trace.tags]


def test_it_keeps_what_the_client_got_with_the_tasks_fields_and_without_tokens(whole):
    got = whole.client.run_group(studio.PLAIN, 4, model=TOY, tags=["kept"], policy_version=3, spare=2)
    got.append(whole.client.run_rollout({"prompt": "What is 1 + 1?", "kind": 0}, model=TOY, tags=["kept"]))
    whole.client.score(got[:1], model=TOY, tags=["kept"])
    kept = tagged(whole, "kept")
    fields = {"prompt": "What is 2 + 3?", "kind": 0, "answer": "5", "note": ""}
    assert all(trace.token_rows for trace in got) and got[0].task is None
    assert kept == [
        msgspec.structs.replace(trace, task=trace.task or fields, token_rows=[], no_tokens=kept[0].no_tokens)
        for trace in got
    ]
    assert [trace.policy_version for trace in kept] == [3, 3, 3, 3, None]
    assert list(Counter(row["group"] for row in rows_in(whole) if "kept" in row["tags"]).values()) == [4, 1]


def test_a_request_that_kills_its_worker_is_kept_with_the_version_in_force(whole):
    with Client(whole.address) as client:
        client.resume(policy_version=9)
        client.run_group(studio.FATAL, 2, model=TOY, tags=["fatal"])
    kept = [(trace.task_idx, trace.error.code, trace.policy_version) for trace in tagged(whole, "fatal")]
    assert kept == [(studio.FATAL, "worker_died", 9)] * 2


def test_no_secret_is_stored_and_a_large_field_is_cut(whole):
    with ScriptedEndpoint() as endpoint:
        model = Model("m", endpoint.url, KEY, headers={"X-Auth-Token": HEADER})
        for kind in (studio.LEAKY, studio.FAILING, studio.LARGE):
            whole.client.run_rollout(kind, model=model, tags=["secret"])
    leaky, failing, large = tagged(whole, "secret")
    assert leaky.task["note"] == "[redacted]"
    assert leaky.info["seen"] == ["[redacted]"] * 3
    assert "postgres://<withheld>@db" in failing.error.cause
    assert large.task["note"] == "[100,002 bytes, which start with:]\n" + "n" * 1000
    assert not any(word in json.dumps(rows_in(whole)) for word in ("0123456789", "hunter2"))
    assert whole.client.tasks(studio.LEAKY, 1)[0]["note"] == "[redacted]"  # An eval's rows get the fields this way.


def test_a_folder_that_is_not_free_is_refused(whole, tmp_path):
    (tmp_path / "eval").mkdir()
    (tmp_path / "eval" / "results.jsonl").touch()
    (tmp_path / "recording.json").write_text('{"format": 2}')
    for folder, words in [
        (whole.recording, "another daemon"),
        (tmp_path / "eval", "holds an eval"),
        (tmp_path, "has format 2, and this release reads 1"),
        (tmp_path / "recording.json", "cannot record"),
    ]:
        with pytest.raises(SetupError, match=words):
            Segments(folder, 10**6)
    for setting, words in [({"record_share": "10"}, "less than or equal to 1"), ({"record_max_bytes": "5"}, "10GiB")]:
        with pytest.raises(SetupError, match=words):
            load_config(["arithmetic"], setting, variables={})
    assert "without --record DIR" in rolloutd("serve", "arithmetic", "--record-tokens").stderr


def test_a_sample_has_whole_groups_and_every_error_for_verifiers_clients_too(tmp_path):
    flags = "--record-share", "0.25", "--record-tokens", "--dialect", "verifiers-0.4"
    with recording(tmp_path, *flags) as daemon:
        got = list(daemon.client.stream([studio.PLAIN] * 80 + [studio.FAILING] * 10, n=2, model=TOY))
        groups = defaultdict(list)
        for row in rows_in(daemon):
            groups[row["group"], row["task_idx"], row["weight"]].append(row)
        kinds = Counter((task, weight, len(rows)) for (_, task, weight), rows in groups.items())
        assert kinds.keys() == {(studio.PLAIN, 4.0, 2), (studio.FAILING, 1.0, 2)}
        assert kinds[studio.FAILING, 1.0, 2] == 10 and 3 <= kinds[studio.PLAIN, 4.0, 2] <= 42
        served = {trace.id: trace.sequences() for group in got for trace in group}
        assert all(trace.sequences() == served[trace.id] != [] for trace in load_traces(tmp_path))

        async def when_all_are_here(body):
            await eventually(lambda: len(endpoint.requests) == 120)
            return "5"

        run = recorded("0.4.0", "run_eval")[0][-1]
        with ScriptedEndpoint(when_all_are_here) as endpoint, dealer(daemon.address) as stock:
            run |= {
                "client": run["client"] | {"base_url": endpoint.url},
                "sampling": {"extra_body": {"cache_salt": "7"}},
            }
            for number in [*range(60)] * 2:
                stock.send(b"run", run | {"task_data": {"prompt": f"Scene {number}", "kind": 0}})
            until(lambda: daemon.status()["completed"] == 170 + 120)
        rows = [row for row in rows_in(daemon) if row["task_idx"] is None]
        assert {(row["policy_version"], row["reward"], row["completion"]) for row in rows} == {(7, 1.0, "5")}
        assert set(Counter((row["group"], row["task"]["prompt"]) for row in rows).values()) == {2}
        assert len(rows) < 80


def test_rollouts_outlast_a_hung_disk_a_full_one_the_size_limit_and_a_kill(tmp_path):
    http = f"127.0.0.1:{free_port()}"
    with recording(tmp_path, "--record-max-bytes", "100KB", "--http", http) as daemon:

        def serve(groups, **options):
            traces = [
                trace for group in daemon.client.stream([0] * groups, n=2, model=TOY, **options) for trace in group
            ]
            assert [trace.error for trace in traces] == [None] * 2 * groups

        os.mkfifo(hung := tmp_path / segment_name(1))  # Opening it waits for a reader.
        serve(2)
        assert daemon.status()["recording"]["waiting"] == 4
        reader = os.open(hung, os.O_RDONLY | os.O_NONBLOCK)
        assert settled(daemon)["recorded"] == 4
        os.close(reader)
        hung.unlink()

        process = psutil.Process(daemon.pid)
        _, most = before = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (5000, most))  # A write of one large group now fails half-way.
        assert len(daemon.client.run_group(0, 16, model=TOY)) == 16
        assert (settled(daemon)["lost"], load_traces(tmp_path)) == (16, [])
        assert "File too large" in rolloutd("status", "--connect", daemon.address).stdout
        assert "the recording fails" in daemon.log()
        with urllib.request.urlopen(f"http://{http}/metrics") as metrics:
            assert b"rolloutd_recording_lost_total 16.0" in metrics.read()
        process.rlimit(psutil.RLIMIT_FSIZE, before)

        serve(5, tags=["oldest"])
        serve(90, tags=["newer"])
        rows = rows_in(daemon)
        assert 85_000 < sum(file.stat().st_size for file in tmp_path.glob("traces-*")) <= 100_000
        assert {tag for row in rows for tag in row["tags"]} & {"oldest", "newer"} == {"newer"}
        assert set(Counter(row["group"] for row in rows).values()) == {2}
        assert settled(daemon)["problem"] is None

        daemon.kill()
        with max(tmp_path.glob("traces-*")).open("ab") as last:
            last.write(b'{"group":"torn","rew')
        assert len(load_traces(tmp_path)) == len(rows)
        daemon.start()
        serve(1, tags=["successor"])
    assert [("successor" in trace.tags) for trace in load_traces(tmp_path)[-3:]] == [False, True, True]


def test_a_hung_disk_is_reported_bounds_the_backlog_and_does_not_hold_up_the_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SLOW_SECONDS", 0.05)
    monkeypatch.setattr(writer, "MAX_WAITING_BYTES", 1000)
    writing = writer.Writer(Segments(tmp_path, 10**6))
    os.mkfifo(hung := tmp_path / segment_name(1))
    for _ in range(15):
        writing.add(b"x" * 99 + b"\n", 1)
    assert "the disk is slow" in until(lambda: writing.status().problem)
    assert (writing.status().waiting, writing.status().lost) == (10, 5)
    writing.close()
    assert hung.read_bytes()  # Lets the thread end.
