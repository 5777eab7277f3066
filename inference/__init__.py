"""Calls to the model: retries, budgets, token ids, and the record of a rollout's turns."""

__all__: list[str] = []
