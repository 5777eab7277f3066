"""Token-exact traces through the proxy, against stand-ins for the engines."""

import pytest

from tests.inference.engines import VLLM, SGLang
from tests.inference.families import encode
from tests.inference.proxied import both_ways, every_api, proxied
from tests.inference.test_tokens import CLOSE, assert_exact, token_in

CALLS = {
    "chatml": '<think>hm</think><tool_call>\n{"name":"read",  "arguments":{"path":  "a"}}\n</tool_call>',
    "headers": '{"name":"read",  "parameters":{"path":  "a"}}',
}


@every_api
@both_ways
@pytest.mark.parametrize(("family", "renderer"), [("chatml", "qwen3"), ("headers", "llama-3")])
async def test_a_tool_loop_is_one_row_of_the_sampled_ids(tokenizers, api, streamed, family, renderer):
    tokenizer = tokenizers[family]
    odd = encode(tokenizer, "he", "l", "lo", CLOSE[family])
    call = encode(tokenizer, CALLS[family], CLOSE[family])
    with VLLM(tokenizer, [call, call, odd]) as engine:
        async with proxied(model=token_in(engine, renderer=renderer)) as rig:
            agent = api(rig, streamed)
            reply = await agent.say("read a")
            for _ in range(2):
                ((call_id, name, arguments),) = reply.calls
                assert (name, arguments) == ("read", {"path": "a"})
                agent.give({call_id: "text"})
                reply = await agent.ask()
    assert_exact(rig.trace, engine.sampled)
    assert (reply.text, len(rig.trace.sequences()), rig.trace.token_breaks) == ("hello", 1, 0)


@every_api
async def test_a_rewrite_starts_a_row_and_a_retry_does_not(tokenizers, api):
    tokenizer = tokenizers["chatml"]
    odd = encode(tokenizer, "he", "l", "lo", CLOSE["chatml"])
    with SGLang(tokenizer, [odd] * 3) as engine:
        async with proxied(model=token_in(engine)) as rig:
            await api(rig, True).say("first")
            agent = api(rig, True)
            await agent.say("first", extra_headers={"x-stainless-retry-count": "1"})
            await agent.say("second")
            await api(rig, False).say("a summary of both")
    assert_exact(rig.trace, engine.sampled)
    assert (len(rig.trace.turns), len(rig.trace.sequences()), rig.trace.token_breaks) == (3, 2, 1)
