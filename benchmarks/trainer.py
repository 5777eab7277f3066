"""What a trainer's process pays: to import the client, and to get a long trace's tokens as arrays."""

import json
import random
import subprocess
import sys
import time

import numpy as np

from rolloutd.inference.completion import Sampled
from rolloutd.inference.tokens.rows import Rows
from rolloutd.protocol.codec import pack, unpack
from rolloutd.protocol.tokens import pack_ids, pack_logprobs
from rolloutd.protocol.trace import Trace

from .figures import Figure, require, times_less
from .servers import NEWEST, POOL, PROGRAMS, stock_python
from .tokens import TOKENS

_TIMED_IMPORT = """
import sys, time
started = time.process_time()
import {}
print(time.process_time() - started, *sys.modules)
"""


def _output(*argv: object, given: str = "") -> str:
    return subprocess.run([*map(str, argv)], input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def _import_cpu(python: object, module: str) -> tuple[float, list[str]]:
    seconds, *loaded = _output(python, "-P", "-c", _TIMED_IMPORT.format(module)).split()
    return float(seconds), loaded


def client_import(quick: bool) -> list[Figure]:
    ours, theirs = [], []
    for _ in range(2 if quick else 6):
        seconds, loaded = _import_cpu(sys.executable, "rolloutd.clients")
        packages = {name.split(".")[1] for name in loaded if name.startswith("rolloutd.")}
        require(packages == {"clients", "protocol", "system"}, "the client loaded other code", packages)
        ours.append(seconds)
        theirs.append(_import_cpu(stock_python(POOL), "verifiers.v1.serve.client")[0])
    # The first round writes the bytecode.
    return [Figure("CPU to import the client", "ms", ours[1:], times_less(10), f"verifiers {POOL}", theirs[1:])]


def _trace_cpu(ids: list[int], logprobs: list[float]) -> float:
    started = time.process_time()
    rows = Rows()
    rows.add(Sampled(b"", pack_ids(ids), pack_logprobs(logprobs)), [])
    [trace] = unpack(pack([Trace(token_rows=rows.packed())]), list[Trace])
    [row] = trace.sequences(arrays=True)
    seconds = time.process_time() - started
    intact = row.token_ids.tolist() == ids and row.mask.all() and np.allclose(row.logprobs, logprobs)
    require(intact, "the tokens changed on their way")
    return seconds


def long_trace(quick: bool) -> list[Figure]:
    dice, repeats = random.Random(0), 3 if quick else 32
    ids = [dice.randrange(150_000) for _ in range(TOKENS)]
    logprobs = [-dice.expovariate(2) for _ in ids]
    ours = [_trace_cpu(ids, logprobs) for _ in range(repeats)]
    measure, figures = f"CPU for a {TOKENS:,}-token trace, from worker to arrays", []
    for release, goal in [(POOL, times_less(6)), (NEWEST, None)]:
        program = stock_python(release), "-P", PROGRAMS / "stock_trace.py", repeats
        theirs = json.loads(_output(*program, given=json.dumps([ids, logprobs])))
        figures.append(Figure(measure, "ms", ours[1:], goal, f"verifiers {release}", theirs[1:]))
    return figures
