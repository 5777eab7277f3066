"""What the subprocess and bubblewrap runtimes share.

    worker ──starts──> launcher ──forks──> keeper, one for each sandbox ──spawns──> commands

A keeper starts commands and opens files with the sandbox's rights and view. It passes descriptors, so no data goes
through it, and it ends the sandbox when its socket to the worker closes. The launcher is a bare interpreter, which is
quick to fork and holds none of the worker's secrets. So all modules here but link, runtime and sandbox import only
the standard library and each other.
"""
