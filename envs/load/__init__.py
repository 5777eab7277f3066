"""Finding, loading and checking an environment."""
