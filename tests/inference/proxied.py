"""A rollout behind a real proxy, and the real SDKs in front of it."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

import anthropic
import openai
import pytest

from rolloutd.inference.proxy.link import Link
from rolloutd.inference.proxy.server import Proxy
from tests.endpoint import ScriptedEndpoint, echo
from tests.inference.sessions import rollout

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


@asynccontextmanager
async def proxied(
    reply=echo, *, model=None, max_body=1 << 30, hidden_calls=False, media_urls=False, preset=False, **options
):
    """The trace is finished on leaving. `model` stands in for the scripted endpoint."""
    proxy = Proxy(max_body)
    with ScriptedEndpoint(reply) as endpoint:
        async with rollout(model or endpoint, **options) as (session, trace):
            link = Link(session, hidden_calls=hidden_calls, media_urls=media_urls, preset=preset)
            port = await proxy.port()
            url = f"http://127.0.0.1:{port}"
            # Strict validation makes the SDKs check each reply against their own types.
            common = {"api_key": link.agent_secret, "max_retries": 0, "_strict_response_validation": True}
            try:
                async with (
                    proxy.admit(link),
                    openai.AsyncOpenAI(base_url=f"{url}/v1", http_client=_http(openai), **common) as openai_client,
                    anthropic.AsyncAnthropic(base_url=url, http_client=_http(anthropic), **common) as anthropic_client,
                ):
                    yield SimpleNamespace(
                        proxy=proxy,
                        link=link,
                        session=session,
                        trace=trace,
                        endpoint=endpoint,
                        port=port,
                        url=url,
                        auth={"Authorization": f"Bearer {link.agent_secret}"},
                        openai=openai_client,
                        anthropic=anthropic_client,
                    )
            finally:
                await proxy.aclose()


def _http(sdk):
    return sdk.DefaultAsyncHttpxClient(verify=False, trust_env=False)  # Loading certificates is most of a test's time.


def script(*replies):
    """Gives the replies in turn."""
    remaining = iter(replies)
    return lambda body: next(remaining)


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # (id, name, arguments)
    cut_short: bool = False
    usage: tuple = (0, 0)


class Agent:
    """A conversation, kept the way each SDK's users keep one: by appending the SDK's own reply objects."""

    def __init__(self, rig, streamed, *, retries=0):
        self.openai = rig.openai.with_options(max_retries=retries)
        self.anthropic = rig.anthropic.with_options(max_retries=retries)
        self.streamed = streamed
        self.history = []

    async def say(self, text, **options):
        self.history.append({"role": "user", "content": text})
        return await self.ask(**options)


class ChatAgent(Agent):
    async def ask(self, **options):
        tool = {"type": "function", "function": {"name": "read", "parameters": SCHEMA, "strict": True}}
        options |= {"model": "gpt", "messages": self.history, "tools": [tool]}
        if self.streamed:
            from openai.lib.streaming.chat import ChatCompletionStreamState

            state = ChatCompletionStreamState()
            usage = {"include_usage": True}
            async for chunk in await self.openai.chat.completions.create(**options, stream=True, stream_options=usage):
                state.handle_chunk(chunk)
            completion = state.current_completion_snapshot
        else:
            completion = await self.openai.chat.completions.create(**options)
        (choice,) = completion.choices
        message = choice.message
        self.history.append(message.model_dump())
        return Reply(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [(call.id, call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()],
            choice.finish_reason == "length",
            (completion.usage.prompt_tokens, completion.usage.completion_tokens),
        )

    def give(self, results):
        self.history += [{"role": "tool", "tool_call_id": call, "content": text} for call, text in results.items()]


class ResponsesAgent(Agent):
    async def ask(self, **options):
        tool = {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False}
        options |= {"model": "gpt", "input": self.history, "tools": [tool]}
        if self.streamed:
            async with self.openai.responses.stream(**options) as stream:
                events = [event async for event in stream]
            response = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            assert "".join(deltas) == response.output_text
        else:
            response = await self.openai.responses.create(**options)
        self.history += [item.model_dump(warnings=False) for item in response.output]
        calls = [item for item in response.output if item.type == "function_call"]
        return Reply(
            response.output_text,
            "".join(item.content[0].text for item in response.output if item.type == "reasoning"),
            [(call.call_id, call.name, json.loads(call.arguments)) for call in calls],
            response.status == "incomplete",
            (response.usage.input_tokens, response.usage.output_tokens),
        )

    def give(self, results):
        self.history += [{"type": "function_call_output", "call_id": k, "output": v} for k, v in results.items()]


class AnthropicAgent(Agent):
    async def ask(self, **options):
        tools = [{"name": "read", "input_schema": SCHEMA}]
        options |= {"model": "claude", "max_tokens": 99, "messages": self.history, "tools": tools}
        if self.streamed:
            async with self.anthropic.messages.stream(**options) as stream:
                message = await stream.get_final_message()
        else:
            message = await self.anthropic.messages.create(**options)
        self.history.append({"role": "assistant", "content": message.content})
        calls = [(block.id, block.name, block.input) for block in message.content if block.type == "tool_use"]
        assert message.stop_reason in ("max_tokens", "tool_use" if calls else "end_turn")
        return Reply(
            "".join(block.text for block in message.content if block.type == "text"),
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            calls,
            message.stop_reason == "max_tokens",
            (message.usage.input_tokens, message.usage.output_tokens),
        )

    def give(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": call, "content": text} for call, text in results.items()]
        self.history.append({"role": "user", "content": blocks})


AGENTS = {"chat": ChatAgent, "responses": ResponsesAgent, "anthropic": AnthropicAgent}
API_ERRORS = (openai.APIError, anthropic.APIError)

every_api = pytest.mark.parametrize("api", AGENTS.values(), ids=AGENTS)
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
