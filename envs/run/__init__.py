"""Running requests: rollouts, rewards and the deadline."""
