"""A tiny Llama with random weights, for the trainers' environments."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.inference.families import build

WINDOW = 256


def tiny_model(folder):
    """Gives the tokenizer. The model is saved beside it, in its `name_or_path`."""
    tokenizer = build(folder)["chatml"]
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.save_pretrained(tokenizer.name_or_path)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    # Large weights, so that logprobs depend on the context.
    config = LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=WINDOW, initializer_range=0.3, **sizes, **ids
    )
    LlamaForCausalLM(config).save_pretrained(tokenizer.name_or_path)
    return tokenizer
