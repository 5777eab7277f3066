"""What a rollout owns. Tools, agents and `Rollout` all build on this."""
