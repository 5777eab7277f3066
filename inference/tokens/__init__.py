"""Token-exact calls: ids and logprobs from engines, prompts that extend earlier ones, and training rows."""
