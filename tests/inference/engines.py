"""Stand-ins for vLLM and SGLang, which need a GPU. Routes, fields, defaults and errors follow their source."""

from aiohttp import web

from tests.endpoint import LoopbackServer


def logprob_of(token):
    return -(token % 16 + 1) / 8  # Exact as a 32-bit float.


class StandIn(LoopbackServer):
    """`script` lists the ids to sample, a call each. `sampled` keeps every call's prompt ids and sampled ids."""

    owner = ""

    def __init__(self, tokenizer, script, window=100_000, tamper=None):
        super().__init__()
        self.tokenizer = tokenizer
        self.script = iter(script)
        self.window = window
        self.tamper = tamper  # Edits a reply before it is sent.
        self.sampled = []
        self.probes = 0

    async def handle(self, request, body):
        if request.path == "/v1/models":
            self.probes += 1
            card = {"id": "policy", "object": "model", "owned_by": self.owner, "max_model_len": self.window}
            return web.json_response({"object": "list", "data": [card]})
        if request.path not in self.routes():
            return web.json_response({"detail": "Not Found"}, status=404)
        try:
            reply = self.routes()[request.path](body)
        except ValueError as error:
            fields = {"message": str(error), "type": "BadRequestError", "param": None, "code": 400}
            return web.json_response(self.error(fields), status=400)
        if self.tamper:
            self.tamper(reply)
        return web.json_response(reply)

    def routes(self):
        return {"/v1/chat/completions": self.chat, "/v1/completions": self.completions}

    def sample(self, prompt, max_tokens):
        whole = next(self.script)
        ids = whole[:max_tokens]
        self.sampled.append((prompt, ids))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids), "total_tokens": len(prompt + ids)}
        choice = {"index": 0, "finish_reason": "stop" if ids == whole else "length"}
        return ids, choice, {"id": "cmpl-1", "model": "policy", "choices": [choice], "usage": usage}

    def entries(self, ids):
        names = [f"token_id:{token}" for token in ids]
        return [
            {"token": name, "logprob": logprob_of(token), "bytes": list(name.encode()), "top_logprobs": []}
            for name, token in zip(names, ids, strict=True)
        ]

    def chat(self, body):
        prompt = self.tokenizer.apply_chat_template(
            body["messages"], tools=body.get("tools"), add_generation_prompt=True, return_dict=False
        )
        self.check(prompt, None)
        ids, choice, reply = self.sample(prompt, body.get("max_tokens"))
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        choice["message"] = {"role": "assistant", "content": text, "tool_calls": [], "refusal": None}
        choice["logprobs"] = {"content": self.entries(ids)} if body.get("logprobs") else None
        if body.get("return_token_ids"):
            self.add_chat_ids(reply, prompt, ids)
        return reply

    def completions(self, body):
        prompt, max_tokens = body["prompt"], body.get("max_tokens", 16)
        self.check(prompt, max_tokens)
        ids, choice, reply = self.sample(prompt, max_tokens)
        choice["text"] = self.tokenizer.decode(ids, skip_special_tokens=True)
        if body.get("logprobs") is not None:
            choice["logprobs"] = {"tokens": list(map(str, ids)), "token_logprobs": list(map(logprob_of, ids))}
        if body.get("return_token_ids"):
            choice |= {"token_ids": ids, "prompt_token_ids": prompt}
        return reply


class VLLM(StandIn):
    owner = "vllm"

    def routes(self):
        return {**super().routes(), "/inference/v1/generate": self.generate}

    def error(self, fields):
        return {"error": fields}

    def check(self, prompt, max_tokens):
        if len(prompt) + (max_tokens or 1) > self.window:
            raise ValueError(f"This model's maximum context length is {self.window} tokens.")

    def add_chat_ids(self, reply, prompt, ids):
        reply["prompt_token_ids"], reply["choices"][0]["token_ids"] = prompt, ids

    def generate(self, body):
        prompt, settings = body["token_ids"], body["sampling_params"]
        self.check(prompt, settings.get("max_tokens"))
        ids, choice, reply = self.sample(prompt, settings.get("max_tokens"))
        choice["token_ids"] = ids
        choice["logprobs"] = None if settings.get("logprobs") is None else {"content": self.entries(ids)}
        return reply


class SGLang(StandIn):
    owner = "sglang"
    reserved = 8  # For speculative decoding.

    def error(self, fields):
        return {"object": "error", **fields}

    def check(self, prompt, max_tokens):
        used = len(prompt) + self.reserved
        if used >= self.window:
            raise ValueError(f"The input ({used} tokens) is longer than the model's context length ({self.window}).")
        if used + (max_tokens or 0) > self.window:
            raise ValueError(f"Requested token count exceeds the model's maximum context length of {self.window}.")

    def add_chat_ids(self, reply, prompt, ids):
        reply["choices"][0] |= {"prompt_token_ids": prompt, "response_token_ids": ids}
