"""A scripted model on the chat route and on vLLM's generate route, standing in for an engine.

It adds with the first tool that it is offered, and otherwise repeats the prompt. The model's name picks a fault.
"""

import asyncio
import base64
import io
import json
import re

import numpy
from aiohttp import web
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.endpoint import ScriptedEndpoint, tool_call
from tests.inference.engines import mask_of, routing_of

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]
MARKS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tokenizer(folder):
    """One token for each byte, and the marks that the `qwen3` renderer needs."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(MARKS)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def answer(prompt, tool, result):
    if result is not None:
        return {"content": f"It is {result.strip()}."}
    if tool and (numbers := re.search(r"(\d+) \+ (\d+)", prompt)):
        return tool_call(tool, a=int(numbers[1]), b=int(numbers[2]))
    return {"content": prompt}


class Model(ScriptedEndpoint):
    def __init__(self, tokenizer):
        super().__init__(self.chat)
        self.tokenizer = tokenizer
        self.generated = {}  # By model: prompt ids, sampled ids and logprobs of each call.
        self.held = set()

    def calls(self, model):
        return [(body, sent) for body, sent in zip(self.requests, self.headers, strict=False) if body["model"] == model]

    async def handle(self, request, body):
        if request.path == "/v1/models":
            return web.json_response({"object": "list", "data": []})
        name = body["model"]
        if name.startswith("reject"):
            message = f"{request.headers.get('authorization')} is not a valid key"
            return web.json_response({"error": {"message": message}}, status=401)
        if name.startswith("hold") and name not in self.held:  # Only its first call, so that a retry goes through.
            self.held.add(name)
            await asyncio.Event().wait()
        if request.path == "/inference/v1/generate":
            return self.generate(body)
        return await super().handle(request, body)

    def chat(self, body):
        last = body["messages"][-1]
        tool = body["tools"][0]["function"]["name"] if body.get("tools") else None
        return answer(last["content"], tool, last["content"] if last["role"] == "tool" else None)

    def generate(self, body):
        text = self.tokenizer.decode(body["token_ids"], skip_special_tokens=False)
        prompt = re.findall(r"<\|im_start\|>user\n(.*?)<\|im_end\|>", text, re.DOTALL)[-1]
        tool = re.search(r'<tools>.*?"name": ?"(\w+)"', text, re.DOTALL)
        result = re.search("<tool_response>(.*)</tool_response>", prompt, re.DOTALL)
        message = answer(prompt, tool and tool[1], result and result[1])
        for call in message.get("tool_calls", ()):
            function = call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
            message["content"] = f"<tool_call>\n{json.dumps(function)}\n</tool_call>"
        ids = self.tokenizer.encode(message["content"] + "<|im_end|>").ids
        logprobs = [-(index + 1) / 64 for index in range(len(ids))]  # All different, and exact in 32 bits.
        self.generated.setdefault(body["model"], []).append((body["token_ids"], ids, logprobs))
        content = [{"token": f"token_id:{i}", "logprob": value} for i, value in zip(ids, logprobs, strict=True)]
        choice = {"index": 0, "token_ids": ids, "finish_reason": "stop", "logprobs": {"content": content}}
        if body["model"].startswith("moe"):
            start = body["sampling_params"].get("routed_experts_prompt_start", 0)
            numpy.save(file := io.BytesIO(), routing_of(body["token_ids"] + ids[:-1])[start:])
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
            choice["sampling_mask"] = list(map(mask_of, ids))
        return web.json_response({"request_id": "1", "choices": [choice]})

    def expected_sample(self, model):
        """The one training sample that this model's calls make, if each prompt extended the call before."""
        ids, mask, logprobs = [], [], []
        for prompt, sampled, values in self.generated[model]:
            assert prompt[: len(ids)] == ids
            context = len(prompt) - len(ids)
            ids = prompt + sampled
            mask += [False] * context + [True] * len(sampled)
            logprobs += [0.0] * context + values
        return {"ids": ids, "mask": mask, "logprobs": logprobs}
