"""Read a JSON list of token ids, and print each later token's logprob under a model: python forward_pass.py MODEL"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM

if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    ids = torch.tensor(json.load(sys.stdin))
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
    print(json.dumps(logprobs.gather(1, ids[1:, None])[:, 0].tolist()))
