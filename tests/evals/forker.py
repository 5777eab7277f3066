"""Runs `rolloutd` commands in forks of one process, since the imports cost more than most commands do."""

import gc
import json
import os
import sys

import rolloutd.cli.eval
import rolloutd.cli.rescore
import rolloutd.cli.view  # noqa: F401
from rolloutd.cli.main import main


def become(args, cwd, environ, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environ)
    sys.argv = ["rolloutd", *args]
    return main()


if __name__ == "__main__":
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            sys.exit(become(**json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
