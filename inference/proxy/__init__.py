"""The proxy through which an agent program's model calls become a rollout's turns."""
