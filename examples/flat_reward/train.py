"""Twenty steps of a trainer that trains nothing: it takes batches from the toy model, and raises the version."""

import sys

from rolloutd.clients import Client, Model

MAX_TOKENS = {"calculator": 256, "long_sums": 8, "invoices": 256}

with Client(*sys.argv[1:]) as client:
    client.wait_ready()
    client.resume(policy_version=0)
    options = {"groups": 3, "n": 8, "model": Model("toy", tokens=True), "need_signal": False}
    feeds = [client.batches({env: 1}, sampling={"max_tokens": limit}, **options) for env, limit in MAX_TOKENS.items()]
    for step in range(20):
        rewards = [trace.reward for feed in feeds for group in next(feed).groups for trace in group]
        print(f"step {step}: reward {sum(rewards) / len(rewards):.2f}")
        client.resume(policy_version=step + 1)
