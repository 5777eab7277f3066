"""A seeded walk through the fuzzer's target, so that CI covers it with no atheris."""

import random

from tests.protocol.fuzz import decode_everything, seeds


def test_a_damaged_message_is_read_or_refused_and_nothing_else():
    rng, refusals = random.Random(0), set()
    for seed in seeds():
        for _ in range(500):
            data = bytearray(seed)
            for _ in range(rng.randint(1, 3)):
                at = rng.randrange(len(data))
                data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
            refusals.add(decode_everything(bytes(data)))
    assert len(refusals) > 3  # The damage was neither always fatal nor always harmless.
