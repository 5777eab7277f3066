"""A tiny random MoE generates by callback. tests/inference/test_arrays_end_to_end.py runs this in .peers/trl."""

from pathlib import Path

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from rolloutd.clients import Client, Model
from tests.daemon import Daemon
from tests.inference.families import build

TOP_K = 5


def routing(output):
    """[tokens, layers, top_k]"""
    return torch.stack([logits.topk(2).indices for logits in output.router_logits], dim=1)


@torch.no_grad()
def test_the_stitched_routing_of_three_turns_is_that_of_one_forward_pass(tmp_path):
    tokenizer = build(tmp_path)["chatml"]
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 3, "num_experts": 16, "num_experts_per_tok": 2, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(initializer_range=0.3, **sizes)).eval()
    calls = []

    @torch.no_grad()
    def generate(prompts, sampling):
        """As an engine does: the prompt in one pass, then a token at a time. Every other call is aborted."""
        (fed,), cache, ids, logprobs, masks, experts = prompts, None, [], [], [], []
        calls.append(aborted := len(calls) % 2 == 0)
        for _ in range(3 if aborted else sampling["max_tokens"]):
            output = model.model(torch.tensor([fed]), past_key_values=cache, use_cache=True, output_router_logits=True)
            values, tokens = model.lm_head(output.last_hidden_state[0, -1]).topk(TOP_K)
            choice = values.softmax(0).multinomial(1).item()
            fed, cache = [tokens[choice].item()], output.past_key_values
            ids, logprobs = ids + fed, [*logprobs, values.log_softmax(0)[choice].item()]
            masks, experts = [*masks, tokens], [*experts, routing(output)]
        arrays = {"routed_experts": torch.cat(experts), "sampling_mask": masks}
        return [(ids, logprobs, "abort" if aborted else "length", arrays)]

    with Daemon(Path(__file__).with_name("drill.py"), "--workers", "1:1") as daemon, Client(daemon.address) as client:
        policy = Model(tokenizer.name_or_path, generate=generate)
        trace = client.run_rollout({"prompt": "hello", "turns": 3}, model=policy, sampling={"max_tokens": 8})
    (row,) = trace.sequences()
    assert (trace.error, len(trace.turns), len(calls), sum(row.mask)) == (None, 3, 6, 24)

    output = model.model(torch.tensor([row.token_ids]), output_router_logits=True)
    whole, stitched = routing(output), torch.from_numpy(row.arrays["routed_experts"])
    assert torch.equal(stitched[:-1], whole[:-1])
    assert (stitched[1:] == whole[:-1]).float().mean() < 0.5  # So a shift by one token would show.
    likeliest = model.lm_head(output.last_hidden_state[0, :-1]).topk(TOP_K).indices[torch.tensor(row.mask[1:]).bool()]
    assert row.arrays["sampling_mask"].tolist() == likeliest.flatten().tolist()
    assert row.arrays["sampling_mask_counts"].tolist() == [TOP_K * bit for bit in row.mask]
