"""CPU to read an engine's reply with 32,768 logprobs, against json.loads: python -m benchmarks.tokens

Our side goes all the way to checked, packed arrays. The other side only parses.
"""

import json
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from rolloutd.inference.tokens.replies import read_chat

TOKENS = 32_768


def vllm_reply(tokens: int = TOKENS) -> bytes:
    """A chat completion as vLLM writes it when asked for ids and logprobs: one object for each token."""
    dice = random.Random(0)
    ids = [dice.randrange(150_000) for _ in range(tokens)]
    words = [" " + "".join(dice.choices("etaoinshrdlu", k=dice.randint(1, 7))) for _ in ids]
    entries = [
        {"token": word, "logprob": -dice.expovariate(2), "bytes": list(word.encode()), "top_logprobs": []}
        for word in words
    ]
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "".join(words)},
        "logprobs": {"content": entries},
        "finish_reason": "stop",
        "token_ids": ids,
    }
    usage = {"prompt_tokens": 128, "completion_tokens": tokens, "total_tokens": tokens + 128}
    reply = {"choices": [choice], "usage": usage, "prompt_token_ids": ids[:128]}
    return json.dumps(reply, separators=(",", ":")).encode()


def read(body: bytes) -> Any:
    _, generation = read_chat(body)
    return generation.checked(generation.prompt_ids or [])


def measure(repeats: int = 21) -> dict[str, list[float]]:
    """CPU seconds for each reading, by side. The sides take turns, so that a busy machine slows both."""
    body = vllm_reply()
    if len(read(body).logprobs) != 4 * TOKENS:
        raise RuntimeError("the reply was not read whole")
    sides: dict[str, Callable[[bytes], Any]] = {"rolloutd": read, "json.loads": json.loads}
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            started = time.process_time()
            side(body)
            samples[name].append(time.process_time() - started)
    return samples


def main() -> None:
    samples = measure()
    for name, seconds in samples.items():
        low, middle, high = (1000 * value for value in statistics.quantiles(seconds))
        print(f"{name:<11}{middle:6.1f} ms (quartiles {low:.1f} to {high:.1f})")
    ratio = statistics.median(samples["json.loads"]) / statistics.median(samples["rolloutd"])
    print(f"{ratio:.1f} times less CPU; the goal is 8")


if __name__ == "__main__":
    main()
