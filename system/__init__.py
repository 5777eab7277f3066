"""Processes, sockets, folders and tasks, for every other package. Nothing here is public."""
