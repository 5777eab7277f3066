"""What coding agents send, in the shapes that the real ones were seen to use, and what the model is then shown."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from rolloutd.inference.proxy import streaming
from tests.endpoint import tool_call
from tests.inference.proxied import API_ERRORS, SCHEMA, ChatAgent, every_api, proxied, script
from tests.inference.sessions import assistant, user

TOOLS = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
TITLE = "You are a title generator. You output ONLY a thread title. Nothing else."


def system(text):
    return {"role": "system", "content": text}


def result(text, call_id="call_1"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


async def post(rig, body, path="/v1/chat/completions", **headers):
    async with aiohttp.ClientSession() as http, http.post(rig.url + path, json=body, headers=rig.auth | headers) as r:
        return r.status, await r.text()


async def chat(rig, *messages, tools=TOOLS, **headers):
    return (await post(rig, {"messages": messages, "tools": tools}, **headers))[0]


def paths_shown(rig):
    calls = [call for message in rig.endpoint.requests[-1]["messages"] for call in message.get("tool_calls", ())]
    return [json.loads(call["function"]["arguments"])["path"] for call in calls]


async def test_early_system_messages_are_merged_and_later_ones_stay_in_place():
    history = [system("a"), {"role": "developer", "content": "b"}, user("task"), system("c")]
    async with proxied(script(tool_call("read", path="p"), "ok", "end")) as rig:
        await chat(rig, *history)
        await chat(rig, *(history := [*history, tool_call("read", path="p"), result("text"), system("d")]))
        await chat(rig, *history, assistant("ok"), system("e"))
    assert [(message["role"], message["content"]) for message in rig.endpoint.requests[-1]["messages"]] == [
        ("system", "a\n\nb\n\nc"),
        ("user", "task"),
        ("assistant", ""),
        ("tool", "text\n\n<system-reminder>\nd\n</system-reminder>"),
        ("assistant", "ok"),
        ("user", "<system-reminder>\ne\n</system-reminder>"),
    ]
    assert rig.trace.branches == []


@pytest.mark.parametrize(
    ("prompt", "branches"), [("Rules.\n\n<total_tokens>%d tokens left</total_tokens>", 0), ("Open door %d.", 1)]
)
async def test_a_token_counter_is_no_change_of_the_system_prompt_but_an_instruction_is(prompt, branches):
    async with proxied() as rig:
        await chat(rig, system(prompt % 9), user("a"))
        await chat(rig, system(prompt % 8), user("a"), assistant("a"), user("b"))
    assert len(rig.trace.branches) == branches
    assert rig.trace.messages[0] == system("Open door 8." if branches else "Rules.")


@every_api
async def test_an_altered_echo_is_shown_as_it_was_sampled(api):
    sampled = tool_call("read", path="./a")
    async with proxied(script(sampled, "ok", "end")) as rig:
        agent = api(rig, False)
        await agent.say("go")
        echo = json.dumps(agent.history, default=lambda block: block.model_dump(exclude_none=True))
        agent.history = json.loads(echo.replace("./a", "/workspace/a"))
        agent.give({"call_1": "text"})
        await agent.ask()
        await agent.say("more")
    assert (rig.endpoint.requests[-1]["messages"][1]["tool_calls"], rig.trace.branches) == (sampled["tool_calls"], [])


async def test_a_call_that_is_changed_after_its_first_echo_is_a_rewrite():
    async with proxied(script(tool_call("read", path="long"), "ok", "end")) as rig:
        await chat(rig, user("go"))
        await chat(rig, user("go"), tool_call("read", path="long"), result("text"))
        await chat(rig, user("go"), tool_call("read", path="..."), result("text"), assistant("ok"), user("more"))
    assert (paths_shown(rig), len(rig.trace.branches)) == (["..."], 1)


async def test_an_engine_that_reuses_ids_gets_each_call_back_in_its_own_place():
    history = [user("example"), tool_call("read", path="example"), result("0"), user("go")]
    async with proxied(script(tool_call("read", path="a"), tool_call("read", path="b"), "end")) as rig:
        for step in "12":
            await chat(rig, *history)
            history += [tool_call("read", path="altered"), result(step)]
        await chat(rig, *history)
    assert (paths_shown(rig), rig.trace.branches) == (["example", "a", "b"], [])


async def test_two_samples_with_one_id_are_not_taken_for_each_other():
    async with proxied(script(tool_call("read", path="a"), tool_call("read", path="b"), "end")) as rig:
        for _ in range(2):
            await chat(rig, user("go"), **{"X-Stainless-Retry-Count": "0"})
        await chat(rig, user("go"), tool_call("read", path="a"), result("text"))
    assert paths_shown(rig) == ["a"]


@pytest.mark.parametrize("hosted_search", [False, True])
async def test_a_deferred_tool_is_shown_where_it_is_loaded_or_at_once_if_nothing_can_load_it(hosted_search):
    tools = [{"name": "find", "input_schema": SCHEMA}, {"name": "late", "input_schema": SCHEMA, "defer_loading": True}]
    tools += [{"type": "tool_search_tool_regex_20251119", "name": "search"}] * hosted_search
    loaded = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "late"}]}
    messages = [
        user("go"),
        assistant([{"type": "tool_use", "id": "c", "name": "find", "input": {}}]),
        user([loaded, {"type": "text", "text": "Tool loaded."}]),
    ]
    async with proxied() as rig:
        await post(rig, {"messages": messages, "tools": tools}, "/v1/messages")
    (sent,) = rig.endpoint.requests
    assert [tool["function"]["name"] for tool in sent["tools"]] == ["find", "late"][: 1 + hosted_search]
    assert (sent["messages"][-1]["role"], '"path"' in sent["messages"][-1]["content"]) == ("tool", not hosted_search)


async def test_codexs_tools_and_messages_between_agents_are_served():
    inner = [{"type": "custom", "name": "exec"}, {"type": "function", "name": "late", "defer_loading": True}]
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "look"}]
    items = [
        {"type": "additional_tools", "tools": [{"type": "namespace", "name": "functions", "tools": inner}]},
        {"type": "agent_message", "author": "/root", "content": parts},
    ]
    async with proxied(script(tool_call("exec", input="1"))) as rig:
        _, reply = await post(rig, {"input": items}, "/v1/responses")
    (sent,), (item,) = rig.endpoint.requests, json.loads(reply)["output"]
    assert ([tool["function"]["name"] for tool in sent["tools"]], sent["messages"]) == (["exec"], [user("Task:\nlook")])
    assert (item["type"], item["namespace"], item["name"], item["input"]) == (
        "custom_tool_call",
        "functions",
        "exec",
        "1",
    )


@pytest.mark.parametrize(
    ("messages", "tools", "headers", "trained"),
    [
        ([system(TITLE), user("task")], [], {}, False),
        ([user("digest this page")], [], {}, False),
        ([user("from a script")], TOOLS, {"User-Agent": "curl/8"}, False),
        ([user("sub-task")], TOOLS, {"X-Claude-Code-Agent-Id": "a1"}, True),
        ([user("sub-task")], TOOLS, {"X-Parent-Session-Id": "s1"}, True),
        ([user("sub-task")], TOOLS, {"X-OpenAI-Subagent": "collab_spawn"}, True),
    ],
)
async def test_a_last_call_that_is_not_the_agents_own_is_not_the_main_conversation(messages, tools, headers, trained):
    client = {"User-Agent": "claude-cli/2.1.358"}
    async with proxied(script(tool_call("read", path="a"), "aside")) as rig:
        await chat(rig, user("task"), **client)
        await chat(rig, *messages, tools=tools, **client | headers)
    assert [(turn.conversation, turn.trained) for turn in rig.trace.turns] == [(0, True), (1, trained)]


async def test_another_client_that_goes_on_with_the_conversation_is_the_agent():
    async with proxied(script(tool_call("read", path="a"), "end")) as rig:
        await chat(rig, user("task"))
        await chat(rig, user("task"), tool_call("read", path="a"), result("text"), **{"User-Agent": "other"})
    assert [turn.trained for turn in rig.trace.turns] == [True, True]


@pytest.mark.parametrize(
    ("status", "said", "fails"), [(400, "bad", False), (400, "maximum context length is 8", False), (503, "down", True)]
)
async def test_a_commands_bad_call_is_not_a_fault_of_the_rollout_but_an_outage_is(status, said, fails):
    def reply(body):
        first = body["messages"] == [user("task")]
        return tool_call("read", path="a") if first else web.json_response({"error": {"message": said}}, status=status)

    async with proxied(reply, settings={"outage_timeout": 0}) as rig:
        await chat(rig, user("task"))
        assert await chat(rig, user("from a script"), **{"User-Agent": "curl/8"}) >= 400
        assert await chat(rig, {"role": "nobody"}, **{"User-Agent": "curl/8"}) == 400
    assert (bool(rig.session.failure), rig.link.rejected, rig.trace.stop_condition) == (fails, False, "completed")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
async def test_a_silent_stream_carries_events_and_not_only_comments(path, monkeypatch):
    monkeypatch.setattr(streaming, "KEEPALIVE_SECONDS", 0.01)
    body, events = {"messages": [user("hi")], "input": "hi", "stream": True}, 0
    async with proxied(lambda body: asyncio.Event().wait()) as rig, aiohttp.ClientSession(headers=rig.auth) as http:
        async with http.post(rig.url + path, json=body) as response:
            while events < 5:
                events += (await response.content.readline()).startswith(b"data:")
        assert rig.session.failure is None and response.status == 200


@every_api
async def test_a_slow_unstreamed_reply_outlasts_the_agents_read_timeout(api, monkeypatch):
    monkeypatch.setattr(streaming, "PAD_AFTER_SECONDS", 0.01)
    monkeypatch.setattr(streaming, "KEEPALIVE_SECONDS", 0.01)

    async def slow(body):
        await asyncio.sleep(1.3)  # The silence is what is tested.
        return "late"

    async with proxied(slow) as rig:
        assert (await api(rig, False).say("hi", timeout=1)).text == "late"


async def test_a_fault_after_the_padding_has_begun_is_an_error_to_the_agent(monkeypatch):
    monkeypatch.setattr(streaming, "PAD_AFTER_SECONDS", 0)
    async with proxied(lambda body: web.Response(status=400)) as rig:
        with pytest.raises(API_ERRORS, match="Connection error"):
            await ChatAgent(rig, False).say("hi")
    assert rig.session.failure.code == "model_rejected"


@pytest.mark.parametrize("preset", [True, False])
async def test_an_image_that_the_engine_refuses_is_left_out_only_for_a_preset(preset):
    def text_only(body):
        if "image_url" in json.dumps(body):
            return web.json_response({"error": {"message": "policy is not a multimodal model"}}, status=400)
        return "ok"

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    history = [user("task"), tool_call("read", path="a.png"), result("Read."), {"role": "user", "content": [image]}]
    async with proxied(text_only, preset=preset) as rig:
        status = await chat(rig, *history)
        assert (status, rig.session.failure is None) == (200 if preset else 400, preset)
    if preset:
        assert rig.trace.messages[-2]["content"] == "Read.\n\n[This file cannot be shown: the model reads only text.]"
