"""Stand-ins for vLLM 0.35.0 and SGLang 1.0.1, which need a GPU. Routes, defaults and errors follow their source."""

import base64
import io
import json
import zlib

import numpy
from aiohttp import web

from tests.endpoint import LoopbackServer

PLAIN = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
PLAIN |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}


def logprob_of(token):
    return -(token % 16 + 1) / 8  # Exact as a 32-bit float.


def routing_of(ids, weights=0):
    """Three layers with two experts each. As in a model, a token's depend on all before it, and on the weights."""
    sums = [zlib.crc32(repr((weights, ids[: end + 1])).encode()) for end in range(len(ids))]
    return numpy.array([[each >> shift & 127 for shift in range(0, 24, 4)] for each in sums], "u1").reshape(-1, 3, 2)


def mask_of(token):
    return [token + step for step in range(token % 3 + 1)]


class StandIn(LoopbackServer):
    """`script` lists the ids to sample, a call each. A list that ends in None is aborted after its tokens.

    For each call that samples, `sampled` keeps the prompt's ids and the sampled ids, `limits` the length limit in
    force, `adapters_used` the LoRA adapter or None, and `distributions` what made it differ from the model's own.
    """

    owner = ""
    from_model_files = ()  # The settings whose defaults generation_config.json can give.

    def __init__(self, tokenizer, script, window=100_000, tamper=None, *, adapters=(), generation_config=None):
        super().__init__()
        self.tokenizer = tokenizer
        self.script = iter(script)
        self.window = window
        self.tamper = tamper  # Edits a reply before it is sent.
        self.adapters = list(adapters)
        self.generation_config = generation_config or {}
        self.behind_gateway = False  # Which lists no models.
        self.parses_tools = True
        self.weight_version = "default"
        self.sampled, self.limits, self.adapters_used, self.distributions = [], [], [], []
        self.probes = 0
        self.routing = None  # With --enable-return-routed-experts: a function from ids to [tokens, layers, top_k].
        self.routings_sent = []  # How many entries each reply had.

    async def handle(self, request, body):
        if request.path == "/v1/models" and not self.behind_gateway:
            self.probes += 1
            base = {"id": "policy", "object": "model", "owned_by": self.owner, "max_model_len": self.window}
            adapters = [base | {"id": name, "parent": "policy", "max_model_len": None} for name in self.adapters]
            return web.json_response({"object": "list", "data": [base | {"parent": None}, *adapters]})
        if request.path not in self.routes():
            return web.json_response({"detail": "Not Found"}, status=404)
        try:
            reply = self.routes()[request.path](body)
        except ValueError as error:
            fields = {"message": str(error), "type": "BadRequestError", "param": None, "code": 400}
            return web.json_response(self.error(request.path, fields), status=400)
        if self.tamper:
            self.tamper(reply)
        return web.json_response(reply)

    def routes(self):
        return {"/v1/chat/completions": self.chat, "/v1/completions": self.completions}

    def run(self, prompt, max_tokens, settings, adapter):
        limit = self.fit(prompt, max_tokens)
        defaults = {name: value for name, value in self.generation_config.items() if name in self.from_model_files}
        used = defaults | {name: settings[name] for name in PLAIN if name in settings}
        forced = {name: settings[name] for name in ("tool_choice", "response_format") if name in settings}
        bent = {name: value for name, value in (used | forced).items() if value not in (PLAIN.get(name), "auto")}
        self.limits.append(limit)
        self.adapters_used.append(adapter)
        self.distributions.append(bent)
        return self.sample(prompt, limit)

    def sample(self, prompt, max_tokens):
        whole = next(self.script)
        ids = [token for token in whole if token is not None][:max_tokens]
        self.sampled.append((prompt, ids))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids), "total_tokens": len(prompt + ids)}
        choice = {"index": 0, "finish_reason": "abort" if None in whole else "stop" if ids == whole else "length"}
        return ids, choice, {"id": "cmpl-1", "model": "policy", "choices": [choice], "usage": usage}

    def routing_from(self, start, prompt, ids):
        """The last sampled token has none, as no forward pass has read it."""
        if not 0 <= start <= len(prompt):
            raise ValueError(f"the start of routed experts must be between 0 and the prompt length ({len(prompt)})")
        routing = self.routing([*prompt, *ids][:-1])[start:]
        self.routings_sent.append(len(routing))
        return routing

    def entries(self, ids):
        names = [f"token_id:{token}" for token in ids]
        return [
            {"token": name, "logprob": logprob_of(token), "bytes": list(name.encode()), "top_logprobs": []}
            for name, token in zip(names, ids, strict=True)
        ]

    def chat(self, body):
        max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
        self.check_chat(body, max_tokens)
        prompt = self.tokenizer.apply_chat_template(
            body["messages"], tools=body.get("tools"), add_generation_prompt=True, return_dict=False
        )
        ids, choice, reply = self.run(prompt, max_tokens, body, self.adapter_named(body["model"]))
        text, calls = self.tokenizer.decode(ids, skip_special_tokens=True), []
        if body.get("tools") and self.parses_tools and "</tool_call>" in text:
            text, _, rest = text.partition("<tool_call>")
            call = json.loads(rest.partition("</tool_call>")[0])
            calls = [
                {"id": "call_1", "type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
            ]
        choice["message"] = {"role": "assistant", "content": text, "tool_calls": calls, "refusal": None}
        choice["logprobs"] = {"content": self.entries(ids)} if body.get("logprobs") else None
        if body.get("return_token_ids"):
            self.add_chat_ids(reply, prompt, ids)
        self.add_arrays(reply, body, prompt, ids)
        return reply

    def completions(self, body):
        prompt = body["prompt"]
        ids, choice, reply = self.run(prompt, self.completion_limit(body), body, self.adapter_named(body["model"]))
        choice["text"] = self.tokenizer.decode(ids, skip_special_tokens=True)
        if body.get("logprobs") is not None:
            choice["logprobs"] = {"tokens": list(map(str, ids)), "token_logprobs": list(map(logprob_of, ids))}
        if body.get("return_token_ids"):
            choice |= {"token_ids": ids, "prompt_token_ids": prompt}
        self.add_arrays(reply, body, prompt, ids)
        return reply


class VLLM(StandIn):
    owner = "vllm"
    from_model_files = tuple(PLAIN)
    masks = False  # --return-sampling-mask

    def routes(self):
        return {**super().routes(), "/inference/v1/generate": self.generate}

    def error(self, path, fields):
        return {"error": fields}

    def adapter_named(self, model):
        return model if model in self.adapters else None

    def completion_limit(self, body):
        return self.checked_limit("max_tokens", body.get("max_tokens") or 16)  # Null is read as the default.

    def check_chat(self, body, max_tokens):
        if body.get("tools") and not self.parses_tools:
            raise ValueError('"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')
        self.checked_limit("max_completion_tokens" if "max_completion_tokens" in body else "max_tokens", max_tokens)

    def checked_limit(self, name, limit):
        if (limit or 0) > self.window:
            raise ValueError(
                f"{name}={limit} cannot be greater than max_model_len={self.window}. "
                "Please request fewer output tokens."
            )
        return limit

    def fit(self, prompt, max_tokens):
        if len(prompt) > self.window:
            raise ValueError(
                f"This model's maximum context length is {self.window} tokens. However, your prompt contains at least "
                f"{self.window + 1} input tokens, which exceeds this limit even without any output tokens. "
                "Please reduce the length of the input prompt."
            )
        if len(prompt) == self.window:
            raise ValueError("max_tokens must be at least 1, got 0.")
        return min(self.window - len(prompt), max_tokens or self.window)

    def add_chat_ids(self, reply, prompt, ids):
        reply["prompt_token_ids"], reply["choices"][0]["token_ids"] = prompt, ids

    def add_arrays(self, reply, settings, prompt, ids):
        reply["choices"][0]["routed_experts"] = None
        if self.routing and ids:
            numpy.save(
                file := io.BytesIO(), self.routing_from(settings.get("routed_experts_prompt_start", 0), prompt, ids)
            )
            reply["choices"][0]["routed_experts"] = base64.b64encode(file.getvalue()).decode()

    def generate(self, body):
        prompt, settings = body["token_ids"], body["sampling_params"]
        if self.masks and settings.get("top_k", 0) <= 0:
            raise ValueError("sampling distribution replay requires top_k > 0 to bound sampling mask size")
        ids, choice, reply = self.run(prompt, settings.get("max_tokens"), settings, self.adapter_named(body["model"]))
        choice["token_ids"] = ids
        choice["logprobs"] = None if settings.get("logprobs") is None else {"content": self.entries(ids)}
        choice["sampling_mask"] = list(map(mask_of, ids)) if self.masks and ids else None
        self.add_arrays(reply, settings, prompt, ids)
        return reply


class SGLang(StandIn):
    owner = "sglang"
    from_model_files = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    reserved = 0  # Tokens kept for speculative decoding.
    kv_pool = 1 << 40  # Tokens. A pool smaller than the window bounds a request, but is not in the model's card.
    sampling_params = {
        *PLAIN,
        *("max_new_tokens", "min_new_tokens", "stop", "stop_token_ids", "stop_regex", "n", "sampling_seed"),
        *("json_schema", "regex", "ebnf", "structural_tag", "ignore_eos", "logit_bias", "custom_params"),
        *("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim", "stream_interval"),
    }

    def routes(self):
        model = {"model_path": "policy", "served_model_name": "policy", "is_generation": True}
        about = dict.fromkeys(("/health", "/model_info", "/get_model_info", "/server_info"), lambda _: model)
        return {**super().routes(), "/generate": self.generate, **about}

    def error(self, path, fields):
        return {"error": {"message": fields["message"]}} if path == "/generate" else {"object": "error", **fields}

    def adapter_named(self, model):
        """Any name without a colon is the base model's, even one that is listed as an adapter."""
        return self.loaded(model.partition(":")[2])

    def loaded(self, adapter):
        if adapter and adapter not in self.adapters:
            raise ValueError(f"Got LoRA adapter that has never been loaded: {adapter}")
        return adapter or None

    def completion_limit(self, body):
        return body.get("max_tokens", 16)

    def check_chat(self, body, max_tokens):
        if body.get("return_sampling_mask") and not body.get("return_meta_info"):
            raise ValueError("return_sampling_mask requires return_meta_info=true.")
        if (max_tokens or 0) > self.window:
            raise ValueError(
                f"max_completion_tokens is too large: {max_tokens}."
                f"This model supports at most {self.window} completion tokens."
            )
        for call in (call for message in body["messages"] for call in message.get("tool_calls") or ()):
            try:
                arguments = json.loads(call["function"]["arguments"])
            except ValueError:
                raise ValueError("Assistant tool call function.arguments must be valid JSON.") from None
            if not isinstance(arguments, dict):
                raise ValueError("Assistant tool call function.arguments must be a JSON object.")

    def fit(self, prompt, max_tokens):
        total, used = min(self.window, self.kv_pool), len(prompt) + self.reserved
        sentence = "This model's maximum context length is {} tokens on this server.".format
        if len(prompt) > (longest := total - 6 - self.reserved):
            raise ValueError(
                f"Input length ({len(prompt)} tokens) exceeds the maximum allowed length ({longest} tokens). "
                f"{sentence(longest)} Use a shorter input or enable --allow-auto-truncate."
            )
        if used + (max_tokens or 0) > total:
            raise ValueError(
                f"Requested token count exceeds the model's maximum context length. {sentence(total)} You requested a "
                f"total of {used + max_tokens} tokens: {used} tokens from the input messages and {max_tokens} tokens "
                "for the completion. Please reduce the number of tokens in the input messages or the completion to "
                "fit within the limit."
            )
        return max_tokens or total - len(prompt)

    def sample(self, prompt, max_tokens):
        ids, choice, reply = super().sample(prompt, max_tokens)
        return ids, choice, reply | {"metadata": {"weight_version": self.weight_version}}

    def add_chat_ids(self, reply, prompt, ids):
        reply["choices"][0] |= {"prompt_token_ids": prompt, "response_token_ids": ids}

    def array_fields(self, body, settings, prompt, ids):
        fields = {}
        if self.routing and body.get("return_routed_experts"):
            routing = self.routing_from(body.get("routed_experts_start_len", 0), prompt, ids)
            fields["routed_experts"] = base64.b64encode(routing.astype("<i4").tobytes()).decode() if ids else ""
        if body.get("return_sampling_mask") and "prompt" not in body:
            if settings.get("top_k", -1) < 1:
                raise ValueError("return_sampling_mask requires top_k=1 for greedy sampling or finite 1 < top_k")
            fields["output_token_sampling_mask"] = list(map(mask_of, ids))
            fields["output_token_sampling_logprobs"] = [logprob_of(token) / 2 for token in ids]  # Within the mask.
        return fields

    def add_arrays(self, reply, body, prompt, ids):
        fields = self.array_fields(body, body, prompt, ids)
        if body.get("return_meta_info"):
            reply["choices"][0]["meta_info"] = fields
        elif fields.get("routed_experts"):
            reply["sglext"] = fields

    def generate(self, body):
        prompt, settings = body["input_ids"], body.get("sampling_params") or {}
        if unknown := settings.keys() - self.sampling_params:
            raise ValueError(f"unknown field `{min(unknown)}`, expected one of `max_new_tokens`, `stop`")
        limit, adapter = settings.get("max_new_tokens", 128), self.loaded(body.get("lora_path"))
        ids, choice, reply = self.run(prompt, limit, settings, adapter)
        meta = {"id": "1", "finish_reason": {"type": choice["finish_reason"]}, **reply["metadata"]}
        meta |= {"completion_tokens": len(ids), **self.array_fields(body, settings, prompt, ids)}
        if choice["finish_reason"] != "abort":  # The abort of a queued request does not count its prompt.
            meta["prompt_tokens"] = len(prompt)
        if body.get("return_logprob"):
            meta["output_token_logprobs"] = [[logprob_of(token), token, None] for token in ids]
        return {"text": self.tokenizer.decode(ids, skip_special_tokens=True), "output_ids": ids, "meta_info": meta}
