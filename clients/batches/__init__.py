"""Training batches: a mix of environments, filtered, with advantages and a state to resume from."""
