"""A real model with two checkpoints, behind a stand-in for vLLM's /v1/completions: python two_checkpoints.py MODEL DIR

It saves MODEL as DIR/0, and as DIR/1 after one step of training, and prints its port. Version v is checkpoint v % 2.
After `/resume?version=V&hold_after=N` a call stands still at N tokens, and `/held` waits for that. So `/pause` is sure
to abort it in mid-turn.
"""

import copy
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

LESSON = "Once upon a time, a parrot counted the stars above the sea, and told the sailors a long story about them."


def checkpoints(name, folder):
    first = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    second = copy.deepcopy(first)
    ids = AutoTokenizer.from_pretrained(name)(LESSON, return_tensors="pt").input_ids
    second(ids, labels=ids).loss.backward()
    torch.optim.Adam(second.parameters(), lr=2e-4).step()
    second.zero_grad()
    for number, model in enumerate((first, second)):
        model.save_pretrained(Path(folder, str(number)))
    return first, second


class Engine:
    def __init__(self, models):
        self.models = models
        self.version, self.paused, self.hold_after, self.held = 0, False, None, 0
        self.changed = threading.Condition()

    @torch.no_grad()
    def complete(self, body, reports_versions):
        version, ids, logprobs, cache, reason = self.version, [], [], DynamicCache(), "length"
        generator = torch.Generator().manual_seed(len(body["prompt"]))
        while reason == "length" and len(ids) < body["max_tokens"]:
            if self.is_aborted_after(len(ids)):
                reason = "abort"
                break
            output = self.models[version % 2](torch.tensor([ids[-1:] or body["prompt"]]), cache=cache)
            scores = output.logits[0, -1].log_softmax(-1)
            ids.append(torch.multinomial(scores.exp(), 1, generator=generator).item())
            logprobs.append(scores[ids[-1]].item())
            reason = "stop" if ids[-1] in body["stop_token_ids"] else reason
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}
        if reports_versions and body.get("return_weight_versions"):
            choice["weight_versions"] = [{"version": str(version), "start": 0, "end": len(ids)}]
        return {"choices": [choice]}

    def is_aborted_after(self, tokens):
        with self.changed:
            if tokens == self.hold_after:
                self.held += 1
                self.changed.notify_all()
                self.changed.wait_for(lambda: self.paused)
                self.held -= 1
            return self.paused

    def control(self, action, query):
        with self.changed:
            if action == "held":
                self.changed.wait_for(lambda: self.held)
            elif action == "pause":
                self.paused = True
            elif action == "resume":
                self.version, self.hold_after, self.paused = query["version"], query.get("hold_after"), False
            self.changed.notify_all()


class Handler(BaseHTTPRequestHandler):
    """Under /labelled, replies carry `weight_versions`."""

    def do_GET(self):
        self.reply(200, {"data": [{"id": "smol", "owned_by": "vllm", "max_model_len": 2048}]})

    def do_POST(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not url.path.endswith("/completions"):
            engine.control(url.path[1:], {name: int(value) for name, value in parse_qsl(url.query)})
            self.reply(200, {})
        elif engine.paused:
            self.reply(503, {"error": {"message": "Generation is paused. Please retry after it resumes."}})
        else:
            self.reply(200, engine.complete(json.loads(body), url.path.startswith("/labelled")))

    def reply(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    torch.set_num_threads(1)
    engine = Engine(checkpoints(*sys.argv[1:]))
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
