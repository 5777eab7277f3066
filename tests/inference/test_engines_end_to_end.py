"""An engine's limits and a policy's mistakes, as a trainer sees them through a daemon."""

import pytest

from rolloutd.clients import Client, Model
from tests.daemon import Daemon
from tests.endpoint import ScriptedEndpoint
from tests.inference.engines import SGLang
from tests.inference.families import encode


@pytest.fixture(scope="module")
def client():
    with Daemon("guess", "--workers", "1:1", "--option", "guesses=1") as daemon, Client(daemon.address) as connected:
        yield connected


def test_an_adapter_plays_on_after_a_malformed_call_under_a_limit_that_does_not_fit(client, tokenizers):
    tokenizer = tokenizers["chatml"]
    call = '<tool_call>{"name": "guess", "arguments": [5]}</tool_call><|im_end|>'
    script = [encode(tokenizer, call), *[encode(tokenizer, "hello<|im_end|>")] * 2]
    with SGLang(tokenizer, script, window=4000, adapters=["step-5"]) as engine:
        (trace,) = client.run_group(0, n=1, model=Model("step-5", engine.url), sampling={"max_tokens": 3999})
    assert (trace.error, trace.reward, trace.truncated, engine.adapters_used) == (None, 0, False, ["step-5"] * 3)
    assert trace.messages[-5]["tool_calls"][0]["function"]["arguments"] == "[5]"


def test_a_task_whose_first_prompt_cannot_fit_is_an_error(client, tokenizers):
    with SGLang(tokenizers["chatml"], [], window=40) as engine:
        (trace,) = client.run_group(0, n=1, model=Model("policy", engine.url))
    assert (trace.reward, trace.error.code, trace.error.retryable) == (None, "prompt_too_long", False)
    assert "maximum allowed length (34 tokens)" in trace.error.cause
    assert trace.messages


def test_workers_use_the_proxy_that_the_daemons_environment_names(tmp_path):
    (config := tmp_path / "rolloutd.toml").write_text("[model]\nuse_proxy = true\n")
    with ScriptedEndpoint() as proxy:
        variables = {"http_proxy": proxy.url.removesuffix("/v1"), "no_proxy": ""}
        with Daemon("arithmetic", "--config", config, env=variables) as daemon, Client(daemon.address) as client:
            trace = client.run_rollout(0, model=Model("policy", "http://engine.test/v1"))
    assert (trace.error, proxy.headers[0]["host"]) == (None, "engine.test")
