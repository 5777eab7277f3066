"""Tools with state, in a process that is loaded once and forked for each rollout."""
