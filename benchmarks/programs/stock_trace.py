"""Times a turn's way from a verifiers 0.4 worker to a trainer's arrays. Usage: REPEATS < TOKENS.json

Prints the CPU seconds of each repeat. Making the node, and the rest of the episode, are not counted.
"""

import json
import sys
import time

import numpy as np
from verifiers.v1.graph import MessageNode
from verifiers.v1.serve import delta

ids, logprobs = json.load(sys.stdin)
message = {"role": "assistant", "content": ""}
node = MessageNode(message=message, sampled=True, token_ids=ids, mask=[True] * len(ids), logprobs=logprobs)
samples = []
for _ in range(int(sys.argv[1])):
    started = time.process_time()
    if isinstance(node.token_ids, np.ndarray):  # From 0.4.1. It starts from lists, as the other sides do.
        node.token_ids, node.logprobs = np.asarray(ids, np.int32), np.asarray(logprobs, np.float32)
    sent = delta.pack(delta.dump(node, context={"token_arrays": True}))
    received = MessageNode.model_validate(delta.unpack(sent))
    columns = (received.token_ids, "u4"), (received.mask, "?"), (received.logprobs, "f4")
    arrays = [np.fromiter(values, kind, len(values)) if type(values) is list else values for values, kind in columns]
    samples.append(time.process_time() - started)
    if not (arrays[0].tolist() == ids and arrays[1].all() and np.allclose(arrays[2], logprobs)):
        sys.exit("the tokens changed on their way")
print(json.dumps(samples))
