"""Asynchronous GRPO in plain PyTorch. First: rolloutd serve --config examples/async_grpo/rolloutd.toml"""

import argparse
import copy
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from rolloutd.clients import Client, Model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--connect", default="tcp://127.0.0.1:5000", help="the daemon's address")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--checkpoint", type=Path, default=Path("runs/async_grpo.pt"), help="resumed if it exists")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
policy = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)
optimizer = torch.optim.Adam(policy.parameters(), lr=2e-5, fused=True)
step, state = 0, None
if args.checkpoint.exists():
    saved = torch.load(args.checkpoint, map_location=device)
    policy.load_state_dict(saved["policy"])
    optimizer.load_state_dict(saved["optimizer"])
    step, state = saved["step"], saved["batches"]
sampler = copy.deepcopy(policy)  # Stands where an engine would. It samples on another thread while `policy` trains.


def generate(prompts, sampling):
    stops, width = sampling["stop_token_ids"], max(map(len, prompts))
    output = sampler.generate(
        input_ids=torch.tensor([[stops[0]] * (width - len(ids)) + ids for ids in prompts], device=device),
        attention_mask=torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device),
        max_new_tokens=sampling["max_tokens"],
        eos_token_id=stops,
        pad_token_id=stops[0],
        do_sample=True,
        top_k=0,
        output_scores=True,
        return_dict_in_generate=True,
    )
    logprobs = sampler.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
    for ids, values in zip(output.sequences[:, width:].tolist(), logprobs.tolist(), strict=True):
        end = next((place + 1 for place, token in enumerate(ids) if token in stops), len(ids))
        yield ids[:end], values[:end]


def train(batch):
    """One step. The ratio corrects for tokens that older weights sampled."""
    arrays = {name: torch.from_numpy(array).to(device) for name, array in batch.arrays().items()}
    ids, mask = arrays["token_ids"], arrays["mask"]
    hidden = policy.model(ids[:, :-1], use_cache=False).last_hidden_state[mask[:, 1:]]
    logprobs = -torch.nn.functional.cross_entropy(policy.lm_head(hidden), ids[mask], reduction="none")
    ratio, advantages = (logprobs - arrays["logprobs"][mask]).exp(), arrays["advantages"][mask]
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    fresh = arrays["versions"][mask] == step  # These weights sampled these tokens, so their ratio is 1.
    return {
        "loss": loss.item(),
        "fresh_tokens": fresh.sum().item(),
        "fresh_error": ((ratio - 1)[fresh].abs().sum()).item(),
    }


def save(batch):
    args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    saved = {"policy": policy.state_dict(), "optimizer": optimizer.state_dict(), "step": step, "batches": batch.state}
    torch.save(saved, partial := args.checkpoint.with_suffix(".partial"))
    partial.replace(args.checkpoint)  # A kill leaves the old checkpoint or the new one, never half of one.


with Client(args.connect) as client:
    client.resume(policy_version=step)
    model, sampling = Model(NAME, generate=generate), {"max_tokens": 12}
    mix = {"sums": 2, "totals": 1}
    batches = client.batches(mix, groups=3, n=6, model=model, sampling=sampling, max_staleness=2, state=state)
    while step < args.steps:
        batch = next(batches)
        report = train(batch) | batch.metrics
        step += 1
        client.pause(wait=True)
        sampler.load_state_dict(policy.state_dict())
        client.resume(policy_version=step)
        save(batch)
        tasks = [f"{group[0].env}/{group[0].task_idx}" for group in batch.groups]
        print(json.dumps({"step": step, "tasks": tasks, **report}), flush=True)
