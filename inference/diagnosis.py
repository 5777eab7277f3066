"""Findings about an endpoint, from up to three short calls that are made as a rollout would make them."""

import asyncio
from contextlib import aclosing, closing
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from ..protocol.errors import Failure
from ..protocol.job import Job
from ..protocol.messages import Budgets, ModelSpec, RunRequest
from ..protocol.tokens import unpack_ids
from ..protocol.trace import Trace
from .call import Settings, Tools, flatten
from .completion import Completion, Sampled
from .discovery import LLAMA_CPP, NATIVE, EngineInfo, name_warning
from .engine import Inference
from .faults import ModelFailure
from .repairs import length_limit, with_length_limit
from .settings import InferenceSettings
from .tokens.loading import load_template
from .tokens.routes import UNKNOWN_ENGINE_MAX_TOKENS, tokenizer_of
from .tokens.sampling import bias_warnings
from .transport import ModelLink

_CALL_TIMEOUT = 120
_QUESTION = "What is 1234 + 5678? Use the add tool if you have it."
_MESSAGES = [{"role": "user", "content": _QUESTION}]
_NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
_TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add two numbers.", "parameters": _NUMBERS}}]
_SHORT_REPLY, _TOOL_REPLY = 8, 1024  # Tokens. A model may reason before it calls a tool.
_CALL_MARKS = ("<tool_call>", "<function", "[TOOL_CALLS]", '"name": "add"', '"name":"add"')
_ENGINE_FLAG = "If it is vLLM or SGLang behind a gateway, name it with --engine, and with engine= in the trainer"

Level = Literal["ok", "warning", "error"]


@dataclass(frozen=True, slots=True)
class EndpointFinding:
    topic: str
    level: Level
    text: str  # With the fix, unless all is well.


async def diagnose(settings: InferenceSettings, model: ModelSpec, sampling: Settings) -> list[EndpointFinding]:
    inference = Inference(settings.model_copy(update={"retries": 1, "outage_timeout": 0}))
    async with aclosing(inference):
        inference.check(model)
        diagnosis = _Diagnosis(inference, model, flatten(sampling))
        try:
            await diagnosis.run()
        except Failure as failure:
            diagnosis.add("calls", "error", str(failure))
        return diagnosis.findings


