"""What `rolloutd check` finds out about an endpoint."""

import itertools
import shutil

import pytest

from rolloutd.inference.diagnosis import diagnose
from rolloutd.inference.settings import InferenceSettings
from rolloutd.protocol.messages import ModelSpec
from tests.daemon import rolloutd
from tests.endpoint import ScriptedEndpoint
from tests.inference.engines import VLLM, SGLang
from tests.inference.families import CHATML, encode
from tests.inference.test_calls import error


def calling(tokenizer):
    call = '<tool_call>{"name": "add", "arguments": {"a": 1234, "b": 5678}}</tool_call><|im_end|>'
    return itertools.repeat(encode(tokenizer, call))


async def findings(endpoint, sampling=None, name="policy", **options):
    model = ModelSpec(name, endpoint.url, tokens="tokenizer" in options, **options)
    return {f.topic: f"{f.level}: {f.text}" for f in await diagnose(InferenceSettings(), model, sampling or {})}


@pytest.mark.parametrize(("kind", "engine"), [(VLLM, None), (SGLang, None), (SGLang, "sglang-native")])
async def test_a_sound_endpoint_has_no_warning(tokenizers, kind, engine):
    tokenizer = tokenizers["chatml"]
    with kind(tokenizer, calling(tokenizer), window=2000) as endpoint:
        found = await findings(endpoint, tokenizer=tokenizer.name_or_path, engine=engine)
    assert list(found) == ["engine", "window", "sampling", "chat ids", "tokenizer", "token-in", "tool calls"]
    assert [text for text in found.values() if not text.startswith("ok")] == []
    assert (found["engine"], found["window"]) == (f"ok: {engine or kind.owner}", "ok: 2000 tokens")


@pytest.mark.parametrize(
    ("kind", "sampling", "said"),
    [
        (VLLM, {"extra_body": {"top_k": 20}, "top_p": 1}, "warning: with top_k,"),
        (VLLM, {"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        (SGLang, {"temperature": 0.7, "max_completion_tokens": 9000}, "ok: "),
        (SGLang, {"temperature": 0}, "all alike"),
    ],
)
async def test_settings_that_bias_training_are_named(tokenizers, kind, sampling, said):
    with kind(tokenizers["chatml"], calling(tokenizers["chatml"])) as endpoint:
        assert said in (await findings(endpoint, sampling))["sampling"]
    assert max(endpoint.limits) == 1024


@pytest.mark.parametrize(("kind", "said"), [(VLLM, "--enable-auto-tool-choice and the"), (SGLang, "as plain text")])
async def test_an_engine_with_no_tool_parser_is_told_its_flag(tokenizers, kind, said):
    with kind(tokenizers["chatml"], calling(tokenizers["chatml"])) as endpoint:
        endpoint.parses_tools = False
        text = (await findings(endpoint))["tool calls"]
    assert text.startswith("warning") and said in text and text.endswith("--tool-call-parser")


async def test_another_vocabulary_is_an_error_and_another_template_a_warning(tokenizers, tmp_path):
    tokenizer = tokenizers["chatml"]
    folder = shutil.copytree(tokenizer.name_or_path, tmp_path / "other")
    (folder / "chat_template.jinja").write_text(CHATML + "<think>")
    with VLLM(tokenizer, calling(tokenizer)) as endpoint:
        template = await findings(endpoint, tokenizer=str(folder))
        vocabulary = await findings(endpoint, tokenizer=tokenizers["headers"].name_or_path)
    assert template["tokenizer"].startswith("warning: its prompt has '<think>' where the engine has ''")
    assert vocabulary["tokenizer"].startswith("error") and "another vocabulary" in vocabulary["tokenizer"]


async def test_a_plain_api_and_a_refusing_one():
    with ScriptedEndpoint() as endpoint:
        found = await findings(endpoint)
        endpoint.reply = lambda body: error(401)
        refused = await findings(endpoint)
    warnings = [topic for topic, text in found.items() if text.startswith("warning")]
    assert warnings == ["engine", "window", "chat ids", "tool calls"]
    assert refused["calls"].startswith("error") and "API key" in refused["calls"]


def test_check_prints_the_findings_and_fails_on_an_error(tokenizers):
    with SGLang(tokenizers["chatml"], calling(tokenizers["chatml"]), adapters=["step-5"]) as endpoint:
        good, bad = (
            rolloutd("check", "arithmetic", "-n", 0, "--model", name, "--base-url", endpoint.url)
            for name in ("step-5", "step-6")
        )
    assert (good.returncode, bad.returncode) == (0, 1)
    assert "engine     sglang, with the LoRA adapter 'step-5'" in good.stdout
    assert "no model or adapter 'step-6'" in bad.stdout
