"""What a trainer, a model and an operator see of tools that fail, leak a secret, draw or stop."""

import base64
import json
import urllib.request

import pytest

from rolloutd.clients import Client, Model
from rolloutd.protocol.codec import pack
from tests.daemon import Daemon, free_port, rolloutd, until
from tests.endpoint import ScriptedEndpoint, tool_call
from tests.envs.tools import desk

MARK = "7f3a9c1e5b"
KEY = f'sk/{MARK}"+é'
ENCODED = base64.b64encode(desk.PNG).decode()
KINDS = ["function", "server", "agent"]


def call_by_name(body):
    """The model's name lists the tools that it calls, one a turn."""
    names = body["model"].split()[sum(message["role"] == "tool" for message in body["messages"]) :]
    return tool_call(names[0]) if names else "done"


@pytest.fixture(scope="module")
def served():
    http = f"127.0.0.1:{free_port()}"
    flags = "--workers", "1", "--runtime", "subprocess", "--http", http
    with (
        Daemon(desk.__file__, *flags, env={"DESK_KEY": KEY}) as daemon,
        ScriptedEndpoint(call_by_name) as daemon.endpoint,
        Client(daemon.address) as daemon.client,
    ):
        daemon.metrics_url = f"http://{http}/metrics"
        yield daemon


def run(served, kind, calls):
    served.endpoint.requests.clear()
    trace = served.client.run_rollout({"prompt": kind}, model=Model(calls, served.endpoint.url))
    assert MARK.encode() not in pack([trace, served.endpoint.requests, served.log()])
    return trace


def test_exceptions_are_counted_and_logged_once(served):
    trace = run(served, "function", "buggy " * 11 + "refuse absent leak")
    assert (trace.reward, trace.metrics) == (1, {"tool_errors": 12})
    lines = [json.loads(line) for line in served.log().splitlines() if line.startswith("{")]
    (logged,) = [line for line in lines if line["event"] == "a tool raised" and line["tool"] == "buggy"]
    assert logged["level"] == "warning" and "in buggy\n" in logged["exception"]
    assert served.log().count("nearly every call of the tool buggy raises") == 1
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    until(lambda: b'rolloutd_tool_errors_total{env="desk"} 12.0' in opener.open(served.metrics_url).read())


@pytest.mark.parametrize("kind", KINDS)
def test_a_secret_reaches_no_model_trace_or_log(served, kind):
    trace = run(served, kind, "buggy leak")
    raised, leaked = [message["content"] for message in trace.messages if message["role"] == "tool"]
    assert "ConnectionError: no answer from /search?key=[redacted] with [redacted]" in raised
    assert "[redacted]" in leaked and trace.info["settings"] == {"keys": [b"[redacted]"]}
    assert (trace.reward, trace.metrics) == (1, {"tool_errors": 1})


@pytest.mark.parametrize("kind", [*KINDS, "sdk"])
def test_failure_takes_the_reward_away(served, kind):
    trace = run(served, kind, "down")
    error = trace.error
    assert (trace.reward, trace.metrics, error.phase, error.code, error.retryable) == (
        None,
        {},
        "tool",
        "failure",
        True,
    )
    assert error.cause == "the search service refused [redacted]" and "in down\n" in error.traceback


def test_an_sdk_servers_exception_is_counted_and_logged(served):
    assert run(served, "sdk", "buggy").metrics == {"tool_errors": 1}


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_reaches_the_model(served, kind):
    trace = run(served, kind, "draw")
    *_, before, last = served.endpoint.requests[-1]["messages"]
    assert (trace.reward, trace.metrics) == (1, {})
    if kind == "agent":
        image = {"type": "image", "data": ENCODED, "mimeType": "image/png"}
        assert json.loads(last["content"])["result"]["content"] == [{"type": "text", "text": "a dot\n[image]"}, image]
    else:
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}}
        assert (before["content"], last) == ("a dot\n[image]", {"role": "user", "content": [image]})


@pytest.mark.parametrize("kind", KINDS)
def test_stop_ends_the_chat_and_is_no_truncation(served, kind):
    trace = run(served, kind, "submit leak")
    assert (trace.reward, trace.truncated, trace.stop_condition, trace.info["submitted"]) == (
        1,
        False,
        "completed",
        True,
    )
    assert len(served.endpoint.requests) == len(trace.turns) == 1


def seeds_of(endpoint):
    return {body["seed"] for body in endpoint.requests}


def test_members_get_distinct_seeds_that_repeat(served):
    def seeds(sampling):
        served.endpoint.requests.clear()
        served.client.run_group(0, n=8, model=Model("leak", served.endpoint.url), sampling=sampling)
        return seeds_of(served.endpoint)

    seven = seeds({"seed": 7})
    assert len(seven) == 8 and 7 in seven and all(0 <= seed < 2**31 for seed in seven)
    assert seeds({"extra_body": {"seed": 7}}) == seven and not seven & seeds({"seed": 8})
    assert seeds({"seed": -1}) == {-1}


def test_an_eval_counts_tool_errors_and_varies_its_seed(served, tmp_path):
    served.endpoint.requests.clear()
    model = "--model", "buggy", "--base-url", served.endpoint.url, "--sampling", '{"seed": 7}'
    done = rolloutd("eval", "--connect", served.address, *model, "-r", 3, "-o", tmp_path / "run")
    assert "3, in 3 of 3 scored rollouts" in done.stdout and "nearly every rollout" in done.stdout, done.stderr
    assert len(seeds_of(served.endpoint)) == 3


@pytest.mark.rig
def test_a_missing_secret_fails_the_start():
    with Daemon(desk.__file__, wait=False) as daemon:
        assert daemon.process.wait(90) == 2 and "Desk needs the secret DESK_KEY" in daemon.log()
