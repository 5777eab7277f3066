"""Keys, and the check of each connection."""
