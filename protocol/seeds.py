"""Derives a sampling seed for each rollout of a task. With one seed, they would all be alike."""

from typing import Any

_SEED_NAMES = ("seed", "sampling_seed")  # The second is SGLang's.
_RANDOM = -1  # Asks vLLM and llama.cpp for a random seed.
# Odd, so that all members differ. Large, so that the groups of seeds 7 and 8 share none.
_STRIDE = 0x9E3779B1


def member_sampling(sampling: dict[str, Any], member: int) -> dict[str, Any]:
    """The settings for one member of a group. Member 0 keeps the seed as given."""
    if not (member and sampling):
        return sampling
    for name in _SEED_NAMES:
        if type(seed := sampling.get(name)) is int and seed != _RANDOM:
            sampling = {**sampling, name: (seed + member * _STRIDE) % 2**31}
    if isinstance(nested := sampling.get("extra_body"), dict):
        sampling = {**sampling, "extra_body": member_sampling(nested, member)}
    return sampling
