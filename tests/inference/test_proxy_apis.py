"""The three APIs, through the real SDKs."""

import aiohttp
import anthropic
import openai
import pytest
from aiohttp import web

from tests.endpoint import tool_call
from tests.inference.proxied import (
    API_ERRORS,
    SCHEMA,
    AnthropicAgent,
    ChatAgent,
    Reply,
    both_ways,
    every_api,
    proxied,
    script,
)
from tests.inference.sessions import assistant, user

PIXEL = "data:image/png;base64,AAAA"
IMAGE = {"type": "image_url", "image_url": {"url": PIXEL}}


def two_calls(**fields):
    calls = tool_call("read", "a", path="é.txt")["tool_calls"] + tool_call("read", "b", path="b")["tool_calls"]
    return {"content": "Let me look.", "tool_calls": calls, **fields}


@every_api
@both_ways
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_a_tool_loop_with_reasoning_is_one_conversation(api, streamed, field):
    first = two_calls(**{field: "Both files."})
    async with proxied(script(first, "All done here")) as rig:
        agent = api(rig, streamed)
        calls = [("a", "read", {"path": "é.txt"}), ("b", "read", {"path": "b"})]
        assert await agent.say("Read them") == Reply("Let me look.", "Both files.", calls, usage=(2, 5))
        agent.give({"a": "one", "b": "two"})
        assert await agent.ask() == Reply("All done here", usage=(7, 3))
    results = [{"role": "tool", "tool_call_id": "a", "content": "one"}]
    results += [{"role": "tool", "tool_call_id": "b", "content": "two"}]
    assert rig.trace.messages == [
        user("Read them"),
        {"role": "assistant", **first},
        *results,
        assistant("All done here"),
    ]
    assert (len(rig.trace.turns), rig.trace.branches) == (2, [])
    assert rig.trace.tools[0]["function"]["parameters"] == SCHEMA
    echoed = rig.endpoint.requests[1]["messages"][1]
    assert echoed.keys() == {"role", "content", "tool_calls", field}
    assert echoed[field] == "Both files."
    assert bool(rig.endpoint.requests[0].get("stream")) == streamed


@every_api
async def test_interleaved_fragments_of_parallel_calls_come_out_whole(api):
    async def reply(body):
        for index, call_id in enumerate("ab"):
            yield {"tool_calls": [{"index": index, "id": call_id, "function": {"name": "read", "arguments": '{"path'}}]}
        for index in (1, 0):
            yield {"tool_calls": [{"index": index, "function": {"arguments": f'": "{index}"}}'}}]}
        yield {"finish_reason": "stop"}

    async with proxied(reply) as rig:
        assert (await api(rig, True).say("go")).calls == [("a", "read", {"path": "0"}), ("b", "read", {"path": "1"})]


@every_api
async def test_reasoning_between_texts_stays_one_conversation(api):
    async def mixed():
        for delta in ({"content": "a"}, {"reasoning_content": "hm"}, {"content": "b", "finish_reason": "stop"}):
            yield delta

    async with proxied(script(mixed(), "ok")) as rig:
        agent = api(rig, True)
        reply = await agent.say("go")
        await agent.say("more")
    assert (reply.text, reply.reasoning, rig.trace.branches) == ("ab", "hm", [])


@every_api
@both_ways
async def test_a_reply_cut_by_length_says_so(api, streamed):
    async with proxied(script({"content": "half a", "finish_reason": "length"})) as rig:
        assert await api(rig, streamed).say("go") == Reply("half a", cut_short=True, usage=(1, 2))
    assert rig.trace.truncated


@every_api
@both_ways
async def test_odd_text_passes(api, streamed):
    text = "nul \0 lone \ud83d line\n\ndata: [DONE]\n\n \u2028 é"
    async with proxied(script(text)) as rig:
        assert (await api(rig, streamed).say("go")).text == text
    assert rig.trace.completion == text


@every_api
async def test_the_trainers_model_and_sampling_win(api):
    async with proxied(sampling={"temperature": 1.0, "max_completion_tokens": 7}) as rig:
        asked = {"temperature": 0, "top_p": 0.5, "max_tokens": 3, "max_output_tokens": 3, "lora_path": "other"}
        await api(rig, False).say("hi", extra_body=asked)
    sent = {name: value for name, value in rig.endpoint.requests[0].items() if name not in ("messages", "tools")}
    assert sent == {"model": "policy", "temperature": 1.0, "top_p": 0.5, "max_completion_tokens": 7}


@every_api
@both_ways
@pytest.mark.parametrize(("status", "seen"), [(503, 502), (401, 400)])
async def test_an_engines_error_comes_in_the_apis_own_shape(api, streamed, status, seen):
    def refuse(body):
        return web.json_response({"error": {"message": "internal detail"}}, status=status)

    async with proxied(refuse, settings={"retries": 0}) as rig:
        with pytest.raises(API_ERRORS) as raised:
            await api(rig, streamed).say("hi")
    error = raised.value.body["error"] if api is AnthropicAgent else raised.value.body
    assert raised.value.status_code == seen
    assert error["type"] in (("api_error", "server_error") if seen == 502 else ("invalid_request_error",))
    assert "internal detail" in str(rig.session.failure)
    assert "internal detail" not in error["message"]
    assert rig.endpoint.url not in error["message"]