class _Diagnosis:
    def __init__(self, inference: Inference, model: ModelSpec, sampling: Settings) -> None:
        self.findings: list[EndpointFinding] = []
        self._inference, self._model, self._sampling = inference, model, sampling

    def add(self, topic: str, level: Level, text: str) -> None:
        self.findings.append(EndpointFinding(topic, level, text))

    async def run(self) -> None:
        model, tokenizer = self._model, tokenizer_of(self._model)
        endpoint, *_ = await self._inference.endpoints(model)
        with closing(ModelLink(self._inference.pool, endpoint, endpoint.headers)) as link:
            engine = await self._inference.sampler.engines.find(link, model)
        self._describe(engine)
        for warning in bias_warnings(self._sampling, engine):
            self.add("sampling", "warning", warning)
        if self.findings[-1].topic != "sampling":
            self.add("sampling", "ok", "these settings do not bias training")
        chat = await self._check_chat_ids(bool(tokenizer))
        if not tokenizer:
            self.add("tokenizer", "ok", "not checked. To train on several turns, give --tokenizer")
        elif await self._check_tokenizer(tokenizer, chat):
            await self._ask(model, _SHORT_REPLY)
            self.add("token-in", "ok", "a prompt of token ids gets ids and logprobs back")
        else:
            return
        await self._check_tools(engine, bool(tokenizer))

    def _describe(self, engine: EngineInfo) -> None:
        if engine.kind is None:
            self.add("engine", "warning", f"unknown. {_ENGINE_FLAG}")
        else:
            adapter = f", with the LoRA adapter {engine.adapter!r}" if engine.adapter else ""
            self.add("engine", "ok", ("sglang behind sglang-router" if engine.routed else engine.kind) + adapter)
        if warning := name_warning(engine):
            self.add("model", "warning", warning)
        limit = length_limit(self._sampling)
        if engine.window:
            lowered = f". The limit of {limit} will be lowered to what fits" if limit and limit >= engine.window else ""
            self.add("window", "ok", f"{engine.window} tokens{lowered}")
        elif engine.kind or limit:
            self.add("window", "ok", "not listed. A length limit that the engine refuses will be lowered")
        else:
            cut = f"token-in replies are cut at {UNKNOWN_ENGINE_MAX_TOKENS} tokens"
            self.add("window", "warning", f"not listed, so {cut}. Set max_tokens in --sampling")

    async def _check_chat_ids(self, token_in: bool) -> Completion | None:
        """A token-in model does not need the chat route, which some engines do not serve."""
        engine = None if self._model.engine in NATIVE else self._model.engine
        try:
            answer = await self._ask(
                replace(self._model, tokens=True, tokenizer=None, renderer=None, engine=engine), _SHORT_REPLY
            )
        except Failure as failure:
            if not token_in and failure.code != "model_tokens":
                raise
            self.add("chat ids", "warning", f"{failure}. Train token-in, with a tokenizer")
            return None
        if isinstance(answer.tokens, Sampled):
            self.add("chat ids", "ok", "the chat route gives token ids and logprobs")
        elif not token_in:
            self.add("chat ids", "warning", f"{answer.tokens}. Without ids, a trace can be scored but not trained on")
        return answer

    async def _check_tokenizer(self, name: str, chat: Completion | None) -> bool:
        """Compare its prompt with the engine's own. False if it has another vocabulary."""
        options = self._model.renderer, self._sampling.get("chat_template_kwargs")
        template = await asyncio.to_thread(load_template, name, *options)
        ours = unpack_ids(template.prompt(_MESSAGES, None))
        theirs = unpack_ids(chat.tokens.prompt_ids) if chat and isinstance(chat.tokens, Sampled) else None
        fix = "Give the served model's own tokenizer, and check --renderer and the engine's chat template"
        if theirs is None:
            count = chat and chat.input_tokens
            if count == len(ours):
                self.add("tokenizer", "ok", f"it and the engine both make a prompt of {count} tokens")
            else:
                said = f"it makes a prompt of {len(ours)} tokens, and the engine {count}"
                self.add("tokenizer", "warning", f"{said if count else 'the engine tells no prompt to compare'}. {fix}")
        elif theirs == ours:
            self.add("tokenizer", "ok", "it gives the same prompt ids as the engine")
        elif _QUESTION not in (text := template.decode(theirs, special=True)):
            self.add("tokenizer", "error", f"{name!r} has another vocabulary than the engine. {fix}")
            return False
        else:
            own = template.decode(ours, special=True)
            start = next((at for at, char in enumerate(own) if text[at : at + 1] != char), len(own))
            where = f"{own[start:][:60]!r} where the engine has {text[start:][:60]!r}"
            difference = "other ids for the same text" if own == text else where
            self.add("tokenizer", "warning", f"its prompt has {difference}. {fix}")
        return True

    async def _check_tools(self, engine: EngineInfo, token_in: bool) -> None:
        fix = "Name the model's family with --renderer" if token_in else _tool_parser_fix(engine)
        try:
            answer = await self._ask(self._model, _TOOL_REPLY, _TOOLS)
        except Failure as failure:
            return self.add("tool calls", "warning", f"a call with a tool failed: {failure}. {fix}")
        if answer.tool_calls:
            return self.add("tool calls", "ok", "they come back as calls")
        if any(mark in answer.text for mark in _CALL_MARKS):
            return self.add("tool calls", "warning", f"the model's call came back as plain text. {fix}")
        return self.add("tool calls", "warning", f"the model made none when asked to. If it never does: {fix}")

    async def _ask(self, model: ModelSpec, limit: int, tools: Tools = None) -> Completion:
        sampling = with_length_limit({"max_tokens": limit} | self._sampling, limit)
        if "max_completion_tokens" in sampling:
            del sampling["max_tokens"]
        session = self._inference.session(Job("check", RunRequest(model, sampling)), Trace(id="check"), Budgets())
        try:
            async with asyncio.timeout(_CALL_TIMEOUT):
                answer = await session.complete(_MESSAGES, tools=tools)
        except TimeoutError:
            raise ModelFailure(f"no answer came within {_CALL_TIMEOUT} s. Check the engine", "model_timeout") from None
        finally:
            session.close()
        if session.failure:
            raise session.failure
        return answer


def _tool_parser_fix(engine: EngineInfo) -> str:
    if engine.is_vllm:
        return "Start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser"
    if engine.is_sglang:
        return "Start SGLang with the model's --tool-call-parser"
    return "Start llama-server with --jinja" if engine.kind == LLAMA_CPP else "Turn on the server's tool-call parser"
