"""Reading tasks from files, datasets and requests."""