async def test_the_chat_stream_helper_accumulates_a_reply():
    async with (
        proxied(script(two_calls())) as rig,
        rig.openai.chat.completions.stream(model="gpt", messages=[user("go")]) as stream,
    ):
        (choice,) = (await stream.get_final_completion()).choices
    assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
    assert [call.id for call in choice.message.tool_calls] == ["a", "b"]


@both_ways
async def test_broken_arguments_reach_an_anthropic_agent_as_none(streamed):
    broken = {"tool_calls": [{"id": "a", "type": "function", "function": {"name": "read", "arguments": "{'pa"}}]}
    async with proxied(script(broken)) as rig:
        assert (await AnthropicAgent(rig, streamed).say("go")).calls == [("a", "read", {})]
    assert rig.trace.messages[-1]["tool_calls"] == broken["tool_calls"]


async def test_an_anthropic_request_in_chat_form():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "body"}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True}
    result["content"] = [{"type": "text", "text": "blurred"}, image]
    async with proxied(script("ok")) as rig:
        await rig.anthropic.messages.create(
            model="claude",
            max_tokens=50,
            system=[
                {"type": "text", "text": "x-anthropic-billing-header: cch=1fdf3;"},
                {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
            ],
            messages=[
                user([document]),
                assistant([{"type": "tool_use", "id": "a", "name": "read", "input": {}}]),
                user([result, {"type": "text", "text": "Try again"}]),
            ],
            tools=[{"name": "read", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}],
            tool_choice={"type": "any", "disable_parallel_tool_use": True},
            stop_sequences=["END"],
            output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
        )
    assert rig.endpoint.requests[0] == {
        "model": "policy",
        "messages": [
            {"role": "system", "content": "Be brief."},
            user("Notes\nbody"),
            tool_call("read", "a") | {"content": ""},
            {"role": "tool", "tool_call_id": "a", "content": "Error: blurred"},
            user([IMAGE, {"type": "text", "text": "Try again"}]),
        ],
        "tools": [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 50,
        "stop": ["END"],
        "response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": SCHEMA}},
    }


async def test_a_responses_request_in_chat_form():
    image = {"type": "input_image", "image_url": PIXEL}
    async with proxied(script("ok")) as rig:
        await rig.openai.responses.create(
            model="gpt",
            instructions="Be brief.",
            input=[
                {"role": "developer", "content": "Rules"},
                user([{"type": "input_text", "text": "See"}, image]),
                *({"type": "function_call", "call_id": call, "name": "read", "arguments": "{}"} for call in "ab"),
                {"type": "function_call_output", "call_id": "a", "output": [image]},
                {"type": "function_call_output", "call_id": "b", "output": "text"},
            ],
            tools=[{"type": "web_search"}],
            tool_choice="auto",
            max_output_tokens=50,
            reasoning={"effort": "low"},
            text={"format": {"type": "json_schema", "name": "out", "schema": SCHEMA}},
        )
    calls = tool_call("read", "a")["tool_calls"] + tool_call("read", "b")["tool_calls"]
    assert rig.endpoint.requests[0] == {
        "model": "policy",
        "messages": [
            {"role": "system", "content": "Be brief.\n\nRules"},
            user([{"type": "text", "text": "See"}, IMAGE]),
            {"role": "assistant", "content": "", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "a", "content": ""},
            {"role": "tool", "tool_call_id": "b", "content": "text"},
            user([IMAGE]),
        ],
        "max_tokens": 50,
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": {"name": "out", "schema": SCHEMA}},
    }


@both_ways
async def test_free_text_and_namespaced_tools(streamed):
    calls = tool_call("patch", "a", input="*** Begin")["tool_calls"] + tool_call("fs__read", "b")["tool_calls"]
    read = {"type": "function", "name": "read"}
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "fs", "description": "", "tools": [read]},
    ]
    async with proxied(script({"tool_calls": calls}, "done")) as rig:
        response = await rig.openai.responses.create(model="gpt", input="go", tools=tools, stream=streamed)
        if streamed:
            response = [event async for event in response][-1].response
        patch, read = response.output
        assert (patch.type, patch.input, read.namespace, read.name) == ("custom_tool_call", "*** Begin", "fs", "read")
        results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": "ok"} for item in (patch, read)]
        await rig.openai.responses.create(model="gpt", input=[user("go"), patch, read, *results], tools=tools)
    assert (len(rig.trace.messages), rig.trace.branches) == (5, [])


