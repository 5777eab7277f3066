from pathlib import Path

import msgpack
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from structlog.testing import capture_logs

from rolloutd.protocol.errors import BadRequest, Forbidden
from rolloutd.protocol.frames import Header, Malformed
from rolloutd.protocol.messages import Health
from rolloutd.server.verifiers import dialects
from rolloutd.server.verifiers.dialects import StockDialect
from rolloutd.server.verifiers.guards import Secrets, TaskGuard
from rolloutd.server.verifiers.loading import nest_options
from rolloutd.server.verifiers.wire import V02, V03, V04, StockRequest, across_040
from tests.server.verifiers.dealer import recorded

URL = "http://127.0.0.1:8000/v1"


def request(release, name):
    request_id, method, body = recorded(release, name)[0]
    return [request_id.encode(), method.encode(), msgpack.packb(body)]


def test_a_group_weighs_its_n():
    header, _ = StockDialect(V02).parse(request("0.2.0", "run_group"))
    assert (header.method, header.task, header.n) == ("run_group", 2, 2)


@pytest.mark.parametrize(
    ("ours", "release", "name", "frames"),
    [(V04, "0.2.0", "info", 2), (V03, "0.2.0", "run_group", 2), (V02, "0.4.0", "run", 3), (V03, "0.4.0", "run", 3)],
)
def test_another_dialects_request_is_refused_in_frames_that_its_sender_reads(monkeypatch, ours, release, name, frames):
    monkeypatch.setattr(dialects, "_throttle", dialects.Throttle(lines=1))
    dialect, sent, flag = StockDialect(ours), request(release, name), f"--dialect verifiers-{release[:3]}"
    with capture_logs() as logs:
        for _ in range(3):
            with pytest.raises(Malformed) as refusal:
                dialect.parse(sent)
    reply = dialect.refusal(refusal.value.request_id, refusal.value)
    assert (len(reply), reply[0]) == (frames, sent[0])
    assert msgpack.unpackb(reply[-1])["error"].endswith(flag)
    assert [line["event"].endswith(flag) for line in logs] == [True]


@pytest.mark.parametrize(("interval", "warned"), [(2.0, True), (0.001, False), (30.0, False)])
def test_a_client_that_never_gets_past_health_is_noticed(monkeypatch, interval, warned):
    dialect = StockDialect(V03)
    with capture_logs() as logs:
        for probe in range(10):
            monkeypatch.setattr(dialects, "monotonic", lambda probe=probe: probe * interval)
            dialect.answer(Header("id", "health"), Health(True, "boot"))
    assert ["--dialect verifiers-0.4" in line["event"] for line in logs] == [True] * warned


BODIES = st.dictionaries(
    st.sampled_from(["task_idx", "n", "request_id", "client", "task_data"]),
    st.none() | st.integers(-2, 2**63) | st.text(max_size=300) | st.dictionaries(st.integers(0, 1), st.none()),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.sampled_from([V02, V03, V04]),
    st.binary(min_size=1, max_size=40),
    st.sampled_from([b"run", b"run_rollout", b"run_group", b"cancel", b"info", b"\xff"]),
    st.binary(max_size=20) | BODIES.map(msgpack.packb),
)
def test_any_request_parses_or_is_answered_under_its_id(name, request_id, method, body):
    dialect = StockDialect(name)
    try:
        reply = dialect.cancelled(dialect.parse([request_id, method, body])[0])
    except Malformed as error:
        reply = dialect.refusal(error.request_id, error)
    assert (reply[0], msgpack.unpackb(reply[-1])["success"]) == (request_id, False)


def model_of(secrets, **client):
    return secrets.model_of(StockRequest({"base_url": URL, **client}, "m"))


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        (URL, True),
        (f"{URL}/", True),
        (f"{URL}/deeper", True),
        (f"{URL}0", False),
        ("http://127.0.0.1:8001/v1", False),
        ("https://127.0.0.1:8000/v1", False),
    ],
)
def test_a_listed_variable_goes_only_to_its_urls(monkeypatch, url, sent):
    monkeypatch.setenv("KEY", "secret")
    model = model_of(Secrets({"KEY": [URL]}), base_url=url, api_key_var="KEY", headers_from_env={"X-Key": "KEY"})
    assert (model.api_key, model.headers) == (("secret", {"X-Key": "secret"}) if sent else (None, {}))


def test_an_unlisted_variable_is_unset_with_one_warning_among_workers(monkeypatch, tmp_path):
    monkeypatch.setenv("KEY", "secret")
    with capture_logs() as logs:
        for worker in (Secrets({}, tmp_path), Secrets({}, tmp_path)):
            for _ in range(2):
                model = model_of(worker, api_key_var="KEY", headers={"a": "own"}, headers_from_env={"A": "KEY"})
                assert (model.api_key, model.headers) == (None, {"a": "own"})
    assert [("[secrets]" in line["event"], line["variable"]) for line in logs] == [(True, "KEY")]


def test_a_task_may_name_only_the_paths_that_the_daemons_own_do():
    class Data(pydantic.BaseModel):
        prompt: str = ""
        files: dict[str, Path] = {}

    class Harbor(Data):
        __module__ = "verifiers.v1.tasksets.harbor.taskset"
        task_dir: str = ""

    guard = TaskGuard([Harbor(files={"a": "data/a"}, task_dir="tasks/1")])
    guard.check(Harbor(prompt="New", files={"a": "data/a"}, task_dir="tasks/1"))
    for fields in ({"files": {"a": "other"}}, {"task_dir": "other"}):
        with pytest.raises(Forbidden, match=next(iter(fields))):
            guard.check(Harbor(**fields))


def test_there_is_no_default_endpoint():
    with pytest.raises(BadRequest, match="base_url"):
        model_of(Secrets({}), base_url=None)


def test_sampling_is_flat_and_without_nulls():
    sampling = {"temperature": 1.0, "top_p": None, "top_k": None, "extra_body": {"cache_salt": "7", "top_k": 5}}
    assert StockRequest({}, "m", sampling).flat_sampling() == {"temperature": 1.0, "top_k": 5, "cache_salt": "7"}


def test_flags_become_the_environments_nested_config():
    options = {"agent": {"max_turns": 2}, "agent.runtime.type": "docker", "taskset.n": "5", "year": "2024", "x": "[1]"}
    assert nest_options(options, as_text={"year"}) == {
        "agent": {"max_turns": 2, "runtime": {"type": "docker"}},
        "taskset": {"n": 5},
        "year": "2024",
        "x": [1],
    }


def test_a_name_stays_text_though_it_is_json():
    options = {"agent.harness.id": "null", "taskset.name": "2024", "agent.max_turns": "null"}
    assert nest_options(options) == {
        "agent": {"harness": {"id": "null"}, "max_turns": None},
        "taskset": {"name": "2024"},
    }


def test_a_task_keeps_its_network_rules_across_0_4_0():
    old = {"prompt": "hi", "network_allow": ["example.test"], "network_block": []}
    new = {"prompt": "hi", "network": {"allow": ["example.test"], "block": []}}
    assert (across_040(old), across_040(new | {"scoring": {}})) == (new, old)