async def test_responses_continue_by_id_and_by_reference():
    async with proxied(script("one", "two", "three", "four", "five")) as rig, proxied() as other:
        create = rig.openai.responses.create
        first = await create(model="gpt", instructions="Once.", input="a")
        second = await create(model="gpt", input="b", previous_response_id=first.id)
        await create(model="gpt", input="c", previous_response_id=second.id)
        assert [message["content"] for message in rig.endpoint.requests[-1]["messages"]] == [
            "a",
            "one",
            "b",
            "two",
            "c",
        ]
        await create(model="gpt", input=[user("a"), {"type": "item_reference", "id": first.output[0].id}, user("d")])
        assert rig.endpoint.requests[-1]["messages"] == [user("a"), assistant("one"), user("d")]
        unstored = await create(model="gpt", input="e", store=False)
        for client, response in ((rig.openai, unstored), (other.openai, first)):
            with pytest.raises(openai.BadRequestError, match="no stored response"):
                await client.responses.create(model="gpt", input="f", previous_response_id=response.id)


async def test_side_calls_are_answered_without_the_model():
    words = [user("word " * 800)]
    async with proxied() as rig:
        assert [model.id async for model in rig.openai.models.list()] == ["policy"]
        assert [model.id async for model in rig.anthropic.models.list()] == ["policy"]
        assert (await rig.openai.models.retrieve("gpt")).id == "gpt"
        counted = await rig.anthropic.messages.count_tokens(model="claude", messages=words)
        assert 1000 <= counted.input_tokens < 1020
        assert (
            await rig.openai.responses.input_tokens.count(model="gpt", input=words)
        ).input_tokens == counted.input_tokens
        with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
            await rig.openai.embeddings.create(model="gpt", input="a")
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            await rig.anthropic.messages.batches.list()
    assert (rig.endpoint.requests, rig.trace.turns) == ([], [])


async def test_media_urls_need_the_environments_leave():
    picture = [{"type": "image_url", "image_url": {"url": "http://127.0.0.1/picture.png"}}]
    async with proxied(script("seen")) as rig:
        with pytest.raises(openai.BadRequestError, match="media_urls=True"):
            await ChatAgent(rig, False).say(picture)
    async with proxied(script("seen"), media_urls=True) as rig:
        await ChatAgent(rig, False).say(picture)
    assert rig.endpoint.requests[0]["messages"] == [user(picture)]


@pytest.mark.parametrize(
    ("path", "body", "complaint"),
    [
        ("chat/completions", {"messages": "hi"}, "`messages` must be a list"),
        ("chat/completions", {"messages": []}, "no messages"),
        ("chat/completions", {"messages": [user("a")], "n": 2}, "`n` must be 1"),
        ("chat/completions", [], "not a JSON object"),
        ("responses", {"input": [{"type": "computer_call"}]}, "'computer_call' has no form"),
        ("responses", {"input": "a", "background": True}, "`background` is not supported"),
        ("messages", {"messages": [user("a")], "tools": [{"type": "bash_20250124"}]}, "input_schema"),
        ("messages", {"messages": [{"role": "user"}]}, "`content` is missing"),
    ],
)
async def test_a_bad_request_is_told_why(path, body, complaint):
    async with proxied() as rig, aiohttp.ClientSession(headers=rig.auth) as http:
        response = await http.post(f"{rig.url}/v1/{path}", json=body)
        assert response.status == 400
        assert complaint in (await response.json())["error"]["message"]
    assert rig.endpoint.requests == []


def damaged(value):
    """Each way of putting something else in one place of `value`."""
    yield from (None, 7, "text", [], {}, [7])
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from (value | {key: other} for other in damaged(inner))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from ([*value[:index], other, *value[index + 1 :]] for other in damaged(inner))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "chat/completions",
            {
                "messages": [user([IMAGE]), tool_call("read"), {"role": "tool", "tool_call_id": "a", "content": "b"}],
                "tools": [{"type": "function", "function": {"name": "read"}}],
                "stream_options": {"include_usage": True},
            },
        ),
        (
            "responses",
            {
                "input": [
                    user([{"type": "input_image", "image_url": PIXEL}]),
                    {"type": "reasoning", "summary": [{"text": "a"}]},
                    {"type": "function_call_output", "call_id": "a", "output": "b"},
                ],
                "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]}],
                "tool_choice": {"type": "function", "name": "c"},
                "text": {"format": {"type": "json_object"}},
            },
        ),
        (
            "messages",
            {
                "system": [{"type": "text", "text": "a"}],
                "messages": [
                    assistant([{"type": "tool_use", "id": "a", "name": "b", "input": {}}]),
                    user([{"type": "document", "source": {"type": "content", "content": "a"}}]),
                ],
                "tool_choice": {"type": "tool", "name": "b"},
            },
        ),
    ],
)
async def test_a_field_of_the_wrong_type_never_breaks_the_proxy(path, body):
    async with proxied(lambda body: "ok") as rig, aiohttp.ClientSession(headers=rig.auth) as http:
        statuses = {(await http.post(f"{rig.url}/v1/{path}", json=each)).status for each in damaged(body)}
    assert (statuses, rig.link.fault) == ({200, 400}, None)
